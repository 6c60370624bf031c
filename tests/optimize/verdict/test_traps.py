"""Losses on which other optimisers are silently wrong. They share one program, so that it compiles once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj
from taylorjax.optimize.verdict.status import Status

SAMPLE = np.random.default_rng(0).normal(size=50) + 2
CUBIC_MINIMUM = (np.sqrt(34) - 4) / 6


def logistic(x, y):
    x, y = np.array(x, float), np.array(y, float)
    return lambda a, b: jnp.sum(jax.nn.softplus(a + b * x) - y * (a + b * x))


def normal(data):
    return lambda mean, sd: jnp.sum(jnp.log(sd) + (data - mean) ** 2 / (2 * sd**2))


def one(loss):
    return lambda x, y: loss(x) + (y - 1) ** 2


LOSSES = {
    "cubic": one(lambda x: 2 - 3 * x + 4 * x**2 + 2 * x**3),
    "saddle": lambda x, y: x**2 - y**2 + y**4 / 2,
    "cross saddle": lambda x, y: x * y + (x**4 + y**4) / 4,
    "log barrier": one(lambda x: x - jnp.log(x)),
    "root": one(lambda x: x - 2 * jnp.sqrt(x)),
    "tiny": lambda x, y: 1e-10 * (x - 3) ** 2 + 1e-30 * (y - 1) ** 2,
    "valley": lambda x, y: (x + y - 2) ** 2,
    "minus log": one(lambda x: -jnp.log(x)),
    "fading": one(lambda x: 1 + jnp.exp(-x)),
    "linear": one(lambda x: x),
    "separable": logistic([-2, -1, 1, 2], [0, 0, 1, 1]),
    "nearly separable": logistic([1, 2, 3, 3, 4, 5], [0, 0, 0, 1, 1, 1]),
    "large sample": normal(SAMPLE * 1e4),
    "small sample": normal(SAMPLE * 1e-6),
    "inflection": one(lambda x: x**3),
    "turned inflection": lambda x, y: (x + y - 3) ** 2 + (x - y - 1) ** 3,
    "quartic": one(lambda x: x**4),
    "kink": lambda x, y: jnp.abs(x - y) + 0.1 * (x + y) ** 2,
    "far well": one(lambda x: -jnp.exp(-((x - 3) ** 2))),
    "date": one(lambda x: jnp.sum(jnp.log1p((x - 1.7e9 - np.array([-1, 0.25, 1.5])) ** 2))),
    "nearly linear": one(lambda x: jnp.logaddexp(x - 3, 3 - x)),
    "cusp": one(lambda x: jnp.sqrt(jnp.abs(x + 1))),
    "underflow": one(lambda x: jnp.log(jnp.exp(x) + jnp.exp(2 * x)) - 1.5 * x),
    "pole": one(lambda x: jnp.log(jnp.maximum(x, 0))),
    "ratio": lambda x, y: (x / y - 2) ** 2,
    "constant": lambda x, y: 0 * x + 1.0,
}
methods = pytest.mark.parametrize(
    "method", [tj.Newton(), tj.NewtonCG(), tj.LBFGS()], ids=lambda m: type(m).__name__
)


@jax.jit
def loss(theta, index):
    return jax.lax.switch(index, list(LOSSES.values()), theta[0], theta[1])


def solve(name, start, method):
    return tj.minimize(loss, start, np.array(list(LOSSES).index(name)), method)


@methods
@pytest.mark.parametrize(
    ("name", "start", "minimum"),
    [
        ("cubic", [1, 1], [CUBIC_MINIMUM, 1]),
        ("cubic", [-1, 1], [CUBIC_MINIMUM, 1]),
        ("saddle", [0, 0], [0, 1]),
        ("saddle", [1, 0], [0, 1]),
        ("cross saddle", [0, 0], [1, 1]),
        ("log barrier", [10, 1], [1, 1]),
        ("log barrier", [1e-9, 0], [1, 1]),
        ("root", [10, 1], [1, 1]),
        ("tiny", [0, 0], [3, 1]),
        ("large sample", [0, 1], [SAMPLE.mean() * 1e4, SAMPLE.std() * 1e4]),
        ("small sample", [0, 1], [SAMPLE.mean() * 1e-6, SAMPLE.std() * 1e-6]),
        ("quartic", [0, 1], [0, 1]),
        ("quartic", [1, 0], [0, 1]),
        ("underflow", [20, 1], [0, 1]),
        ("far well", [100, 0], [3, 1]),
        ("nearly linear", [1e4, 0], [3, 1]),
    ],
)
def test_finds_the_minimum(name, start, minimum, method):
    result = solve(name, start, method)
    assert result.success
    np.testing.assert_allclose(np.abs(result.theta), minimum, rtol=1e-7, atol=1e-13)


@methods
def test_a_parameter_far_from_the_origin_is_still_found_exactly(method):
    result = solve("date", [1.7e9 + 9, 1], method)
    assert result.success and result.theta[0] - 1.7e9 == pytest.approx(0.25, abs=1e-5)


@methods
@pytest.mark.parametrize("start", [[0, 0], [1, 1], [0.3, 7.1]])
def test_a_flat_valley_is_a_minimum(start, method):
    result = solve("valley", start, method)
    assert result.success and result.theta.sum() == pytest.approx(2, abs=1e-7)


@methods
def test_a_loss_that_ignores_the_length_of_theta_has_a_minimum(method):
    result = solve("ratio", [1, 1], method)
    assert result.success and result.theta[0] / result.theta[1] == pytest.approx(2)


@methods
@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("cubic", [-2, 1]),
        ("minus log", [1, 1]),
        ("fading", [0, 0]),
        ("pole", [1, 1]),
        ("linear", [0, 0]),
        ("separable", [0, 0]),
        ("separable", [1, -3]),
        ("nearly separable", [0, 0]),
        ("inflection", [0, 1]),
        ("inflection", [1, 0]),
        ("turned inflection", [3, 0]),
    ],
)
def test_no_minimum_is_no_success(name, start, method):
    result = solve(name, start, method)
    assert result.status is Status.DIVERGED and "bounds" in result.message
    assert np.isfinite(result.theta).all() and -np.inf < result.loss < LOSSES[name](*np.array(start, float))


@methods
@pytest.mark.parametrize(("name", "start"), [("kink", [3, 1]), ("constant", [1, 1])])
def test_kinks_and_plateaus_are_no_success(name, start, method):
    result = solve(name, start, method)
    assert result.status in (Status.STALLED, Status.MAX_STEPS) or (result.success and result.loss < 1e-12)


@methods
@pytest.mark.parametrize(("name", "cause"), [("log barrier", "loss is NaN"), ("cusp", "respect to theta[0]")])
def test_a_bad_start_ends_at_once(name, cause, method):
    result = solve(name, [-1, 0], method)
    assert (result.status, result.steps, list(result.theta)) == (Status.BAD_START, 0, [-1, 0])
    assert cause in result.message


def test_a_curved_valley_that_falls_for_ever_is_no_success():
    def loss(x):  # the infimum on this side is reached as x[0] = −x[1] goes to infinity
        return jnp.sum((x[0] + x[1] * x[2] ** np.arange(1, 4) - np.array([0.032, 0.056, 0.099])) ** 2)

    for start in [1.2, -1.2, 0.98], [2, -2, 0.9], [1, -1, 0.5]:
        result = tj.minimize(loss, start)
        assert not result.success and result.loss == pytest.approx(6.0167e-5, rel=1e-3)
    beyond = tj.minimize(loss, [0, 0.02, 1.5])  # on the other side the three points are fitted exactly
    assert beyond.success and beyond.theta[2] == pytest.approx((0.099 - 0.056) / (0.056 - 0.032))


def test_descent_that_only_a_mixture_of_flat_directions_shows():
    result = tj.minimize(lambda t: t[0] * t[1] * t[2] + jnp.sum(t**4), [0, 0, 0])
    assert result.success and result.loss == pytest.approx(-1 / 256)
