"""Linear algebra from products with a symmetric matrix alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.linalg.dense import dot, scrambled, to_boundary

# The diagonal is read off this many products. A prime seldom divides the width of a grid.
_COLOURS = 7
# Each round halves the error in the logarithm of a scale, so a first guess gets several.
FIRST_ROUNDS = 4
# A diagonal entry counts as at least this share of its row's length, since a probe can cancel to nothing by chance.
_OF_THE_ROW = 0.25
# Conjugate gradients end within n products in exact arithmetic. Rounding can take so many times as long.
SWEEPS = 4

type Product = Callable[[Array], Array]


class Krylov(NamedTuple):
    solution: Array
    residual: Array
    direction: Array  # the last one searched: if `cut_short`, it is not convex or leads out of the ball
    residual_square: Array
    steps: Array
    cut_short: Array
    solved: Array


def conjugate_gradients(
    product: Product, target: Array, rtol: float | Array, max_steps: int, radius: Array | None = None
) -> Krylov:
    """Solve product(x) = target, stopping before non-positive curvature or a step out of the ball."""
    square, zero = dot(target, target), jnp.zeros_like(target)

    def iterate(k: Krylov) -> Krylov:
        image = product(k.direction)
        curvature = dot(k.direction, image)
        length = k.residual_square / curvature
        convex = curvature > jnp.finfo(target.dtype).eps * dot(k.direction, k.direction)
        if radius is not None:
            convex &= length < to_boundary(k.solution, k.direction, radius)
        length = jnp.where(convex, length, 0)
        residual = k.residual - length * image
        new_square = dot(residual, residual)
        direction = jnp.where(convex, residual + new_square / k.residual_square * k.direction, k.direction)
        solution, solved = k.solution + length * k.direction, new_square <= rtol**2 * square
        return Krylov(solution, residual, direction, new_square, k.steps + 1, ~convex, solved)

    start = Krylov(zero, target, target, square, jnp.int32(0), jnp.bool_(False), square == 0)
    return lax.while_loop(lambda k: ~k.solved & ~k.cut_short & (k.steps < max_steps), iterate, start)


def equilibrate(product: Product, scale: Array, seed: int | Array, rounds: int | Array) -> Array:
    """Improve `scale` so that H / (scale ⊗ scale) has about a unit diagonal, and no row much longer.

    Each probe covers every seventh parameter, with random signs. That is exact for a narrow band; for a full
    matrix the row's length, which the same probes estimate, keeps the guess within reason.
    """
    colour = lax.iota(jnp.int32, scale.size) % _COLOURS

    def improve(turn: Array, scale: Array) -> Array:
        signs = jnp.sign(scrambled(scale.size, seed * 2 * FIRST_ROUNDS + turn, scale.dtype))

        def probe(chosen: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            image = jnp.abs(product(jnp.where(colour == chosen, signs / scale, 0)) / scale)
            return jnp.where(colour == chosen, image, found[0]), jnp.hypot(found[1], image)

        own, row = lax.fori_loop(0, min(_COLOURS, scale.size), probe, (jnp.zeros_like(scale),) * 2)
        size = jnp.maximum(own, _OF_THE_ROW * row)
        return scale * jnp.sqrt(jnp.where((size > 0) & jnp.isfinite(size), size, 1))

    return lax.fori_loop(0, rounds, improve, scale)
