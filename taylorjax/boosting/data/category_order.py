"""Set splits on features with many categories.

Sorting thousands of thin categories in every node would fit noise. They are sorted once instead, by the mean of a
signal, and trees cut that order. The signals are the gradient at the start, and its products with other features
where the categories clearly differ in those. A training row takes its place in an order from the other folds' rows,
so its own target cannot make a useless feature look useful.
"""

from collections.abc import Iterator

import numpy as np

from taylorjax.boosting.data.bins import (
    BinnedColumn,
    category_codes,
    evidence,
    in_edge_sample,
)
from taylorjax.boosting.data.dataset import Dataset
from taylorjax.boosting.data.edges import quantile_edges
from taylorjax.boosting.data.folds import fold_of
from taylorjax.boosting.tree.layout import MISSING
from taylorjax.inputs.cluster import Cluster

ORDER_FOLDS = 10
PRIOR_ROWS = 5.0
# With several outputs, categories get an order along each of their leading directions of difference.
MAX_ORDERS = 4
# Each order is a column more to search, so only the clearest interactions get one.
MAX_INTERACTIONS = 3
# So many standard errors do not come by chance, even among the contrasts of a thousand features.
_CLEAR = 5.0
# A number's quartiles get a rising contrast and a U-shaped one.
_CONTRASTS = np.array(
    [[-3.0, -1.0, 1.0, 3.0, 0.0], [1.0, -1.0, -1.0, 1.0, 0.0]]
)  # the last entry is for missing
# Another category is represented by so many of its commonest levels.
_LEVELS = 4


def ranked_columns(feature: int, data: Dataset, g: np.ndarray) -> list[tuple[BinnedColumn, np.ndarray]]:
    """Binned columns for a feature's categories, each with the bins of the training rows."""
    train, cluster, count = data.parts[0], data.cluster, len(data.schema.features[feature].categories)
    codes, weight = category_codes(train.values[train.rows, feature], count), evidence(data)
    fold, chosen = fold_of(train.units, ORDER_FOLDS, salt=2), in_edge_sample(train.ids, cluster)

    def by_category(values: np.ndarray | float) -> np.ndarray:
        return cluster.total(np.bincount(codes, weight * values, count + 1))

    def totals(values: np.ndarray | float) -> np.ndarray:
        """Each category's sum without each fold, and lastly with them all."""
        sums = np.bincount(fold * (count + 1) + codes, weight * values, ORDER_FOLDS * (count + 1))
        sums = cluster.total(sums).reshape(ORDER_FOLDS, -1)
        sums[:, count] = 0  # missing is no category
        return np.vstack([sums.sum(0) - sums, sums.sum(0)])

    sizes, rows = by_category(1.0), totals(1.0)
    spread = np.sqrt(cluster.total((weight * g**2).sum(1)))
    g = g / np.where(spread > 0, spread, 1)[:, None]
    means = np.stack([by_category(row) / np.sqrt(sizes + PRIOR_ROWS) for row in g], axis=1)[:count]
    signals = list(np.linalg.svd(means, full_matrices=False)[2][:MAX_ORDERS] @ g)

    def centred(values: np.ndarray) -> np.ndarray:
        return values - (by_category(values) / np.maximum(sizes, 1e-300))[codes]

    def differs(signal: np.ndarray) -> float:
        """By how many standard errors the categories' sums of this signal exceed chance."""
        sums, squares = by_category(signal)[:count], by_category(weight * signal**2)[:count]
        excess = sums[squares > 0] ** 2 / squares[squares > 0] - 1
        return float(excess.sum() / np.sqrt(2 * max(len(excess), 1)))

    clearest: list[tuple[float, np.ndarray, np.ndarray]] = []
    residual = centred(signals[0])
    for contrast in _contrasts(data, feature, chosen):
        contrast = contrast - cluster.total(weight @ contrast) / sizes.sum()
        slope = by_category(residual * contrast).sum() / max(
            by_category(centred(contrast) ** 2).sum(), 1e-300
        )
        # What a slope that all the categories share explains is no interaction.
        signal = signals[0] - slope * contrast
        if (score := round(differs(centred(signal) * contrast), 6)) > _CLEAR:
            clearest = sorted([*clearest, (score, signal, contrast)], key=lambda each: -each[0])[
                :MAX_INTERACTIONS
            ]

    def covariances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        # The means come from the same folds, or a row's own target would reach its place through them.
        return totals(a * b) - totals(a) * totals(b) / np.maximum(rows, 1e-9 * sizes + 1e-300)

    results = []
    for sums in [*map(totals, signals), *(covariances(*pair) for _, *pair in clearest)]:
        # Rounding makes equal categories tie, in whatever order their rows were added.
        places = np.where(rows > 1e-9 * sizes, (sums / (rows + PRIOR_ROWS)).astype(np.float32), np.nan)
        of_rows = places[fold, codes]
        sample, sample_weight = cluster.gather(of_rows[chosen], weight[chosen])
        edges = quantile_edges(sample, sample_weight, np.inf, -np.inf)
        lookup = _bins(places[-1, :count], edges)
        results.append((BinnedColumn(feature, edges, lookup, False, True), _bins(of_rows, edges)))
    return results


def _contrasts(data: Dataset, skipped: int, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """A few coarse functions of each other feature, on the training rows."""
    train, cluster = data.parts[0], data.cluster
    for index, feature in enumerate(data.schema.features):
        if index == skipped:
            continue
        values = np.asarray(train.values[train.rows, index])
        if feature.kind == "category" and not feature.ordered:
            codes = category_codes(values, len(feature.categories))
            counts = cluster.total(np.bincount(codes, minlength=len(feature.categories) + 1))
            levels = np.argsort(-counts, kind="stable")[: min(_LEVELS, np.count_nonzero(counts) - 1)]
            yield from (1.0 * (codes == level) for level in levels)
        else:
            yield from _by_quartile(values, chosen, cluster)


def _by_quartile(values: np.ndarray, chosen: np.ndarray, cluster: Cluster) -> Iterator[np.ndarray]:
    (sample,) = cluster.gather(values[chosen])
    if len(sample := sample[~np.isnan(sample)]):
        edges = np.quantile(sample, [0.25, 0.5, 0.75], method="lower")
        quartile = np.where(np.isnan(values), -1, np.searchsorted(edges, values))
        yield from _CONTRASTS[: 1 if edges[0] == edges[1] or edges[1] == edges[2] else 2, quartile]


def _bins(places: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(places), MISSING, np.searchsorted(edges, places, side="right")).astype(np.uint8)
