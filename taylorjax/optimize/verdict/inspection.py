"""The certificate's second part, for points that are singular, degenerate, noisy or on their way to infinity."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.control import when
from taylorjax.optimize.linalg.dense import ROUNDINGS, dot, ratio
from taylorjax.optimize.problem import Point, Problem, only, only_block
from taylorjax.optimize.verdict import noise, tolerance
from taylorjax.optimize.verdict.frame import DIRECTIONS, Frame, frame, within_cone
from taylorjax.optimize.verdict.glance import Curvature
from taylorjax.optimize.verdict.walk import BLUR, FAR, Ray, normalised, walk
from taylorjax.program.derivatives import nudge
from taylorjax.program.saturation import compare

# A line is level on one side alone if the loss rises 2 to this power times as soon on the other.
_LOPSIDED = 6
# A parameter takes part in running off if it moves by this share of the one that moves most.
_TAKES_PART = 0.01
# A walk sees a gain only beyond the noise where it ends, so one of this many times the noise here may go unseen.
_UNSEEN = 64
# The Newton step, and corrections that each square its error.
_FOLLOWED = 3
# A walk needs the loss to this share of itself.
_BLURRED = 0.01
# A minimum of zero rounds below it by at most this share of the noise, which is four deviations.
_BELOW_ZERO = 0.25


class Findings(NamedTuple):
    minimum: Array
    saddle: Array  # the point is stationary, yet the loss falls nearby
    plateau: Array  # the loss is level only because it is constant, or has underflowed
    bottomless: Array  # the loss falls to minus infinity nearby, or has fallen beyond what floats resolve
    heading: Array  # if the loss levels off on the way to infinity, the sign in which each parameter goes; else zeros
    better: Array  # a point to go on from, or theta
    excess: Array  # the Newton step over what tol allows
    step: Array


class _Line(NamedTuple):
    lowest: Ray
    rises: Array
    underflows: Array
    heading: Array
    matters: Array  # the parameters whose part in the heading is beyond doubt


def inspect(problem: Problem, point: Point, curvature: Curvature, tol: Array) -> Findings:
    """Judge the slopes that exceed the measured noise, and walk the real loss where the curvature proves nothing."""
    point = point._replace(gradient=curvature.gradient)
    theta, free = point.theta, problem.free(point)
    measured, axes = noise.measure(problem, point, curvature), frame(problem, point, curvature)
    bars = noise.bar(jax.vmap(axes.split)(measured.gradient))

    def real_slopes(gradient: Array) -> Array:
        return jnp.where(jnp.abs(slopes := axes.split(gradient)) <= bars, 0, slopes)

    slopes = real_slopes(point.gradient)
    step, gain = axes.join(slopes), dot(slopes, slopes / axes.bends)
    sizes = tolerance.sizes(theta, curvature.drag, tol, problem.eps)
    excess = tolerance.share(step, sizes) / tol

    def follow(there: Array, _: None) -> tuple[Array, tuple[Point, Array]]:
        # A step along a curved valley climbs its wall. The strong directions lead back to the floor.
        reached = problem.expand(problem.clip(there))
        left = real_slopes(reached.gradient)
        back = axes.join(jnp.where(axes.weak, 0, left))
        return reached.theta + back, (reached, dot(left, left / axes.bends))

    path, gains_left = lax.scan(follow, theta + step, length=1 if curvature.hessian is None else _FOLLOWED)[1]
    stepped = jax.tree.map(lambda rows: rows[-1], path)
    steady = tolerance.polished(jnp.sqrt(ratio(gains_left[0], gain)), gain, point.loss, tol, problem.eps)
    # This much gradient is left when each parameter is as near to its best value as floats allow.
    rounding = (
        ROUNDINGS * curvature.diagonal * tolerance.grain(problem.coarsened(jnp.abs(theta)), problem.eps)
    )
    rounded = jnp.all(jnp.abs(problem.slope(point)) <= rounding)
    stationary = (excess <= 1) & (steady | rounded) & jnp.all(jnp.isfinite(curvature.diagonal))
    # A weak curvature may be that of a curved valley's wall, so no slope along it is small enough.
    stationary &= ~jnp.any(axes.weak & (slopes != 0))

    directions = [axes.directions, _single_parameters(point, curvature), theta[None], step[None]]
    concave = axes.concave
    if free is not None:
        held, loose = _bounds(problem, point, curvature, axes, measured)
        stationary &= held
        concave &= ~jnp.any(free & ((theta == problem.lower) | (theta == problem.upper)))
        directions = [only(free, rows) for rows in directions]
        if curvature.hessian is not None:
            inwards, concave_inwards = within_cone(problem, point, curvature.hessian, loose)
            directions, concave = [*directions, inwards[None]], concave | concave_inwards
    # What the step that tol allows would gain is no evidence against a minimum.
    margin = measured.loss + jnp.where(stationary, 2 * gain, 0).astype(point.loss.dtype)
    lines = lax.map(
        lambda row: _walk_both_ways(problem, point, curvature, row, margin), jnp.vstack(directions)
    )

    lowest = jax.tree.map(lambda column: column[jnp.argmin(lines.lowest.loss)], lines.lowest)
    descends, runs_off = _is_descent(problem, point, lowest), jnp.any(lines.heading != 0)
    # In a mixed direction, a parameter near zero moves by much of its size, yet changes nothing.
    sure = jnp.where(lines.matters, lines.heading, 0)
    heading = jnp.sign(jnp.sum(jnp.where(jnp.any(sure != 0), sure, lines.heading), axis=0))
    others_settled = (gain <= _UNSEEN * margin) | jnp.all((heading != 0) | (jnp.abs(step) <= tol * sizes))
    # Where one runs off alone, the noise on its way can hide what others do on a mixed line.
    alone = jnp.where(jnp.sum(lines.heading != 0, axis=1, keepdims=True) == 1, sure, 0)
    heading = jnp.where(jnp.any(alone != 0), jnp.sign(jnp.sum(alone, axis=0)), heading)
    heading = jnp.where(~descends & others_settled, heading, 0)
    fixed = jnp.bool_(False) if free is None else ~jnp.all(free)
    plateau = stationary & ~descends & (jnp.any(lines.underflows) | ~(jnp.any(lines.rises) | fixed))
    # Below the loss's noise, Newton's step is still progress if the slopes shrink.
    polishes = (
        ~stationary
        & (gains_left[-1] < gain / 2)
        & (stepped.loss <= point.loss + margin)
        & problem.usable(stepped)
    )
    better = jnp.where(descends, lowest.lowest, jnp.where(polishes, stepped.theta, theta))
    bottomless = (lowest.loss == -jnp.inf) | (
        _is_blurred(problem, point, curvature, measured.loss) & ~descends
    )
    minimum = stationary & ~(descends | runs_off | plateau | concave | bottomless)
    saddle = stationary & descends
    return Findings(minimum, saddle, plateau, bottomless, heading.astype(jnp.int8), better, excess, step)


def _is_blurred(problem: Problem, point: Point, curvature: Curvature, noise: Array) -> Array:
    """Far down a bottomless valley, rounding theta blurs the whole of the loss, and no walk can see further."""
    theta = point.theta
    blur = problem.eps**BLUR * dot(curvature.diagonal * theta, theta)
    far = problem.reference is None or jnp.any(jnp.abs(theta) > 2**FAR * problem.reference)
    noise = jnp.where(point.loss < -_BELOW_ZERO * noise, noise, 0)
    return far & (point.loss < 0) & (jnp.maximum(noise, blur) > -_BLURRED * point.loss)


def _is_descent(problem: Problem, point: Point, ray: Ray) -> Array:
    """A doubtful fall needs the gradient's word too: a filter or a solver is rough at more than one scale."""
    fall, half = point.loss - ray.loss, (ray.lowest - point.theta) / 2

    def confirm(_: Array) -> Array:
        return dot(jnp.where(half == 0, 0, problem.expand(point.theta + half).gradient), half) < 0

    return when((fall > 0) & (fall <= tolerance.doubtful(point.loss, problem.eps)), confirm, fall > 0)


def _single_parameters(point: Point, curvature: Curvature) -> Array:
    """The axes of the parameters on whose size the loss depends least."""
    theta, h = point.theta, curvature.diagonal
    weight = jnp.where((theta == 0) & (h > 0), jnp.inf, h * theta**2)
    count = min(theta.size, 1 if curvature.hessian is None else DIRECTIONS)
    chosen = jnp.arange(count) if count == theta.size else lax.top_k(-weight, count)[1]
    return jnp.where(chosen[:, None] == jnp.arange(theta.size), jnp.where(theta == 0, 1, theta), 0)


def _bounds(
    problem: Problem, point: Point, curvature: Curvature, axes: Frame, measured: noise.Noise
) -> tuple[Array, Array]:
    """Whether each bound that holds a parameter still would after the step; and the parameters that none holds."""

    def multipliers(g: Array) -> Array:
        if curvature.hessian is None:
            return g
        step = axes.join(jnp.where(axes.weak, 0, axes.split(g)))
        return g + jnp.sum(jnp.where(step == 0, 0, curvature.hessian * step), axis=1)

    forces, pressed = multipliers(point.gradient), problem.pressed(point)
    slack = jnp.abs(forces) <= noise.bar(jax.vmap(multipliers)(measured.gradient))
    pulls_away = pressed & ~slack & (jnp.sign(forces) == -jnp.sign(point.gradient))
    return ~jnp.any(pulls_away), jnp.where(pressed, slack, problem.lower != problem.upper)


def _walk_both_ways(
    problem: Problem, point: Point, curvature: Curvature, direction: Array, margin: Array
) -> _Line:
    theta, h = point.theta, curvature.diagonal
    direction = normalised(direction, theta)
    image = (
        h * direction
        if curvature.hessian is None
        else dot(only_block(problem.free(point), curvature.hessian), direction)
    )
    rays = lax.map(
        lambda way: walk(problem, point, way, dot(direction, image), dot(h * direction, direction), margin),
        jnp.stack([direction, -direction]),
    )
    near, far = jnp.min(rays.reach), jnp.max(rays.reach)
    onwards = jnp.where(rays.reach[0] >= rays.reach[1], direction, -direction)
    level = (far > FAR) & jnp.any(direction != 0)

    move = jnp.abs(onwards) * jnp.exp2(jnp.minimum(near, FAR))
    running = jnp.abs(onwards) > _TAKES_PART * jnp.abs(theta)
    matters = (h * move**2 > margin) | (jnp.sum(onwards != 0) == 1)

    def explain(_: tuple) -> tuple:
        shrunk = jnp.where(running, nudge(theta.dtype) * theta, theta)
        points = problem.clip(jnp.stack([theta, theta + onwards, shrunk]))
        own, loss = problem.of_own_term(lambda _, term: compare(term, points))
        bends = own.bends
        for function, penalty in problem.penalties:
            bends, loss = bends | compare(function, points)[0].bends, loss + penalty(points[-1])
        # A loss that ignores the length of theta is level outwards only, but also right up to zero.
        return bends & ~(loss <= point.loss + margin), own.underflows

    fades, underflows = when(level, explain, (jnp.bool_(False), jnp.bool_(False)))
    end = theta + 2.0**FAR * onwards
    one_sided = fades & (far > near + _LOPSIDED) & jnp.all(~running | (problem.clip(end) == end))
    lowest = jax.tree.map(lambda pair: pair[jnp.argmin(rays.loss)], rays)
    return _Line(
        lowest, near < jnp.inf, underflows, jnp.where(one_sided & running, jnp.sign(onwards), 0), matters
    )
