import itertools
import math

import numpy as np
import pytest
import shap
import xgboost
from sklearn.tree import DecisionTreeRegressor

import taylorjax as tj


def test_the_shap_package_agrees_on_every_share_and_on_the_baseline(forest, table):
    X = table[0][:100]
    explainer = shap.TreeExplainer(forest.to_xgboost())
    expected, values = (
        explainer.shap_values(xgboost.DMatrix(X, enable_categorical=True)),
        forest.shap_values(X),
    )
    np.testing.assert_allclose(values[:, :-1], expected, atol=1e-5)
    # Our shares are made to sum to the score, so it is the referee's that have to fill the gap to our baseline.
    np.testing.assert_allclose(values[:, -1] + expected.sum(1), forest.predict(X), atol=1e-5)


def test_unseen_labels_single_rows_and_no_rows(forest, table):
    X = table[0][:100].assign(colour=["never seen", "red"] * 50)
    values = forest.shap_values(X)
    assert values.shape == (100, 5, *forest.predict(X).shape[1:])
    np.testing.assert_array_equal(values, forest.shap_values(X.assign(colour=[None, "red"] * 50)))
    np.testing.assert_allclose(forest.shap_values(X.iloc[3]), values[3], atol=1e-12)
    assert forest.shap_values(X[:0]).shape == (0, *values.shape[1:])


def test_values_are_shapley_values_weighted_by_rows():
    # On a full factorial design, following the trees' paths is the same as averaging over the other rows.
    colours = np.array(["a", "b", "c", "d"], object)
    levels = [[0.0, 1.0], [0.0, 1.0, np.nan], colours, [0.0, 1.0]]
    X = np.array(list(itertools.product(*levels)), object)
    y = (np.isin(X[:, 2], ["a", "c"]) & (X[:, 1] != 1)) | ((X[:, 0] == 1) & (X[:, 2] == "b"))
    forest = tj.boost(tj.losses.log_loss, X, y, rounds=6, max_depth=4, learning_rate=0.5)

    def worth(row, known):
        return forest.predict(np.where(np.isin(range(4), known), row, X)).mean()

    for row, values in zip(X[::7], forest.shap_values(X[::7]), strict=True):
        expected = [
            sum(
                (worth(row, (*known, i)) - worth(row, known)) / (4 * math.comb(3, size))
                for size in range(4)
                for known in itertools.combinations(set(range(4)) - {i}, size)
            )
            for i in range(4)
        ]
        np.testing.assert_allclose(values, [*expected, worth(row, ())], atol=1e-5)


def test_importance_is_scikit_learns_for_one_tree():
    random = np.random.default_rng(0)
    X = random.integers(0, 8, (3000, 4)).astype(float)
    y = X @ [0.0, 1.0, 2.0, 1.5] + random.normal(size=3000)
    forest = tj.boost(tj.losses.squared_error, X, y, rounds=1, max_depth=4, l2=0)
    tree = DecisionTreeRegressor(max_depth=4).fit(X, y).tree_
    fall_in_loss = tree.compute_feature_importances(normalize=False) * len(y) / 2
    assert list(forest.importance()) == ["x0", "x1", "x2", "x3"]
    np.testing.assert_allclose(list(forest.importance().values()), fall_in_loss, rtol=1e-4)
    assert list(forest.importance("count").values()) == [(tree.feature == i).sum() for i in range(4)]
    with pytest.raises(ValueError, match="'gain' or 'count'"):
        forest.importance("weight")
