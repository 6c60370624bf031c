"""Choosing the bins of each feature, and binning the rows of a fit."""

import itertools
from typing import NamedTuple

import numpy as np

from taylorjax.boosting import kernels
from taylorjax.boosting.data.dataset import Dataset, Part
from taylorjax.boosting.tree.formulas import scramble
from taylorjax.boosting.tree.layout import MISSING, Binning, Columns
from taylorjax.inputs.cluster import Cluster

MAX_EDGES = MISSING - 1
# Edges are quantiles of about this many rows, chosen by row number so that any split among hosts agrees.
EDGE_ROWS = 100_000
# A feature's categories are sorted afresh in every node if they are this few, or this well observed.
FEW_CATEGORIES = 16
ROWS_PER_CATEGORY = 200
# So many of the gaps that are wider than the middle nine tenths of the values get an edge, however rare the far side.
_WIDE_GAPS, _OUTER = 8, 0.05
_FARTHEST = float(np.finfo(np.float32).max) / 2  # an edge beside an infinity stays within float32


class BinnedColumn(NamedTuple):
    feature: int
    edges: np.ndarray
    lookup: np.ndarray
    unordered: bool
    has_missing: bool

    @property
    def bin_count(self) -> int:
        return int((self.lookup < MISSING).sum()) if self.unordered else len(self.edges) + 1


def choose_bins(data: Dataset) -> tuple[list[BinnedColumn], list[int]]:
    """The binned columns for these rows, and the features with too many categories to have one yet."""
    train, schema, cluster = data.parts[0], data.schema, data.cluster
    numeric = [
        index for index, f in enumerate(schema.features) if f.ordered or f.kind not in ("category", "empty")
    ]
    columns = _numeric_columns(train, numeric, cluster) if numeric else []
    for place, column in enumerate(columns):  # ordered categories are cut as their codes are
        codes = np.arange(len(schema.features[column.feature].categories))
        columns[place] = column._replace(
            lookup=np.searchsorted(column.edges, codes, "right").astype(np.uint8)
        )
    crowded = []
    for index, feature in enumerate(schema.features):
        if feature.kind != "category" or feature.ordered:
            continue
        codes = category_codes(train.values[train.rows, index], len(feature.categories))
        totals = cluster.total(np.bincount(codes, evidence(data), len(feature.categories) + 1))
        present = totals[:-1] > 0
        count = int(present.sum())
        if count > MISSING or (count > FEW_CATEGORIES and totals.sum() < ROWS_PER_CATEGORY * count):
            crowded.append(index)
        elif count + (totals[-1] > 0) > 1:
            lookup = np.where(present, np.cumsum(present) - 1, MISSING).astype(np.uint8)
            columns.append(BinnedColumn(index, np.empty(0), lookup, True, bool(totals[-1] > 0)))
    return sorted(columns, key=lambda column: column.feature), crowded


def evidence(data: Dataset) -> np.ndarray:
    """The training rows' weights, in rows' worth of evidence."""
    weight = data.parts[0].take(data.parts[0].weight)
    if data.weights_count:
        return weight
    total, squares = data.cluster.total(np.array([weight.sum(), weight @ weight]))
    return weight * (total / squares)  # they add up to Kish's effective number of rows


def category_codes(values: np.ndarray, count: int) -> np.ndarray:
    """Codes as integers, with `count` for missing."""
    return np.fmin(values, count).astype(np.intp)


def quantile_edges(sample: np.ndarray, weight: np.ndarray | None, low: float, high: float) -> np.ndarray:
    """Edges between distinct values that give bins of about equal weight. `low` and `high` are the extremes."""
    if weight is None:
        ordered = np.sort(sample)
        running = np.arange(1.0, len(sample) + 1)
    else:
        order = np.argsort(sample)
        ordered, running = sample[order], np.cumsum(weight[order])
    ordered = ordered[: np.searchsorted(ordered, np.nan)]
    last = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], len(ordered) > 0))
    distinct, running = ordered[last].astype(float), running[last]
    if len(distinct) <= MAX_EDGES + 1:
        # The sample may have missed a rare value, such as the 1 of a flag.
        extended = np.unique(np.append(distinct, [low, high] if low <= high else []))
        distinct = extended if len(extended) <= MAX_EDGES + 1 else distinct
        return _edges_between(distinct[:-1], distinct[1:], exact=True)
    mass, (below_gaps, above_gaps) = np.diff(running, prepend=0.0), _wide_gaps(distinct, low, high)
    # A value with more than a bin's weight still fills only one bin, which leaves more for the rest.
    for _ in range(8):
        if mass.max() <= (cap := running[-1] / (MAX_EDGES + 1)) * 1.05:
            break
        mass = np.minimum(mass, cap)
        running = np.cumsum(mass)
    count = MAX_EDGES - len(above_gaps)
    targets = running[-1] * (np.arange(1, count + 1) / (count + 1) - 1e-9)
    above = np.searchsorted(running - mass / 2, targets).clip(1, len(distinct) - 1)
    upper, first = np.unique(np.append(distinct[above], above_gaps), return_index=True)
    return _edges_between(np.append(distinct[above - 1], below_gaps)[first], upper, exact=False)


def _wide_gaps(distinct: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """The values below and above each gap that sets a few rows far from the rest, as a code for missing does."""
    outer = int(_OUTER * len(distinct))
    # Such a gap can lie only among the outer values, or between them and extremes that the sample missed.
    values = np.concatenate([[min(low, distinct[0])], distinct[: outer + 1], distinct[-outer - 1 :]])
    values = np.append(values, max(high, distinct[-1]))
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = np.diff(values)
    wide = np.flatnonzero(gaps > gaps[outer + 1])
    wide = wide[np.argsort(-gaps[wide], kind="stable")[:_WIDE_GAPS]]
    return values[wide], values[wide + 1]


def stack(columns: list[BinnedColumn]) -> tuple[Binning, Columns]:
    edges = np.full((len(columns), MAX_EDGES + 1), np.nan)
    for row, column in zip(edges, columns, strict=True):
        row[: len(column.edges)] = column.edges
    binning = Binning(
        feature=np.array([column.feature for column in columns], np.int64),
        edges=edges,
        offsets=np.cumsum([0, *(len(column.lookup) for column in columns)]),
        lookup=np.concatenate([np.empty(0, np.uint8), *(column.lookup for column in columns)]),
    )
    return binning, Columns(
        bin_count=np.array([column.bin_count for column in columns], np.int64),
        unordered=np.array([column.unordered for column in columns], bool),
        has_missing=np.array([column.has_missing for column in columns], bool),
    )


def unstack(binning: Binning) -> list[BinnedColumn]:
    """The columns of a finished forest, which no longer needs to know how they were searched."""
    return [
        BinnedColumn(int(feature), edges[~np.isnan(edges)], binning.lookup[start:stop], False, False)
        for feature, edges, start, stop in zip(
            *binning[:2], binning.offsets[:-1], binning.offsets[1:], strict=True
        )
    ]


def in_edge_sample(ids: np.ndarray, cluster: Cluster) -> np.ndarray:
    """Positions in the sorted `ids` of a sample that takes one random row from each run of rows."""
    stride = -(-cluster.total(len(ids)) // EDGE_ROWS)
    if stride == 1 or not len(ids):
        return np.arange(len(ids))
    runs = np.arange(ids[0] // stride, ids[-1] // stride + 1)
    wanted = runs * stride + scramble(runs, 1) % stride
    places = np.searchsorted(ids, wanted).clip(max=len(ids) - 1)
    return places[ids[places] == wanted]


def _numeric_columns(train: Part, features: list[int], cluster: Cluster) -> list[BinnedColumn]:
    values, rows, chosen = train.values, train.rows, in_edge_sample(train.ids, cluster)
    mine = np.asarray(values if len(chosen) == len(values) else values[rows[chosen]])
    extremes = kernels.for_tables(values).extremes(values, rows)
    sample, weight = cluster.gather(mine, train.weight[rows[chosen]])
    lows, highs, gaps = zip(*cluster.exchange(extremes), strict=True)
    uneven = None if np.all(weight == weight[:1]) else weight
    low, high, has_missing = np.min(lows, axis=0), np.max(highs, axis=0), np.any(gaps, axis=0)

    def edges_of(start: int, stop: int) -> list[np.ndarray]:
        return [quantile_edges(sample[:, i], uneven, low[i], high[i]) for i in features[start:stop]]

    cost = 10 * len(sample) * (len(sample) > 30_000)  # threads gain nothing on short sorts
    found = itertools.chain(*kernels.in_threads(edges_of, len(features), cost))
    return [
        BinnedColumn(index, edges, np.empty(0, np.uint8), False, bool(has_missing[index]))
        for index, edges in zip(features, found, strict=True)
        if len(edges) or (has_missing[index] and low[index] <= high[index])
    ]


def _edges_between(below: np.ndarray, above: np.ndarray, exact: bool) -> np.ndarray:
    """An edge above each `below` and at most `above`, near the midpoint.

    Wherever it is harmless, the edge is the least float64 that rounds to some float32. A program that rounds
    its input to float32, such as XGBoost, then puts every value in the same bin.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        middle = np.nan_to_num(below) / 2 + np.nan_to_num(above) / 2
        middle = np.where(np.isinf(below) | np.isinf(above), middle.clip(-_FARTHEST, _FARTHEST), middle)
        edges = middle = np.where((below < middle) & (middle <= above), middle, above)
        nearest, upper = _rounding_boundary(np.stack([middle, above]))
        if not exact and len(edges) > 1:
            gaps = np.diff(middle)
            room = np.minimum(np.append(gaps[0], gaps), np.append(gaps, gaps[-1]))
            edges = np.where(np.abs(nearest - middle) < 0.01 * room, nearest, edges)
        for candidate in (upper, nearest):
            between = (below < candidate) & (candidate <= above) & np.isfinite(candidate)
            edges = np.where(between, candidate, edges)
    return edges


def _rounding_boundary(x: np.ndarray) -> np.ndarray:
    rounded = x.astype(np.float32)
    halfway = (rounded.astype(float) + np.nextafter(rounded, np.float32(-np.inf))) / 2
    return np.where(halfway.astype(np.float32) == rounded, halfway, np.nextafter(halfway, np.inf))
