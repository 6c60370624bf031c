"""`boost`: read and check the arguments, and hand them to the fit."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from taylorjax.boosting.arguments import (
    check_link,
    check_metric,
    check_monotone,
    check_needs,
    read_data,
    read_guess,
    refuse_for_coupled,
)
from taylorjax.boosting.data import kinship
from taylorjax.boosting.data.dataset import agree
from taylorjax.boosting.fitting import Wishes, fit
from taylorjax.boosting.judge.watch import Watch, as_metric
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.options import MAX_OUTPUTS, Options, check_sizes, shared_outputs
from taylorjax.boosting.shape import read_shape
from taylorjax.boosting.train.criterion import (
    agree_outputs,
    check_class_codes,
    needed_outputs,
    read_criterion,
)
from taylorjax.boosting.train.grouping import check_padding
from taylorjax.boosting.train.surface import Setup
from taylorjax.inputs.cluster import choose_cluster
from taylorjax.inputs.options import check_count
from taylorjax.inputs.tables.table import is_sparse
from taylorjax.losses.loss import Loss, as_loss
from taylorjax.program.tracing import is_tracer


def boost(
    loss: Callable,
    X: Any,
    y: Any,
    weights: Any = None,
    outputs: int = 1,
    rounds: int | None = None,
    learning_rate: float | None = None,
    max_depth: int = 6,
    l2: float | None = None,
    min_leaf: float | None = None,
    subsample: float | None = None,
    colsample: float | None = None,
    monotone: Any = None,
    validation: Any = None,
    order: int = 2,
    start: Forest | ArrayLike | None = None,
    seed: int = 0,
    devices: int | Sequence[jax.Device] | None = None,
    groups: Any = None,
    max_rounds: int | None = None,
    shared: int | Collection[int] | None = None,
    interactions: Iterable[Iterable[str | int]] | None = None,
    metric: Callable | None = None,
    callback: Callable[[dict[str, np.ndarray]], object] | None = None,
) -> Forest:
    """Fit a sum of trees F(x) that minimises the sum of `loss(y_i, F(x_i))`, by Newton boosting.

    Each round fits a tree to z = −g/h with weights h/2, where g and h come from autodiff, and checks its
    leaves against the real loss.

    Args:
        loss: `loss(y, F)` for one observation, written in JAX, or one of `tj.losses`.
        X: an array, a data frame (pandas, polars, Arrow), a dict of columns, or a scipy sparse matrix, whose
            absent cells are 0. NaN means missing.
        y: an array, or a dict or frame whose columns the loss reads as `y["name"]`. Built-in losses add a
            column "offset" to F.
        weights: a weight of 3 counts three times in the loss. Weights whose mean is below 1 are scaled up to that.
        outputs: the number of scores for each row. Built-in losses know their own.
        rounds: the number of trees for each output, or None to choose it from held-out loss.
        learning_rate: the share of each step that is taken.
        max_depth: of each tree.
        l2: the penalty on leaf values, in rows. For squared error it is XGBoost's lambda.
        min_leaf: the least weight of rows in a leaf.
        subsample: the share of rows that each round uses.
        colsample: the share of columns that each node chooses from.
        monotone: 1 (rising), -1 (falling) or 0 for each column, as a list or a dict by column.
        validation: `(X, y)`, `(X, y, weights)`, `(X, y, weights, groups)`, or a share of the rows to leave out.
            Or a scikit-learn splitter or a list of `(train, held_out)` indices, after which all are fitted.
        order: 2 for Newton boosting, 1 for gradient boosting.
        start: a forest to continue, or a first guess at the best constant score.
        seed: of the sampling and the folds.
        devices: JAX devices, or how many, to share the rows among.
        groups: a label for each row. Rows with one label stay together in folds and samples.
        max_rounds: the most rounds that may be chosen.
        shared: the outputs that are one number for all the rows, such as a dispersion.
        interactions: lists of columns. The columns on a path through a tree all come from one list, and a column
            that is in none interacts with no other.
        metric: `metric(y, F)` on all the held-out rows, or a `Loss`; lower is better. It goes into the history,
            and chooses the rounds in place of the loss.
        callback: `callback(history)` is called every few rounds, and stops the fit by returning True.

    Options left at None depend on `rounds`. With a number, the rate is 0.1, a leaf may hold one row and nothing
    is sampled. Otherwise the rate is smaller, and rows and columns are sampled.
    """
    options = Options(
        rounds, max_rounds, learning_rate, max_depth, l2, min_leaf, subsample, colsample, order, seed
    )
    if devices is None and is_sparse(X) and jax.process_count() == 1:
        devices = jax.devices("cpu")[:1]  # an accelerator would hold every cell
    cluster, earlier = choose_cluster(devices), start if isinstance(start, Forest) else None
    with cluster.failing_together():
        if any(map(is_tracer, (X, y, weights, *vars(options).values()))):
            raise TypeError("boost cannot run under jit, vmap or tj.sweep; use a Python loop or GridSearchCV")
        loss, options = as_loss(loss), options.checked()
        outputs = check_count("outputs", outputs, 1, MAX_OUTPUTS)
        check_link(earlier, loss)
        for name, function in ("metric", metric), ("callback", callback):
            if not (function is None or callable(function)):
                raise TypeError(f"{name} must be a function, not {function!r}")
        given, labels, share, masks = read_data(loss, (X, y, weights, groups), validation)
        metric = as_metric(metric, loss) if isinstance(metric, Loss) else metric
        losses = [each for each in (loss, metric) if isinstance(each, Loss)]
        for each in losses:
            check_needs(each, given, len(labels), cluster)
        refuse_for_coupled(loss, options, shared)
        needed = [needed_outputs(loss, each.y) for each in given]
    form = options, len(given), share, len(masks), len(labels), metric is None, callback is None
    if len(set(cluster.exchange(form))) > 1:
        raise ValueError("every process must call boost with the same options")
    if outputs == 1 and not earlier:
        check_class_codes(loss, given[0].y, cluster)
    counts = [count for theirs in cluster.exchange(needed) for count in theirs if count]
    outputs = agree_outputs(loss, outputs, counts, earlier.outputs if earlier else None)
    data = agree(given, earlier.schema if earlier else None, cluster)
    del given  # a frame's converted columns take as much memory as the matrix
    check_sizes(options, data, outputs)
    criterion, data = read_criterion(loss, kinship.with_groups(data, labels), outputs)
    for each in losses:
        if each.by_group:
            kinship.check_whole_groups(data)
            own, read = (criterion, data) if each is loss else read_criterion(each, data, outputs)
            with cluster.failing_together():
                check_padding(own, jax.tree.map(read.parts[0].take, read.parts[0].y), read.parts[0].units)
    with cluster.failing_together():
        if isinstance(metric, Loss):
            check_metric(metric, data.parts[0].y, outputs)
        wishes = Wishes(
            earlier,
            None if earlier else read_guess(start, outputs),
            shared_outputs(shared, outputs),
            share,
            masks,
            Watch(metric, callback),
        )
        shape = read_shape(monotone, interactions, data.schema, outputs)
        if earlier and shape.is_monotone:
            check_monotone(earlier, shape.signs, data.parts[0].values)
    # Histograms need int64 in either float mode. The user's own arrays and loss stay outside this scope.
    with jax.enable_x64(True):
        return fit(Setup(criterion, data, options, shape, np.eye(outputs), 0), wishes)
