"""Losses with kinks. The truth is a linear programme's, scikit-learn's, or that of a smooth form of the problem."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn.linear_model import Lasso

import taylorjax as tj
from taylorjax.program.derivatives import differentiable
from taylorjax.program.freezing import freeze
from taylorjax.program.kinks import smoothing

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4))
Y = 2 * X[:, 0] + RNG.standard_t(2, 60)


def least_pinball(X, y, level):
    return -scipy.optimize.linprog(-y, A_eq=X.T, b_eq=0 * X[0], bounds=(level - 1, level)).fun


SPELLINGS = {
    "abs": lambda r: jnp.sum(jnp.abs(r) / 2 + 0.3 * r),
    "maximum": lambda r: jnp.maximum(0.8 * r, -0.2 * r).sum(),
    "minimum": lambda r: jnp.sum(0.8 * r - jnp.minimum(r, 0)),
    "min": lambda r: -jnp.stack([-0.8 * r, 0.2 * r, 1 + r**2]).min(0).sum(),
    "relu": lambda r: jnp.sum(jax.nn.relu(r) - 0.2 * r),
    "clip": lambda r: jnp.sum(jnp.clip(r, 0, np.inf) - 0.2 * r),
    "clamp": lambda r: jnp.sum(jax.lax.clamp(0.0, r, 1e9) - 0.2 * r),
    "where": lambda r: -jnp.where(r < 0, 0.2 * r, -0.8 * r).sum(),
    "indicator": lambda r: jnp.sum(r * (0.8 - (r < 0))),
    "where of numbers": lambda r: jnp.sum(r * jnp.where(r < 0, -0.2, 0.8)),
    "sign": lambda r: jnp.sum(r * jnp.sign(r) / 2 + 0.3 * r),
    "scan": lambda r: jax.lax.scan(lambda total, r: (total + jnp.abs(r) / 2 + 0.3 * r, None), 0.0, r)[0],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_quantile_regression_however_it_is_spelt(name):
    fit = tj.minimize(lambda b: SPELLINGS[name](Y - X @ b), np.zeros(4), covariance=True)
    assert fit.success and fit.loss == pytest.approx(least_pinball(X, Y, 0.8), rel=1e-9)
    assert np.isnan(fit.standard_errors).all() and "at a kink" in fit.message


def test_quantile_regression_in_any_units_and_with_ties():
    rng = np.random.default_rng(1)
    for case in range(12):
        X = np.column_stack(
            [np.ones(150), rng.integers(3, size=(150, 3)) + case % 2 * rng.normal(size=(150, 3))]
        )
        y = rng.poisson(3 + np.abs(X[:, 1])) + 10.0 ** rng.integers(5)
        units = 10 ** rng.uniform(-4, 4, 4)
        fit = tj.minimize(lambda b, X, y: SPELLINGS["maximum"](y - X @ b), np.zeros(4), (X * units, y))
        assert fit.success and fit.loss == pytest.approx(least_pinball(X, y, 0.8), rel=1e-6)


def test_a_lasso_path_has_exact_zeros_plainly_and_in_lanes():
    wide = np.random.default_rng(2).normal(size=(12, 20))

    def fit(alpha):
        return tj.minimize(
            lambda b: jnp.mean((Y[:12] - wide @ b) ** 2) / 2 + alpha * jnp.abs(b).sum(), np.zeros(20)
        )

    alphas = np.geomspace(0.01, 10, 8)
    truth = [Lasso(a, fit_intercept=False, tol=1e-14, max_iter=10**6).fit(wide, Y[:12]).coef_ for a in alphas]
    path = jax.vmap(fit)(alphas)
    assert path.success.all() and not truth[-1].any()
    for found in path.theta, [fit(alpha).theta for alpha in alphas]:
        np.testing.assert_allclose(found, truth, rtol=1e-6, atol=0)


def test_the_best_uniform_approximation_is_chebyshevs():
    x = np.cos(np.linspace(0, np.pi, 41))
    fit = tj.minimize(lambda c: jnp.abs(x**4 - jnp.polyval(c, x)).max(), np.ones(4))
    assert fit.success
    np.testing.assert_allclose([*fit.theta, fit.loss], [0, 1, 0, -1 / 8, 1 / 8], atol=1e-8)


def test_curved_kinks():
    valley = tj.minimize(lambda x: 8 * jnp.abs(x[0] ** 2 - x[1]) + (1 - x[0]) ** 2, [-1.2, 1])
    laplace = tj.minimize(
        lambda t: jnp.abs(Y[1:] - t[0]).sum() / t[1] + 59 * jnp.log(t[1]), [1, 1], lower=[None, 0]
    )
    assert valley.success and laplace.success
    np.testing.assert_allclose(valley.theta, 1, rtol=1e-7)
    np.testing.assert_allclose(
        laplace.theta, [middle := np.median(Y[1:]), np.abs(Y[1:] - middle).mean()], rtol=1e-7
    )


SMOOTH = {
    "huber": lambda b: optax.huber_loss(X @ b, Y).sum(),
    "squared hinge": lambda b: jnp.sum(jnp.maximum(0, 1 - np.sign(Y) * (X @ b)) ** 2),
    "log loss": lambda b: jnp.sum(jnp.maximum(F := X @ b, 0) - (Y > 0) * F + jnp.log1p(jnp.exp(-jnp.abs(F)))),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_loss_that_uses_these_operations(name, compilations):
    loss = SMOOTH[name]
    with compilations() as compiled:
        alone = tj.minimize(loss, np.full(4, 0.1))
    assert alone.success and "kink" not in alone.message and len(compiled) <= 2
    penalised = tj.minimize(lambda b: loss(b) + 8 * jnp.abs(b).sum(), np.zeros(4))
    split = tj.minimize(lambda u: loss(u[:4] - u[4:]) + 8 * u.sum(), np.zeros(8), lower=0)
    assert penalised.success and (penalised.theta == 0).any()
    np.testing.assert_allclose(penalised.theta, split.theta[:4] - split.theta[4:], rtol=1e-6, atol=0)


def test_a_kink_in_a_constraint():
    fit = tj.minimize(
        lambda b: jnp.sum((b - np.array([3, -2, 0.5])) ** 2),
        np.zeros(3),
        constraints=tj.Constraint(lambda b: jnp.linalg.norm(b, 1), upper=3),
    )
    assert fit.success and fit.multipliers[0] == pytest.approx(-2)
    np.testing.assert_allclose(fit.theta, [2, -1, 0], rtol=1e-8, atol=0)


def test_a_minimum_beyond_a_kink_has_standard_errors():
    fit = tj.minimize(lambda x: jnp.abs(x) + (x - 3) ** 2, -1e-3, covariance=True)
    np.testing.assert_allclose([fit.theta, fit.standard_errors], [2.5, 0.5**0.5], rtol=1e-8)


@pytest.mark.parametrize(
    ("loss", "start"),
    [
        (lambda x: jnp.abs(x[0] - x[1]) - 0.01 * x[0], [3, 1]),  # the floor of the valley falls for ever
        (lambda x: jnp.where(x > 0, x, 1 - x), 2),  # a jump, with no least value
    ],
)
def test_no_success_where_there_is_no_minimum(loss, start):
    fit = tj.minimize(loss, start)
    assert not fit.success and fit.loss < loss(np.array(start, float))


def test_missing_cells_under_a_mask():
    gaps = np.where(np.arange(60) % 7 == 0, np.nan, Y)
    fit = tj.minimize(lambda b: jnp.where(np.isnan(gaps), 0, jnp.abs(gaps - X @ b)).sum(), np.zeros(4))
    known = ~np.isnan(gaps)
    assert fit.success and fit.loss == pytest.approx(2 * least_pinball(X[known], Y[known], 0.5), rel=1e-9)


def test_a_slight_ridge_at_the_start_is_left():
    fit = tj.minimize(lambda x: jnp.abs(x[0] - 1) + x[1] ** 2 - 1e-3 * jnp.maximum(x[1], -x[1]), [0, 0])
    assert fit.success
    np.testing.assert_allclose(np.abs(fit.theta), [1, 5e-4], rtol=1e-7)


def test_a_where_keeps_its_sense_exactly_on_the_kink():
    def loss(m, y):
        return -jnp.where(y < m, y - m, m - y).sum()

    for y in np.random.default_rng(0).integers(20, size=(10, 9)):
        fit = tj.minimize(loss, y[0], (y,))
        assert fit.success and fit.theta == pytest.approx(np.median(y), abs=1e-8)


def test_the_median_of_dates_that_are_close_together():
    dates = 1.6e9 + 0.01 * Y[1:] ** 2
    fit = tj.minimize(lambda t: jnp.abs(dates - t).sum(), 0)
    assert fit.success and fit.theta == pytest.approx(np.median(dates), abs=2e-4)  # the mean is 0.1 away


def test_a_restart_from_a_local_minimum_ends_no_higher():
    def loss(x):  # a narrow notch, beside a wide valley that is less deep
        return jnp.minimum(50 * jnp.abs(x - 100), 1 + 0.1 * jnp.abs(x - 101))

    for start in 100.001, 99.999, 100:
        fit = tj.minimize(loss, start)
        assert fit.success and fit.theta == pytest.approx(100, rel=1e-9)


def test_of_two_factors_only_the_one_that_vanishes_is_zero():
    fit = tj.minimize(lambda t: jnp.abs(t[0] * t[1]) + (t[0] - 0.1) ** 2 + (t[1] - 3) ** 2, [1, 1])
    assert fit.success
    np.testing.assert_allclose(fit.theta, [0, 3], rtol=1e-8, atol=0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda t: jax.nn.logsumexp(X @ t) + jax.nn.softplus(X @ t).sum() + jnp.abs(Y) @ X @ t,
        lambda t: -jax.scipy.stats.expon.logpdf(Y**2, scale=t[0]).sum(),
        lambda t: jnp.sum(jnp.abs(Y - X @ t) ** 1.5),
    ],
)
def test_losses_that_can_be_seen_to_have_no_kink_get_no_code_for_one(loss):
    assert smoothing.count(differentiable(freeze(loss, np.ones(4)))) == 0
