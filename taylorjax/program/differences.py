"""The derivative along one direction from differences, where autodiff has none."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

type Box = tuple[Array | None, Array | None]

# The first step, as a power of the rounding error. It is on the long side, as adaptive solvers are noisy.
_FIRST_STEP = 0.3
# If that step bends or is lost in noise, as for a date or a parameter near zero, these multiples are tried.
_LADDER = (1.0, 1e2, 1e-2, 1e4, 1e-4, 1e8, 1e-6, 1e12, -1.0)
# The second step over the first. No ratio of small whole numbers is near it, so rounded changes cannot look straight.
_FAR = (3 + 5**0.5) / 2
# A step is good if the second difference is below this share of the first. The error is about its square.
_STRAIGHT = 3e-4


def along(
    fn: Callable[[Array], Array], x: Array, value: Array, direction: Array, box: Box, measure: Callable
) -> Array:
    """d fn(x + t · direction) / dt, by two steps to the side where the box has room. `value` is fn(x).

    `measure` gives the size of a change in fn.
    """
    precision = jnp.finfo(x.dtype)
    size = jnp.where(jnp.abs(x) > precision.tiny**0.2, jnp.abs(x), 1)  # `off_zero` stays below this
    first = precision.eps**_FIRST_STEP / jnp.max(jnp.abs(direction) / size)
    ahead, behind = (_room(x, sign * direction, box) for sign in (1, -1))
    # In a corner neither side may be open. The entries that would leave the box then stay where they are.
    ahead = jnp.where(ahead + behind > 0, ahead, jnp.inf)
    straight = max(_STRAIGHT, 4 * precision.eps**_FIRST_STEP)

    def attempt(carry: tuple) -> tuple:
        rung, least, best = carry
        step = first * jnp.array(_LADDER, x.dtype)[rung]
        step = jnp.clip(
            jnp.where((_FAR * step > ahead) & (behind > ahead), -step, step), -behind / _FAR, ahead / _FAR
        )
        near, far = lax.map(
            lambda k: fn(jnp.clip(x + k * step * direction, *box)) - value, jnp.array([1, _FAR], x.dtype)
        )
        bend = jnp.nan_to_num(measure(far - _FAR * near) / measure(far), nan=jnp.inf).astype(x.dtype)
        slope = ((_FAR**2 * near - far) / (_FAR * (_FAR - 1) * step)).astype(value.dtype)
        better = (rung == 0) | (bend < least / 2)
        return rung + 1, jnp.where(better, bend, least), jnp.where(better, slope, best)

    start = jnp.int32(0), jnp.array(jnp.inf, x.dtype), jnp.zeros_like(value)
    moves = jnp.any(jnp.clip(x + first * direction, *box) != jnp.clip(x - first * direction, *box)) & (
        first < jnp.inf
    )
    return lax.while_loop(lambda c: moves & (c[0] < len(_LADDER)) & (c[1] > straight), attempt, start)[2]


def _room(x: Array, direction: Array, box: Box) -> Array:
    """How many times `direction` fits between x and the box's walls."""
    if box[0] is None or box[1] is None:
        return jnp.array(jnp.inf, x.dtype)
    walls = jnp.where(direction > 0, box[1], box[0])
    return jnp.min(jnp.where(direction == 0, jnp.inf, jnp.abs((walls - x) / direction)))
