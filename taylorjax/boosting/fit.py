"""`boost`: choose the number of rounds, train, and assemble the forest."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from taylorjax.boosting.assembly import assemble
from taylorjax.boosting.cluster import choose_cluster
from taylorjax.boosting.dataset import Part
from taylorjax.boosting.forest import Forest
from taylorjax.boosting.formulas import scramble
from taylorjax.boosting.job import Job, read_job
from taylorjax.boosting.kernels.cpu import CpuKernels
from taylorjax.boosting.kernels.cpu.threads import thread_count
from taylorjax.boosting.options import Options, most_rounds
from taylorjax.boosting.preparation import begin
from taylorjax.boosting.ranking import fold_of
from taylorjax.boosting.training import Run
from taylorjax.progress import progress_bar

FOLDS = 5
# Folds are added until this many rows have been held out, so that small data gets a steady curve too.
HELD_OUT_ROWS = 2500
# The search for the number of rounds ends after this much total step without progress, or this much in all.
PATIENCE, HORIZON = 3.0, 200.0


def boost(
    loss: Any,
    X: Any,
    y: Any,
    weights: Any = None,
    outputs: int = 1,
    rounds: int | None = None,
    learning_rate: float | None = None,
    max_depth: int = 6,
    l2: float = 1.0,
    min_leaf: float | None = None,
    subsample: float | None = None,
    colsample: float | None = None,
    monotone: Any = None,
    validation: Any = None,
    order: int = 2,
    start: Forest | None = None,
    seed: int = 0,
    devices: Any = None,
) -> Forest:
    """Fit a sum of trees F(x) that minimises the sum of `loss(y_i, F(x_i))`, by Newton boosting.

    Each round fits a tree to z = −g/h with weights h/2, where g and h come from autodiff, and checks its
    leaves against the real loss.

    Args:
        loss: `loss(y, F)` for one observation, written in JAX, or one of `tj.losses`.
        X: an array, a data frame (pandas, polars, Arrow) or a dict of columns. NaN means missing.
        y: an array, or a dict or frame whose columns the loss reads as `y["name"]`.
        weights: a weight of 3 counts as three rows. Weights whose mean is below 1 are scaled up to that.
        outputs: the number of scores for each row. Built-in losses know their own.
        rounds: the number of trees for each output, or None to choose it from held-out loss.
        learning_rate: the share of each step that is taken.
        max_depth: of each tree.
        l2: the penalty on leaf values, in rows. For squared error it is XGBoost's lambda.
        min_leaf: the least weight of rows in a leaf.
        subsample: the share of rows that each round uses.
        colsample: the share of columns that each node chooses from.
        monotone: 1 (rising), -1 (falling) or 0 for each column, as a list or a dict by column.
        validation: `(X, y)`, `(X, y, weights)`, or a share of the rows to leave out of training.
        order: 2 for Newton boosting, 1 for gradient boosting.
        start: a forest to continue.
        seed: of the sampling and the folds.
        devices: JAX devices, or how many, to share the rows among.

    Options left at None depend on `rounds`. With a number, the rate is 0.1, a leaf may hold one row and nothing
    is sampled. Otherwise the rate is smaller, and rows and columns are sampled.
    """
    options = Options(rounds, learning_rate, max_depth, l2, min_leaf, subsample, colsample, order, seed)
    job = read_job(
        loss, (X, y, weights), validation, outputs, options, monotone, start, choose_cluster(devices)
    )
    # Histograms need int64 in either float mode. The user's own arrays and loss stay outside this scope.
    with jax.enable_x64(True):
        return _fit(job)


def _fit(job: Job) -> Forest:
    rounds, split = job.options.rounds, _given_split(job)
    if rounds is None and split[1] is not None:
        run = begin(job, *split)
        rounds, curve = _choose_rounds(job, [run])
        return assemble(run, rounds, curve)
    curve = None
    if rounds is None:
        rounds, curve = _choose_rounds(job, [begin(job, *fold) for fold in _folds(job)])
    run = begin(job, *split)
    with progress_bar(rounds, "boosting", "round") as bar:
        while run.rounds < rounds:
            run.advance(rounds - run.rounds)
            bar.update(run.rounds - bar.n)
    return assemble(run, rounds, _held_out_curve([run]) if split[1] else curve)


def _given_split(job: Job) -> tuple[Part, Part | None]:
    if not isinstance(job.validation, float):
        return job.data, job.validation
    held = scramble(job.data.ids, _salt(job)) < job.validation * 2**31
    if not job.cluster.total(np.array([held.sum(), (~held).sum()])).all():
        raise ValueError(f"validation={job.validation} leaves no rows on one side; there are too few")
    return _divide(job.data, held)


def _folds(job: Job) -> list[tuple[Part, Part]]:
    rows = job.cluster.total(len(job.data.rows))
    # A loss that couples rows compiles anew for each fold.
    count = 1 if job.loss.couples_rows else min(FOLDS, -(-HELD_OUT_ROWS * FOLDS // rows))
    fold = fold_of(job.data.ids, FOLDS, _salt(job))
    sizes = job.cluster.total(np.bincount(fold, minlength=FOLDS))
    return [
        _divide(job.data, fold == index) for index in np.flatnonzero((sizes > 0) & (sizes < rows))[:count]
    ]


def _divide(data: Part, held: np.ndarray) -> tuple[Part, Part]:
    return data._replace(rows=data.rows[~held]), data._replace(rows=data.rows[held])


def _salt(job: Job) -> int:
    return 3 + job.options.seed % 2**30


def _choose_rounds(job: Job, runs: list[Run]) -> tuple[int, np.ndarray | None]:
    """The number of rounds with the least held-out loss, and that loss's curve."""
    if not runs:  # a single row
        return 0, None
    options = job.options
    patience = int(np.clip(PATIENCE / options.learning_rate, 20, 500))
    limit = min(
        int(np.clip(HORIZON / options.learning_rate, 1000, 20_000)),
        most_rounds(options.max_depth, job.outputs) // FOLDS,
    )
    side_by_side = runs[0].plan.kernels == CpuKernels(threads=1)
    pool = ThreadPoolExecutor(thread_count() if side_by_side else 1)

    def advance(run: Run) -> None:
        with jax.enable_x64(True):  # the setting belongs to a thread
            run.advance(min(patience // 2, limit - run.rounds))

    with pool, progress_bar(None, "choosing rounds", "round") as bar:
        while True:
            curve = _held_out_curve(runs)
            # Where to stop depends on the curve alone, not on how the rounds happened to be chunked.
            best = np.fmin.accumulate(curve)
            stalled = best[:-patience] - best[patience:] <= 1e-7 * (best[0] - best[patience:])
            if stalled.any() or len(curve) > limit:
                curve = curve[: np.argmax(stalled) + patience + 1 if stalled.any() else limit + 1]
                return int(np.nanargmin(curve)), curve
            bar.update(len(curve) - 1 - bar.n)
            behind = [run for run in runs if run.rounds < min(len(curve) + patience // 4, limit)]
            # The first chunk compiles, which every thread would otherwise do for itself.
            list((pool.map if side_by_side and len(curve) > 1 else map)(advance, behind))


def _held_out_curve(runs: list[Run]) -> np.ndarray:
    length = min(run.rounds for run in runs) + 1
    return sum(np.array(run.losses[:length])[:, 1] for run in runs) / sum(run.weights[1] for run in runs)
