"""Held-out rows set a forest's level, and no single row or rare event derails it."""

import numpy as np
import pytest
from scipy import special

import taylorjax as tj


def draw(rows, seed=0):
    random = np.random.default_rng(seed)
    X = random.uniform(-2, 2, (rows, 4))
    return random, X, np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2


def noisy(rows, seed):
    random, X, signal = draw(rows, seed)
    return X, 3 * signal + 0.5 * random.normal(size=rows)


def test_quantiles_in_any_order_cover_their_levels_and_never_cross(tmp_path):
    levels, (X, y) = [0.5, 0.9, 0.1], noisy(5000, 1)
    forest = tj.boost(tj.losses.quantile(levels), *noisy(1000, 0))
    Q = forest.predict_response(X)
    np.testing.assert_allclose((y[:, None] <= Q).mean(0), levels, atol=0.045)
    assert (np.diff(Q[:, [2, 0, 1]]) >= 0).all()
    # The level is in the last round. Without it the trees' own interval is far too narrow.
    _, high, low = forest.predict(X, trees=forest.rounds - 1).T
    assert np.mean((low <= y) & (y <= high)) < 0.7
    forest.save(tmp_path / "forest")
    np.testing.assert_array_equal(tj.load(tmp_path / "forest").predict_response(X), Q)


def test_given_validation_rows_set_the_level_but_a_few_hardly_do():
    (X, y), (X_new, y_new) = noisy(1000, 0), noisy(1000, 1)
    forest = tj.boost(tj.losses.squared_error, X, y, validation=(X_new, y_new + 1))
    assert np.mean(forest.predict(X_new) - y_new) == pytest.approx(1, abs=0.02)
    assert forest.history["train"][-1] == pytest.approx(np.mean((forest.predict(X) - y) ** 2) / 2)
    forest = tj.boost(tj.losses.squared_error, X, y, validation=(X_new[:1], y_new[:1] + 0.5))
    assert abs(np.mean(forest.predict(X_new) - y_new)) < 0.1


def test_rare_events_beat_a_constant_and_add_up():
    (random, X, _), (_, new, _) = draw(15_000), draw(20_000, 1)
    p, p_new = (special.expit(1.2 * x[:, 0] - 6.5) for x in (X, new))
    y = random.random(len(X)) < p
    fitted = tj.boost(tj.losses.log_loss, X, y).predict_response(new)

    def excess(q):
        return np.mean(special.rel_entr(p_new, q) + special.rel_entr(1 - p_new, 1 - q))

    assert excess(fitted) < 0.7 * excess(y.mean())
    assert fitted.mean() == pytest.approx(y.mean(), rel=0.15)


def test_rare_and_skewed_amounts_add_up():
    random, X, signal = draw(10_000)
    y = random.poisson(0.05 * np.exp(signal / 2)) * random.lognormal(size=len(X))
    assert tj.boost(tj.losses.tweedie(1.5), X, y).predict_response(X).sum() == pytest.approx(
        y.sum(), rel=0.12
    )


@pytest.mark.parametrize("seed", range(3))
def test_one_wild_row_does_not_choose_the_rounds(seed):
    (random, X, signal), (_, new, truth) = draw(1500, seed), draw(2000, 9)
    y = random.gamma(4, np.exp(signal) / 4)
    clean = tj.boost(tj.losses.gamma, X, y)
    y[np.argmin(signal)] = 3000
    wild = tj.boost(tj.losses.gamma, X, y)
    assert np.median(np.abs(wild.predict(new) - truth)) < 1.5 * np.median(np.abs(clean.predict(new) - truth))


def test_a_few_rows_with_a_large_effect_are_learnt():
    random, X, _ = draw(20_000)
    X[:, 0] = np.arange(len(X)) % 2000 == 0
    forest = tj.boost(tj.losses.squared_error, X, 500 * X[:, 0] + random.normal(size=len(X)))
    assert forest.predict([1, 0, 0, 0]) == pytest.approx(500, rel=0.03)
