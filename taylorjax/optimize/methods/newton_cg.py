"""Newton's method without a Hessian matrix: conjugate gradients inside a trust region (Steihaug, 1983)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from taylorjax.inputs.theta import Layout
from taylorjax.optimize.control import choose, like
from taylorjax.optimize.linalg.dense import dot, norm, ratio, to_boundary
from taylorjax.optimize.linalg.krylov import FIRST_ROUNDS, SWEEPS, conjugate_gradients, equilibrate
from taylorjax.optimize.linalg.trust_region import MAX_REFUSALS, Ball, BallStep, box_step
from taylorjax.optimize.methods.protocol import (
    GOING,
    STUCK,
    Course,
    Method,
    Step,
    decrease,
    immobile,
    step_size,
)
from taylorjax.optimize.problem import Problem, only

# One step takes at most this many Hessian-vector products on each face of the box, so Ctrl-C stays prompt.
MAX_PRODUCTS = 2000
# Each face of the box costs a solve, and the next step can go on from the last of these.
_MAX_FACES = 8
# Solves get more exact as the gradient falls, by this power of its fall (Eisenstat and Walker, 1996). Less than one
# digit wastes steps, and more than three wastes products.
_FORCING, _ROUGHEST, _FINEST = 1.5, 0.1, 1e-3


class _Memory(NamedTuple):
    ball: Ball
    scale: Array  # about the square root of the Hessian's diagonal: the preconditioner and the ball's shape
    steepness: Array  # the scaled gradient's length at the previous point


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NewtonCG:
    """Safeguarded Newton steps from Hessian-vector products alone, in memory linear in the size of theta."""

    default_steps = 5000
    descends = True

    def prepare(self, problem: Problem, layout: Layout) -> tuple[Method, ArrayLike]:
        return self, True

    def init(self, problem: Problem, theta: Array) -> _Memory:
        return _Memory(Ball.unknown(theta), jnp.ones_like(theta), jnp.zeros((), theta.dtype))

    def step(self, problem: Problem, memory: _Memory, course: Course) -> Step:
        trial = problem.expand(course.theta)
        agreement = memory.ball.agreement(problem, trial, decrease(problem, course.point, trial))
        accepted, ball = memory.ball.reviewed(agreement, course.fresh)
        point, memory = choose(accepted | course.fresh, trial, course.point), memory._replace(ball=ball)

        g, free = problem.slope(point), problem.free(point)
        product = problem.hessian_product(point.theta, free)
        rounds = jnp.where(memory.ball.reach == 0, FIRST_ROUNDS, memory.ball.refusals == 0)
        scale = equilibrate(lambda v: only(free, product(v)), memory.scale, course.steps, rounds)
        steepness = norm(g / scale)
        radius = memory.ball.radius(scale, steepness)
        # The first step may be as long as it likes while the curvature is positive.
        newton_radius = jnp.where(memory.ball.reach == 0, radius / problem.eps**0.5, radius)
        rtol = jnp.clip(ratio(steepness, memory.steepness, 1) ** _FORCING, _FINEST, _ROUGHEST)

        def solve(slope: Array, free: Array | None) -> BallStep:
            def scaled(v: Array) -> Array:
                return only(free, product(v / scale) / scale)

            limit = min(SWEEPS * g.size, MAX_PRODUCTS)
            k = conjugate_gradients(scaled, -slope / scale, rtol, limit, newton_radius)
            onwards = to_boundary(k.solution, k.direction, jnp.maximum(radius, norm(k.solution)))
            step = k.solution + jnp.where(k.cut_short, onwards, 0) * k.direction
            return BallStep(step / scale, jnp.zeros_like(radius), ~k.cut_short)

        theta, _ = box_step(problem, point, product, solve, _MAX_FACES)
        epsilon = theta - point.theta
        promised = -dot(g + product(epsilon) / 2, epsilon)
        stuck = immobile(problem, point, epsilon) | (memory.ball.refusals >= MAX_REFUSALS)
        nu = step_size(g, epsilon)
        new = _Memory(memory.ball.tried(epsilon, scale, radius, promised), scale, steepness)
        return Step(point, theta, like(memory, new), nu, jnp.where(stuck, STUCK, GOING))
