"""Choosing the bins of each feature, and binning the rows of a fit."""

import itertools
from typing import NamedTuple

import numpy as np

from taylorjax.boosting import kernels
from taylorjax.boosting.data.dataset import Dataset, Part
from taylorjax.boosting.data.edges import MAX_EDGES, quantile_edges, sparse_edges
from taylorjax.boosting.tree.formulas import scramble
from taylorjax.boosting.tree.layout import MISSING, Binning, Columns
from taylorjax.inputs.cluster import Cluster
from taylorjax.inputs.tables.table import is_sparse

# Edges are quantiles of about this many rows, chosen by row number so that any split among hosts agrees.
EDGE_ROWS = 100_000
# A feature's categories are sorted afresh in every node if they are this few, or this well observed.
FEW_CATEGORIES = 16
ROWS_PER_CATEGORY = 200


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
        if count := len(schema.features[column.feature].categories):
            lookup = np.searchsorted(column.edges, np.arange(count), "right")
            columns[place] = column._replace(lookup=lookup.astype(np.uint8))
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


def stack(columns: list[BinnedColumn]) -> Binning:
    edges = np.full((len(columns), MAX_EDGES + 1), np.nan)
    for row, column in zip(edges, columns, strict=True):
        row[: len(column.edges)] = column.edges
    return Binning(
        feature=np.array([column.feature for column in columns], np.int64),
        edges=edges,
        offsets=np.cumsum([0, *(len(column.lookup) for column in columns)]),
        lookup=np.concatenate([np.empty(0, np.uint8), *(column.lookup for column in columns)]),
    )


def searched(columns: list[BinnedColumn]) -> Columns:
    return Columns(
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
    extremes = kernels.for_tables(values).extremes(values, rows)
    lows, highs, gaps = zip(*cluster.exchange(extremes), strict=True)
    low, high, has_missing = np.min(lows, axis=0), np.max(highs, axis=0), np.any(gaps, axis=0)
    mine = values if len(chosen) == values.shape[0] else values[rows[chosen]]
    (weight,) = cluster.gather(train.weight[rows[chosen]])
    if is_sparse(values):
        from scipy import sparse

        every = sparse_edges(sparse.vstack(cluster.exchange(mine)).tocsc(), weight, low, high)
        found = [every[index] for index in features]
    else:
        (sample,), uneven = cluster.gather(np.asarray(mine)), None if np.all(weight == weight[:1]) else weight

        def edges_of(start: int, stop: int) -> list[np.ndarray]:
            return [quantile_edges(sample[:, i], uneven, low[i], high[i]) for i in features[start:stop]]

        cost = 10 * len(sample) * (len(sample) > 30_000)  # threads gain nothing on short sorts
        found = list(itertools.chain(*kernels.in_threads(edges_of, len(features), cost)))
    return [
        BinnedColumn(index, edges, np.empty(0, np.uint8), False, bool(has_missing[index]))
        for index, edges in zip(features, found, strict=True)
        if len(edges) or (has_missing[index] and low[index] <= high[index])
    ]
