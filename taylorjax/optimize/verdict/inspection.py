"""The verdict on a point where the steps have slowed down: check the expansion against the real loss."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from taylorjax.optimize.control import choose, like
from taylorjax.optimize.linalg.dense import dot, ratio
from taylorjax.optimize.problem import Point, Problem
from taylorjax.optimize.verdict.curvature import Curvature, analyse
from taylorjax.optimize.verdict.status import DRIFTING, STUCK, WAVERING
from taylorjax.optimize.verdict.stopping import Course, accuracy, gain, loss_noise
from taylorjax.optimize.verdict.watch import SLOW_STEPS

# A walk goes out to this many times the size of theta.
_FURTHEST = 256.0


class Findings(NamedTuple):
    excess: Array  # the remaining Newton step over what is allowed
    stationary: Array
    concave: Array
    descends: Array  # the loss falls, without first rising, towards `lowest`
    lowest: Array
    levels_off: Array  # in some direction the loss has stopped changing for good
    unresolved: Array  # theta is so far along a valley that rounding it blurs all that the run has gained


def inspect(problem: Problem, point: Point, course: Course, reason: Array, refine: bool) -> Findings:
    """Look at the true curvature and, unless the run simply has further to go, walk away from the point."""
    curvature, stuck = analyse(problem, point, course, refine), reason == STUCK
    judged = accuracy(problem, point, course, curvature.stiffness, curvature.newton, stuck)
    at_limit = (stuck | (reason == WAVERING)) & (judged.near | judged.rounded)
    stationary = judged.level & ((judged.excess <= 1) | at_limit)
    # What the remaining Newton step would gain is no evidence against a minimum.
    remaining = jnp.where(stationary, 4 * jnp.abs(dot(problem.slope(point), curvature.newton)), 0)
    margin = loss_noise(problem, point, course, curvature.stiffness.diagonal) + remaining
    # After a long crawl, a flat direction may be a curved valley that still falls, which no straight walk can
    # follow. Its slope shows only from the very floor.
    on_floor = judged.excess <= jnp.minimum(1e3 * problem.eps / course.tol, 1)
    settled = (on_floor | at_limit) & (curvature.hidden_gain <= jnp.where(on_floor, 4, 1e-4) * margin)
    stationary &= settled | ~curvature.singular | (course.steps < SLOW_STEPS)
    wanted = stationary | stuck | (reason == DRIFTING) | (curvature.hidden_gain > margin)
    walk = _walk(problem, point, course, curvature, margin, wanted)

    one_sided = jnp.any(walk.endless & walk.rose.reshape(-1, 2)[:, ::-1].ravel())
    # A loss that ignores the length of theta is also flat outwards only, but stays flat right up to zero.
    idle = jnp.abs(curvature.idle_part - point.theta) < jnp.abs(curvature.idle_part)
    shrunk, notable = problem.clip(jnp.where(idle, 2.0**-20, 1) * point.theta), jnp.any(idle)
    one_sided &= ~(notable & (problem.loss(shrunk) <= point.loss + margin))
    levels_off = one_sided | (jnp.any(walk.endless) & ~jnp.any(walk.rose))
    concave = curvature.concave
    if problem.lower is not None:
        # Negative curvature may point out of the box; the walk has tried what is inside.
        touching = (point.theta == problem.lower) | (point.theta == problem.upper)
        concave &= ~jnp.any(touching & problem.free(point))  # type: ignore[operator]
    descends = walk.lowest_loss < point.loss
    terms = dot(curvature.stiffness.pull, jnp.abs(point.theta))
    unresolved = notable & (problem.eps**1.25 * terms > gain(point, course))
    return Findings(judged.excess, stationary, concave, descends, walk.lowest, levels_off, unresolved)


def _power_of_two(value: Array) -> Array:
    return jnp.exp2(jnp.round(jnp.log2(value)))


class _Walk(NamedTuple):
    ray: Array  # each direction gives two rays
    distance: Array
    floor: Array  # the least loss on this ray so far
    lowest: Array
    lowest_loss: Array
    rose: Array  # for each ray
    endless: Array


def _walk(
    problem: Problem, point: Point, course: Course, curvature: Curvature, margin: Array, wanted: Array
) -> _Walk:
    """Follow each ray in growing strides until the loss rises. A clear minimum costs one evaluation a ray."""
    theta, h = point.theta, curvature.stiffness.diagonal
    size = jnp.where(course.extent > 0, course.extent, 1)
    # Lengths and strides are powers of two, so that a walk along a Newton step lands on its end.
    length = _power_of_two(jnp.max(jnp.abs(curvature.directions) / size, axis=1))
    directions, bends = ratio(curvature.directions, length[:, None]), ratio(curvature.bends, length**2)
    # Begin where the curvature alone should lift the loss well clear of the margin.
    closest = problem.eps**0.75
    first = jnp.clip(jnp.sqrt(ratio(32 * margin, jnp.abs(bends), closest**2)), closest, 2.0**-10)
    first = _power_of_two(jnp.nan_to_num(first, nan=closest)).astype(theta.dtype)
    rays, number = 2 * len(directions), np.arange(2 * len(directions))

    def next_ray(ray: Array) -> Array:
        return jnp.min(jnp.where((number >= ray) & (jnp.repeat(length, 2) > 0), number, rays))

    def stride(walk: _Walk) -> _Walk:
        line = walk.ray // 2
        distance = jnp.maximum(walk.distance, first[line])
        step = jnp.where(walk.ray % 2 == 0, distance, -distance) * directions[line]
        there = problem.clip(theta + step)
        loss = problem.loss(there)
        # A flat direction is known only to rounding, and so is a far point on it.
        blur = margin + problem.eps**1.5 * dot(h * step, step) + problem.eps**2 * dot(h * there, there)
        rose = ~(loss <= walk.floor + blur)
        lower = (loss < point.loss - blur) & (loss < walk.lowest_loss) & jnp.isfinite(loss)
        far = distance >= _FURTHEST
        endless = far & ~rose & jnp.all(there == theta + step)
        over, this_ray = rose | far, jnp.arange(rays) == walk.ray
        new = _Walk(
            next_ray(walk.ray + over),
            jnp.where(
                over, 0, distance * jnp.where((distance < 2.0**-6) & (loss >= point.loss - blur), 4, 2)
            ),
            jnp.where(over, point.loss, jnp.minimum(walk.floor, loss)),
            *choose(lower, (there, loss), (walk.lowest, walk.lowest_loss)),
            walk.rose | (this_ray & rose),
            walk.endless | (this_ray & endless),
        )
        return like(walk, new)

    none, zero = jnp.zeros(rays, bool), jnp.zeros((), theta.dtype)
    start = _Walk(next_ray(jnp.int32(0)), zero, point.loss, theta, point.loss, none, none)
    return lax.while_loop(lambda walk: wanted & (walk.ray < rays), stride, start)
