"""`boost`: choose the number of rounds, train, and assemble the forest."""

from typing import Any

import jax

from taylorjax.boosting.assembly import assemble
from taylorjax.boosting.cluster import choose_cluster
from taylorjax.boosting.forest import Forest
from taylorjax.boosting.job import Job, read_job
from taylorjax.boosting.options import Options
from taylorjax.boosting.preparation import begin
from taylorjax.boosting.selection import choose_schedule, fixed_schedule, folds, given_split, held_out_curve
from taylorjax.progress import progress_bar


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
    train, held = given_split(job)
    if job.options.rounds is not None:
        schedule = fixed_schedule(job.options.rounds, job.outputs)
    elif held is None:
        schedule = choose_schedule(job, [begin(job, *fold) for fold in folds(job)])
    else:
        run = begin(job, train, held)
        schedule = choose_schedule(job, [run])
        return assemble(run, schedule.rounds, schedule.held_out)
    run = begin(job, train, held)
    with progress_bar(schedule.rounds, "boosting", "round") as bar:
        while run.rounds < schedule.rounds:
            index, done = divmod(run.rounds, schedule.window)
            run.advance(min(schedule.window - done, schedule.rounds - run.rounds), schedule.resting[index])
            bar.update(run.rounds - bar.n)
    return assemble(run, schedule.rounds, held_out_curve([run]) if held else schedule.held_out)
