"""Walking away from a point along a line, to see what the real loss does where its expansion says too little."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from taylorjax.optimize.control import choose, like, when
from taylorjax.optimize.linalg.dense import dot
from taylorjax.optimize.problem import Point, Problem
from taylorjax.optimize.verdict.noise import loss_noise

# Distances are powers of two, given by their exponent. At 0, the parameter that moves most does so by its own size.
FAR = 8
# Short of this distance the noise is taken to be what it is at the point.
_NEAR = -4
# With no curvature to go by, a walk starts here. It then gallops or bisects, so this only saves evaluations.
_FIRST = -10
# The first stride is expected to lift the loss by this many times the noise. Up to its square, no nearer one is tried.
_CLEAR = 4
# A flat direction is known only roughly, so the other curvatures show along it, by up to this power of eps.
BLUR = 1.5


class Ray(NamedTuple):
    reach: Array  # the distance at which the loss first rises; infinite if it never does
    lowest: Array  # where it is lowest before that
    loss: Array  # there


class _Search(NamedTuple):
    level: Array  # up to this distance the loss stays as it is
    changed: Array  # at this one it does not
    loss: Array  # there
    at: Array
    stride: Array


def walk(
    problem: Problem, point: Point, direction: Array, bend: Array, stiffness: Array, margin: Array
) -> Ray:
    """Find the nearest change in the loss beyond `margin`, and follow it down if it is a fall.

    `bend` is about the curvature along the direction, and `stiffness` what that would be if no terms cancelled.
    """
    theta, dtype = point.theta, point.theta.dtype
    nearest, never = float(jnp.finfo(dtype).minexp), jnp.array(jnp.inf, dtype)
    furthest = jnp.minimum(jnp.log2(huge(dtype) / jnp.max(jnp.abs(direction))), -nearest)
    moves, blur = jnp.any(direction != 0), jnp.sqrt(problem.eps**BLUR * jnp.nan_to_num(stiffness, posinf=0))

    def position(distance: Array) -> Array:
        return problem.clip(theta + _power_of_two(distance) * direction)

    def noise_at(distance: Array, falls: Array) -> Array:
        # The other curvatures can lift the loss, but they cannot lower it.
        return margin + jnp.where(falls, 0, blur * _power_of_two(distance)) ** 2

    def probe(search: _Search) -> _Search:
        loss = problem.loss(position(search.at))
        change = jnp.where(jnp.isfinite(loss), jnp.abs(loss - point.loss), jnp.nan)
        noise = noise_at(search.at, loss < point.loss)
        same, clear = change <= noise, change <= _CLEAR**2 * noise
        level = jnp.where(same, search.at, jnp.where(clear, search.at - 1, search.level))
        changed = jnp.where(same, search.changed, search.at)
        # Towards zero, the loss of an underflowed term may show at nothing but distance 0.
        onwards = jnp.where(level < 0, jnp.minimum(level + search.stride, 0), level + search.stride)
        at = jnp.where(
            changed < jnp.inf, jnp.floor((level + changed) / 2), jnp.minimum(onwards, jnp.ceil(furthest))
        )
        return like(
            search, _Search(level, changed, jnp.where(same, search.loss, loss), at, 2 * search.stride)
        )

    due = jnp.round(jnp.log2(2 * _CLEAR * margin / jnp.abs(bend)) / 2)
    first = jnp.where(jnp.isfinite(due), jnp.clip(due, nearest + 2, _NEAR), _FIRST)
    start = _Search(jnp.array(nearest, dtype), never, point.loss, first.astype(dtype), jnp.ones((), dtype))
    found = lax.while_loop(lambda s: moves & (s.changed - s.level > 1) & (s.level < furthest), probe, start)

    def descend(carry: tuple) -> tuple:
        distance, loss, ray, _ = carry
        there, first = position(distance), ray.loss == point.loss
        noise = noise_at(distance, loss < ray.loss).astype(loss.dtype)
        # Cancellation grows on the way to infinity, until the loss rises and falls by noise alone.
        doubt = (distance >= _NEAR) | (first & (loss < ray.loss))
        noise = when(doubt, lambda _: jnp.maximum(noise, loss_noise(problem, there, there - theta)), noise)
        real = (jnp.abs(loss - ray.loss) > noise) & jnp.isfinite(loss)
        falls = real & (loss < ray.loss)
        # Where nothing can be told after a long level stretch, nothing rises; unless that is on the way through zero.
        fades = ~real & (distance >= jnp.where(dot(jnp.sign(theta), _shares(direction, theta)) > 0, _NEAR, 2))
        new = choose(falls, Ray(never, there, loss), ray._replace(reach=jnp.where(fades, jnp.inf, distance)))
        # Minus infinity at the end of a short fall is a pole. Far off, it is more likely an underflow inside the loss.
        new = choose((loss == -jnp.inf) & ~first & (distance <= 0), ray._replace(loss=loss), new)
        # Noise that has hardly grown hides a small change only, and a longer stride may show it.
        unproven = fades & (noise <= _CLEAR * margin) & jnp.isfinite(loss)
        going = (falls | unproven) & (distance < FAR + jnp.maximum(found.changed, 0))
        going |= ~real & (distance < _NEAR) & jnp.isfinite(loss)  # noise so near is no answer
        following = when(going, lambda _: problem.loss(position(distance + 1)), loss)
        return like(carry, (distance + 1, following, new, going))

    level = Ray(never, theta, point.loss)
    return lax.while_loop(
        lambda c: c[3], descend, (found.changed, found.loss, level, found.changed < jnp.inf)
    )[2]


def normalised(direction: Array, theta: Array) -> Array:
    """The direction at distance 0. Only its exponent changes, so that a walk along a step lands on its end."""
    longest = jnp.max(jnp.abs(_shares(direction, theta)))
    longest = jnp.where(longest > 0, longest, jnp.max(jnp.abs(direction)))
    usable = (longest > 0) & jnp.isfinite(longest)
    return jnp.where(usable, direction * _power_of_two(-jnp.round(jnp.log2(longest))), 0)


def huge(dtype: DTypeLike) -> float:
    """A size whose square is about to overflow."""
    return float(jnp.finfo(dtype).max) ** 0.45


def _shares(direction: Array, theta: Array) -> Array:
    return jnp.where(theta == 0, 0, direction / jnp.abs(theta))


def _power_of_two(exponent: Array) -> Array:
    """Exact, which exp2 is not, and far quicker to compile than ldexp."""
    floats = jnp.finfo(exponent.dtype)
    biased = jnp.clip(exponent, floats.minexp, floats.maxexp - 1) + (floats.maxexp - 1)
    return lax.bitcast_convert_type(biased.astype(f"int{floats.bits}") << floats.nmant, exponent.dtype)
