"""Whether a kink is in the way: an `abs` or a `maximum` in the loss may well leave it smooth where it matters."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.control import choose, like
from taylorjax.optimize.linalg.dense import dot, norm, ratio
from taylorjax.optimize.problem import Point, Problem

# The search downhill lengthens by this factor. It gets across any range of sizes within so many evaluations.
_STRIDE, _MOST_EVALUATIONS = 16, 80
# Over the last five halvings, a smooth slope's rise shrinks 32 times. A jump keeps more than this share of itself.
_LAST_HALVINGS, _KEPT = 5, 0.25


class _End(NamedTuple):
    at: Array
    slope: Array


class _Bracket(NamedTuple):
    low: _End
    high: _End  # infinitely far, until the slope has turned
    earlier: Array  # the rise in the slope before the last halvings
    evaluations: Array


def is_in_the_way(problem: Problem, point: Point) -> Array:
    """Go downhill until the slope turns, and close in on where it rises most, to see whether it jumps."""
    theta, g = point.theta, problem.slope(point)
    way = ratio(-g, jnp.max(jnp.abs(g)))
    way = ratio(way, norm(way))
    size = dot(jnp.abs(way), jnp.abs(theta))
    size = jnp.where(size > 0, size, 1)

    def finest(at: Array | int) -> Array:
        # Any finer, and a smooth slope's rise would be mostly rounding.
        return problem.eps**0.5 * (size + jnp.abs(at))

    def narrow(old: _Bracket) -> _Bracket:
        low, high, first = old.low, old.high, old.evaluations == 0
        # The first point lies behind theta, which may be on the kink itself.
        onwards = jnp.where(first, -(2.0**_LAST_HALVINGS) * finest(0), _STRIDE * jnp.abs(low.at))
        at = jnp.where(high.at < jnp.inf, (low.at + high.at) / 2, onwards)
        there = problem.clip(wanted := theta + at * way)
        slope = dot(
            jnp.where(((there == wanted) | first) & (way != 0), problem.expand(there).gradient, 0), way
        )
        passed = (
            jnp.where(high.at < jnp.inf, ~(slope - low.slope < high.slope - slope), ~(slope < 0)) & ~first
        )
        low, high = choose(passed, (low, _End(at, slope)), (_End(at, slope), high))
        wide = high.at - low.at > 2.0**_LAST_HALVINGS * finest(low.at)
        return like(
            old,
            _Bracket(low, high, jnp.where(wide, high.slope - low.slope, old.earlier), old.evaluations + 1),
        )

    def unfinished(bracket: _Bracket) -> Array:
        wide = bracket.high.at - bracket.low.at > finest(bracket.low.at)
        return wide & (bracket.evaluations < _MOST_EVALUATIONS) & jnp.any(way != 0)

    zero = jnp.zeros((), theta.dtype)
    start = _Bracket(_End(zero, zero), _End(zero + jnp.inf, zero), zero + jnp.inf, jnp.int32(0))
    end = lax.while_loop(unfinished, narrow, start)
    return (end.high.at < jnp.inf) & (end.high.slope - end.low.slope > _KEPT * jnp.abs(end.earlier))
