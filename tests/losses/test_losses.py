"""The built-in losses against SciPy's distributions, and what a forest trained on each returns."""

import pickle

import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance

import taylorjax as tj

losses = tj.losses
GROUP = np.repeat([0, 1], 1000)
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("loss", "y", "F", "truth"),
    [
        (losses.squared_error, 2.0, 0.3, lambda F: -stats.norm.logpdf(2, F)),
        (losses.absolute_error, 2.0, 0.3, lambda F: -stats.laplace.logpdf(2, F)),
        (losses.huber(1.6), 2.0, 0.3, lambda F: special.huber(1.6, 2 - F)),
        (losses.quantile(0.9), 0.4, 0.3, lambda F: mean_pinball_loss([0.4], [F], alpha=0.9)),
        (losses.log_loss, 1.0, 0.3, lambda F: -stats.bernoulli.logpmf(1, special.expit(F))),
        (losses.focal(2), 0.0, 0.3, lambda F: -(special.expit(F) ** 2) * special.log_expit(-F)),
        (losses.softmax, 1.0, np.array([0.3, 1, -1]), lambda F: -special.log_softmax(F)[1]),
        (losses.poisson, {"n": 3.0, "exposure": 0.5}, 0.3, lambda F: -stats.poisson.logpmf(3, np.exp(F) / 2)),
        (losses.gamma, 2.0, 0.3, lambda F: -stats.expon.logpdf(2, scale=np.exp(F))),
        (losses.tweedie(1.3), 2.0, 0.3, lambda F: mean_tweedie_deviance([2], [np.exp(F)], power=1.3) / 2),
        (losses.normal, 2.0, np.array([0.3, -0.4]), lambda F: -stats.norm.logpdf(2, F[0], np.exp(F[1]))),
        (
            losses.negative_binomial,
            3.0,
            np.array([0.3, -0.4]),
            lambda F: -stats.nbinom.logpmf(3, np.exp(-F[1]), special.expit(-F.sum())),
        ),
        (
            losses.censored(2),
            {"time": 3.0, "event": 1},
            0.3,
            lambda F: -stats.lognorm.logpdf(3, 2, scale=np.exp(F)),
        ),
        (
            losses.censored(2),
            {"time": 3.0, "event": 0},
            0.3,
            lambda F: -stats.lognorm.logsf(3, 2, scale=np.exp(F)),
        ),
    ],
)
def test_losses_are_the_textbook_ones_up_to_a_constant(loss, y, F, truth):
    loss = jax.jit(pickle.loads(pickle.dumps(loss)))
    assert loss(y, 2 * F) - loss(y, F) == pytest.approx(truth(2 * F) - truth(F), rel=1e-5)


def test_cox_is_statsmodels_partial_likelihood():
    from statsmodels.duration.hazard_regression import PHReg

    time, event, F = RANDOM.integers(1, 6, 40), RANDOM.integers(0, 2, 40), RANDOM.normal(size=40)
    for loss, ties in [(losses.cox, "efron"), (losses.cox_breslow, "breslow")]:
        expected = -PHReg(time, F[:, None], event, ties=ties).loglike(np.ones(1))
        assert loss({"time": time, "event": event}, F) == pytest.approx(expected)


def survival():
    time = np.exp(GROUP + RANDOM.normal(size=len(GROUP)))
    return {"time": np.minimum(time, 3), "event": time < 3}


EXPOSURE = RANDOM.uniform(0.1, 2, len(GROUP))


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        (losses.log_loss, RANDOM.random(2000) < 0.3 + 0.5 * GROUP, [0.3, 0.8]),
        (losses.huber(1), 100 * (1 + GROUP) + 10 * RANDOM.standard_cauchy(2000), [100, 200]),
        (losses.poisson, {"n": RANDOM.poisson(EXPOSURE * (2 + 5 * GROUP)), "exposure": EXPOSURE}, [2, 7]),
        (losses.gamma, RANDOM.gamma(2, 1 + 1e3 * GROUP), [2, 2002]),
        (losses.tweedie(), RANDOM.gamma(RANDOM.poisson(1 + GROUP), 50), [50, 100]),
        (losses.normal, RANDOM.normal(10 + 20 * GROUP, 1 + 4 * GROUP), [[10, 1], [30, 5]]),
        (losses.negative_binomial, RANDOM.negative_binomial(1 + GROUP, 0.1), [[9, 1], [18, 0.5]]),
        (losses.quantile([0.1, 0.9]), RANDOM.uniform(1, 2 + GROUP), [[1.1, 1.9], [1.2, 2.8]]),
        (losses.censored(), survival(), [1, np.e]),
    ],
)
def test_responses_are_the_parameters_that_made_the_data(loss, y, expected):
    forest = tj.boost(loss, GROUP, y, rounds=150, max_depth=1)
    np.testing.assert_allclose(forest.predict_response([0, 1]), expected, rtol=0.12)


def test_focal_loss_finds_each_groups_minimiser():
    y, grid = np.repeat([0, 1, 0, 1], [990, 10, 300, 700]), np.linspace(-3, 3, 6001)
    loss = losses.focal(3)
    expected = [grid[np.argmin((1 - p) * loss(0, grid) + p * loss(1, grid))] for p in (0.01, 0.7)]
    np.testing.assert_allclose(
        tj.boost(loss, GROUP, y, rounds=150, max_depth=1).predict([0, 1]), expected, atol=2e-3
    )


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (losses.log_loss, [1, -1], "between 0 and 1, but row 1"),
        (losses.softmax, [0.5, 1], "numbered from 0, but row 0"),
        (losses.poisson, [1, -2], "row 1"),
        (losses.poisson, {"n": [1, 1], "exposure": [1, 0]}, "positive exposure"),
        (losses.gamma, [0, 1], "positive y"),
        (losses.cox, [1, 2], "'time' and 'event'"),
        (losses.censored(), {"time": [1, 2], "event": [1, 2]}, "event of 0"),
    ],
)
def test_targets_outside_the_domain_are_refused(loss, y, message):
    with pytest.raises(ValueError, match=message):
        tj.boost(loss, [0, 1], y)


@pytest.mark.parametrize(("make", "value"), [("huber", 0), ("quantile", 1), ("focal", -1), ("tweedie", 2)])
def test_settings_out_of_range_are_refused(make, value):
    with pytest.raises(ValueError, match=r"must be (above|at least)"):
        getattr(losses, make)(value)
