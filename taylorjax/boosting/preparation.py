"""Setting up a run: its kernels, rows, start value, bins and settings."""

import dataclasses
from typing import Any

import jax
import numpy as np

from taylorjax.boosting import programs
from taylorjax.boosting.binning import BinnedColumn, in_edge_sample, stack
from taylorjax.boosting.cluster import AXIS, local_rows
from taylorjax.boosting.dataset import Part, bin_parts, capacity_for, padded
from taylorjax.boosting.job import Job
from taylorjax.boosting.kernels import Kernels
from taylorjax.boosting.kernels.cpu import CpuKernels
from taylorjax.boosting.kernels.cpu.threads import thread_count
from taylorjax.boosting.kernels.portable import PortableKernels, suits_pairs
from taylorjax.boosting.layout import Totals
from taylorjax.boosting.objective import CoupledObjective, RowObjective, trace_loss
from taylorjax.boosting.start import choose_mixing, find_start, typical_step
from taylorjax.boosting.state import HELD_OUT, Progress, Rows, Scores, Settings
from taylorjax.boosting.training import Run
from taylorjax.boosting.tree import Plan

# Below this many cells, passing histograms between cores costs more than a second core saves.
THREADED_CELLS = 150_000
SHUFFLES = 32


def choose_kernels(job: Job) -> Kernels:
    cluster = job.cluster
    if cluster.devices[0].platform != "cpu":
        return PortableKernels()
    threads = min(cluster.exchange(thread_count())) // cluster.local_devices
    threads = threads if job.cells >= THREADED_CELLS else 1
    return CpuKernels(max(1, threads), unrolled=cluster.mesh is not None)


def begin(job: Job, train: Part, held: Part | None) -> Run:
    """Find the start value, bin the rows, and put everything on the devices."""
    cluster, parts = job.cluster, [train, held] if held else [train]
    plan = Plan(
        choose_kernels(job), job.options.max_depth, bool(job.monotone.any()), AXIS if cluster.mesh else None
    )
    capacity = capacity_for(sum(len(part.rows) for part in parts), cluster)
    rows = _place_rows(job, parts, capacity)
    start, mixing, rows, F = _starting_scores(job, plan, rows, parts, capacity)
    scores, totals = programs.evaluate(plan, cluster.mesh, rows, F)
    totals = jax.device_get(totals)
    _check_finite(job, scores, totals, parts)
    if not (totals.slope.any() or totals.curvature.any()):
        of_rows = np.concatenate(cluster.exchange(local_rows(scores.loss)[: len(train.rows)]))
        if np.ptp(of_rows) > 0:
            raise ValueError(
                "the loss has no gradient on any row, as with a count of errors; use a smooth stand-in"
            )

    def gradient() -> np.ndarray:
        return local_rows(scores.g)[:, : len(train.rows)]

    columns, binned = bin_parts(parts, job.schema, gradient, capacity, cluster)
    if isinstance(plan.kernels, PortableKernels) and all(
        cluster.exchange(suits_pairs(binned, len(train.rows)))
    ):
        plan = dataclasses.replace(plan, kernels=PortableKernels(paired=True))
    bins = jax.tree.map(cluster.by_rows, plan.kernels.arrange(binned), plan.kernels.row_axes)
    weights = cluster.total(np.array([part.take(part.weight).sum() if part else 0 for part in (train, held)]))
    reach = typical_step(totals)
    progress = Progress(np.int64(0), totals, 1e-3 * reach, 1e-9 * reach, np.zeros(job.outputs, np.int64))
    settings, progress = cluster.everywhere((_settings(job, train, columns, totals, weights), progress))
    losses = [np.array([totals.loss[0], totals.held_loss[0]])]
    return Run(job, plan, rows, bins, settings, scores, progress, start, mixing, columns, weights, losses)


def _place_rows(job: Job, parts: list[Part], capacity: int) -> Rows:
    cluster, train = job.cluster, parts[0]
    ys = [jax.tree.map(part.take, part.y) for part in parts]
    objective: Any
    if job.traced is None:
        with jax.enable_x64(job.users_x64):
            traced = tuple(trace_loss(job.loss, y, job.outputs) for y in ys)
        objective = cluster.everywhere(CoupledObjective(traced, tuple(len(part.rows) for part in parts)))
    else:
        y = jax.tree.map(
            lambda fill, *arrays: cluster.by_rows(padded(list(arrays), capacity, fill)), job.example, *ys
        )
        objective = RowObjective(cluster.everywhere(job.traced), y)
    weight = padded([part.take(part.weight) for part in parts], capacity, 0)
    ids = padded([train.ids.astype(np.int32)], capacity, HELD_OUT)
    return Rows(objective, cluster.by_rows(weight), cluster.by_rows(ids))


def _starting_scores(
    job: Job, plan: Plan, rows: Rows, parts: list[Part], capacity: int
) -> tuple[np.ndarray, np.ndarray, Rows, Any]:
    cluster, identity = job.cluster, np.eye(job.outputs)
    if job.earlier is not None:
        start, mixing = np.asarray(job.earlier.start), np.asarray(job.earlier.mixing)
        sums = [np.asarray(part.take(job.earlier.sums(part.values).T)) for part in parts]
        F = cluster.by_rows(padded(sums, capacity, start).T.copy(), axis=1)
    else:

        def totals_at(F: np.ndarray) -> Totals:
            return jax.device_get(programs.evaluate(plan, cluster.mesh, rows, F)[1])

        def hessian_at(F: np.ndarray) -> np.ndarray:
            return np.asarray(programs.summed_hessian(plan, cluster.mesh, rows, F))

        start, mixing = np.zeros(job.outputs), identity
        # A loss that couples rows usually ignores a constant; if it does not, the first search finds one.
        if job.traced is not None:
            start = find_start(totals_at, hessian_at, job.outputs, lambda: _landmarks(job, parts[0]))
            if job.outputs > 1 and not plan.constrained:
                mixing = choose_mixing(hessian_at(start))
        F = start = np.linalg.solve(mixing.T, start)
    if not np.array_equal(mixing, identity):
        rows = rows._replace(objective=dataclasses.replace(rows.objective, mixing=cluster.everywhere(mixing)))
    return start, mixing, rows, F


def _landmarks(job: Job, train: Part) -> list[float]:
    """Scores at which a loss that is flat, not convex or undefined at zero may come near its minimum."""
    chosen = train.rows[in_edge_sample(train.ids, job.cluster)]
    mine = [column[chosen] for column in jax.tree.leaves(train.y) if column.ndim == 1][:4]
    weight, *columns = map(
        np.concatenate, zip(*job.cluster.exchange([train.weight[chosen], *mine]), strict=True)
    )
    values = [
        float(value)
        for column in columns
        for value in np.quantile(column, [0.5, 0.25, 0.75], weights=weight, method="inverted_cdf")
    ]
    logs = [np.log(value) for value in values[::3] if value > 0]
    return [value for value in dict.fromkeys([*values, *logs, 0.5, 1.0]) if np.isfinite(value)]


def _check_finite(job: Job, scores: Scores, totals: Totals, parts: list[Part]) -> None:
    if np.isfinite(totals).all():
        return
    with job.cluster.failing_together():
        loss, g, first = local_rows(scores.loss), local_rows(scores.g), 0
        for part in parts:
            span = slice(first, first + len(part.rows))
            first = span.stop
            for bad in np.flatnonzero(~np.isfinite(loss[span]) | ~np.isfinite(g[:, span]).all(0))[:1]:
                row, F = part.rows[bad], local_rows(scores.F)[:, span.start + bad].squeeze()
                y = jax.tree.map(lambda column, row=row: column[row].tolist(), part.y)
                where = (
                    f"row {row}{'' if part.y is parts[0].y else ' of the validation data'} (y = {y}, F = {F})"
                )
                if not np.isfinite(loss[span][bad]):
                    raise ValueError(
                        f"the loss is {loss[span][bad]} at {where}, and no constant F made it finite"
                    )
                raise ValueError(
                    f"the loss is finite but its gradient is NaN or infinite at {where}. Common causes: a NaN "
                    "in the unused branch of jnp.where, xlogy(0, 0), and sqrt or norm at 0"
                )
    raise ValueError("the loss or its derivatives overflow when summed over the rows; rescale y or the loss")


def _settings(
    job: Job, train: Part, columns: list[BinnedColumn], totals: Totals, weights: np.ndarray
) -> Settings:
    options, (binning, searched) = job.options, stack(columns)
    weight, total_weight = train.take(train.weight), weights[0]
    whole = all(job.cluster.exchange(bool((weight == np.round(weight)).all())))
    # Weights are counted in whole units, as few bits as will do, which leaves the rest to the curvature.
    rows = job.cluster.total(len(weight))
    scale = min(1.0 if whole else 256.0, 2.0 ** np.floor(np.log2(max(2**24, 16 * rows) / total_weight)))
    most = total_weight * scale + (0 if whole and scale == 1 else rows)
    random = np.random.default_rng(options.seed)
    return Settings(
        columns=searched,
        monotone=job.monotone[:, binning.feature],
        shuffles=random.permuted(np.tile(np.arange(len(columns)), (SHUFFLES, 1)), axis=1),
        window=np.int64(max(1, options.colsample * len(columns) + 0.5)),
        rate=np.float64(options.learning_rate),
        l2=np.float64(options.l2),
        min_leaf=np.float64(max(1.0, np.round(options.min_leaf * scale) if scale != 1 else options.min_leaf)),
        subsample=np.float64(options.subsample),
        seed=np.int64(random.integers(2**31)),
        first_order=np.bool_(options.order == 1),
        total_weight=np.float64(total_weight),
        weight_scale=np.float64(scale),
        weight_bits=np.int64(int(most).bit_length()),
        rows_per_weight=np.float64(rows / (total_weight * scale)),
        start_curvature=totals.curvature / total_weight,
        holds_out=np.bool_(weights[1] > 0),
        resting=np.zeros(job.outputs, bool),
    )
