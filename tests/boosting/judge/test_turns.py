"""Each output learns as much as held-out rows support."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import taylorjax as tj

NORMAL, SQUARED = tj.losses.normal, tj.losses.squared_error


def draw(rows, seed, spread=0.0):
    random = np.random.default_rng(seed)
    X = random.uniform(-2, 2, (rows, 3))
    mean, sigma = 2 * np.sin(2 * X[:, 0]) + X[:, 1], 0.5 * np.exp(spread * X[:, 2])
    return X, mean + sigma * random.normal(size=rows), mean, sigma


def mean_loss(loss, y, F):
    return float(jax.vmap(loss)(y, F).mean())


@pytest.mark.parametrize("rounds", [None, 100])
def test_a_deviation_follows_the_noise_of_new_rows(rounds):
    (X, y, *_), (new, y_new, _, truth) = draw(1000, 0, 0.6), draw(4000, 1, 0.6)
    forest = tj.boost(NORMAL, X, y, rounds=rounds)
    mean, sigma = forest.predict_response(new).T
    assert np.mean(np.abs(y_new - mean) < 1.96 * sigma) == pytest.approx(0.95, abs=0.03)
    assert stats.spearmanr(sigma, truth).statistic > 0.8
    assert rounds in (None, forest.rounds)
    for trees in (0, 7, forest.rounds):
        assert forest.history["train"][trees] == pytest.approx(mean_loss(NORMAL, y, forest.predict(X, trees)))
    assert forest.history["validation"][-1] == pytest.approx(
        mean_loss(NORMAL, y_new, forest.predict(new)), abs=0.1
    )


def test_a_constant_deviation_leaves_the_fit_of_the_mean_as_it_is_alone():
    (X, y, *_), (new, y_new, *_) = draw(1000, 2), draw(4000, 3)
    alone = tj.boost(SQUARED, X, y).predict(new)
    for shared in (None, [1]):
        mean, sigma = tj.boost(NORMAL, X, y, shared=shared).predict_response(new).T
        assert np.std(y_new - mean) < 1.02 * np.std(y_new - alone)
        np.testing.assert_allclose(sigma, np.std(y_new - mean), rtol=0.07 if shared else 0.25)
    assert np.ptp(sigma) == 0


def test_a_skewed_target_does_not_mix_the_scale_into_the_location():
    def student(y, F):
        return -jax.scipy.stats.t.logpdf(y, jnp.exp(F[2]), F[0], jnp.exp(F[1]))

    X = np.random.default_rng(0).normal(size=(1000, 3))
    forest = tj.boost(student, X, np.exp(X[:, 0] + 0.1 * X[:, 1]), outputs=3, max_rounds=0)
    np.testing.assert_array_equal(forest.mixing, np.eye(3))


def test_the_order_of_the_outputs_does_not_matter():
    X, y, *_ = draw(500, 4, 0.6)
    swapped = tj.boost(lambda y, F: NORMAL(y, F[::-1]), X, y, outputs=2, learning_rate=0.2).predict(X)
    np.testing.assert_allclose(
        swapped[:, ::-1], tj.boost(NORMAL, X, y, learning_rate=0.2).predict(X), atol=1e-4
    )


def test_continuing_on_the_same_rows_does_not_shrink_the_deviation():
    (X, y, *_), (new, y_new, *_), forest = draw(600, 5), draw(4000, 6), None
    for _ in range(3):
        forest = tj.boost(NORMAL, X, y, rounds=25, start=forest)
    mean, sigma = forest.predict_response(new).T
    assert forest.rounds == 75 and np.std(y_new - mean) < 0.75
    assert np.mean(np.abs(y_new - mean) < 1.96 * sigma) == pytest.approx(0.95, abs=0.03)


def test_a_noisy_output_stops_alone():
    X, y, mean, _ = draw(1000, 7)
    noise = 1000 * np.random.default_rng(0).normal(size=1000)
    F = tj.boost(SQUARED, X, np.column_stack([noise, y])).predict(X)
    assert np.std(F[:, 0]) < 100 and np.std(F[:, 1] - mean) < 0.3


def test_shared_thresholds_of_an_ordinal_loss_are_recovered():
    def ordinal(y, F):
        return -jnp.log(jnp.diff(jax.nn.sigmoid(F[1:] - F[0]), prepend=0, append=1)[y])

    random, cuts = np.random.default_rng(0), np.array([-2.0, 0.0, 3.0])
    x = random.integers(-1, 2, 4000)
    y = np.digitize(2.0 * x + random.logistic(size=4000), cuts)
    F = tj.boost(ordinal, x, y, outputs=4, shared=[1, 2, 3], start=[0, -1, 0, 1]).predict([-1, 0, 1])
    np.testing.assert_allclose(F[:, 1:] - F[:, :1], cuts - [[-2], [0], [2]], atol=0.35)
    assert not np.ptp(F[:, 1:], axis=0).any()


@pytest.mark.parametrize("shift", [0, 1e4])
def test_a_mixture_starts_with_its_components_apart(shift):
    def mixture(y, F):
        parts = jax.scipy.stats.norm.logpdf(y, F[1:3], jnp.exp(F[3:]))
        return -jax.nn.logsumexp(jax.nn.log_sigmoid(jnp.array([F[0], -F[0]])) + parts)

    random = np.random.default_rng(0)
    y = shift + np.where(random.random(3000) < 0.3, random.normal(-4, 1, 3000), random.normal(5, 2, 3000))
    logit, *rest = tj.boost(mixture, y, y, outputs=5, max_rounds=0).predict([[0.0]])[0]
    found = np.array([special.expit([logit, -logit]), np.array(rest[:2]) - shift, np.exp(rest[2:])])
    np.testing.assert_allclose(found[:, np.argsort(found[1])], [[0.3, 0.7], [-4, 5], [1, 2]], atol=0.12)
