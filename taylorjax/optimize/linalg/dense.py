"""Dense linear algebra for symmetric systems, cheap at small sizes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike, DTypeLike

# Up to the first size a factorisation is written out. Up to the second, plain array arithmetic beats a library
# call, which keeps XLA from compiling the loop around it as one function.
SMALL, MEDIUM = 8, 24
# A few operations in a row round by about this many eps.
ROUNDINGS = 8


def dot(a: Array, b: Array) -> Array:
    """The product of a vector or matrix with a vector."""
    if b.size > MEDIUM:
        return jnp.dot(a, b, precision="highest")
    return jnp.sum(a * b, axis=-1)


def norm(a: Array) -> Array:
    return jnp.sqrt(dot(a, a))


def diagonal(matrix: Array) -> Array:
    return jnp.sum(jnp.where(identity(len(matrix)), matrix, 0), axis=1)


def identity(size: int) -> Array | np.ndarray:
    return np.eye(size, dtype=bool) if size <= SMALL else jnp.eye(size, dtype=bool)


def restrict(matrix: Array, free: Array | None) -> Array:
    """The matrix with the rows and columns of parameters that are not free replaced by the identity's."""
    return matrix if free is None else jnp.where(free[:, None] & free, matrix, identity(len(matrix)))


def ratio(numerator: ArrayLike, denominator: Array, otherwise: ArrayLike = 0) -> Array:
    """The quotient where the denominator is positive."""
    return jnp.where(denominator > 0, numerator / denominator, otherwise)


class Factor(NamedTuple):
    """A Cholesky factorisation. `pivot` is the least share of a diagonal entry that survived elimination."""

    solve: Callable[[Array], Array]  # A⁻¹b
    energy: Callable[[Array], Array]  # bᵀA⁻¹b
    pivot: Array
    log_determinant: Callable[[], Array]

    @property
    def definite(self) -> Array:
        # Cholesky itself accepts singular matrices whose last pivot is rounding error.
        return self.pivot > ROUNDINGS * jnp.finfo(self.pivot.dtype).eps


def cholesky(matrix: Array) -> Factor:
    return (_unrolled if len(matrix) <= SMALL else _by_rows if len(matrix) <= MEDIUM else _by_lapack)(matrix)


def _by_lapack(matrix: Array) -> Factor:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)

    def half_solve(b: Array) -> Array:
        return solve_triangular(lower, b, lower=True)

    return Factor(
        lambda b: solve_triangular(lower, half_solve(b), lower=True, trans="T"),
        lambda b: dot(half := half_solve(b), half),
        jnp.min(diagonal(lower) ** 2 / diagonal(matrix)),
        lambda: 2 * jnp.sum(jnp.log(diagonal(lower))),
    )


def _by_rows(matrix: Array) -> Factor:
    size, places = len(matrix), jnp.arange(len(matrix))
    upper = lax.fori_loop(
        0, size - 1, lambda k, a: a - jnp.outer(jnp.where(places > k, a[k] / a[k, k], 0), a[k]), matrix
    )
    pivots = diagonal(upper)
    unit = upper / pivots[:, None]

    def eliminate(b: Array) -> Array:
        return lax.fori_loop(0, size - 1, lambda k, y: y - jnp.where(places > k, unit[k], 0) * y[k], b)

    def substitute(done: Array, x: Array) -> Array:
        return x - jnp.where(places < size - done, unit[:, size - done], 0) * x[size - done]

    return Factor(
        lambda b: lax.fori_loop(1, size, substitute, eliminate(b) / pivots),
        lambda b: jnp.sum(eliminate(b) ** 2 / pivots),
        jnp.min(pivots / jnp.abs(diagonal(matrix))),
        lambda: jnp.sum(jnp.log(pivots)),
    )


def _unrolled(matrix: Array) -> Factor:
    size = len(matrix)
    # LDLᵀ on single numbers, which the compiler keeps in registers.
    rows = [jnp.unstack(row) for row in jnp.unstack(matrix)]
    a, below, inverses = list(map(list, rows)), {}, []
    for k in range(size):
        inverses.append(1 / a[k][k])
        for i in range(k + 1, size):
            below[i, k] = a[i][k] * inverses[k]
            for j in range(k + 1, i + 1):
                a[i][j] -= below[i, k] * a[j][k]

    def eliminate(b: Array) -> list[Array]:
        y = list(jnp.unstack(b))
        for i, k in below:
            y[i] -= below[i, k] * y[k]
        return y

    def solve(b: Array) -> Array:
        x = [y * inverse for y, inverse in zip(eliminate(b), inverses, strict=True)]
        for i, k in reversed(below):
            x[k] -= below[i, k] * x[i]
        return jnp.stack(x)

    shares = [a[k][k] / jnp.abs(rows[k][k]) for k in range(size)]
    return Factor(
        solve,
        lambda b: dot(jnp.stack(eliminate(b)) ** 2, jnp.stack(inverses)),
        functools.reduce(jnp.minimum, shares),
        lambda: jnp.sum(jnp.log(jnp.stack([a[k][k] for k in range(size)]))),
    )


def clearly_definite(factor: Factor, eps: float) -> Array:
    """Whether a solve keeps half of its digits."""
    return factor.pivot > eps**0.5


def scrambled(size: int, seed: int | Array, dtype: DTypeLike) -> Array:
    """A repeatable vector in (−1, 1) with no pattern. An integer hash compiles far faster than jax.random."""
    bits = lax.iota(np.uint32, size) + jnp.asarray(seed + 1, np.uint32) * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return (((bits >> 9).astype(dtype) + 0.5) / 2**22) - 1


def to_boundary(start: Array, direction: Array, radius: Array) -> Array:
    """The t ≥ 0 at which start + t·direction has length `radius`."""
    a, b, c = dot(direction, direction), dot(start, direction), dot(start, start) - radius**2
    return ratio(jnp.sqrt(jnp.maximum(b * b - a * c, 0)) - b, a)
