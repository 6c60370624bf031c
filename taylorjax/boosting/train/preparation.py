"""Setting up a run: its kernels, rows, start value, bins and recipe."""

import dataclasses

import jax
import numpy as np
from jax import Array

from taylorjax.boosting import kernels
from taylorjax.boosting.data.bins import in_edge_sample
from taylorjax.boosting.data.cluster import AXIS, Cluster, local_rows
from taylorjax.boosting.data.dataset import Dataset, Part
from taylorjax.boosting.data.shards import bin_parts, capacity_for
from taylorjax.boosting.model.assembly import Draft
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.options import Options
from taylorjax.boosting.train import compiled
from taylorjax.boosting.train.criterion import Criterion, trace_loss
from taylorjax.boosting.train.objective import CoupledObjective, Objective, RowObjective
from taylorjax.boosting.train.recipe import make_recipe, weigh
from taylorjax.boosting.train.start import choose_mixing, find_start, typical_step
from taylorjax.boosting.train.state import HELD_OUT, Fixed, Progress, Rows, Scores
from taylorjax.boosting.train.trainer import Curves, Trainer
from taylorjax.boosting.tree.growth import Plan
from taylorjax.boosting.tree.layout import Totals
from taylorjax.inputs.arrays import padded


def begin(
    criterion: Criterion, data: Dataset, options: Options, signs: np.ndarray, earlier: Forest | None
) -> Trainer:
    """Find the start value, bin the rows, and put everything on the devices."""
    cluster, parts, trained = data.cluster, data.parts, len(data.parts[0].rows)
    threads = min(cluster.exchange(kernels.thread_count())) // cluster.local_devices
    chosen = kernels.for_training(cluster.devices, data.rows * len(data.schema.features), threads)
    plan = Plan(chosen, options.max_depth, bool(signs.any()), AXIS if cluster.mesh else None)
    capacity = capacity_for(sum(len(part.rows) for part in parts), cluster)
    rows = _place_rows(criterion, data, capacity)
    if earlier is None:
        start, mixing = _best_constant(criterion, data, plan, rows)
        F: Array | np.ndarray = start
    else:
        start, mixing = np.asarray(earlier.start), np.asarray(earlier.mixing)
        sums = [np.asarray(part.take(earlier.sums(part.values).T)) for part in parts]
        F = cluster.by_rows(padded(sums, capacity, start).T.copy(), axis=1)
    if not np.array_equal(mixing, np.eye(len(start))):
        rows = rows._replace(objective=dataclasses.replace(rows.objective, mixing=cluster.everywhere(mixing)))
    scores, totals = compiled.evaluate(plan, cluster.mesh, rows, F)
    totals = jax.device_get(totals)
    _check_finite(data, scores, totals)
    if not (totals.slope.any() or totals.curvature.any()):
        (of_rows,) = cluster.gather(local_rows(scores.loss)[:trained])
        if np.ptp(of_rows) > 0:
            raise ValueError("the loss has no gradient on any row, as when it counts errors; smooth it")

    columns, binned = bin_parts(data, lambda: local_rows(scores.g)[:, :trained], capacity)
    suited = cluster.exchange(chosen.suited_to(binned, trained))
    plan = dataclasses.replace(plan, kernels=suited[0] if len(set(suited)) == 1 else chosen)
    bins = jax.tree.map(cluster.by_rows, plan.kernels.arrange(binned), plan.kernels.row_axes)
    weights = cluster.total(np.array([*(part.take(part.weight).sum() for part in parts), 0][:2]))
    reach, none = typical_step(totals), np.zeros(len(start), np.int64)
    recipe = make_recipe(options, signs, columns, weigh(data, weights), totals)
    progress = Progress._make([np.int64(0), totals, 1e-3 * reach, 1e-9 * reach, none])
    recipe, progress = cluster.everywhere((recipe, progress))
    curves = Curves(weights, [np.array([totals.loss[0], totals.held_loss[0]])], [])
    draft = Draft(start, mixing, columns, [])
    return Trainer(plan, cluster, Fixed(rows, bins, recipe), (scores, progress), draft, curves)


def _place_rows(criterion: Criterion, data: Dataset, capacity: int) -> Rows:
    cluster, parts, train = data.cluster, data.parts, data.parts[0]
    ys = [jax.tree.map(part.take, part.y) for part in parts]
    objective: Objective
    if criterion.traced is None:
        with jax.enable_x64(criterion.users_x64):
            traced = tuple(trace_loss(criterion.loss, y, criterion.outputs) for y in ys)
        objective = cluster.everywhere(CoupledObjective(traced, tuple(len(part.rows) for part in parts)))
    else:
        y = jax.tree.map(lambda fill, *c: cluster.by_rows(padded(c, capacity, fill)), criterion.example, *ys)
        objective = RowObjective(cluster.everywhere(criterion.traced), y)
    weight = padded([part.take(part.weight) for part in parts], capacity, 0)
    ids = padded([train.ids.astype(np.int32)], capacity, HELD_OUT)
    return Rows(objective, cluster.by_rows(weight), cluster.by_rows(ids))


def _best_constant(
    criterion: Criterion, data: Dataset, plan: Plan, rows: Rows
) -> tuple[np.ndarray, np.ndarray]:
    """The start, and the mixing that it is given in."""
    outputs, mesh = criterion.outputs, data.cluster.mesh
    # A loss that couples rows usually ignores a constant; if it does not, the first search finds one.
    if criterion.traced is None:
        return np.zeros(outputs), np.eye(outputs)

    def totals_at(F: np.ndarray) -> Totals:
        return jax.device_get(compiled.evaluate(plan, mesh, rows, F)[1])

    def hessian_at(F: np.ndarray) -> np.ndarray:
        return np.asarray(compiled.summed_hessian(plan, mesh, rows, F))

    start = find_start(totals_at, hessian_at, outputs, lambda: _landmarks(data.parts[0], data.cluster))
    mixing = choose_mixing(hessian_at(start)) if outputs > 1 and not plan.constrained else np.eye(outputs)
    return np.linalg.solve(mixing.T, start), mixing


def _landmarks(train: Part, cluster: Cluster) -> list[float]:
    """Scores at which a loss that is flat, not convex or undefined at zero may come near its minimum."""
    chosen = train.rows[in_edge_sample(train.ids, cluster)]
    mine = [column[chosen] for column in jax.tree.leaves(train.y) if column.ndim == 1][:4]
    weight, *columns = cluster.gather(train.weight[chosen], *mine)
    values = [
        float(value)
        for column in columns
        for value in np.quantile(column, [0.5, 0.25, 0.75], weights=weight, method="inverted_cdf")
    ]
    logs = [np.log(value) for value in values[::3] if value > 0]
    return [value for value in dict.fromkeys([*values, *logs, 0.5, 1.0]) if np.isfinite(value)]


def _check_finite(data: Dataset, scores: Scores, totals: Totals) -> None:
    if np.isfinite(totals).all():
        return
    with data.cluster.failing_together():
        loss, g, first = local_rows(scores.loss), local_rows(scores.g), 0
        for part in data.parts:
            span = slice(first, first + len(part.rows))
            first = span.stop
            for bad in np.flatnonzero(~np.isfinite(loss[span]) | ~np.isfinite(g[:, span]).all(0))[:1]:
                row, F = part.rows[bad], local_rows(scores.F)[:, span.start + bad].squeeze()
                y = jax.tree.map(lambda column, row=row: column[row].tolist(), part.y)
                where = f"row {row}{'' if part.y is data.parts[0].y else ' of the validation data'} (y = {y}, F = {F})"
                if not np.isfinite(loss[span][bad]):
                    raise ValueError(f"the loss is {loss[span][bad]} at {where}, and at every F tried")
                raise ValueError(
                    f"the loss is finite but its gradient is NaN or infinite at {where}, as that of "
                    "sqrt or norm is at 0"
                )
    raise ValueError("the loss or its derivatives overflow when summed over the rows; rescale y or the loss")
