"""How the default method opens: damped Newton with one expansion and one factorisation a trial, and no inner loop.

It is cheap to compile and to run, and most fits need nothing else. It stops where it has proof of a minimum, and
otherwise soon, for the certificate and the safeguarded step to take over.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.optimize.control import choose, like
from taylorjax.optimize.linalg.dense import cholesky, clearly_definite, diagonal, dot, identity, restrict
from taylorjax.optimize.linalg.trust_region import ACCEPTABLE, restraint
from taylorjax.optimize.methods.protocol import GOING, NEAR, SLOW, Course, Step, decrease, step_size
from taylorjax.optimize.problem import Point, Problem, only, only_block
from taylorjax.optimize.verdict import tolerance
from taylorjax.optimize.verdict.status import Ending

# The damping is a share of each parameter's stiffness. A first refusal sets it to the least that shortens a step
# along a narrow valley; it then rises and falls by this factor. The number of trials hardly depends on either.
_LEAST_DAMPING, _FACTOR = 1e-2, 4
# It falls after a step that kept this share of its promise.
_GOOD = 0.25
# The share of a parameter's stiffness that is remembered for a step, so that it is not flung where that vanishes.
_MEMORY = 0.8
# Gauss-Newton far from the data is a poor guide. It starts with steps of about half the length, and restrained.
_GAUSS_NEWTON_DAMPING, _RESTRAINT = 1.0, 10
# Nine refusals in a row have raised the damping 10⁵ times. Three steps that gain next to nothing count as much.
_MOST_SETBACKS, _IDLE = 8, 3
# Newton's method needs a few dozen trials where it works.
_MOST_TRIALS = 100
# A parameter hardly matters if doubling it would change the loss by about this share.
_SLIGHT = 1e-3
# Its curvature is real if a step changes it by less than this power of tol: two digits, which noise seldom repeats.
_REPEATED = 0.25


class _Memory(NamedTuple):
    hessian: Array
    stiffness: Array
    damping: Array
    promised: Array  # the decrease that the expansion predicts for the trial
    remaining: Array  # the trial's step as a share of theta
    setbacks: Array
    trials: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeanNewton:
    shrinkage: Array

    def init(self, problem: Problem, theta: Array) -> Any:
        zero, count, zeros = np.zeros((), theta.dtype), np.int32(0), np.zeros(theta.shape, theta.dtype)
        damping = np.array(_GAUSS_NEWTON_DAMPING * problem.least_squares, theta.dtype)
        return _Memory(np.outer(zeros, zeros), zeros, damping, zero, zero, count, count)  # type: ignore[arg-type]

    def step(self, problem: Problem, memory: _Memory, course: Course) -> Step:
        old, tol = course.point._replace(hessian=memory.hessian), course.tol
        trial = (problem.expand_gauss_newton if problem.least_squares else problem.expand_twice)(course.theta)
        fall, usable = decrease(problem, old, trial), problem.usable(trial)
        accepted = (memory.promised > 0) & (fall > ACCEPTABLE * memory.promised) & usable
        point = choose(accepted | course.fresh, trial, old)
        eased = jnp.where(memory.damping * (_FACTOR - 1) < _LEAST_DAMPING, 0, memory.damping / _FACTOR)
        damping = jnp.where(fall > _GOOD * memory.promised, eased, memory.damping)
        damping = jnp.where(
            accepted | course.fresh, damping, jnp.maximum(_FACTOR * memory.damping, _LEAST_DAMPING)
        )

        theta, free, g = point.theta, problem.free(point), problem.slope(point)
        h = only_block(free, point.hessian)
        stiffness = jnp.maximum(jnp.abs(diagonal(h)), _MEMORY * memory.stiffness)
        added = damping * stiffness
        if problem.least_squares:
            # A parameter that does not matter yet, such as the rate of a term whose amplitude is 0, waits.
            added = jnp.where(
                stiffness > 0, added * restraint(jnp.sqrt(stiffness) * jnp.abs(theta), _RESTRAINT) ** 2, 1
            )
        factor = cholesky(restrict(h + jnp.where(identity(g.size), added, 0), free))
        newton = jnp.where(factor.definite, -factor.solve(g), 0)
        target = theta + self.shrinkage * newton
        # A parameter whose answer is zero has no digits to get right, so zero itself has to be tried.
        proposal = problem.clip(jnp.where(jnp.abs(target) <= tol * jnp.abs(theta), 0, target))
        epsilon = proposal - theta
        promised = -dot(g + dot(h, epsilon) / 2, epsilon)

        remaining = tolerance.share(newton, jnp.abs(theta))
        accurate = (damping == 0) & factor.definite & (remaining <= tol)
        if problem.least_squares:  # only the true Hessian can prove anything
            signal = jnp.where(accurate, NEAR, GOING)
        else:
            # Steps that shrink so fast show that the curvature is steady, which is all that the certificate would add.
            steady = (remaining**2 <= tol * memory.remaining**2) & (promised <= tol * memory.promised)
            steady &= accepted & ~jnp.any(only(free, _unchecked(old, point, tol)) != 0)
            isolated = clearly_definite(factor, problem.eps) & _bounds_hold(problem, point, newton)
            signal = jnp.where(accurate & (memory.remaining <= tol), NEAR, GOING)
            signal = jnp.where(accurate & steady & isolated, Ending.MINIMUM, signal)
        slight = promised <= tolerance.doubtful(point.loss, problem.eps)
        idle = slight & (promised > _GOOD * memory.promised)
        setbacks = jnp.where(accepted & ~idle, 0, memory.setbacks + jnp.where(accepted, _IDLE, 1))
        hopeless = (signal == GOING) & ((setbacks > _MOST_SETBACKS) | (memory.trials >= _MOST_TRIALS))
        signal = jnp.where(course.fresh & ~usable, Ending.BAD_START, jnp.where(hopeless, SLOW, signal))

        # After a failed factorisation, the pivot says about how much damping is needed.
        damping = jnp.where(factor.definite, damping, jnp.fmax(damping, jnp.minimum(-factor.pivot, 1) / 2))
        new = _Memory(point.hessian, stiffness, damping, promised, remaining, setbacks, memory.trials + 1)
        nu = step_size(g, epsilon, self.shrinkage / jnp.mean(diagonal(h)))
        return Step(point, proposal, like(memory, new), nu, signal)


def _bounds_hold(problem: Problem, point: Point, step: Array) -> Array | bool:
    """Whether each parameter that is pressed against a bound will clearly still be after the step."""
    if problem.lower is None:
        return True
    change = jnp.sum(jnp.where(step == 0, 0, point.hessian * step), axis=1)
    return ~jnp.any(problem.pressed(point) & (jnp.abs(point.gradient) < 2 * jnp.abs(change)))


def _unchecked(old: Point, point: Point, tol: Array) -> Array:
    """The parameters that hardly matter, unless a step has shown their curvature to be real.

    Their slope may be noise, which can round to nothing.
    """
    before, h = diagonal(old.hessian), diagonal(point.hessian)
    slight = (h * point.theta**2 <= _SLIGHT * jnp.abs(point.loss)) & (point.theta != 0)
    moved = jnp.abs(point.theta - old.theta) > tol * jnp.abs(point.theta)
    return slight & ~(moved & (jnp.abs(h - before) <= tol**_REPEATED * h))
