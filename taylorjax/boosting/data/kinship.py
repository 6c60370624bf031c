"""Which rows are not independent: those of one group, copies of a row, and rows that are tallies of many."""

import jax
import numpy as np

from taylorjax.boosting.data.dataset import Dataset, Part
from taylorjax.inputs.cluster import Cluster
from taylorjax.inputs.groups import numbered_alike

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


def with_groups(data: Dataset, codes: np.ndarray, labels: list[str]) -> Dataset:
    return _with_keys(data, data.parts[0].take(numbered_alike(codes, labels, data.cluster)[0]))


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
        return _with_keys(data, np.where(common, train.ids.astype(np.uint64), features))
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
    return _hashed([part.values], part), _hashed(jax.tree.leaves(part.y), part)


def witnesses(data: Dataset) -> np.ndarray:
    """The features' hashes of some evenly spaced training rows."""
    train = data.parts[0]
    (ids,) = data.cluster.gather(train.ids)
    wanted = ids[np.arange(WITNESSES) * len(ids) // WITNESSES]
    mine = wanted[(wanted >= train.first_id) & (wanted < train.first_id + len(train.weight))] - train.first_id
    values = np.asarray(train.values[mine])
    (found,) = data.cluster.gather(_hashed([values], train._replace(rows=np.arange(len(values)))))
    return _short(found)


def holds_learnt_rows(remembered: np.ndarray, features: np.ndarray, cluster: Cluster) -> bool:
    """Whether most of an earlier forest's `witnesses` are among these rows."""
    found = cluster.total(1 * np.isin(remembered, _short(features)))
    return bool(np.mean(found > 0) > _MOST)


def _short(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(32)).astype(np.uint32)  # JAX keeps this type in either float mode


def _hashed(arrays: list, part: Part) -> np.ndarray:
    state = np.zeros(len(part.rows), np.uint64)
    for array in arrays:
        matrix = array.reshape(len(array), int(np.prod(array.shape[1:])))
        for index in range(matrix.shape[1]):
            # Adding zero makes −0 into 0, and NaN comes in two signs.
            cells = part.take(np.asarray(matrix[:, index])).astype(float) + 0.0
            state = (state + np.where(np.isnan(cells), np.nan, cells).view(np.uint64)) * _ODD
            state = (state ^ (state >> np.uint64(32))) * _ODD
    return state


def _with_keys(data: Dataset, kinds: np.ndarray) -> Dataset:
    """Training rows of one kind share a key. Keys count up as they first appear, however the processes divide them."""
    train = data.parts[0]
    known, first = np.unique(data.cluster.gather(kinds)[0], return_index=True)
    keys = np.zeros(len(train.weight), np.int64)
    keys[train.rows] = np.argsort(np.argsort(first))[np.searchsorted(known, kinds)]
    return data._replace(parts=[train._replace(keys=keys), *data.parts[1:]])
