"""`boost`: read and check the arguments, and hand them to the fit."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from taylorjax.boosting.data import kinship
from taylorjax.boosting.data.dataset import Given, agree, read_given
from taylorjax.boosting.data.folds import is_index_list, read_index_list
from taylorjax.boosting.fitting import Wishes, fit
from taylorjax.boosting.judge.splits import Masks
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.options import MAX_OUTPUTS, Options, check_sizes, monotone_signs, shared_outputs
from taylorjax.boosting.train.criterion import agree_outputs, read_criterion
from taylorjax.boosting.train.surface import Setup
from taylorjax.inputs.cluster import Cluster, choose_cluster
from taylorjax.inputs.groups import read_groups
from taylorjax.inputs.options import check_count, check_number
from taylorjax.inputs.tables.row_order import check_same_order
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
) -> Forest:
    """Fit a sum of trees F(x) that minimises the sum of `loss(y_i, F(x_i))`, by Newton boosting.

    Each round fits a tree to z = −g/h with weights h/2, where g and h come from autodiff, and checks its
    leaves against the real loss.

    Args:
        loss: `loss(y, F)` for one observation, written in JAX, or one of `tj.losses`.
        X: an array, a data frame (pandas, polars, Arrow) or a dict of columns. NaN means missing.
        y: an array, or a dict or frame whose columns the loss reads as `y["name"]`.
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
        validation: `(X, y)`, `(X, y, weights)`, or a share of the rows to leave out of training. Or a
            scikit-learn splitter or a list of `(train, held_out)` indices, after which all the rows are fitted.
        order: 2 for Newton boosting, 1 for gradient boosting.
        start: a forest to continue, or a first guess at the best constant score.
        seed: of the sampling and the folds.
        devices: JAX devices, or how many, to share the rows among.
        groups: a label for each row. Rows with one label stay together in folds and samples.
        max_rounds: the most rounds that may be chosen.
        shared: the outputs that are one number for all the rows, such as a dispersion.

    Options left at None depend on `rounds`. With a number, the rate is 0.1, a leaf may hold one row and nothing
    is sampled. Otherwise the rate is smaller, and rows and columns are sampled.
    """
    options = Options(
        rounds, max_rounds, learning_rate, max_depth, l2, min_leaf, subsample, colsample, order, seed
    )
    cluster, earlier = choose_cluster(devices), start if isinstance(start, Forest) else None
    with cluster.failing_together():
        if any(map(is_tracer, (X, y, weights, *vars(options).values()))):
            raise TypeError("boost cannot run under jit, vmap or tj.sweep; use a Python loop or GridSearchCV")
        loss, options = as_loss(loss), options.checked()
        outputs = check_count("outputs", outputs, 1, MAX_OUTPUTS)
        _check_link(earlier, loss)
        given, share, masks = _read_data(loss, (X, y, weights), validation, groups)
        labels = None if groups is None else read_groups(groups, len(given[0].weight))
        if loss.couples_rows:
            _refuse_for_coupled(options, [each.weight for each in given], shared, cluster)
        needed = [loss.outputs(each.y) if callable(loss.outputs) else loss.outputs for each in given]
    if len(set(cluster.exchange((options, len(given), share, len(masks), labels is None)))) > 1:
        raise ValueError("every process must call boost with the same options")
    counts = [count for theirs in cluster.exchange(needed) for count in theirs if count]
    outputs = agree_outputs(loss, outputs, counts, earlier.outputs if earlier else None)
    data = agree(given, earlier.schema if earlier else None, cluster)
    del given  # a frame's converted columns take as much memory as the matrix
    check_sizes(options, data.rows, len(data.schema.features), outputs)
    criterion, data = read_criterion(loss, data, outputs)
    with cluster.failing_together():
        wishes = Wishes(
            earlier,
            None if earlier else _read_guess(start, outputs),
            shared_outputs(shared, outputs),
            share,
            masks,
        )
        signs = monotone_signs(monotone, data.schema, outputs)
        if earlier and signs.any():
            _check_monotone(earlier, signs, np.asarray(data.parts[0].values[:64]))
    if labels:
        data = kinship.with_groups(data, *labels)
    # Histograms need int64 in either float mode. The user's own arrays and loss stay outside this scope.
    with jax.enable_x64(True):
        return fit(Setup(criterion, data, options, signs, np.eye(outputs), 0), wishes)


def _read_data(
    loss: Loss, data: tuple, validation: Any, groups: Any
) -> tuple[list[Given], float | None, Masks]:
    """The training rows and any given for validation; the share of rows to hold out; and any splits."""
    given, share, masks = [read_given(*data)], None, []
    (X, y, weights), rows = data, len(given[0].weight)
    check_same_order({"X": X, "y": y, "weights": weights, "groups": groups})
    if hasattr(validation, "get_n_splits"):
        # A splitter takes only the number of rows from X, and that from y unless it stratifies.
        target = None if isinstance(given[0].y, dict) else given[0].y
        validation = iter(validation.split(X if hasattr(X, "shape") else np.zeros(rows), target, groups))
    if is_index_list(validation):
        masks = read_index_list(validation, rows)
    elif isinstance(validation, tuple | list) and len(validation) in (2, 3):
        X, y, weights = [*validation, None][:3]
        given.append(read_given(X, y, weights, "validation "))
    elif isinstance(validation, float):
        share = check_number("validation", validation, above=0, below=1)
    elif validation is not None:
        raise ValueError(
            "validation must be (X, y), (X, y, weights), a share of the rows below 1.0, a scikit-learn splitter, "
            "or a list of (train, held_out) indices"
        )
    for each in given:
        if loss.check:
            loss.check(each.y)
    return given, share, masks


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
    for feature in np.flatnonzero(signs.any(0)):
        edges = np.asarray(start.binning.edges)[np.asarray(start.binning.feature) == feature]
        grid = np.unique(np.append(edges[~np.isnan(edges)], -np.inf))
        if count := len(start.schema.features[feature].categories):
            grid = np.arange(count)
        lines = rows.astype(float).repeat(len(grid), axis=0)
        lines[:, feature] = np.tile(grid, len(rows))
        sums = start.sums(lines).reshape(start.outputs, len(rows), len(grid))
        if (signs[:, feature, None, None] * np.diff(sums) < -1e-12 * np.abs(sums).max(initial=0)).any():
            raise ValueError(f"the start forest is not monotone in {start.feature_names[feature]!r}")


def _refuse_for_coupled(
    options: Options, weights: list[np.ndarray], shared: object, cluster: Cluster
) -> None:
    for name, used in [
        ("weights", any((weight != 1).any() for weight in weights)),
        ("subsample", options.subsample not in (None, 1)),
        ("shared", shared is not None),
        ("several devices", len(cluster.devices) > 1),
    ]:
        if used:
            raise ValueError(f"{name} cannot work with a loss that couples rows: it has no term for each")
