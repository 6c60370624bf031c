"""Reading the data that `boost` is given, and checking its arguments against one another."""

import dataclasses
from typing import Any

import numpy as np

from taylorjax.boosting.data.dataset import Given, read_given
from taylorjax.boosting.data.folds import is_index_list, read_index_list
from taylorjax.boosting.judge.splits import Masks
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.options import Options
from taylorjax.boosting.train.criterion import (
    needed_outputs,
)
from taylorjax.boosting.train.grouping import NEEDS_GROUPS
from taylorjax.inputs.cluster import Cluster
from taylorjax.inputs.groups import read_groups
from taylorjax.inputs.options import check_number
from taylorjax.inputs.tables.row_order import check_same_order
from taylorjax.inputs.tables.table import on_host
from taylorjax.losses.loss import Loss
from taylorjax.losses.observations import count_classes

# A forest that is continued is checked for monotonicity along so many rows.
_LINES = 64


def read_data(loss: Loss, data: tuple, validation: Any) -> tuple[list[Given], list, float | None, Masks]:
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
        target = None if isinstance(y := loss.observed(given[0].y), dict) else y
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


def check_needs(loss: Loss, given: list[Given], labelled: int, cluster: Cluster) -> None:
    """Of the fit's loss, or of a metric. So many of the tables have groups."""
    for each in given if loss.check else ():
        loss.check(loss.observed(each.y))  # type: ignore[misc]
    if loss.by_group and labelled < len(given):
        raise ValueError(NEEDS_GROUPS + ". Pass validation=(X, y, None, groups)" * (labelled > 0))
    if loss.couples_all and any((each.weight != 1).any() for each in given):
        raise _no_terms("weights")
    if loss.couples_all and len(cluster.devices) > 1:
        raise _no_terms("several devices")


def check_metric(metric: Loss, y: object, outputs: int) -> None:
    # Scores would broadcast against y without a word. Classes may be absent from y.
    needed = needed_outputs(metric, y) or outputs
    if needed > outputs or (needed < outputs and metric.outputs is not count_classes):
        raise ValueError(
            f"the metric takes {needed} output(s), but the forest has {outputs}; write it as a function"
        )


def read_guess(start: object, outputs: int) -> np.ndarray | None:
    if start is None:
        return None
    guess = np.asarray(start)
    if guess.dtype.kind not in "iuf" or guess.shape not in ((), (outputs,)) or not np.isfinite(guess).all():
        raise TypeError(
            f"start must be a forest to continue, or a finite number for each of the {outputs} outputs, not "
            f"{start!r}; put an offset for each row in y"
        )
    return np.full(outputs, guess, float)


def check_link(earlier: Forest | None, loss: Loss) -> None:
    # Sorting quantiles does not change what their scores mean.
    links = [
        each and ("identity" if each.startswith("sorted") else each)
        for each in (earlier and earlier.link, loss.link)
    ]
    if all(links) and links[0] != links[1]:
        raise ValueError(f"the start forest has the {links[0]} link, and this loss the {links[1]} link")


def check_monotone(start: Forest, signs: np.ndarray, values: np.ndarray) -> None:
    """New trees cannot undo an earlier forest's breach, so look for one along some rows."""
    if not np.array_equal(start.mixing, np.eye(start.outputs)):
        raise ValueError("monotone cannot continue a forest whose outputs were decorrelated; start afresh")
    rows = on_host(values[:_LINES], dense=True)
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


def refuse_for_coupled(loss: Loss, options: Options, shared: object) -> None:
    if loss.couples_all and options.subsample not in (None, 1):
        raise _no_terms("subsample")
    if loss.couples_rows and shared is not None:
        raise _no_terms("shared")


def _no_terms(option: str) -> ValueError:
    return ValueError(f"{option} cannot work with a loss that couples rows: it has no term for each")
