"""`boost`: read and check the arguments, and hand them to the fit."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from taylorjax.boosting.data import kinship
from taylorjax.boosting.data.dataset import Given, agree, read_given
from taylorjax.boosting.data.folds import is_index_list, read_index_list
from taylorjax.boosting.fitting import Wishes, fit
from taylorjax.boosting.judge.splits import Masks
from taylorjax.boosting.judge.watch import Watch
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.options import MAX_OUTPUTS, Options, check_sizes, shared_outputs
from taylorjax.boosting.shape import read_shape
from taylorjax.boosting.train.criterion import agree_outputs, check_class_codes, read_criterion
from taylorjax.boosting.train.grouping import NEEDS_GROUPS, check_padding
from taylorjax.boosting.train.surface import Setup
from taylorjax.inputs.cluster import Cluster, choose_cluster
from taylorjax.inputs.groups import read_groups
from taylorjax.inputs.options import check_count, check_number
from taylorjax.inputs.tables.row_order import check_same_order
from taylorjax.inputs.tables.table import is_sparse, on_host
from taylorjax.losses.loss import Loss, as_loss
from taylorjax.program.tracing import is_tracer

# A forest that is continued is checked for monotonicity along so many rows.
_LINES = 64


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
        _check_link(earlier, loss)
        for name, function in ("metric", metric), ("callback", callback):
            if not (function is None or callable(function)):
                raise TypeError(f"{name} must be a function, not {function!r}")
        given, labels, share, masks = _read_data((X, y, weights, groups), validation)
        for each in (loss, metric):
            if isinstance(each, Loss):
                _check_needs(each, given, len(labels), cluster)
        _refuse_for_coupled(loss, options, shared)
        needed = [
            loss.outputs(loss.observed(each.y)) if callable(loss.outputs) else loss.outputs for each in given
        ]
    if (
        len(
            set(
                cluster.exchange(
                    (options, len(given), share, len(masks), len(labels), metric is None, callback is None)
                )
            )
        )
        > 1
    ):
        raise ValueError("every process must call boost with the same options")
    if outputs == 1 and not earlier:
        check_class_codes(loss, given[0].y, cluster)
    counts = [count for theirs in cluster.exchange(needed) for count in theirs if count]
    outputs = agree_outputs(loss, outputs, counts, earlier.outputs if earlier else None)
    data = agree(given, earlier.schema if earlier else None, cluster)
    del given  # a frame's converted columns take as much memory as the matrix
    check_sizes(options, data, outputs)
    criterion, data = read_criterion(loss, kinship.with_groups(data, labels), outputs)
    if loss.by_group:
        kinship.check_whole_groups(data)
    with cluster.failing_together():
        if loss.by_group:
            check_padding(criterion, jax.tree.map(data.parts[0].take, data.parts[0].y), data.parts[0].units)
        wishes = Wishes(
            earlier,
            None if earlier else _read_guess(start, outputs),
            shared_outputs(shared, outputs),
            share,
            masks,
            Watch(metric, callback),
        )
        shape = read_shape(monotone, interactions, data.schema, outputs)
        if earlier and shape.is_monotone:
            _check_monotone(earlier, shape.signs, on_host(data.parts[0].values[:_LINES], dense=True))
    # Histograms need int64 in either float mode. The user's own arrays and loss stay outside this scope.
    with jax.enable_x64(True):
        return fit(Setup(criterion, data, options, shape, np.eye(outputs), 0), wishes)


def _read_data(data: tuple, validation: Any) -> tuple[list[Given], list, float | None, Masks]:
    """The training rows and any given for validation; their groups; the share of rows to hold out; and any splits."""
    labels: list[tuple[np.ndarray, list[str]]] = []
    given, share, masks = [], None, []

    def read(prefix: str, X: object, y: object, weights: object = None, groups: object = None) -> None:
        given.append(read_given(X, y, weights, prefix))
        check_same_order(
            {f"{prefix}X": X, f"{prefix}y": y, f"{prefix}weights": weights, f"{prefix}groups": groups}
        )
        if groups is not None:
            if len(labels) < len(given) - 1:
                raise ValueError("the validation rows have groups, but the training rows have none")
            labels.append(read_groups(groups, len(given[-1].weight), f"{prefix}groups"))

    read("", *data)
    X, groups, rows = data[0], data[3], len(given[0].weight)
    if hasattr(validation, "get_n_splits"):
        # A splitter takes only the number of rows from X, and that from y unless it stratifies.
        target = None if isinstance(given[0].y, dict) else given[0].y
        validation = iter(validation.split(X if hasattr(X, "shape") else np.zeros(rows), target, groups))
    if is_index_list(validation):
        masks = read_index_list(validation, rows)
    elif isinstance(validation, tuple | list) and len(validation) in (2, 3, 4):
        read("validation ", *validation)
    elif isinstance(validation, float):
        share = check_number("validation", validation, above=0, below=1)
    elif validation is not None:
        raise ValueError(
            "validation must be (X, y), (X, y, weights), (X, y, weights, groups), a share of the rows below 1.0, "
            "a scikit-learn splitter, or a list of (train, held_out) indices"
        )
    return given, labels, share, masks


def _check_needs(loss: Loss, given: list[Given], labelled: int, cluster: Cluster) -> None:
    """Of the fit's loss, or of a metric. So many of the tables have groups."""
    for each in given if loss.check else ():
        loss.check(loss.observed(each.y))  # type: ignore[misc]
    if loss.by_group and labelled < len(given):
        raise ValueError(NEEDS_GROUPS + ". Pass validation=(X, y, None, groups)" * (labelled > 0))
    if loss.couples_all and any((each.weight != 1).any() for each in given):
        raise _no_terms("weights")
    if loss.couples_all and len(cluster.devices) > 1:
        raise _no_terms("several devices")


def _read_guess(start: object, outputs: int) -> np.ndarray | None:
    if start is None:
        return None
    guess = np.asarray(start)
    if guess.dtype.kind not in "iuf" or guess.shape not in ((), (outputs,)) or not np.isfinite(guess).all():
        raise TypeError(
            f"start must be a forest to continue, or a finite number for each of the {outputs} outputs, not "
            f"{start!r}; put an offset for each row in y"
        )
    return np.full(outputs, guess, float)


def _check_link(earlier: Forest | None, loss: Loss) -> None:
    # Sorting quantiles does not change what their scores mean.
    links = [
        each and ("identity" if each.startswith("sorted") else each)
        for each in (earlier and earlier.link, loss.link)
    ]
    if all(links) and links[0] != links[1]:
        raise ValueError(f"the start forest has the {links[0]} link, and this loss the {links[1]} link")


def _check_monotone(start: Forest, signs: np.ndarray, rows: np.ndarray) -> None:
    """New trees cannot undo an earlier forest's breach, so look for one along some rows."""
    if not np.array_equal(start.mixing, np.eye(start.outputs)):
        raise ValueError("monotone cannot continue a forest whose outputs were decorrelated; start afresh")
    used, places = np.unique(np.asarray(start.binning.feature), return_inverse=True)
    narrow = dataclasses.replace(start, binning=start.binning._replace(feature=places))
    for place in np.flatnonzero(signs.any(0)[used]):
        edges, feature = np.asarray(start.binning.edges)[places == place], used[place]
        grid = np.unique(np.append(edges[~np.isnan(edges)], -np.inf))
        if count := len(start.schema.features[feature].categories):
            grid = np.arange(count)
        lines = rows[:, used].astype(float).repeat(len(grid), axis=0)
        lines[:, place] = np.tile(grid, len(rows))
        sums = narrow.sums(lines).reshape(start.outputs, len(rows), len(grid))
        if (signs[:, feature, None, None] * np.diff(sums) < -1e-12 * np.abs(sums).max(initial=0)).any():
            raise ValueError(f"the start forest is not monotone in {start.feature_names[feature]!r}")


def _refuse_for_coupled(loss: Loss, options: Options, shared: object) -> None:
    if loss.couples_all and options.subsample not in (None, 1):
        raise _no_terms("subsample")
    if loss.couples_rows and shared is not None:
        raise _no_terms("shared")


def _no_terms(option: str) -> ValueError:
    return ValueError(f"{option} cannot work with a loss that couples rows: it has no term for each")
