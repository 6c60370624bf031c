"""`boost`: read the arguments, choose the number of rounds, train, and assemble the forest."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from taylorjax.boosting.data.cluster import Cluster, choose_cluster
from taylorjax.boosting.data.dataset import Dataset, Given, Part, agree, read_given
from taylorjax.boosting.data.folds import FOLDS, folds, random_split
from taylorjax.boosting.model.assembly import assemble
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.options import MAX_OUTPUTS, Options, check_sizes, monotone_signs
from taylorjax.boosting.train.criterion import Criterion, agree_outputs, read_criterion
from taylorjax.boosting.train.preparation import begin
from taylorjax.boosting.train.selection import choose_schedule, fixed_schedule, follow, held_out_curve
from taylorjax.boosting.train.trainer import Trainer
from taylorjax.inputs.options import check_count, check_number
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
    cluster = choose_cluster(devices)
    with cluster.failing_together():
        if any(map(is_tracer, (X, y, weights, *vars(options).values()))):
            raise TypeError("boost cannot run under jit, vmap or tj.sweep; use a Python loop or GridSearchCV")
        loss, options = as_loss(loss), options.checked()
        outputs = check_count("outputs", outputs, 1, MAX_OUTPUTS)
        _check_start(start, loss)
        given, share = _read_data(loss, (X, y, weights), validation)
        if loss.couples_rows:
            _refuse_for_coupled(options, [each.weight for each in given], cluster)
        needed = [loss.outputs(each.y) if callable(loss.outputs) else loss.outputs for each in given]
    if len(set(cluster.exchange((options, len(given))))) > 1:
        raise ValueError("every process must call boost with the same options")
    counts = [count for theirs in cluster.exchange(needed) for count in theirs if count]
    outputs = agree_outputs(loss, outputs, counts, start.outputs if start else None)
    data = agree(given, start.schema if start else None, cluster)
    del given  # a frame's converted columns take as much memory as the matrix
    check_sizes(options, data.rows, len(data.schema.features), outputs)
    options = options.with_defaults(data.counted, len(data.schema.features), loss.couples_rows)
    criterion, data = read_criterion(loss, data, outputs)
    with cluster.failing_together():
        signs = monotone_signs(monotone, data.schema, outputs)
        if start and signs.any():
            _check_monotone(start, signs, np.asarray(data.parts[0].values[:64]))
    if share:
        data = data._replace(parts=random_split(data, share, options.seed))
    # Histograms need int64 in either float mode. The user's own arrays and loss stay outside this scope.
    with jax.enable_x64(True):
        return _train(criterion, data, options, signs, start)


def _train(
    criterion: Criterion, data: Dataset, options: Options, signs: np.ndarray, earlier: Forest | None
) -> Forest:
    def begin_on(parts: list[Part]) -> Trainer:
        return begin(criterion, data._replace(parts=parts), options, signs, earlier)

    outputs, holds_out = criterion.outputs, len(data.parts) > 1
    if options.rounds is not None:
        follow(run := begin_on(data.parts), schedule := fixed_schedule(options.rounds, outputs))
    elif holds_out:
        schedule = choose_schedule([run := begin_on(data.parts)], options, outputs)
    else:
        most = 1 if criterion.loss.couples_rows else FOLDS  # such a loss compiles anew for each fold
        schedule = choose_schedule(list(map(begin_on, folds(data, options.seed, most))), options, outputs)
        follow(run := begin_on(data.parts), schedule)
    history = {"train": np.array(run.curves.losses[: schedule.rounds + 1])[:, 0] / run.curves.weights[0]}
    if (held_out := held_out_curve([run]) if holds_out else schedule.held_out) is not None:
        history["validation"] = held_out
    return assemble(run.draft, history, earlier, data.schema, criterion.loss.link)


def _read_data(loss: Loss, data: tuple, validation: Any) -> tuple[list[Given], float | None]:
    """The training rows and any given for validation, or the share of rows to hold out."""
    given, share = [read_given(*data)], None
    if isinstance(validation, tuple | list) and len(validation) in (2, 3):
        X, y, weights = [*validation, None][:3]
        given.append(read_given(X, y, weights, "validation "))
    elif isinstance(validation, float):
        share = check_number("validation", validation, above=0, below=1)
    elif validation is not None:
        raise ValueError("validation must be (X, y), (X, y, weights), or a share of the rows below 1.0")
    for each in given:
        if loss.check:
            loss.check(each.y)
    return given, share


def _check_start(start: object, loss: Loss) -> None:
    if not (start is None or isinstance(start, Forest)):
        raise TypeError(f"start must be a forest to continue, not {start!r}; put an offset in y instead")
    if start and start.link and loss.link and start.link != loss.link:
        raise ValueError(f"the start forest has the {start.link} link, and this loss the {loss.link} link")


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


def _refuse_for_coupled(options: Options, weights: list[np.ndarray], cluster: Cluster) -> None:
    for name, used in [
        ("weights", any((weight != 1).any() for weight in weights)),
        ("subsample", options.subsample not in (None, 1)),
        ("several devices", len(cluster.devices) > 1),
    ]:
        if used:
            raise ValueError(f"{name} cannot work with a loss that couples rows: it has no term for each")
