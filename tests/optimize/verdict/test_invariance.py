"""Seeded properties: units and constants change nothing, and success means a minimum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def disguised(theta, factor, constant, units):
    return factor * (rosenbrock(theta / units) + constant)


@pytest.mark.parametrize(("dtype", "decades", "accuracy"), [(np.float64, 30, 1e-7), (np.float32, 5, 2e-4)])
def test_scaling_the_loss_or_theta_or_adding_a_constant(dtype, decades, accuracy):
    rng = np.random.default_rng(0)
    for start in rng.uniform(-2, 2, size=(12, 2)).astype(dtype):
        plain = tj.minimize(disguised, start, (dtype(1), dtype(0), np.ones(2, dtype)))
        # Powers of two rescale exactly, so the whole path must be the same.
        factor, *units = (4.0 ** rng.integers(-1.6 * decades, 1.6 * decades, 3)).astype(dtype)
        units = np.array(units)
        scaled = tj.minimize(disguised, start * units, (factor, dtype(0), units))
        shifted = tj.minimize(
            disguised, start, (dtype(1), dtype(10.0 ** rng.integers(3, 13)), np.ones(2, dtype))
        )
        assert plain.success and scaled.success and shifted.success
        assert scaled.steps == plain.steps and scaled.theta.dtype == dtype
        np.testing.assert_allclose([plain.theta, scaled.theta / units, shifted.theta], 1, atol=accuracy)


def polynomial(theta, linear, quadratic, cubic, quartic, turn):
    x = turn @ theta
    return linear @ x + quadratic @ x**2 + cubic @ x**3 + quartic @ x**4


@pytest.mark.parametrize("method", [tj.Newton(), tj.Newton(damping=0), tj.GradientDescent(0.05)], ids=str)
def test_success_means_a_local_minimum(method):
    """Rotated sums of quartics with many zero coefficients: saddles, inflections, flat and unbounded ones."""
    rng, successes = np.random.default_rng(1), 0
    for _ in range(150):
        terms = rng.choice([-1.0, 0, 0, 1, 1, 2], size=(4, 3)) * [[rng.integers(2)], [1], [1], [1]]
        turn = np.linalg.qr(rng.normal(size=(3, 3)))[0] if rng.integers(2) else np.eye(3)
        result = tj.minimize(polynomial, rng.normal(size=3) * rng.integers(2), (*terms, turn), method)
        if not result.success:
            continue
        successes += 1
        for x, coefficients in zip(turn @ np.asarray(result.theta), terms.T, strict=True):
            along = np.polynomial.Polynomial([0, *coefficients])
            assert abs(along.deriv()(x)) < 1e-6 and along.deriv(2)(x) > -1e-6
            assert min(along(x - 0.01), along(x + 0.01)) >= along(x) - 1e-13
    assert successes >= 15


def test_random_bounded_problems_meet_the_optimality_conditions():
    def loss(x, a, b):
        return x @ a @ x / 2 + b @ x + jnp.sum(jnp.cos(2 * x))

    rng = np.random.default_rng(2)
    for _ in range(60):
        a, b, lower = rng.normal(size=(6, 6)), rng.normal(size=6), -rng.exponential(size=6)
        a, upper = a + a.T + rng.uniform(0, 6) * np.eye(6), lower + rng.exponential(2, size=6)
        result = tj.minimize(loss, rng.normal(size=6), (a, b), lower=lower, upper=upper)
        x = np.asarray(result.theta)
        free, g = (x > lower) & (x < upper), a @ x + b - 2 * np.sin(2 * x)
        assert result.success
        np.testing.assert_allclose(np.clip(x - g, lower, upper), x, atol=1e-6)
        assert np.all(np.linalg.eigvalsh((a - np.diag(4 * np.cos(2 * x)))[np.ix_(free, free)]) > 0)


@pytest.mark.parametrize("size", [3, 12])
def test_the_ball_step_is_near_the_exact_one(size):
    from taylorjax.optimize.linalg.trust_region import ball_step

    rng, step_in_ball = np.random.default_rng(size), jax.jit(ball_step)
    for case in range(100):
        values, vectors = (
            np.sort(rng.normal(size=size) + case % 3),
            np.linalg.qr(rng.normal(size=(size, size)))[0],
        )
        parts, radius = rng.normal(size=size), 10 ** rng.uniform(-2, 2)
        parts[0] *= 1e-9 if case % 2 else 1  # the hard case: the gradient hides the least curvature
        h, g = vectors * values @ vectors.T, vectors @ parts
        step = np.asarray(step_in_ball(h, g, radius, radius, 0.0).step)
        damping = max(0, -values[0]) + np.logspace(-12, 4, 4000)
        # By duality, the largest of these is the least value in the ball.
        exact = np.max(-np.sum(parts**2 / (values + damping[:, None]), axis=1) / 2 - damping * radius**2 / 2)
        assert np.linalg.norm(step) <= radius * (1 + 1e-9)
        assert g @ step + step @ h @ step / 2 <= 0.45 * exact
