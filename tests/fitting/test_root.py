"""Roots, and minima of the residuals that are none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj


def freudenstein_roth(x):
    return [x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1], x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1]]


@pytest.mark.parametrize(
    ("fn", "start", "truth", "rtol"),
    [
        (freudenstein_roth, [6, 3], [5, 4], 1e-8),
        (lambda x: jnp.arctan(x - 1), 30, 1, 1e-8),  # Newton's own step flies off
        (lambda x: jnp.sin(x), 0.5, 0, 0),
        (lambda x: x**2 - 2.2 * x + 1.21, 3, 1.1, 1e-7),  # a double root, to half of the digits
        (lambda x: [x[0] + x[1] - 3, x[0] - x[1] + 1, x[0] * x[1] - 2], [0, 0], [1, 2], 1e-8),
        (lambda x: [1e15 * (x[0] + x[1] - 3), 1e-15 * (x[0] ** 3 - x[1] + 1)], [4, 4], [1, 2], 1e-8),
        # Water with a little acid: the ions' product, and the balance of charge.
        (
            lambda c: [c[0] * c[1] - 1e-14, c[0] - c[1] - 1e-3],
            [1e-3, 1e-3],
            [1e-3 + 1e-11, 1e-11 - 1e-19],
            1e-7,
        ),
    ],
)
def test_roots(fn, start, truth, rtol):
    found = tj.root(fn, start)
    assert found.success and found.message == "Converged to a root."
    np.testing.assert_allclose(found.theta, truth, rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("fn", "start", "options", "left"),
    [
        (freudenstein_roth, [0.5, -2], {}, 4.94895),
        (lambda x: (x - 1) ** 2 + 1e-12, 3, {}, 1e-12),
        (lambda x: [x - 1, x - 1.00002], 0, {}, 1e-5),
        (lambda x: x + 1, 1, {"lower": 0}, 1),
    ],
)
def test_a_minimum_that_is_no_root(fn, start, options, left):
    found = tj.root(fn, start, **options)
    assert found.status is tj.Status.INFEASIBLE and "No root" in found.message
    assert found.violation == pytest.approx(left, rel=1e-3)


def test_an_underflow_is_no_root():
    assert not tj.root(jnp.exp, 0).success


def test_any_root_of_too_few_equations_will_do():
    found = tj.root(lambda x: x @ x - 4, [1, 3])
    assert found.success and np.linalg.norm(found.theta) == pytest.approx(2)


def test_lanes_and_derivatives():
    def solve(a):
        found = tj.root(lambda x: x**2 - a, 1)
        return found.theta, found.success

    slopes, found = jax.jit(jax.vmap(jax.grad(solve, has_aux=True)))(np.array([4.0, 9.0, -1.0]))
    np.testing.assert_allclose(slopes, [1 / 4, 1 / 6, np.nan])
    assert list(found) == [True, True, False]


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert tj.root(lambda x: x - 1.0, np.zeros(2)).success
