"""A forest as an XGBoost model, through XGBoost's JSON format."""

import json
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from taylorjax.boosting.data.feature import Feature
from taylorjax.boosting.model.contents import Contents
from taylorjax.boosting.model.nodes import LEAF, Nodes, exported_nodes, right_categories
from taylorjax.boosting.tree.layout import Binning
from taylorjax.extras import require

# Rounding to float32 may cost a score this share of the scores' spread.
ROUNDING_SHARE = 0.003
type Json = dict[str, Any]
_FLOAT32 = np.finfo(np.float32)
_NO_PARENT = 2**31 - 1
_INT64_CATEGORIES = 15  # XGBoost's number for this type

# For each link: the objective with the same response, and the base_score that adds nothing to the score.
_RAW = ({"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}}, 0.0)
_OBJECTIVES: dict[str | None, tuple[Json, float]] = {
    "logit": ({"name": "binary:logistic", "reg_loss_param": {"scale_pos_weight": "1"}}, 0.5),
    "log": ({"name": "count:poisson", "poisson_regression_param": {"max_delta_step": "0.7"}}, 1.0),
    "softmax": ({"name": "multi:softprob"}, 0.0),
}


def to_xgboost(forest: Contents) -> Any:
    xgboost = require("xgboost", "xgboost")
    features, outputs, nodes = forest.schema.features, forest.outputs, exported_nodes(forest)
    if forest.schema.absent == "zero or missing":
        raise ValueError(
            "XGBoost cannot hold this forest: it takes a sparse matrix's absent cells for NaN, and this X also held "
            "NaN, or continued a forest of dense rows. Use to_onnx, or fit on X.toarray()"
        )
    if forest.schema.absent:  # XGBoost takes an absent cell for a missing one, so those go where 0 does
        nodes = nodes._replace(missing_left=nodes.threshold > 0)
    if forest.binning.edges.dtype != np.float32:  # as after passing through `jit` with JAX_ENABLE_X64=0
        _check_thresholds(nodes, forest)
    _check_values(nodes, forest)

    # XGBoost adds a tree to one output, so a tree that is mixed into several is written once for each.
    mixed = not np.array_equal(forest.mixing, np.eye(outputs))
    shapes, start = tree_records(nodes, forest.binning, len(features)), forest.start @ forest.mixing
    records = []
    for first in range(0, len(shapes), outputs):
        for output in range(outputs):
            for place, source in enumerate(range(outputs) if mixed else [output]):
                values = nodes.value[nodes.first[first + source] : nodes.first[first + source + 1]]
                offset = start[output] if first == place == 0 else 0.0
                values = values * forest.mixing[source, output] + offset
                records.append(with_values(shapes[first + source], values))
    document = model_document(records, len(features), outputs, outputs if mixed else 1, forest.link)
    learner = document["learner"]
    if forest.schema.named:
        learner["feature_names"] = forest.schema.names
    if any(feature.categories for feature in features):
        learner["feature_types"] = ["c" if feature.categories else "float" for feature in features]
        learner["gradient_booster"]["model"]["cats"] = _category_names(features)
    return as_booster(xgboost, document)


def as_booster(xgboost: ModuleType, document: Json) -> Any:
    # XGBoost's parser reads UTF-8, but not \u escapes.
    return xgboost.Booster(model_file=bytearray(json.dumps(document, ensure_ascii=False).encode()))


def tree_records(nodes: Nodes, binning: Binning, features: int) -> list[Json]:
    """XGBoost's record of each tree, without its values. Leaf weights are rows, not Hessians."""
    leaf, tests_number = nodes.left == LEAF, ~np.isnan(nodes.threshold)
    right, by_sets = right_categories(nodes, binning), ~leaf & ~tests_number
    unused = [int(np.diff(binning.offsets).max(initial=0))]  # XGBoost cannot read an empty list
    by_node = {
        "left_children": nodes.left,
        "right_children": np.where(leaf, LEAF, nodes.left + 1),
        "default_left": nodes.missing_left.astype(int),
        "split_indices": np.append(binning.feature, 0)[nodes.column],
        "split_type": by_sets.astype(int),
        "split_conditions": np.where(tests_number, nodes.threshold, 0).astype(np.float32),
        "loss_changes": np.minimum(nodes.gain, _FLOAT32.max),
        "sum_hessian": nodes.rows,
    }
    records = []
    for first, stop in zip(nodes.first[:-1], nodes.first[1:], strict=True):
        by_set = np.flatnonzero(by_sets[first:stop])
        listed = [right[first + node].tolist() or unused for node in by_set]
        sizes = np.array([len(categories) for categories in listed], int)
        records.append(
            {name: array[first:stop].tolist() for name, array in by_node.items()}
            | {
                "parents": [_NO_PARENT, *np.flatnonzero(~leaf[first:stop]).repeat(2).tolist()],
                "categories": [category for categories in listed for category in categories],
                "categories_nodes": by_set.tolist(),
                "categories_segments": (np.cumsum(sizes) - sizes).tolist(),
                "categories_sizes": sizes.tolist(),
                "tree_param": _as_text(
                    num_deleted=0, num_feature=features, num_nodes=stop - first, size_leaf_vector=1
                ),
            }
        )
    return records


def with_values(record: Json, values: np.ndarray) -> Json:
    conditions = np.where(np.equal(record["left_children"], LEAF), values, record["split_conditions"])
    return record | {"base_weights": values.tolist(), "split_conditions": conditions.tolist()}


def model_document(
    records: list[Json], features: int, outputs: int, parallel: int = 1, link: str | None = None
) -> Json:
    """The whole model, where each round has `parallel` consecutive trees for each output."""
    objective, base_score = _OBJECTIVES.get(link, _RAW)
    classes = outputs if link == "softmax" else 0
    if classes:
        objective = objective | {"softmax_multiclass_param": _as_text(num_class=classes)}
    model = {
        "gbtree_model_param": _as_text(num_parallel_tree=parallel, num_trees=len(records)),
        "iteration_indptr": list(range(0, len(records) + 1, outputs * parallel)),
        "tree_info": [index // parallel % outputs for index in range(len(records))],
        "trees": [record | {"id": index} for index, record in enumerate(records)],
    }
    parameters = _as_text(
        base_score=[base_score] * outputs,
        boost_from_average=0,
        num_class=classes,
        num_feature=features,
        num_target=1 if classes else outputs,
    )
    learner: Json = {
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": parameters,
    }
    learner |= {"objective": objective, "attributes": {}, "feature_names": [], "feature_types": []}
    return {"learner": learner, "version": [3, 5, 1]}


def _as_text(**parameters: object) -> dict[str, str]:
    return {name: str(value) for name, value in parameters.items()}


def _category_names(features: Sequence[Feature]) -> Json:
    """With these, XGBoost matches a frame's categories by name, whatever their codes there."""
    encodings: list[Json] = []
    orders: list[int] = []
    for feature in features:
        labels: list[Any] = list(feature.categories)
        if labels and all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in labels):
            labels = list(map(int, labels))
            encodings.append({"type": _INT64_CATEGORIES, "values": labels})
        else:
            labels = [label.encode() for label in labels]
            offsets = np.cumsum([0, *map(len, labels)]).tolist() if labels else []
            encodings.append({"offsets": offsets, "utf8_bytes": list(b"".join(labels))})
        orders += sorted(range(len(labels)), key=labels.__getitem__)
    segments = np.cumsum([0, *(len(feature.categories) for feature in features)]).tolist()
    return {"enc": encodings, "feature_segments": segments, "sorted_idx": orders}


def _check_thresholds(nodes: Nodes, forest: Contents) -> None:
    """`float32(x) < t` makes the same test only if the threshold is the least number that rounds to t."""
    with np.errstate(over="ignore"):
        rounded = nodes.threshold.astype(np.float32)
        just_below = np.nextafter(nodes.threshold, -np.inf).astype(np.float32)
    for node in np.flatnonzero((just_below == rounded) & (nodes.threshold > -np.inf))[:1]:
        name = forest.schema.names[forest.binning.feature[nodes.column[node]]]
        raise ValueError(
            f"XGBoost cannot hold this forest: it reads {name!r} in float32, where values on both sides "
            f"of the threshold {nodes.threshold[node]} collide. Centre or rescale that column and fit again"
        )


def _check_values(nodes: Nodes, forest: Contents) -> None:
    """XGBoost adds up the trees in float32, rounding to the size of the running total each time."""
    tree, leaf = nodes.tree, nodes.left == LEAF
    root = nodes.first[tree]
    moved = leaf * nodes.rows / nodes.rows[root] * np.abs(nodes.value - nodes.value[root])
    spread = np.bincount(tree % forest.outputs, moved) @ np.abs(forest.mixing)
    largest = np.maximum.reduceat(np.abs(nodes.value), nodes.first[:-1]).reshape(-1, forest.outputs).sum(0)
    start = forest.start @ forest.mixing
    size = np.abs(start) + largest @ np.abs(forest.mixing)
    if ((size > _FLOAT32.max) | ((size > 0) & (size < _FLOAT32.tiny / _FLOAT32.eps))).any():
        raise ValueError("XGBoost cannot hold this forest: its scores pass the range of float32. Rescale y")
    error = np.abs(start) * _FLOAT32.eps / 4 * np.sqrt(forest.rounds)
    for output in np.flatnonzero((spread > 0) & (error > ROUNDING_SHARE * spread))[:1]:
        raise ValueError(
            f"XGBoost cannot hold this forest: in float32 the start value {start[output]:.6g} swamps the "
            f"leaves, which move the score by about {spread[output]:.2g}. Subtract a constant from y"
        )
