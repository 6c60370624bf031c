"""Derivatives of the solution, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj


def test_first_and_second_derivatives_in_every_lane():
    def solution(a, lower, max_steps):  # log a, unless the bound or the step limit interferes
        return tj.minimize(lambda x: jnp.exp(x) - a * x, 0, lower=lower, max_steps=max_steps).theta

    def derivatives(*inputs):
        first = jax.grad(solution, (0, 1))
        return jax.jvp(lambda a: first(a, *inputs[1:]), inputs[:1], (1.0,))

    a, lower, max_steps = jnp.array([[2, 1, 2, 2], [-5, -5, 1, -5], [50, 50, 50, 1]], float)
    (by_a, by_lower), (twice, _) = jax.jit(jax.vmap(derivatives))(a, lower, max_steps.astype(int))
    # The lanes: free; started at the optimum; on the bound; not converged.
    np.testing.assert_allclose(by_a, [1 / 2, 1, 0, np.nan], rtol=1e-7)
    np.testing.assert_allclose(by_lower, [0, 0, 1, np.nan])
    np.testing.assert_allclose(twice, [-1 / 4, -1, 0, np.nan], rtol=1e-7)


def test_ridge_by_its_data_and_penalty():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(9, 3)), rng.normal(size=9)

    def solved(y, penalty):
        result = tj.least_squares(lambda b, y: (X @ b - y, jnp.sqrt(penalty) * b), np.zeros(3), (y,))
        return result.theta, result.loss

    def closed_form(y, penalty):
        b = jnp.linalg.solve(X.T @ X + penalty * np.eye(3), X.T @ y)
        return b, (jnp.sum((X @ b - y) ** 2) + penalty * b @ b) / 2

    found, expected = (jax.jit(jax.jacrev(fn, (0, 1)))(y, 0.5) for fn in (solved, closed_form))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), found, expected)


def test_a_fixed_parameter_gives_the_slope_of_the_profile():
    def profile(c):
        result = tj.minimize(lambda t: (t[0] - t[1]) ** 2 + t[0] ** 2, [0, c], fixed=[False, True])
        return result.theta, result.loss

    theta, loss = jax.jacfwd(profile)(3.0)
    np.testing.assert_allclose([*theta, loss], [0.5, 1, 3])


def test_a_loss_with_a_custom_vjp():
    @jax.custom_vjp
    def exp(x):
        return jnp.exp(x)

    exp.defvjp(lambda x: (exp(x), x), lambda x, cotangent: (cotangent * jnp.exp(x),))
    value, slope = jax.value_and_grad(lambda a: tj.minimize(lambda x: exp(x) - a * x, 0).theta)(2.0)
    assert (value, slope) == pytest.approx((np.log(2), 0.5))


def test_a_large_solution_is_differentiated_without_a_matrix():
    weights = np.linspace(1, 50, 20_000)

    def total(a):
        def loss(x):
            return jnp.sum(weights * x**2 / 2 - a * x)

        return tj.minimize(loss, np.zeros(weights.size), method=tj.NewtonCG()).theta.sum()

    assert jax.grad(total)(2.0) == pytest.approx(np.sum(1 / weights))
