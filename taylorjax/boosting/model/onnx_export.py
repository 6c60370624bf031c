"""A forest as an ONNX model, around version 5 of TreeEnsemble in float64."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from taylorjax.boosting.data.feature import Feature
from taylorjax.boosting.model.contents import Contents
from taylorjax.boosting.model.nodes import LEAF, Nodes, exported_nodes
from taylorjax.boosting.tree.layout import MISSING
from taylorjax.extras import require
from taylorjax.losses.loss import link_function

# The oldest versions that have this operator, so that most runtimes can read the model.
_IR_VERSION, _ML, _OPSETS = 10, "ai.onnx.ml", {"": 21, "ai.onnx.ml": 5}
_AT_LEAST, _MEMBER = 2, 6  # TreeEnsemble's numbers for these tests


@dataclasses.dataclass
class _Graph:
    onnx: ModuleType
    taken: set[str]  # the names of values, which the user's columns have first
    nodes: list = dataclasses.field(default_factory=list)

    def add(
        self, operator: str, *inputs: object, name: str = "", results: int = 1, **attributes: object
    ) -> str:
        """Return the name of the first result. Inputs other than names become constants."""
        names = [x if isinstance(x, str) else self.add("Constant", value=np.asarray(x)) for x in inputs]
        made = [self.fresh(name or f"{operator}{len(self.nodes)}") for _ in range(results)]
        tensors = {
            k: self.onnx.numpy_helper.from_array(v)
            for k, v in attributes.items()
            if isinstance(v, np.ndarray)
        }
        self.nodes.append(self.onnx.helper.make_node(operator, names, made, **attributes | tensors))
        return made[0]

    def fresh(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def port(self, name: str, shape: Sequence[int], text: bool = False) -> Any:
        kind = self.onnx.TensorProto.STRING if text else self.onnx.TensorProto.DOUBLE
        return self.onnx.helper.make_tensor_value_info(name, kind, ["rows", *shape])


def to_onnx(forest: Contents) -> Any:
    onnx, features, outputs = require("onnx", "onnx"), forest.schema.features, forest.outputs
    if any(feature.categories for feature in features):
        if "" in forest.schema.names:
            raise ValueError(
                "ONNX cannot name an input after a column whose name is empty; rename it and fit again"
            )
        graph = _Graph(onnx, set(forest.schema.names))
        inputs = [graph.port(feature.name, [], text=_is_text(feature)) for feature in features]
        matrix, places = _binned(graph, forest), np.arange(len(forest.binning.feature))
    else:
        graph, matrix, places = _Graph(onnx, {"X"}), "X", forest.binning.feature
        inputs = [graph.port("X", [len(features)])]
    sums = graph.add("TreeEnsemble", matrix, domain=_ML, **_ensemble(exported_nodes(forest), places, outputs))
    F = graph.add("Add", sums, forest.start.astype(float))
    if not np.array_equal(forest.mixing, np.eye(outputs)):
        F = graph.add("MatMul", F, forest.mixing.astype(float))
    results = {"score": F} | ({"response": _response(graph, F, forest.link, outputs)} if forest.link else {})
    shape = [outputs] * (outputs > 1)
    ports = [
        graph.port(graph.add("Reshape", x, [-1, *shape], name=name), shape) for name, x in results.items()
    ]
    return onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "forest", inputs, ports),
        opset_imports=[onnx.helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="taylorjax",
    )


def _is_text(feature: Feature) -> bool:
    """Categories are given as numbers only if each is a different one, as a float."""
    numbers = [float(x) for x in feature.numbers.values() if abs(x) < 2**53]
    return len(set(numbers)) < len(feature.categories)


def _binned(graph: _Graph, forest: Contents) -> str:
    """A matrix with the number, or the category's bin, for each of the forest's columns."""
    (tested, _, offsets, lookup), features, columns = forest.binning, forest.schema.features, []
    # A forest with no split still needs a column, to count the rows by.
    for index, bins in zip(tested if len(tested) else [0], np.split(lookup, offsets[1:-1]), strict=True):
        feature, bins = features[index], np.append(bins, np.full(len(features[index].categories), MISSING))
        column = feature.name
        if feature.categories:
            text = _is_text(feature)
            keys = (
                np.array(feature.categories, object) if text else np.array([*feature.numbers.values()], float)
            )
            codes, default = bins[: len(keys)].astype(np.int64), np.array([MISSING])
            column = graph.add(
                "LabelEncoder",
                column,
                domain=_ML,
                keys_tensor=keys,
                values_tensor=codes,
                default_tensor=default,
            )
            column = graph.add("Cast", column, to=graph.onnx.TensorProto.DOUBLE)
        columns.append(graph.add("Unsqueeze", column, [1]))
    return graph.add("Concat", *columns, axis=1)


def _ensemble(nodes: Nodes, places: np.ndarray, outputs: int) -> dict[str, Any]:
    """The operator's attributes. A test that holds leads right, and splits and leaves are numbered apart."""
    leaf, root = nodes.left == LEAF, nodes.first[nodes.tree]
    # A tree must begin with a test, so one that is a single leaf gets a test that leads there either way.
    tests = ~leaf | (np.arange(len(leaf)) == root)
    test_number, leaf_number = np.cumsum(tests) - 1, np.cumsum(leaf) - 1
    by_set = (~leaf & np.isnan(nodes.threshold))[tests]
    attributes: dict[str, Any] = {
        "n_targets": outputs,
        "tree_roots": test_number[nodes.first[:-1]].tolist(),
        "nodes_featureids": np.append(places, 0)[nodes.column[tests]].tolist(),
        "nodes_modes": np.where(by_set, _MEMBER, _AT_LEAST).astype(np.uint8),
        "nodes_splits": np.where(np.isnan(nodes.threshold), 0, nodes.threshold)[tests].astype(float),
        "nodes_missing_value_tracks_true": (1 - nodes.missing_left[tests]).tolist(),
        "leaf_targetids": (nodes.tree[leaf] % outputs).tolist(),
        "leaf_weights": nodes.value[leaf].astype(float),
    }
    for side, step in ("false", 0), ("true", 1):
        child = (root + np.where(leaf, 0, nodes.left + step))[tests]
        attributes[f"nodes_{side}nodeids"] = np.where(
            leaf[child], leaf_number[child], test_number[child]
        ).tolist()
        attributes[f"nodes_{side}leafs"] = leaf[child].astype(int).tolist()
    if by_set.any():
        # The missing bin never goes right, so its place can hold the NaN that ends a set.
        members = np.unpackbits(nodes.right_bins[tests][by_set], axis=1, bitorder="little")
        members[:, MISSING] = 1
        attributes["membership_values"] = np.append(np.arange(float(MISSING)), np.nan)[members.nonzero()[1]]
    return attributes


def _response(graph: _Graph, F: str, link: str, outputs: int) -> str:
    match link:
        case "identity":
            return F
        case "log":
            return graph.add("Exp", F)
        case "logit":  # a runtime's Sigmoid may lose the digits of a small chance
            return graph.add("Div", 1.0, graph.add("Add", 1.0, graph.add("Exp", graph.add("Neg", F))))
        case "softmax":
            return graph.add("Softmax", F, axis=1)
        case "location_scale":
            return graph.add("Where", np.arange(outputs) == 0, F, graph.add("Exp", F))
    arrange = link_function(link, outputs)
    assert arrange is not None
    rising = graph.add("TopK", F, [outputs], results=2, largest=0)
    return graph.add("Gather", rising, arrange(np, np.arange(outputs)), axis=1)
