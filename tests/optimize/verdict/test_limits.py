"""Parameters whose best value is at infinity, or next to zero; and losses with rounding noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
from jax.scipy.special import gammaln

import taylorjax as tj

methods = pytest.mark.parametrize(
    "method", [tj.Newton(), tj.NewtonCG(), tj.LBFGS()], ids=lambda m: type(m).__name__
)


@methods
def test_a_beta_binomial_at_the_binomial_limit(method):
    counts = 20, 50, 30  # of 3, 4 and 5 hits in ten, which is less spread than a binomial

    def loss(t):
        a, b = jnp.exp(t["log_size"]) * jax.nn.sigmoid(t["logit"] * np.array([1, -1]))
        terms = gammaln(
            jnp.array([*(np.arange(3, 6) + a), *(np.arange(7, 4, -1) + b), a + b, 10 + a + b, a, b])
        )
        return -terms @ np.array([*counts, *counts, 100, -100, -100, -100])

    fit = tj.minimize(loss, {"logit": 0, "log_size": 0}, method=method, covariance=True)
    assert fit.status is tj.Status.DIVERGED and "as log_size goes to +inf." in fit.message
    assert fit.loss == pytest.approx(-410 * np.log(0.41) - 590 * np.log(0.59), abs=1e-2)
    assert fit.theta["logit"] == pytest.approx(np.log(41 / 59), abs=1e-3)
    assert fit.standard_errors["logit"] == pytest.approx((1000 * 0.41 * 0.59) ** -0.5, rel=1e-3)
    assert np.isnan(fit.standard_errors["log_size"])
    assert tj.minimize(loss, fit.theta, method=method).status is tj.Status.DIVERGED


@methods
def test_a_group_with_no_events(method):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=90), np.arange(90) < 20
    y, X = np.where(group, 0, rng.poisson(np.exp(1 + x / 2))), np.column_stack([np.ones(90), x, group])
    fit = tj.minimize(
        lambda b: jnp.sum(jnp.exp(X @ b) - y * (X @ b)), np.zeros(3), method=method, covariance=True
    )
    referee = sm.Poisson(y[~group], X[~group, :2]).fit(disp=0)
    assert fit.status is tj.Status.DIVERGED and "as theta[2] goes to -inf." in fit.message
    np.testing.assert_allclose(fit.theta[:2], referee.params, rtol=1e-5)
    np.testing.assert_allclose(fit.standard_errors, [*referee.bse, np.nan], rtol=1e-5)


def test_a_saturation_that_the_data_never_reach():
    x = np.linspace(1, 5, 20)
    y = 2 * x + 0.01 * x**2
    fit = tj.least_squares(lambda t: t[0] * x / (1 + x / t[1]) - y, [1, 10], lower=0)
    assert fit.status is tj.Status.DIVERGED and "theta[1] goes to +inf" in fit.message
    assert fit.theta[0] == pytest.approx(x @ y / (x @ x), rel=1e-6)


@methods
def test_a_zero_from_maximum_is_a_minimum_and_one_from_underflow_is_not(method):
    X = np.random.default_rng(3).normal(size=(30, 3))
    X *= np.sign(X @ [1, -2, 0.5])[:, None]

    hinge = tj.minimize(lambda w: jnp.sum(jax.nn.relu(1 - X @ w) ** 2), np.zeros(3), method=method)
    fading = tj.minimize(lambda w: jnp.sum(jnp.exp(-X @ w)), np.zeros(3), method=method)
    assert hinge.success and hinge.loss < 1e-20
    assert fading.status is tj.Status.DIVERGED and fading.loss < 1e-20


@methods
def test_a_squared_hinge_converges_on_either_side_of_its_last_margin(method):
    for seed in range(40):
        X = np.random.default_rng(seed).normal(size=(30, 3))
        X *= np.sign(X @ [1, -2, 0.5])[:, None]
        fit = tj.minimize(lambda w, X: jnp.sum(jax.nn.relu(1 - X @ w) ** 2), np.zeros(3), (X,), method)
        # Newton's step lands on the margin. L-BFGS only comes as near as tol asks.
        allowed = (1e-8 * np.abs(fit.theta).max()) ** 2 if isinstance(method, tj.LBFGS) else 1e-20
        assert fit.success and fit.loss < allowed, seed


@methods
@pytest.mark.parametrize("answer", [6.6e-34, 0])
def test_a_tiny_parameter_is_not_a_zero_one(method, answer):
    fit = tj.minimize(lambda t, a: (t[0] - a) ** 2 + jnp.cosh(t[1] - 2), [1, 1], (answer,), method)
    assert fit.success and fit.theta[0] == pytest.approx(answer, rel=1e-7, abs=0)


def test_gradient_descent_ends_at_an_exact_zero():
    fit = tj.minimize(lambda x: 1 + x**2, 1, method=tj.GradientDescent(0.25))
    assert fit.success and fit.theta == 0 and fit.steps < 40


@methods
def test_a_zero_that_is_lost_in_the_rounding_of_the_data(method):
    y = np.random.default_rng(0).normal(size=500)
    fit = tj.minimize(lambda m: jnp.sum((y - y.mean() - m) ** 2), 3, method=method)
    assert fit.success and abs(fit.theta) < 1e-14


@methods
def test_a_loss_with_eight_digits_of_noise(method):
    def clean(t):
        return jnp.cosh(t[0] - 2) + (t[1] - t[0] ** 2) ** 2

    def noisy(t):  # the sum rounds theta itself, and so the gradient too
        return clean(jax.lax.optimization_barrier(t + 1e8) - 1e8) + 1e-3 * t[1]

    fit, referee = (
        tj.minimize(noisy, [0.5, 0.5], method=method),
        scipy.optimize.minimize(lambda t: clean(t) + 1e-3 * t[1], [1, 1], tol=1e-12),
    )
    assert fit.success and fit.steps < 60
    np.testing.assert_allclose(fit.theta, referee.x, rtol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_success_in_a_corner_means_that_the_quadratic_is_copositive(seed):
    rng, grid = np.random.default_rng(seed), np.random.default_rng(0).dirichlet(np.full(4, 0.3), 20_000)
    for _ in range(15):
        a = rng.normal(size=(4, 4)) + 0.8
        a = a + a.T
        fit = tj.minimize(lambda x, a: x @ a @ x, np.zeros(4), (a,), lower=0, upper=1)
        assert fit.success and (fit.loss < 0) == (np.min(np.sum(grid @ a * grid, axis=1)) < 0)


def test_a_minimum_at_a_zero_where_autodiff_has_no_derivative():
    fit = tj.minimize(lambda t: jnp.sinh(jnp.linalg.norm(t * np.array([1, 3]))) ** 2, [1, 0.3])
    assert fit.success and np.abs(fit.theta).max() < 1e-70


def test_a_dispersion_is_infinite_just_when_the_counts_vary_less_than_their_mean():
    def loss(t, y):
        mean, size = jnp.exp(t)
        return -jnp.sum(
            gammaln(y + size)
            - gammaln(size)
            + size * jnp.log(size / (size + mean))
            + y * jnp.log(mean / (size + mean))
        )

    rng = np.random.default_rng(7)
    for y in rng.poisson(10 ** rng.uniform(-0.5, 1.5, (60, 1)), (60, 150)):
        if abs(y.var() / y.mean() - 1) > 1e-3:
            first = tj.minimize(loss, [0, 0], (y,))
            expected = tj.Status.CONVERGED if y.var() > y.mean() else tj.Status.DIVERGED
            assert first.status is tj.minimize(loss, first.theta, (y,)).status is expected


@pytest.mark.parametrize(("dtype", "first", "gap"), [(np.float32, 1.6e9, 20), (np.float64, 1.6e18, 2000)])
def test_a_line_through_timestamps_that_floats_barely_tell_apart(dtype, first, gap):
    for seed in range(8):
        rng, rows = np.random.default_rng(seed), np.arange(1000)
        x = (first + gap * rng.uniform(0.8, 3) * rows).astype(dtype)
        y = (rng.normal() + 0.01 * rows + 0.1 * rng.normal(size=1000)).astype(dtype)
        fit = tj.minimize(lambda t, x, y: jnp.sum((t[0] + t[1] * x - y) ** 2), np.zeros(2, dtype), (x, y))
        # Each prediction is rounded like the intercept, which hides a tilt of as much.
        hidden = 2 * np.spacing(abs(np.asarray(fit.theta[0]))) / x.astype(float).std()
        slope = np.polyfit(x.astype(float) - first, y, 1)[0]
        assert fit.theta[1] == pytest.approx(slope, rel=0.03, abs=hidden)


def test_a_minimum_of_zero_that_rounds_below_zero_is_not_unbounded():
    rng = np.random.default_rng(0)
    fits = [
        tj.minimize(lambda t, a: t.sum() ** 2 - 2 * a * t.sum() + a * a, rng.normal(size=2), (a,))
        for a in rng.normal(size=20)
    ]
    assert any(fit.loss < 0 for fit in fits) and all(fit.success for fit in fits)
