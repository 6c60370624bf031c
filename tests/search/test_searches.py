import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize
from threadpoolctl import threadpool_limits

import taylorjax as tj


def branin(theta):
    x, y = theta
    return (
        (y - 5.1 / (4 * np.pi**2) * x**2 + 5 / np.pi * x - 6) ** 2
        + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x)
        + 10
    )


def camel(theta):
    x, y = theta
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (-4 + 4 * y**2) * y**2


def test_a_grid_is_scipys():
    search = tj.grid_search(camel, [-3, -1], [2, 2], points=[31, 17])
    axes = slice(-3, 2, 31j), slice(-1, 2, 17j)
    theta, loss, grid, losses = optimize.brute(camel, axes, full_output=True, finish=None)
    np.testing.assert_allclose([*search.theta, search.loss], [*theta, loss])
    np.testing.assert_allclose(search.thetas, grid.reshape(2, -1).T, atol=1e-12)
    np.testing.assert_allclose(search.losses, losses.ravel(), atol=1e-12)


def test_a_grid_over_a_pytree_passes_over_nan_and_holds_equal_bounds():
    def loss(theta, target):
        return theta["x"] - target * jnp.log(theta["x"]) + theta["held"]

    search = tj.grid_search(loss, {"x": -5, "held": 1}, {"x": 5, "held": 1}, args=(2.0,))
    assert (search.theta, search.evaluations) == ({"x": 2, "held": 1}, 101)
    assert repr(search).startswith("GridSearch(theta={'held': 1.0, 'x': 2.0}, loss=1.6137")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator takes larger chunks")
def test_a_large_grid_stays_in_bounded_memory():
    tracemalloc.start()
    search = tj.grid_search(lambda theta: jnp.sum((theta - 0.75) ** 2), 0, [1, 1, 1], points=241)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert search.theta.tolist() == [0.75] * 3
    assert peak < 8 * search.evaluations / 4
    assert search.losses.reshape(241, 241, 241)[180, 180, 0] == 0.75**2


@pytest.mark.parametrize("search", [tj.grid_search, tj.surrogate_search])
@pytest.mark.parametrize(
    ("loss", "lower", "upper", "message"),
    [
        (camel, [0, 0], [1, np.inf], "finite"),
        (camel, None, [1, 1], "finite"),
        (camel, [0, 2], [1, 1], r"must not exceed.*theta\[1\]"),
        (camel, [0, 0], [1, 1, 1], "shaped like"),
        (lambda theta: theta, [0, 0], [1, 1], "scalar|one real number"),
        (lambda theta: theta * np.nan, 0, 1, "not finite at any"),
    ],
)
def test_bad_input(search, loss, lower, upper, message):
    with pytest.raises((TypeError, ValueError), match=message):
        search(loss, lower, upper)


def test_an_absurd_grid_is_refused_with_its_size():
    with pytest.raises(ValueError, match="1,061,520,150,601 points"):
        tj.grid_search(jnp.sum, np.zeros(6), 1)


@pytest.mark.parametrize("model", ["gp", "quadratic"])
@pytest.mark.parametrize(
    ("loss", "lower", "upper", "least"),
    [(branin, [-5, 0], [10, 15], 0.397887), (camel, [-3, -2], [3, 2], -1.031628)],
)
def test_forty_evaluations_find_the_minimum(model, loss, lower, upper, least):
    with threadpool_limits(1):  # idle BLAS threads would spin on cores that other tests need
        found = [tj.surrogate_search(loss, lower, upper, model=model, seed=seed).loss for seed in range(3)]
    assert np.median(found) == pytest.approx(least, abs=0.01)


@pytest.mark.parametrize("model", ["gp", "quadratic"])
def test_an_untraceable_loss_with_holes_at_any_scale(model):
    calls = []

    def loss(theta):
        calls.append((float(theta["a"]), float(theta["b"])))
        if theta["a"] + theta["b"] / 1e6 > 1.3:
            return np.nan if theta["a"] > 1 else -np.inf
        return 1e-9 * ((theta["a"] - 0.5) ** 2 + (theta["b"] / 1e6 - 0.6) ** 2) + 1

    search = tj.surrogate_search(loss, {"a": -2, "b": -2e6}, {"a": 2, "b": 2e6}, 25, model)
    assert search.theta == pytest.approx({"a": 0.5, "b": 6e5}, rel=0.05)
    assert calls == list(zip(search.thetas["a"], search.thetas["b"], strict=True))
    assert len(set(calls)) == 25 > np.isfinite(search.losses).sum()
    assert (np.abs(calls) <= [2, 2e6]).all()


def test_a_seed_repeats_and_a_flat_loss_fills_the_space():
    first, again, other = (tj.surrogate_search(camel, [-3, -2], [3, 2], 8, seed=seed) for seed in (1, 1, 2))
    assert first.losses.tolist() == again.losses.tolist() != other.losses.tolist()
    assert np.diff(np.sort(tj.surrogate_search(lambda theta: 1, 0, 1, 20).thetas)).max() < 0.15
