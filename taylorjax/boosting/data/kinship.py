"""Which rows are not independent: those of one group, copies of a row, and rows that are tallies of many."""

import math
from typing import Any

import jax
import numpy as np

from taylorjax.boosting.data.dataset import Dataset, Part
from taylorjax.inputs.cluster import Cluster
from taylorjax.inputs.groups import numbered_alike
from taylorjax.inputs.tables.table import is_sparse, on_host

# Rows with equal features are copies if their targets differ at most this share as often as any two rows' do.
_COPIED = 0.1
# A row that makes up this share of all repeated rows is a common case, such as a code for missing, and no copy.
_COMMON = 0.1
# A row that comes only twice is never that, however few the repeated rows are.
_PAIR = 2
# A simple majority: of a tally's rows, whose outcomes recur, and of the witnesses that a table holds.
_MOST = 0.5
# A forest remembers so many of its rows, which is enough to tell whether a later table holds most of them.
WITNESSES = 64
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, the usual multiplier of a hash
_BLOCK_CELLS = 1 << 15  # so many are hashed at a time, within the cache


def with_groups(data: Dataset, labels: list[tuple[np.ndarray, list[str]]]) -> Dataset:
    """`labels` are from `read_groups`, for the leading parts."""
    parts = [
        _with_keys(part, part.take(numbered_alike(*each, data.cluster)[0]), data.cluster)
        for part, each in zip(data.parts, labels, strict=False)
    ]
    return data._replace(parts=[*parts, *data.parts[len(parts) :]])


def check_whole_groups(data: Dataset) -> None:
    """A loss by group needs all of a group's rows in one process, and at one weight."""
    for part in data.parts:
        keys, first, places = np.unique(part.units, return_index=True, return_inverse=True)
        (keys,), weight = data.cluster.gather(keys), part.take(part.weight)
        if len(np.unique(keys)) < len(keys):
            raise ValueError(
                "a group has rows in several processes; for a loss by group, give each group to one"
            )
        with data.cluster.failing_together():
            for row in part.rows[weight != weight[first][places]][:1]:
                raise ValueError(
                    f"row {row} has another weight than its group; a loss by group weighs whole groups"
                )


def with_kinship(data: Dataset, features: np.ndarray, targets: np.ndarray) -> Dataset:
    """The data with its copies kept together, or marked as tallies. The arrays are `fingerprints`."""
    train = data.parts[0]
    if train.keys is not None:
        return data
    x, y, weight = data.cluster.gather(features, targets, train.take(train.weight))
    order = np.argsort(x, kind="stable")
    x, y, weight = x[order], y[order], weight[order]
    if not (repeats := x[1:] == x[:-1]).any():
        return data
    shares = np.unique(y, return_counts=True)[1] / len(y)
    differing = (y[1:] != y[:-1])[repeats].mean()
    if _cells_generalise(data, len(x) - repeats.sum(), len(x)) and differing <= _COPIED * (
        1 - shares @ shares
    ):
        cells, sizes = np.unique(x, return_counts=True)
        common = np.isin(features, cells[sizes > max(_PAIR, _COMMON * sizes[sizes > 1].sum())])
        train = _with_keys(train, np.where(common, train.ids.astype(np.uint64), features), data.cluster)
        return data._replace(parts=[train, *data.parts[1:]])
    # Tallies list each outcome of a cell once, with how often it came.
    in_cells = np.append(repeats, False) | np.append(False, repeats)
    outcomes_recur = len(shares) <= _MOST * len(y) and weight[in_cells].sum() >= _MOST * weight.sum()
    counts = (weight == np.round(weight)).all() and weight.max() > 1
    if counts and outcomes_recur and len(np.unique(x + _ODD * y)) == len(x):
        return data._replace(tallied=True, counted=int(weight.sum()))
    return data


def _cells_generalise(data: Dataset, cells: int, rows: int) -> bool:
    """Whether rows with equal features can be held out together, and still be predicted from the other rows.

    Not so if a cell has more rows than there are cells, or if no two cells have anything in common, as with the
    levels of a lone category. Those cells are what the trees are there to learn.
    """
    features = data.schema.features
    return cells > rows / cells and (len(features) > 1 or features[0].kind != "category")


def fingerprints(part: Part) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each row's features, and one of its target."""
    y = np.hstack(
        [column.reshape(len(column), math.prod(column.shape[1:])) for column in jax.tree.leaves(part.y)]
    )
    return part.take(_hashed(part.values)), part.take(_hashed(y))


def witnesses(data: Dataset) -> np.ndarray:
    """The features' hashes of some evenly spaced training rows."""
    train = data.parts[0]
    (ids,) = data.cluster.gather(train.ids)
    wanted = ids[np.arange(WITNESSES) * len(ids) // WITNESSES]
    mine = wanted[(wanted >= train.first_id) & (wanted < train.first_id + len(train.weight))] - train.first_id
    (found,) = data.cluster.gather(_hashed(train.values[mine]))
    return _short(found)


def holds_learnt_rows(remembered: np.ndarray, data: Dataset, features: np.ndarray) -> bool:
    """Whether most of an earlier forest's `witnesses` are among the training rows, whose hashes are `features`."""

    def are_among(hashes: np.ndarray) -> bool:
        return bool(np.mean(data.cluster.total(1 * np.isin(remembered, _short(hashes))) > 0) > _MOST)

    return are_among(features) or (not data.schema.absent and are_among(_chained(data.parts[0])))


def _short(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(32)).astype(np.uint32)  # JAX keeps this type in either float mode


def _hashed(values: Any) -> np.ndarray:
    """Each row's sum of a hash of every cell, to which zeros add nothing, so that sparse and dense rows agree."""
    rows, width = values.shape
    salts = _mixed(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    if is_sparse(values):
        running = np.cumsum(_mixed(_mixed(_bits(values.data)) * salts[values.indices]))
        return np.diff(np.append(np.uint64(0), running)[values.indptr])
    values, step, hashes = on_host(values), max(1, _BLOCK_CELLS // width), np.empty(rows, np.uint64)
    for first in range(0, rows, step):
        hashes[first : first + step] = _mixed(_mixed(_bits(values[first : first + step])) * salts).sum(1)
    return hashes


def _chained(part: Part) -> np.ndarray:
    """The other hash that the witnesses of a saved forest may have. It has to visit every cell."""
    state = np.zeros(len(part.rows), np.uint64)
    for column in on_host(part.values).T:
        state = _mixed((state + _bits(part.take(column))) * _ODD)
    return state


def _bits(cells: np.ndarray) -> np.ndarray:
    cells = cells.astype(float) + 0.0  # adding zero makes −0 into 0, and NaN comes in two signs
    return np.where(np.isnan(cells), np.nan, cells).view(np.uint64)


def _mixed(bits: np.ndarray) -> np.ndarray:
    return (bits ^ (bits >> np.uint64(32))) * _ODD


def _with_keys(part: Part, kinds: np.ndarray, cluster: Cluster) -> Part:
    """Rows of one kind share a key. Keys count up as they first appear, however the processes divide them."""
    known, first = np.unique(cluster.gather(kinds)[0], return_index=True)
    keys = np.zeros(len(part.weight), np.int64)
    keys[part.rows] = np.argsort(np.argsort(first))[np.searchsorted(known, kinds)]
    return part._replace(keys=keys)
