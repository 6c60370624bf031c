"""Set splits on features with many categories.

Sorting thousands of thin categories in every node would fit noise. They are sorted once instead, by their mean
gradient at the start, and trees cut that order. A training row takes its place in the order from the other
folds' rows, so its own target cannot make a useless feature look useful.
"""

import numpy as np

from taylorjax.boosting.data.bins import BinnedColumn, category_codes, in_edge_sample, quantile_edges
from taylorjax.boosting.data.cluster import Cluster
from taylorjax.boosting.data.dataset import Part
from taylorjax.boosting.data.folds import fold_of
from taylorjax.boosting.tree.layout import MISSING

ORDER_FOLDS = 10
PRIOR_ROWS = 5.0
# With several outputs, categories get an order along each of their leading directions of difference.
MAX_ORDERS = 4


def ranked_columns(
    feature: int, count: int, train: Part, g: np.ndarray, cluster: Cluster
) -> list[tuple[BinnedColumn, np.ndarray]]:
    """Binned columns for `count` categories, each with the bins of the training rows."""
    ids, weight = train.ids, train.take(train.weight)
    codes = category_codes(train.values[train.rows, feature], count)
    fold = fold_of(ids, ORDER_FOLDS, salt=2)
    cell = fold * (count + 1) + codes
    sums = np.stack([np.bincount(cell, weight * x, ORDER_FOLDS * (count + 1)) for x in (1.0, *g)], axis=1)
    sums = cluster.total(sums).reshape(ORDER_FOLDS, count + 1, -1)
    sums[:, count] = 0  # missing is no category
    whole = sums.sum(0)
    others = whole - sums

    spread = np.sqrt(cluster.total((weight * g**2).sum(1)))
    scaled = whole[:, 1:] / np.sqrt(whole[:, :1] + PRIOR_ROWS) / np.where(spread > 0, spread, 1)
    directions = np.linalg.svd(scaled, full_matrices=False)[2][:MAX_ORDERS] / np.where(spread > 0, spread, 1)

    def places(totals: np.ndarray, direction: np.ndarray) -> np.ndarray:
        # Rounding makes equal categories tie, in whatever order their rows were added.
        means = (totals[..., 1:] @ direction / (totals[..., 0] + PRIOR_ROWS)).astype(np.float32)
        return np.where(totals[..., 0] > 1e-9 * whole[:, 0], means, np.nan)

    chosen, results = in_edge_sample(ids, cluster), []
    for direction in directions:
        of_rows = places(others, direction)[fold, codes]
        sample, sample_weight = cluster.gather(of_rows[chosen], weight[chosen])
        edges = quantile_edges(sample, sample_weight, np.inf, -np.inf)
        lookup, bins = _bins(places(whole, direction)[:count], edges), _bins(of_rows, edges)
        results.append((BinnedColumn(feature, edges, lookup, False, True), bins))
    return results


def _bins(places: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(places), MISSING, np.searchsorted(edges, places, side="right")).astype(np.uint8)
