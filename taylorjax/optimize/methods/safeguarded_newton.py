"""The default method: Newton's step inside a trust region that is indifferent to the parameters' units.

Least squares steps with Gauss-Newton curvature, which makes this Levenberg-Marquardt, and a large problem
updates its Hessian while the steps stay good. Either way the verdict waits for the true Hessian.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.control import choose, like, when
from taylorjax.optimize.linalg.dense import diagonal, dot, norm, ratio, restrict
from taylorjax.optimize.linalg.trust_region import (
    LONGEST,
    MAX_REFUSALS,
    Ball,
    BallStep,
    ball_step,
    box_step,
    restraint,
)
from taylorjax.optimize.methods.protocol import (
    GOING,
    SLOW,
    STUCK,
    Course,
    Method,
    Step,
    decrease,
    immobile,
    step_size,
)
from taylorjax.optimize.problem import Point, Problem, only, only_block
from taylorjax.optimize.verdict.tolerance import doubtful

# From this size a Hessian costs so many gradients that it is worth updating instead of recomputing.
REUSE_FROM = 24
# Up to this many parameters are taken to be those of a formula, and more to be weights.
_FEW_PARAMETERS = 12
# Newton's method is crawling if it takes this many steps; a look ahead may find a short cut.
_SLOW_STEPS = 100
# Gauss-Newton drops a term that matters once a step lowers the loss by less than this share.
_LEVELLED = 1e-4
# An updated Hessian is kept while the fall over the promise is in this range. At 2, the step met no curvature at all.
_TRUSTED = 0.5, 1.9


class _Tuning(NamedTuple):
    fading: float  # the share of a parameter's stiffness that is remembered for a step
    restraint: float  # at most; a parameter that merely happens to be near zero must be able to leave it
    first_reach: float  # the first damped step, as a share of theta


# Chosen by the share of standard hard problems solved from many random starts.
_EXACT, _GAUSS_NEWTON = _Tuning(0.7, 1e6, 1.0), _Tuning(0.9, 10.0, 0.2)


class _Memory(NamedTuple):
    hessian: Array
    ball: Ball
    stiffness: Array  # of each parameter, with a fading memory
    size: Array  # of each parameter: its magnitude, or a fading memory of it as it passes through zero
    damping: Array
    decrement: Array  # −g·epsilon for the step being tried; infinite if it is damped
    exact: Array  # the point's Hessian is the true one
    wants_exact: Array  # the next one has to be


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SafeguardedNewton:
    shrinkage: Array
    opening: Method | None

    descends = True
    dense = True
    constrains = True  # it is quick and exact enough for rounds of the method of multipliers

    def init(self, problem: Problem, theta: Array) -> _Memory:
        zero, zeros = jnp.zeros((), theta.dtype), jnp.zeros_like(theta)
        hessian, exact = jnp.outer(zeros, zeros), jnp.bool_(not problem.least_squares)
        return _Memory(hessian, Ball.unknown(theta), zeros, zeros, zero, zero + jnp.inf, exact, exact)

    def step(self, problem: Problem, memory: _Memory, course: Course) -> Step:
        point, memory = _review(problem, memory, course)
        free, g = problem.free(point), problem.slope(point)
        h = only_block(free, point.hessian)
        tuning = _GAUSS_NEWTON if problem.least_squares else _EXACT
        size = jnp.maximum(jnp.abs(point.theta), memory.size / 2)
        stiffness = _stiffness(h, g, size, tuning.fading * memory.stiffness)
        scale = _restrained(stiffness, size, course.steps, tuning.restraint)
        own_size = norm(scale * only(g != 0, point.theta))
        radius = memory.ball.radius(scale, jnp.maximum(tuning.first_reach * own_size, norm(g / scale)))
        untried = (memory.ball.reach == 0) & (not problem.least_squares)
        newton_radius = jnp.where(untried, jnp.inf, LONGEST * radius)
        unit = 1 / scale

        def solve(slope: Array, free: Array | None) -> BallStep:
            scaled = restrict(h * unit * unit[:, None], free)
            found = ball_step(scaled, slope * unit, radius, newton_radius, memory.damping)
            return found._replace(step=self.shrinkage * found.step * unit)

        theta, found = box_step(problem, point, lambda v: dot(h, v), solve, g.size)
        epsilon, newton = theta - point.theta, found.step / self.shrinkage
        decrement = -dot(g, newton)
        stuck = immobile(problem, point, epsilon) | (memory.ball.refusals >= MAX_REFUSALS)
        lagging = decrement > memory.decrement / 2
        wavering = (lagging | ~found.interior) & (decrement <= doubtful(point.loss, problem.eps))
        signal = jnp.where(
            stuck, STUCK, jnp.where(wavering | ((course.steps + 1) % _SLOW_STEPS == 0), SLOW, GOING)
        )
        new = memory._replace(
            hessian=point.hessian,
            ball=memory.ball.tried(epsilon, scale, radius, -dot(g + dot(h, epsilon) / 2, epsilon)),
            stiffness=stiffness,
            size=size,
            damping=found.damping,
            decrement=jnp.where(found.interior, decrement, jnp.inf),
            wants_exact=memory.wants_exact | (lagging & (not problem.least_squares)),
        )
        nu = step_size(g, found.step, self.shrinkage / jnp.mean(diagonal(h)))
        return Step(point, theta, like(memory, new), nu, signal, jnp.where(found.interior, newton, jnp.inf))


def _review(problem: Problem, memory: _Memory, course: Course) -> tuple[Point, _Memory]:
    """Expand the trial, take or refuse it, and choose the kind of Hessian for the next one."""
    point, fresh = course.point._replace(hessian=memory.hessian), course.fresh
    exact = memory.wants_exact | (fresh & (not problem.least_squares))
    if problem.least_squares:
        trial = when(exact, problem.with_hessian, problem.expand_gauss_newton(course.theta))
    elif course.theta.size >= REUSE_FROM:
        trial = when(exact, problem.with_hessian, secant_update(point, problem.expand(course.theta)))
    else:
        trial = problem.expand_twice(course.theta)
    fall = decrease(problem, point, trial)
    agreement = memory.ball.agreement(problem, trial, fall)
    accepted, ball = memory.ball.reviewed(agreement, fresh)
    if problem.least_squares:
        wants_exact = jnp.where(accepted, fall < _LEVELLED * trial.loss, memory.exact)
    else:
        wants_exact = ~((agreement > _TRUSTED[0]) & (agreement < _TRUSTED[1]) & (memory.decrement < jnp.inf))
    exact = jnp.where(accepted | fresh, exact, memory.exact)
    return choose(accepted | fresh, trial, point), memory._replace(
        ball=ball, exact=exact, wants_exact=wants_exact & ~fresh
    )


def secant_update(point: Point, trial: Point) -> Point:
    """The trial with the point's Hessian, corrected by the change in the gradient (BFGS)."""
    step = trial.theta - point.theta
    change, image = (only(step != 0, v) for v in (trial.gradient - point.gradient, dot(point.hessian, step)))
    gained, lost = ratio(change, dot(change, step)), ratio(image, dot(image, step))
    return trial._replace(hessian=point.hessian + jnp.outer(gained, change) - jnp.outer(lost, image))


def _stiffness(h: Array, g: Array, size: Array, remembered: Array) -> Array:
    """About the root of each parameter's curvature, and never zero. It carries the parameter's units."""
    # Where the curvature vanishes, the slope over the parameter's own size stands in for it.
    scale = jnp.sqrt(jnp.abs(diagonal(h)) + ratio(jnp.abs(g), size))
    scale = jnp.maximum(scale, remembered)

    def borrow() -> Array:
        # A parameter at zero with no curvature has no units of its own, so it takes them from the others.
        coupled = jnp.max(jnp.abs(h) * ratio(1, scale), axis=1)
        borrowed = jnp.maximum(coupled, ratio(jnp.abs(g), jnp.max(jnp.abs(g) * ratio(1, scale))))
        unitless = jnp.sqrt(jnp.maximum(jnp.max(jnp.abs(h), axis=1), jnp.abs(g)))
        return jnp.select([scale > 0, borrowed > 0, unitless > 0], [scale, borrowed, unitless], 1)

    return lax.cond(jnp.all(scale > 0), lambda: scale, borrow)


def _restrained(stiffness: Array, size: Array, steps: Array, most: float) -> Array:
    """The trust region's metric: a step's length is ‖metric · step‖.

    The few parameters of a formula are restrained. Many are usually weights that have to change sign, and
    restraining those takes several times the steps. A slow run tries both in turn.
    """
    if size.size > _FEW_PARAMETERS:
        return stiffness
    return stiffness * restraint(stiffness * size, jnp.where(steps // _SLOW_STEPS % 2 == 0, most, 1))
