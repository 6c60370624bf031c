"""Looking inside a forest."""

import numpy as np
import pandas as pd
import pytest

import taylorjax as tj


def walk(tree, row):
    node = tree[0]
    while not pd.isna(node["left"]):
        value = row[node["feature"]]
        if pd.isna(value):
            side = node["missing"]
        else:
            holds = (
                value >= node["threshold"] if node["categories"] is None else str(value) in node["categories"]
            )
            side = "right" if holds else "left"
        node = tree[node[side]]
    return node["value"]


def scores(forest, X):
    sums = np.zeros((len(X), forest.outputs))
    for (_, output), tree in forest.to_frame().groupby(["round", "output"]):
        nodes = tree.set_index("node").to_dict("index")
        sums[:, output] += [walk(nodes, row) for row in X.to_dict("records")]
    return ((forest.start + sums) @ forest.mixing).squeeze()


@pytest.mark.parametrize("name", ["continued", "mixed", "no trees"])
def test_walking_the_frame_predicts(name, forests, table):
    np.testing.assert_allclose(scores(forests[name], table[0][:300]), forests[name].predict(table[0][:300]))


def test_thresholds_of_times_are_times():
    days = np.arange(200)
    X = pd.DataFrame({"when": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")})
    X["wait"] = pd.to_timedelta(days % 10, "h")
    forest = tj.boost(tj.losses.squared_error, X, 2.0 * (days >= 31) + (days % 10 > 4), rounds=1, max_depth=2)
    first = forest.to_frame().groupby("feature")["threshold"].first()
    assert abs(first["when"] - pd.Timestamp("2020-01-31 12:00")) < np.timedelta64(5, "m")
    assert abs(first["wait"] - np.timedelta64(270, "m")) < np.timedelta64(1, "s")
    np.testing.assert_allclose(scores(forest, X), forest.predict(X))


def test_importance_for_one_output():
    X = np.random.default_rng(0).integers(0, 2, (400, 2))
    forest = tj.boost(tj.losses.squared_error, X, X * [1, 3], rounds=1, max_depth=1, l2=0)
    for output, size in enumerate([1, 3]):
        expected = 400 * size**2 * X[:, output].var() / 2
        assert list(forest.importance(output=output).values()) == pytest.approx(np.eye(2)[output] * expected)
    with pytest.raises(ValueError, match="output must be"):
        forest.importance(output=2)
