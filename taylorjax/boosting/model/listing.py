"""A forest's nodes as a table."""

from typing import Any

import numpy as np

from taylorjax.boosting.model.contents import Contents
from taylorjax.boosting.model.nodes import LEAF, breadth_first, right_categories
from taylorjax.extras import require


def to_frame(forest: Contents) -> Any:
    pandas, features = require("pandas", "pandas"), forest.schema.features
    nodes = breadth_first(forest.trees, forest.binning)
    tree, leaf, tested = nodes.tree, nodes.left == LEAF, np.append(forest.binning.feature, -1)[nodes.column]
    categories, threshold = np.full(len(tree), None), nodes.threshold
    for node, codes in right_categories(nodes, forest.binning).items():
        categories[node] = tuple(features[tested[node]].categories[code] for code in codes)
    kinds = np.array([feature.kind for feature in features])[tested]
    for kind, moment in ("date", pandas.Timestamp), ("duration", pandas.Timedelta):
        if (timed := (kinds == kind) & (np.abs(nodes.threshold) < 2.0**63)).any():
            threshold, whole = threshold.astype(object), np.ceil(nodes.threshold[timed]).astype(np.int64)
            threshold[timed] = list(map(moment, whole.view("M8[us]" if kind == "date" else "m8[us]")))
    left = pandas.arrays.IntegerArray(nodes.left.astype(np.int64), leaf)
    return pandas.DataFrame(
        {
            "round": tree // forest.outputs,
            "output": tree % forest.outputs,
            "node": np.arange(len(tree)) - nodes.first[tree],
            "feature": np.array([*forest.schema.names, None], object)[tested],
            "threshold": threshold,
            "categories": categories,
            "missing": np.where(leaf, None, np.where(nodes.missing_left, "left", "right")),  # type: ignore[call-overload]
            "left": left,
            "right": left + 1,
            "gain": nodes.gain,
            "value": nodes.value,
            "rows": nodes.rows,
        }
    )
