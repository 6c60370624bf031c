"""Set splits on features with many categories.

Sorting thousands of thin categories in every node would fit noise. They are sorted once instead, by their mean
gradient at the start, and trees cut that order. A training row takes its place in the order from the other
folds' rows, so its own target cannot make a useless feature look useful.
"""

import numpy as np

from taylorjax.boosting.binning import BinnedColumn, in_edge_sample, quantile_edges
from taylorjax.boosting.cluster import Cluster
from taylorjax.boosting.formulas import scramble
from taylorjax.boosting.layout import MISSING

FOLDS = 10
PRIOR_ROWS = 5.0
# With several outputs, categories get an order along each of their leading directions of difference.
MAX_ORDERS = 4


def fold_of(ids: np.ndarray, folds: int, salt: int) -> np.ndarray:
    """Deal every run of `folds` consecutive rows to the folds, from a random first one."""
    return (ids + scramble(ids // folds, salt)) % folds


def ranked_columns(
    feature: int,
    codes: np.ndarray,
    count: int,
    g: np.ndarray,
    weight: np.ndarray,
    ids: np.ndarray,
    cluster: Cluster,
) -> list[tuple[BinnedColumn, np.ndarray]]:
    """Binned columns for `count` categories, each with the bins of the training rows."""
    fold = fold_of(ids, FOLDS, salt=2)
    cell = fold * (count + 1) + codes
    sums = np.stack([np.bincount(cell, weight * x, FOLDS * (count + 1)) for x in (1.0, *g)], axis=1)
    sums = cluster.total(sums).reshape(FOLDS, count + 1, -1)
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
        sample, sample_weight = map(
            np.concatenate, zip(*cluster.exchange((of_rows[chosen], weight[chosen])), strict=True)
        )
        edges = quantile_edges(sample, sample_weight, np.inf, -np.inf)
        lookup, bins = _bins(places(whole, direction)[:count], edges), _bins(of_rows, edges)
        results.append((BinnedColumn(feature, edges, lookup, False, True), bins))
    return results


def _bins(places: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(places), MISSING, np.searchsorted(edges, places, side="right")).astype(np.uint8)
