"""Boosting against outside truth: the note's closed forms, scikit-learn and XGBoost."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.tree import DecisionTreeRegressor

import taylorjax as tj


def squared(y, F):
    return (y - F) ** 2 / 2


def log_loss(y, F):
    return jnp.logaddexp(0, F) - y * F


def grid_data(missing, rows=3000):
    random = np.random.default_rng(0)
    X = random.integers(0, 12, (rows, 4)).astype(float)
    signal = np.sin(X[:, 0]) + 0.2 * X[:, 1] * (X[:, 2] > 5) - 0.5
    X[random.random(X.shape) < missing * (1 + (signal > 0))[:, None]] = np.nan
    targets = {
        squared: signal + random.normal(size=rows),
        log_loss: 1.0 * (random.random(rows) < expit(signal)),
    }
    return X, targets, random.integers(1, 4, rows).astype(float)


def test_derivatives_are_the_notes_closed_forms():
    y, F = np.array([0, 1, 1, 0]), np.array([-2.0, 0.0, 0.5, 3.0])
    np.testing.assert_allclose(tj.row_derivatives(squared, y, F), [F - y, np.ones(4)], atol=1e-15)
    p = expit(F)
    np.testing.assert_allclose(tj.row_derivatives(log_loss, y, F), [p - y, p * (1 - p)])


def test_derivatives_of_several_outputs_include_the_cross_terms():
    F = np.random.default_rng(0).normal(size=(5, 3))
    y, p = np.array([0, 1, 2, 1, 0]), softmax(F, axis=1)
    g, h = tj.row_derivatives(tj.losses.softmax, y, F)
    np.testing.assert_allclose(g, p - np.eye(3)[y])
    np.testing.assert_allclose(h, p[:, :, None] * (np.eye(3) - p[:, None, :]))


def test_derivatives_of_a_coupled_loss_are_the_true_diagonal():
    loss = tj.losses.coupled(lambda y, F: jnp.log(jnp.exp(F).sum()))
    np.testing.assert_allclose(tj.row_derivatives(loss, np.zeros(3), np.zeros(3)), [[1 / 3] * 3, [2 / 9] * 3])


def test_the_stable_spelling_of_log_loss_has_the_right_gradient_at_zero():
    def stable(y, F):
        return jnp.maximum(F, 0) - y * F + jnp.log1p(jnp.exp(-jnp.abs(F)))

    np.testing.assert_allclose(tj.row_derivatives(stable, [0, 1], [0, 0]), [[0.5, -0.5], [0.25, 0.25]])
    X, y = np.repeat([0.0, 1.0], 50), np.repeat([0, 1, 0, 1], [40, 10, 10, 40])
    forest = tj.boost(stable, X, y, rounds=100)
    np.testing.assert_allclose(expit(forest.predict([0, 1])), [0.2, 0.8], atol=1e-4)


@pytest.mark.parametrize("loss", [squared, log_loss])
def test_one_tree_is_the_weighted_least_squares_tree(loss):
    X, targets, weights = grid_data(missing=0)
    y, options = targets[loss], {"weights": weights, "l2": 0}
    earlier = tj.boost(loss, X, y, rounds=3, **options)
    F = earlier.predict(X)
    g, h = map(np.asarray, tj.row_derivatives(loss, y, F))
    referee = DecisionTreeRegressor(max_depth=3).fit(X, -g / h, sample_weight=weights * h / 2)
    forest = tj.boost(loss, X, y, rounds=1, learning_rate=1, max_depth=3, start=earlier, **options)
    np.testing.assert_allclose(forest.predict(X) - F, referee.predict(X), atol=1e-8)


@pytest.mark.parametrize(
    ("loss", "objective"), [(squared, "reg:squarederror"), (log_loss, "binary:logistic")]
)
@pytest.mark.parametrize("l2", [0, 5])
def test_predictions_equal_xgboosts(loss, objective, l2):
    xgboost = pytest.importorskip("xgboost")
    X, targets, weights = grid_data(missing=0.1)
    y = targets[loss]
    mean = np.average(y, weights=weights)
    row_curvature = 1 if loss is squared else mean * (1 - mean)
    settings = {"objective": objective, "eta": 0.3, "max_depth": 3, "base_score": mean, "nthread": 1}
    settings |= {"lambda": l2 * row_curvature, "min_child_weight": 1e-9}
    table = xgboost.DMatrix(X, y, weight=weights)
    expected = xgboost.train(settings, table, 10).predict(table, output_margin=True)
    forest = tj.boost(loss, X, y, weights, rounds=10, learning_rate=0.3, max_depth=3, l2=l2)
    np.testing.assert_allclose(forest.predict(X), expected, atol=2e-5)


def test_gradient_boosting_of_squared_error_is_newton_boosting():
    X, targets, _ = grid_data(missing=0.1)
    first, second = (tj.boost(squared, X, targets[squared], rounds=10, max_depth=3, order=o) for o in (1, 2))
    np.testing.assert_allclose(first.predict(X), second.predict(X), atol=1e-7)


def test_a_category_split_is_the_best_of_all_subsets():
    random = np.random.default_rng(1)
    codes = random.integers(0, 8, 500)
    y = random.normal(size=8)[codes] + random.normal(size=500)
    X = pd.DataFrame({"letter": np.array(list("abcdefgh"))[codes]})
    forest = tj.boost(squared, X, y, rounds=1, learning_rate=1, max_depth=1, l2=0)
    sides = [(subset >> codes) & 1 == 1 for subset in range(1, 128)]
    best = min(side.sum() * y[side].var() + (~side).sum() * y[~side].var() for side in sides)
    assert ((y - forest.predict(X)) ** 2).sum() == pytest.approx(best)
