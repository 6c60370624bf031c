"""`expand` against nested `jvp`, on seeded compositions of JAX's operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import taylorjax as tj

INDEX = np.array([2, 0, 0, 3])
MATRIX = np.random.default_rng(0).normal(size=(4, 4))


def definite(x):
    return jnp.outer(x, x) + jnp.diag(2 + x**2)


def inside(x):
    return 0.5 + 0.3 * jnp.tanh(x)


# Each maps four numbers to four.
OPERATIONS = {
    **{
        fn.__name__: lambda x, fn=fn: fn(inside(x))
        for fn in (
            *(
                jnp.exp,
                jnp.exp2,
                jnp.expm1,
                jnp.log,
                jnp.log1p,
                jnp.sqrt,
                jnp.cbrt,
                lax.rsqrt,
                jnp.sin,
                jnp.tan,
            ),
            *(
                jnp.arcsin,
                jnp.arctan,
                jnp.cosh,
                jnp.arctanh,
                jnp.sinc,
                jax.nn.softplus,
                jax.nn.gelu,
                jax.nn.softmax,
            ),
            *(special.erfinv, special.gammaln, special.digamma, special.i0e, special.log_ndtr, special.entr),
        )
    },
    "powers": lambda x: inside(x) ** x + 2**x + x**3 + inside(x) ** -2 + x**2.0,
    "quotients": lambda x: (
        x / inside(x[::-1]) + 1 / inside(x[0]) + jnp.arctan2(x, 2 + x**2) + (9 + x) % inside(x)
    ),
    "kinks": lambda x: jnp.abs(x) * jnp.maximum(x, x[::-1]) + jnp.clip(x, -0.5, x[0] ** 2) + jnp.floor(x) * x,
    "where": lambda x: jnp.where(x > 0, x**2, 3.0) + jnp.select([x > 1], [x], 2.0),
    "fill": lambda x: x.at[INDEX + 1].get(mode="fill", fill_value=5.0) * x,
    "gather": lambda x: x[INDEX] * x[jnp.argmax(x)] + jnp.sort(x) + lax.top_k(x, 1)[0],
    "scatter": lambda x: (
        x.at[INDEX].add(x**2).at[1].set(4.0).at[INDEX[:2]].multiply(x[:2], unique_indices=True)
    ),
    "scatter extremes": lambda x: x.at[INDEX].max(x**2) + x.at[INDEX].min(0.1) + x.at[INDEX].subtract(2.0),
    "pad": lambda x: jnp.pad(x[:2], 1, constant_values=7.0) * jnp.concatenate([x[2:], jnp.ones(2)]),
    "slices": lambda x: (
        lax.dynamic_update_slice(x, jnp.ones(2), (jnp.argmin(x),)) * jnp.roll(x, 1) + jnp.tile(x[:2], 2)
    ),
    "reductions": lambda x: (
        x * x.prod() + x.max() * x.min() + jnp.std(x) + jnp.median(x) + special.logsumexp(x)
    ),
    "running": lambda x: jnp.cumsum(x) * jnp.cumprod(x) + lax.cummax(x) + lax.cumlogsumexp(x),
    "windows": lambda x: (
        jnp.convolve(x, x[:3], "same") + lax.reduce_window(x**2, 0.0, lax.add, (2,), (1,), "same")
    ),
    "products": lambda x: MATRIX @ x * (x @ x) + jnp.einsum("i,j,ij->j", x, x, MATRIX),
    "solve": lambda x: jnp.linalg.solve(definite(x), x) + jnp.linalg.slogdet(definite(x))[1],
    "cholesky": lambda x: jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(definite(x)), x, lower=True),
    "eigenvalues": lambda x: jnp.linalg.eigvalsh(definite(x)),
    "complex": lambda x: jnp.abs(jnp.fft.fft(x) + 9) + jnp.exp(1j * x).imag + jnp.conj(x * (1 + 2j * x)).imag,
    "stop_gradient": lambda x: x * lax.stop_gradient(x**2),
    "integers": lambda x: (
        x * (3 * x).astype(int) + jnp.interp(x, np.arange(-9.0, 9), np.arange(18.0) ** 2) / 50
    ),
    "scan": lambda x: lax.scan(
        lambda c, a: ((c[0] * a + 1, c[1] + 1), c[0] * c[1]), (x[0], 1), x, reverse=True
    )[1],
    "cond": lambda x: (
        lax.cond(x[0] > 0, jnp.sin, lambda x: jnp.ones(4), x) * lax.switch(1, [jnp.cos, jnp.square], x)
    ),
    "while": lambda x: lax.while_loop(lambda s: s[1] < 2, lambda s: (jnp.sin(s[0] * x), s[1] + 1), (x, 0))[0],
    "checkpoint": jax.checkpoint(lambda x: jnp.tanh(x * x)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_series_is_that_of_nested_jvp(name):
    random = np.random.default_rng(list(OPERATIONS).index(name))
    a, b, c, weights = random.normal(size=(4, 4))

    def loss(t):
        return weights @ OPERATIONS[name](a + b * t + c * t**2) ** 2

    derivatives = [loss]
    for _ in range(3):
        derivatives.append(lambda t, fn=derivatives[-1]: jax.jvp(fn, (t,), (1.0,))[1])
    expected = jax.jit(lambda t: [fn(t) for fn in derivatives])(0.3)
    np.testing.assert_allclose(
        tj.expand(loss, 0.3, 3).derivatives, expected, rtol=1e-8, atol=1e-10, equal_nan=False
    )


def test_a_mutable_array_is_refused():
    def loss(x):
        total = jax.new_ref(jnp.ones(()))
        total[...] *= x**3
        return total[...]

    with pytest.raises(TypeError, match="mutable"):
        tj.expand(loss, 2.0)(0.0)
