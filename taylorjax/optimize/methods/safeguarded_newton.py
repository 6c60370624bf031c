"""The default method: Newton's step inside a trust region that is indifferent to the parameters' units.

Least squares steps with Gauss-Newton curvature, which makes this Levenberg-Marquardt, and a large problem
updates its Hessian while the steps stay good. Either way the verdict waits for the true Hessian.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.control import choose, like, when
from taylorjax.optimize.linalg.dense import diagonal, dot, norm, ratio, restrict
from taylorjax.optimize.linalg.trust_region import MAX_REFUSALS, Ball, BallStep, ball_step, box_step
from taylorjax.optimize.methods.protocol import Proposal, step_size
from taylorjax.optimize.problem import Point, Problem, only, only_block
from taylorjax.optimize.verdict import stopping
from taylorjax.optimize.verdict.status import RUNNING, SETTLED, STUCK, WAVERING, Status
from taylorjax.optimize.verdict.stopping import Course, accuracy, decrease, dense_stiffness, immobile
from taylorjax.optimize.verdict.watch import SLOW_STEPS

_FEW_PARAMETERS = 12


class _Tuning(NamedTuple):
    fading: float  # the share of a parameter's stiffness that is remembered for a step
    restraint: float  # at most; a parameter that merely happens to be near zero must be able to leave it
    first_reach: float  # the first damped step, as a share of theta


# Chosen by the share of standard hard problems solved from many random starts.
_EXACT, _GAUSS_NEWTON = _Tuning(0.7, 1e6, 1.0), _Tuning(0.9, 10.0, 0.2)


class _Memory(NamedTuple):
    ball: Ball
    stiffness: Array  # of each parameter, with a fading memory
    size: Array  # of each parameter: its magnitude, or a fading memory of it as it passes through zero
    damping: Array
    exact: Array  # the point's Hessian is the true one
    wants_exact: Array  # the next one has to be
    decrement: Array  # −g·epsilon for the step being tried; infinite if it is damped
    steady: Array  # the curvature hardly changed along the last step
    landed: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SafeguardedNewton:
    shrinkage: Array

    safeguarded = True
    knows_accuracy = True
    uses_hessian = True

    def init(self, problem: Problem, theta: Array) -> _Memory:
        zero, no = jnp.zeros((), theta.dtype), jnp.bool_(False)
        zeros, exact = jnp.zeros_like(theta), jnp.bool_(not problem.least_squares)
        return _Memory(Ball.unknown(theta), zeros, zeros, zero, exact, exact, zero + jnp.inf, no, no)

    def evaluate(self, problem: Problem, memory: _Memory, point: Point, theta: Array, fresh: Array) -> Point:
        if not problem.approximates_hessian(theta):
            return problem.expand_twice(theta)
        if problem.least_squares:
            trial = problem.expand_gauss_newton(theta)
        else:
            trial = _secant_update(point, problem.expand(theta))
        wanted = _wants_exact(problem, memory, fresh)
        return when(wanted, problem.with_hessian, trial)

    def review(
        self, problem: Problem, memory: _Memory, point: Point, trial: Point, course: Course, fresh: Array
    ) -> tuple[Array, _Memory]:
        free, step = problem.free(point), trial.theta - point.theta
        before, after = (only(free, jnp.abs(diagonal(p.hessian))) for p in (point, trial))
        fall = decrease(problem, point, trial, stopping.loss_noise(problem, point, course, before))
        agreement = memory.ball.agreement(problem, trial, fall)
        accepted, ball = memory.ball.reviewed(agreement, fresh)
        undamped = memory.decrement < jnp.inf
        # Towards a degenerate point, such as 0 in x³, the curvature keeps falling by a third or more a step.
        bend = dot(step, dot(only_block(free, trial.hessian), step))
        steady = jnp.abs(dot(step, only(free, trial.gradient - point.gradient)) - bend) < 0.05 * bend
        new = memory._replace(
            ball=ball,
            steady=accepted & ~fresh & steady & jnp.all(jnp.abs(after - before) <= 0.1 * after),
            landed=~fresh & jnp.where(accepted, undamped & (jnp.abs(agreement - 1) < 1e-3), memory.landed),
        )
        if not problem.approximates_hessian(step):
            return accepted, new

        if problem.least_squares:
            # Gauss-Newton drops a term that matters once the residuals have stopped shrinking.
            wants_exact = jnp.where(accepted, fall < 1e-4 * trial.loss, memory.exact)
        else:
            wants_exact = ~((agreement > 0.5) & (agreement < 1.9) & undamped)
        # A trial at the point itself was only a request for the true Hessian.
        same = jnp.all(step == 0) & ~fresh & ~memory.exact
        exact = jnp.where(accepted | fresh | same, _wants_exact(problem, memory, fresh), memory.exact)
        unmoved = memory._replace(steady=memory.steady & jnp.all(jnp.abs(after - before) <= 0.1 * after))
        new = choose(same, unmoved, new)._replace(exact=exact, wants_exact=(wants_exact & ~fresh) | same)
        return accepted | same, new

    def step(self, problem: Problem, memory: _Memory, point: Point, course: Course) -> tuple[Proposal, Any]:
        free, g = problem.free(point), problem.slope(point)
        h = only_block(free, point.hessian)
        tuning = _GAUSS_NEWTON if problem.least_squares else _EXACT
        size = jnp.maximum(jnp.abs(point.theta), memory.size / 2)
        stiffness = _stiffness(h, g, size, tuning.fading * memory.stiffness)
        scale = _restrained(stiffness, size, course.steps, tuning.restraint)
        own_size = norm(scale * only(g != 0, point.theta))
        radius = memory.ball.radius(scale, jnp.maximum(tuning.first_reach * own_size, norm(g / scale)))
        untried = (memory.ball.reach == 0) & (not problem.least_squares)
        newton_radius = jnp.where(untried, jnp.inf, 1.5 * radius)
        unit = 1 / scale

        def solve(slope: Array, free: Array | None) -> BallStep:
            scaled = restrict(h * unit * unit[:, None], free)
            found = ball_step(scaled, slope * unit, radius, newton_radius, memory.damping)
            return found._replace(step=self.shrinkage * found.step * unit)

        theta, found = box_step(problem, point, lambda v: dot(h, v), solve, g.size)
        epsilon, newton = theta - point.theta, found._replace(step=found.step / self.shrinkage)
        decrement = -dot(g, newton.step)
        stuck = immobile(problem, point, course, epsilon) | (memory.ball.refusals >= MAX_REFUSALS)
        signal = lax.cond(
            stuck | stopping.in_sight(problem, point, course, decrement),
            lambda: _signal(problem, memory, point, course, newton, stuck),
            lambda: jnp.int32(RUNNING),
        )
        new = memory._replace(
            ball=memory.ball.tried(epsilon, scale, radius, -dot(g + dot(h, epsilon) / 2, epsilon)),
            stiffness=stiffness,
            size=size,
            damping=found.damping,
            decrement=jnp.where(found.interior, decrement, jnp.inf),
        )
        if problem.approximates_hessian(theta):
            slow = (decrement > 0.5 * memory.decrement) & (not problem.least_squares)
            new = new._replace(wants_exact=memory.wants_exact | slow)
            # No verdict rests on an approximate Hessian: stay here and get the true one.
            unproven = (signal != RUNNING) & ~memory.exact
            new = choose(unproven, memory._replace(wants_exact=jnp.bool_(True)), new)
            theta, signal = jnp.where(unproven, point.theta, theta), jnp.where(unproven, RUNNING, signal)
        nu = step_size(g, found.step, self.shrinkage / jnp.mean(diagonal(h)))
        return Proposal(theta, nu, signal, memory.landed, memory.exact), like(memory, new)


def _signal(
    problem: Problem, memory: _Memory, point: Point, course: Course, newton: BallStep, stuck: Array
) -> Array:
    judged = accuracy(problem, point, course, dense_stiffness(point, problem.free(point)), newton.step, stuck)
    accurate = newton.interior & (judged.excess <= 1)
    wavering = (memory.ball.refusals > 0) | (-dot(problem.slope(point), newton.step) >= memory.decrement)
    wavering &= newton.interior & judged.near & judged.level
    signal = jnp.where(wavering, WAVERING, jnp.where(accurate | judged.rounded, SETTLED, RUNNING))
    # A steady, clearly definite Hessian is proof of a minimum. Anything less is inspected.
    proven = accurate & memory.steady & (newton.pivot > problem.eps**0.5)
    return jnp.where(proven, Status.CONVERGED, jnp.where(stuck, STUCK, signal)).astype(jnp.int32)


def _wants_exact(problem: Problem, memory: _Memory, fresh: Array) -> Array:
    return memory.wants_exact | (fresh & (not problem.least_squares))


def _secant_update(point: Point, trial: Point) -> Point:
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


def _restrained(stiffness: Array, size: Array, steps: Array, restraint: float) -> Array:
    """The trust region's metric: a step's length is ‖metric · step‖.

    By stiffness alone, a rate on which the loss hardly depends just now is flung to where it never matters
    again. So the few parameters of a formula move in proportion to their own sizes. Many parameters are
    usually weights that have to change sign, and restraining those takes several times the steps. A slow
    run tries both in turn.
    """
    if size.size > _FEW_PARAMETERS:
        return stiffness
    weight = stiffness * size
    most = jnp.where(steps // SLOW_STEPS % 2 == 0, restraint, 1)
    return stiffness * jnp.clip(ratio(jnp.max(weight), weight, 1), 1, most)
