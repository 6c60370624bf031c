"""Which features a forest relies on, overall and for each row."""

import numpy as np

from taylorjax.boosting.data.bins import category_codes, stack, unstack
from taylorjax.boosting.model import export
from taylorjax.boosting.model.contents import Contents
from taylorjax.boosting.model.nodes import Nodes, breadth_first
from taylorjax.boosting.tree.layout import MISSING, NO_SPLIT, Binning
from taylorjax.extras import require
from taylorjax.inputs.options import check_count
from taylorjax.progress import progress_bar

# Rows are explained in blocks of about this many visits to a node, so that Ctrl-C gets through.
BLOCK_VISITS = 20_000_000
MAX_SHARES = 1 << 29


def importance(forest: Contents, kind: str, output: int | None) -> dict[str, float]:
    if kind not in ("gain", "count"):
        raise ValueError(f"kind must be 'gain' or 'count', not {kind!r}")
    trees, feature, names = forest.trees, forest.binning.feature, forest.schema.names
    split = trees.column != NO_SPLIT
    if output is not None:
        moves_it = forest.mixing[:, check_count("output", output, 0, forest.outputs - 1)] != 0
        split &= np.tile(moves_it, forest.rounds)[:, None]
    weights = trees.gain[split] if kind == "gain" else None
    totals = np.bincount(feature[trees.column[split]], weights, len(names))
    return dict(zip(names, totals.tolist(), strict=True))


def check_size(forest: Contents, rows: int) -> None:
    if (count := rows * len(forest.schema.features) * forest.outputs) > MAX_SHARES:
        raise ValueError(
            f"these rows have {count:,} SHAP values; the limit is {MAX_SHARES:,}. Explain fewer at a time"
        )


def shap_values(forest: Contents, values: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Path-dependent TreeSHAP for coded rows and their unmixed scores, as (rows, features + 1, outputs).

    XGBoost computes it, because its TreeSHAP knows splits on sets of categories. It sees small whole numbers
    for the features and leaves of about unit size, so every forest fits its float32.
    """
    xgboost = require("xgboost", "shap")
    rows, features, outputs = *values.shape, forest.outputs
    nodes = breadth_first(forest.trees, forest.binning)
    means = nodes.value[nodes.first[:-1]]
    baseline = forest.start + means.reshape(-1, outputs).sum(0)
    shares = np.zeros((rows, features + 1, outputs))
    if rows and (nodes.column != NO_SPLIT).any():
        nodes, binning, codes = _in_codes(nodes, forest, values)
        centred = [v - mean for v, mean in zip(np.split(nodes.value, nodes.first[1:-1]), means, strict=True)]
        scale = np.reshape([np.abs(v).max() for v in centred], (-1, outputs)).max(0)
        records = [
            export.with_values(record, centred[tree] / (scale[tree % outputs] or 1))
            for tree, record in enumerate(export.tree_records(nodes, binning, features))
        ]
        booster = export.as_booster(xgboost, export.model_document(records, features, outputs))
        block = max(64, BLOCK_VISITS // len(nodes.left))
        with progress_bar(rows, "explaining", "row") as bar:
            for first in range(0, rows, block):
                matrix = xgboost.DMatrix(codes[first : first + block])
                part = booster.predict(matrix, pred_contribs=True, strict_shape=True)
                shares[first : first + block, :-1] = part[:, :, :-1].swapaxes(1, 2) * scale
                bar.update(len(part))
        # What float32 rounding lost goes back to the features by their size, so an unused one stays at zero.
        size = np.abs(shares).sum(1)
        shares += np.abs(shares) * ((sums - baseline - shares.sum(1)) / np.where(size > 0, size, 1))[:, None]
    shares[:, -1] = baseline
    return shares @ forest.mixing


def _in_codes(nodes: Nodes, forest: Contents, values: np.ndarray) -> tuple[Nodes, Binning, np.ndarray]:
    """The same trees and rows, with each feature coded by the groups that the trees tell apart."""
    columns, threshold = unstack(forest.binning), nodes.threshold.copy()
    tested = np.append(forest.binning.feature, NO_SPLIT)[nodes.column]
    codes = np.full(values.shape, np.nan, np.float32)
    for feature in np.unique(forest.binning.feature):
        x, count = values[:, feature], len(forest.schema.features[feature].categories)
        if count:
            own = np.flatnonzero(forest.binning.feature == feature)
            bins = np.full((len(own), count + 1), MISSING, np.uint8)
            for row, index in zip(bins, own, strict=True):
                row[: len(columns[index].lookup)] = columns[index].lookup
            lookups, group = np.unique(bins, axis=1, return_inverse=True)
            for index, lookup in zip(own, lookups, strict=True):
                columns[index] = columns[index]._replace(lookup=lookup)
            codes[:, feature] = group.ravel()[category_codes(x, count)]
        else:
            here = tested == feature
            cuts, rank = np.unique(threshold[here], return_inverse=True)
            threshold[here] = rank + 0.5
            codes[:, feature] = np.where(np.isnan(x), np.nan, np.searchsorted(cuts, x, side="right"))
    return nodes._replace(threshold=threshold), stack(columns), codes
