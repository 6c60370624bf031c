"""ONNX models, with onnxruntime as the referee."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import taylorjax as tj

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def check(forest, X, feed=None):
    onnx.checker.check_model(model := forest.to_onnx(), full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = feed or {
        port.name: X[port.name].astype(object).fillna("").to_numpy()
        if "string" in port.type
        else X[port.name].to_numpy(float)
        for port in session.get_inputs()
    }
    expected = [forest.predict(X), *([forest.predict_response(X)] if forest.link else [])]
    for found, wanted in zip(session.run(None, feed), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-13, strict=True)


@pytest.mark.parametrize("name", ["squared", "continued", "binary", "classes", "mixed", "no trees"])
def test_missing_values_categories_and_outputs(name, forests, table):
    X = table[0].astype({"colour": object, "shop": float})
    X.loc[:5, "colour"], X.loc[3:9, "shop"], X.loc[7:12, "age"] = "new", 999, [np.nan, np.inf, -np.inf] * 2
    X.loc[20:30, "shop"] = np.nan
    check(forests[name], X)


@pytest.mark.parametrize("link", [None, "location_scale", "sorted 2 0 1"])
def test_the_other_links(link, forests, table):
    check(dataclasses.replace(forests["classes"], link=link), table[0])


def test_what_float32_cannot_hold():
    random = np.random.default_rng(0)
    X = 1.7e9 + random.integers(0, 50, (500, 2)).astype(float)
    forest = tj.boost(tj.losses.squared_error, X, 1e9 + 1e-3 * (X[:, 0] % 7), rounds=5)
    with pytest.raises(ValueError, match="float32"):
        forest.to_xgboost()
    X[:255, 0] = forest.binning.edges[0]
    check(forest, X, {"X": X})


def test_columns_keep_their_names_whatever_they_are():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"score": random.normal(size=500), "X": random.choice(["é", "01", "1", "b c"], 500)})
    X["level"] = pd.Categorical(random.choice(list("lmh"), 500), list("lmh"), ordered=True)
    check(tj.boost(tj.losses.squared_error, X, X.score * (X.X == "01") + (X.level > "l"), rounds=5), X)
