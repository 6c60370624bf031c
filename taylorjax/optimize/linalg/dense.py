"""Dense linear algebra for symmetric systems, cheap at small sizes."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike, DTypeLike

# Up to this size plain array arithmetic beats a library call, and under vmap it does so many times over.
SMALL = 8


def dot(a: Array, b: Array) -> Array:
    """The product of a vector or matrix with a vector."""
    if b.size > SMALL:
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

    half_solve: Callable[[Array], Array]  # L⁻¹ b
    finish_solve: Callable[[Array], Array]  # L⁻ᵀ b
    pivot: Array

    def solve(self, vector: Array) -> Array:
        return self.finish_solve(self.half_solve(vector))

    @property
    def definite(self) -> Array:
        # Cholesky itself accepts singular matrices whose last pivot is rounding error.
        return self.pivot > 8 * jnp.finfo(self.pivot.dtype).eps


def cholesky(matrix: Array) -> Factor:
    size = len(matrix)
    if size > SMALL:
        lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return Factor(
            lambda b: solve_triangular(lower, b, lower=True),
            lambda b: solve_triangular(lower, b, lower=True, trans="T"),
            jnp.min(diagonal(lower) ** 2 / diagonal(matrix)),
        )
    # Eliminating on [matrix | I] leaves the pivots on the left and the inverse unit triangle on the right.
    table = jnp.concatenate([matrix, np.eye(size, dtype=matrix.dtype)], axis=1)
    for k in range(size - 1):
        below = np.arange(size)[:, None] > k
        table = table - jnp.where(below, table[:, k : k + 1] / table[k, k], 0) * table[k : k + 1]
    pivots = diagonal(table[:, :size])
    inverse = table[:, size:] * lax.rsqrt(pivots)[:, None]
    least = jnp.min(jnp.where(pivots > 0, pivots / diagonal(matrix), 0))
    return Factor(lambda b: dot(inverse, b), lambda b: dot(inverse.T, b), least)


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
