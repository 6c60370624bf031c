"""Interaction constraints, with XGBoost as the referee of their meaning."""

import numpy as np
import pandas as pd
import pytest
import xgboost

import taylorjax as tj
from taylorjax.boosting import kernels

random = np.random.default_rng(0)
X = pd.DataFrame(random.integers(0, 20, (3000, 6)), columns=list("abcdef")) / 4 - 2
Y = X.a * X.b + X.b * X.c + X.c * X.d + X.a * X.e + X.f**2 + random.normal(size=3000)


@pytest.mark.parametrize(
    "sets", [[["a", "b"], ["b", "c", "d"]], [["a", "b", "c"], ["a", "e"], ["f"]], [["a"]]]
)
@pytest.mark.parametrize("portable", [False, True])
def test_the_trees_are_xgboosts(sets, portable, monkeypatch):
    if portable:
        monkeypatch.setattr(kernels, "for_training", lambda *_: kernels.IN_JAX)
    forest = tj.boost(
        tj.losses.squared_error, X, Y, rounds=15, max_depth=4, learning_rate=0.3, interactions=sets
    )
    options = {"max_depth": 4, "eta": 0.3, "base_score": Y.mean(), "interaction_constraints": sets}
    expected = xgboost.train(options, xgboost.DMatrix(X, Y), 15).inplace_predict(X)
    np.testing.assert_allclose(forest.predict(X), expected, atol=1e-4)


def test_no_sets_give_an_additive_model_even_with_categories(table):
    X, y = table
    forest = tj.boost(tj.losses.squared_error, X, y, rounds=10, max_depth=4, interactions=[])
    first, second = X[:500], X[500:1000].set_axis(X.index[:500])
    for name in X:
        swapped = first.assign(**{name: second[name]}), second.assign(**{name: first[name]})
        np.testing.assert_allclose(
            sum(map(forest.predict, swapped)), forest.predict(first) + forest.predict(second)
        )
    assert forest.history["train"][-1] < 0.8 * forest.history["train"][0]


def test_sets_beyond_one_word_and_by_position():
    fits = [
        tj.boost(tj.losses.squared_error, X, Y, rounds=5, max_depth=4, interactions=sets)
        for sets in ([["e", "f"], ["a", "b"]], [[4, 5]] * 127 + [(0, 1)])
    ]
    np.testing.assert_array_equal(fits[0].predict(X), fits[1].predict(X))


@pytest.mark.parametrize(
    ("sets", "message"), [(["a", "b"], "lists of columns"), ("ab", "lists of columns"), ([["a", "z"]], "'z'")]
)
def test_bad_sets_are_refused(sets, message):
    with pytest.raises(ValueError, match=message):
        tj.boost(tj.losses.squared_error, X, Y, interactions=sets)
