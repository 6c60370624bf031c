"""Limited-memory BFGS: optax's two-loop recursion, with a line search that stays in the box."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from taylorjax.inputs.options import check_count
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.control import choose, like, when
from taylorjax.optimize.linalg.dense import dot, norm, ratio
from taylorjax.optimize.linalg.trust_region import MAX_REFUSALS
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
from taylorjax.optimize.problem import Point, Problem, only

# Armijo's condition and the limits on backing off, at their usual values (Dennis and Schnabel, 1983).
_SUFFICIENT, _SHORTEST, _LONGEST = 1e-4, 0.1, 0.5
# With no curvature to go by, the first stride is this share of theta, and later ones this multiple of the last step:
# backing off from too long a stride is quicker than growing a short one.
_FIRST_STRIDE, _LONGER = 0.1, 4


class _Memory(NamedTuple):
    pairs: Any  # optax's state
    direction: Array
    length: Array
    refusals: Array
    curvature: Array  # along the last step; not positive when the pairs have to be dropped


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LBFGS:
    """L-BFGS: Newton's step with an inverse Hessian built from the last `memory` changes of gradient."""

    memory: int = 10

    descends = True

    def prepare(self, problem: Problem, layout: Layout) -> tuple[Method, ArrayLike]:
        check_count("memory", self.memory, at_least=1)
        return self, True

    def _recursion(self) -> Any:
        import optax

        return optax.scale_by_lbfgs(self.memory)

    def init(self, problem: Problem, theta: Array) -> _Memory:
        zero, pairs = jnp.zeros((), theta.dtype), self._recursion().init(theta)
        pairs = pairs._replace(weights_memory=pairs.weights_memory.astype(theta.dtype))
        return _Memory(pairs, jnp.zeros_like(theta), zero, jnp.int32(0), zero)

    def _review(
        self, problem: Problem, memory: _Memory, point: Point, trial: Point, fresh: Array
    ) -> tuple[Array, _Memory]:
        step = trial.theta - point.theta
        promised = -dot(problem.slope(point), step)
        fall = decrease(problem, point, trial)
        accepted = problem.usable(trial) & (promised > 0) & (fall > _SUFFICIENT * promised)
        change = only(step != 0, trial.gradient - point.gradient)
        curvature = jnp.where(accepted, ratio(dot(change, step), dot(step, step)), memory.curvature)
        # Back off to the minimum of the parabola through what is known, within limits.
        parabola = jnp.nan_to_num(promised / (2 * (promised - fall)))
        shorter = jnp.clip(parabola, _SHORTEST * jnp.exp2(-1.0 * memory.refusals), _LONGEST)
        new = memory._replace(
            length=memory.length * shorter,
            refusals=jnp.where(accepted | fresh, 0, memory.refusals + 1),
            curvature=jnp.where(fresh, 0, curvature),
        )
        return accepted, like(memory, new)

    def step(self, problem: Problem, memory: _Memory, course: Course) -> Step:
        trial = problem.expand(course.theta)
        accepted, memory = self._review(problem, memory, course.point, trial, course.fresh)
        point = choose(accepted | course.fresh, trial, course.point)
        g, free = problem.slope(point), problem.free(point)

        def turn(memory: _Memory) -> _Memory:
            # Without positive curvature the pairs describe no minimum: forget them and stride downhill.
            keep = memory.curvature > 0
            pairs = memory.pairs._replace(
                count=jnp.where(keep, memory.pairs.count, 0),
                weights_memory=jnp.where(keep, jnp.maximum(memory.pairs.weights_memory, 0), 0),
                updates=only(free, memory.pairs.updates),
            )
            uphill, pairs = self._recursion().update(g, pairs, point.theta)
            direction = -only(free, uphill)
            last = norm(point.theta - course.point.theta)
            stride = jnp.where(course.steps > 0, _LONGER * last, _FIRST_STRIDE * norm(point.theta))
            downhill = -g * ratio(jnp.where(stride > 0, stride, 1), norm(g))
            direction = jnp.where(keep & (dot(direction, g) < 0), direction, downhill)
            pairs = pairs._replace(updates=jnp.where(jnp.isfinite(point.gradient), point.gradient, 0))
            return like(memory, memory._replace(pairs=pairs, direction=direction, length=jnp.ones(())))

        memory = when(memory.refusals == 0, turn, memory)
        epsilon = memory.length * memory.direction
        stuck = immobile(problem, point, epsilon) | (memory.refusals >= MAX_REFUSALS)
        # Before giving up, try once more without the pairs, which may have gone bad.
        retry = stuck & (memory.curvature > 0) & (memory.refusals > 0)
        nu = step_size(g, epsilon)
        new = memory._replace(
            curvature=jnp.where(retry, 0, memory.curvature),
            direction=jnp.where(retry, -ratio(g, memory.curvature), memory.direction),
            length=jnp.where(retry, 1 / _LONGEST, memory.length),
            refusals=jnp.where(retry, 1, memory.refusals),
        )
        signal = jnp.where(stuck & ~retry, STUCK, GOING)
        return Step(point, point.theta + epsilon, like(memory, new), nu, signal)
