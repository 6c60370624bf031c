"""Every method with bounds and fixed parameters; the large-scale methods; least squares."""

import importlib
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import taylorjax as tj

ROOT = Path(__file__).parents[3]
NIST = ROOT.parent / "shared" / "data" / "nist"
visited = []


def bowl(theta):
    jax.debug.callback(visited.append, theta["x"])
    x = theta["x"]
    return jnp.sum((x - np.array([-1, 3, 0.5])) ** 2) + (x[2] - theta["c"] * x[0]) ** 2


@pytest.mark.parametrize(
    "method",
    [
        tj.Newton(),
        tj.Newton(damping=0.1),
        tj.NewtonCG(),
        tj.LBFGS(),
        tj.GradientDescent(0.1),
        tj.Optax(optax.adam, learning_rate=0.05),
    ],
    ids=lambda method: type(method).__name__,
)
def test_bounds_and_fixed_parameters(method):
    visited.clear()
    box = {"lower": {"x": [1, None, 0]}, "upper": {"x": [5, 2, 5]}, "fixed": {"c": True}}
    result = tj.minimize(bowl, {"x": [9, 0, 4], "c": 2}, method=method, **box)
    assert result.success and result.theta["c"] == 2
    np.testing.assert_allclose(result.theta["x"], [1, 2, 1.25], rtol=1e-7)
    assert visited and np.all((np.array(visited) >= [1, -np.inf, 0]) & (np.array(visited) <= [5, 2, 5]))


def test_bounds_at_the_edge_of_the_domain():
    def loss(x, weights):
        return weights @ jnp.array([jnp.sqrt(x[0]), x[1] * jnp.log(x[1]), x[2] ** 3])

    result = tj.minimize(loss, [3, 5, 1], np.ones(3), lower=[0, 0, -2], upper=10)
    assert result.success
    np.testing.assert_allclose(result.theta, [0, np.exp(-1), -2], rtol=1e-7)
    held = tj.minimize(loss, [3, 5, 1], np.ones(3), fixed=True)
    assert held.success and list(held.theta) == [3, 5, 1]


def test_optax_takes_optaxs_own_steps():
    def loss(theta):
        return jnp.sum((theta["w"] - 1) ** 4)

    optimizer, theta = optax.chain(optax.clip(1.0), optax.adamw(0.1)), {"w": np.array([[3.0, -2.0]])}
    result = tj.minimize(loss, theta, method=tj.Optax(optimizer), tol=0, max_steps=5)
    state = optimizer.init(theta)
    for _ in range(5):
        updates, state = optimizer.update({"w": 4 * (theta["w"] - 1) ** 3}, state, theta)
        theta = optax.apply_updates(theta, updates)
    np.testing.assert_allclose(result.theta["w"], theta["w"], rtol=1e-12)
    assert result.status is tj.Status.MAX_STEPS


@pytest.mark.parametrize(("method", "size"), [(tj.NewtonCG(), 200_000), (tj.LBFGS(), 1000)], ids=str)
def test_a_large_problem_leaves_its_saddle(method, size):
    def loss(x):
        return jnp.sum(jnp.cosh(x[1:] - 1)) + jnp.sum(jnp.diff(x[1:]) ** 2) + (x[0] ** 2 - 1) ** 2

    result = tj.minimize(loss, np.zeros(size), method=method)
    assert result.success
    np.testing.assert_allclose(np.abs(result.theta), 1, rtol=1e-7)


def test_newton_with_a_reused_hessian_agrees_with_scipy():
    def loss(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    start = np.linspace(-0.5, 2, 40)
    result = tj.minimize(loss, start, upper=0.9)
    referee = scipy.optimize.minimize(
        scipy.optimize.rosen,
        start.clip(max=0.9),
        jac=scipy.optimize.rosen_der,
        bounds=[(None, 0.9)] * 40,
        tol=1e-16,
    )
    assert result.success
    np.testing.assert_allclose(result.theta, referee.x, atol=1e-7)


def test_least_squares_does_not_stop_where_only_gauss_newton_sees_a_minimum():
    result = tj.least_squares(lambda x: (x, 1 - x**2), 0)
    assert (
        result.success
        and abs(result.theta) == pytest.approx(0.5**0.5)
        and result.loss == pytest.approx(3 / 8)
    )


def test_least_squares_with_large_residuals_and_a_bound():
    t = np.arange(1, 21) / 5

    def residuals(x):  # Brown and Dennis
        return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2

    result = tj.least_squares(residuals, [25, 5, -5, -1], lower=-10)
    referee = scipy.optimize.least_squares(residuals, [25, 5, -5, -1], bounds=(-10, np.inf), ftol=1e-15)
    assert result.success and result.theta[0] == -10 and result.loss <= referee.cost * (1 + 1e-12)
    np.testing.assert_allclose(result.theta, referee.x, rtol=1e-4)


def test_least_squares_beyond_the_reach_of_the_normal_equations():
    x = np.linspace(0, 1, 40)
    powers, y = np.vander(x, 14), np.exp(x) + 1e-3 * np.random.default_rng(0).normal(size=40)
    result = tj.least_squares(lambda b: powers @ b - y, np.zeros(14))
    assert result.success
    np.testing.assert_allclose(result.theta, np.linalg.lstsq(powers, y)[0], rtol=1e-3)


@pytest.mark.skipif(not NIST.is_dir(), reason="NIST's files are not in ../shared/data/nist")
@pytest.mark.parametrize("name", ["BoxBOD", "MGH09", "MGH10"])
def test_nists_hardest_problems(name, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "experiments" / "benchmarks"), *sys.path])
    problem = importlib.import_module("nist").read(NIST, name)
    for start in problem.starts:
        result = tj.least_squares(problem.residuals, start, covariance=True)
        assert result.success
        np.testing.assert_allclose(result.theta, problem.certified, rtol=1e-6)
        np.testing.assert_allclose(result.standard_errors, problem.errors, rtol=1e-5)
