import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

import taylorjax as tj


def cubic(theta):
    return 2 - 3 * theta + 4 * theta**2 + 2 * theta**3


def test_the_notes_cubic():
    assert tj.expand(cubic, 1, order=4).derivatives == (5, 11, 20, 12, 0)
    epsilon = np.linspace(-2, 2, 5)
    for order, expected in enumerate([5 + 0 * epsilon, 5 + 11 * epsilon, 5 + 11 * epsilon + 10 * epsilon**2]):
        np.testing.assert_allclose(tj.expand(cubic, 1.0, order)(epsilon), expected)
    assert repr(tj.expand(cubic, 1.0)) == "Expansion(theta=1, derivatives=(5, 11, 20))"


def cauchy_derivatives(f, x, order, radius):
    """Derivatives from the values on a circle in the complex plane."""
    terms = np.fft.fft(f(x + radius * np.exp(2j * np.pi * np.arange(128) / 128))).real / 128
    return [terms[j] / radius**j * math.factorial(j) for j in range(order + 1)]


def recurrence(xp, t):
    total, state = 0, t
    for a in (0.3, 0.2, 0.1):
        total, state = total + state, xp.tanh(state * t + a * t) / (2 + state)
    return total + state


def gaussian(t):
    covariance, y = jnp.array([[t + 1, t / 2], [t / 2, t + 1]]), jnp.array([1.0, 2.0])
    return jnp.log(jnp.diag(jnp.linalg.cholesky(covariance))).sum() + y @ jnp.linalg.solve(covariance, y)


def scanned(t):
    def step(carry, a):
        state, count = carry
        return (jnp.tanh(state * t + a) / (2 + state), count + 1), state

    (state, _), states = lax.scan(step, (t, 0), t * jnp.array([0.1, 0.2, 0.3]), reverse=True)
    return states.sum() + state


@pytest.mark.parametrize(
    ("loss", "analytic"),
    [
        (jax.nn.softplus, lambda z: np.log1p(np.exp(z))),
        (jax.scipy.special.gammaln, special.loggamma),
        (lambda t: jnp.arctan(t) * jnp.sqrt(t) + 2**t, lambda z: np.arctan(z) * np.sqrt(z) + 2**z),
        (gaussian, lambda z: np.log((z + 1) ** 2 - z**2 / 4) / 2 + (5 + 3 * z) / ((z + 1) ** 2 - z**2 / 4)),
        (scanned, lambda z: recurrence(np, z)),
    ],
)
def test_order_eight_against_contour_integrals(loss, analytic):
    expected = cauchy_derivatives(analytic, 0.7, 8, 0.45)
    np.testing.assert_allclose(tj.expand(loss, 0.7, order=8).derivatives, expected, rtol=1e-6)


@jax.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (sine(x), jnp.cos(x)), lambda cosine, g: (cosine * g,))


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda t: t**2.0, (0, 0, 2, 0, 0)),
        (sine, (0, 1, 0, -1, 0)),
        (lambda t: lax.cond(t > -1, jnp.cos, lambda t: 1.0 + 0 * t, t), (1, 0, -1, 0, 1)),
        (lambda t: lax.while_loop(lambda x: x < 7, lambda x: x * (2 + t), 1 + 0 * t), (8, 12, 12, 6, 0)),
        (
            lambda t: jnp.sort(jnp.exp(t) * jnp.array([3.0, 1.0]))[0] * lax.stop_gradient(t + 1),
            (1, 1, 1, 1, 1),
        ),
        (lambda t: jnp.linalg.slogdet(jnp.array([[1 + t, t], [0, 1.0]]))[1], (0, 1, -1, 2, -6)),
        (lambda t: 3.0, (3, 0, 0, 0, 0)),
    ],
)
def test_awkward_programs_at_zero(loss, expected):
    np.testing.assert_allclose(tj.expand(loss, 0.0, order=4).derivatives, expected, atol=1e-12)


def test_a_pytree_has_jaxs_own_nested_derivatives():
    def loss(theta, X):
        return jax.nn.logsumexp(X @ theta["w"] * theta["s"])

    X, theta = np.arange(6.0).reshape(3, 2) / 5, {"w": jnp.array([0.3, -0.2]), "s": jnp.array(1.5)}
    model = tj.expand(loss, theta, args=(X,))
    expected = jax.jit(lambda t: (loss(t, X), jax.grad(loss)(t, X), jax.hessian(loss)(t, X)))(theta)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, strict=True), model.derivatives, expected)
    with pytest.raises(ValueError, match="shaped like theta"):
        model({"w": [1.0, 2.0, 3.0], "s": 0.0})


def test_a_large_theta_needs_no_tensor():
    theta, epsilon = np.random.default_rng(0).normal(size=(2, 100_000))
    model = tj.expand(lambda theta: jnp.exp(theta).sum(), theta, order=6)
    expected = np.exp(theta) @ sum(epsilon**j / math.factorial(j) for j in range(7))
    assert model(epsilon) == pytest.approx(expected, rel=1e-12)
    with pytest.raises(ValueError, match=r"1e\+30 entries"):
        _ = model.derivatives


def test_transformations_float32_and_a_changed_global(compilations):
    slopes = jax.jit(jax.vmap(jax.grad(lambda theta: tj.expand(cubic, theta).derivatives[2])))(
        jnp.arange(3.0)
    )
    np.testing.assert_array_equal(slopes, [12, 12, 12])
    assert tj.expand(cubic, np.float32(1))(0.5).dtype == np.float32
    scale = [2.0]

    def loss(theta):
        return scale[0] * theta**2

    first = tj.expand(loss, 1.0)
    assert first.derivatives == (2, 4, 4)
    scale[0] = 3.0
    with compilations() as compiled:
        assert (tj.expand(loss, 2.0).derivatives, first.derivatives) == ((12, 12, 6), (2, 4, 4))
    assert not compiled
    with compilations() as compiled:
        assert tj.expand(lambda theta: loss(theta) ** 3, 1.0).derivatives == (27, 162, 810)
    assert compiled


@pytest.mark.parametrize(
    ("loss", "order", "message"),
    [
        (cubic, -1, "order"),
        (cubic, 99, "at most 32"),
        (lambda t: t * jnp.ones(2), 2, "scalar"),
        (np.exp, 2, "jax.numpy"),
    ],
)
def test_bad_input(loss, order, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tj.expand(loss, 1.0, order)
