"""How the default method opens on very many rows: a sample gives the first guess and the Hessian.

After that, each step needs only the gradient of all the rows, which also corrects that Hessian. The sample is a guide
and no more: every step is checked against the whole loss, and the safeguarded method takes over once one disappoints.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from taylorjax.optimize.control import choose, like, when
from taylorjax.optimize.linalg.dense import cholesky, diagonal, dot, restrict
from taylorjax.optimize.methods.lean_newton import LeanNewton
from taylorjax.optimize.methods.protocol import GOING, HANDED_ON, NEAR, Course, Step, decrease, step_size
from taylorjax.optimize.methods.safeguarded_newton import secant_update
from taylorjax.optimize.problem import Point, Problem
from taylorjax.optimize.verdict import tolerance
from taylorjax.optimize.verdict.status import Ending

# The sample is at most this share of the rows, so that its few Hessians cost less than the one that proves the answer.
_SHARE = 0.1
# Its rows for each parameter. A step leaves about 2 / √rows of the error: a third at worst, and 4% at best.
_FEWEST_ROWS, _MOST_ROWS = 40, 2500
# A step is a disappointment if it promises more than this share of what the last one did.
_LAGGING = 0.5
# The true Newton step may be this many times the estimate, and a failed certificate costs a Hessian.
_MARGIN = 2


class _Memory(NamedTuple):
    hessian: Array
    promised: Array  # infinite for the step to the sample's minimum


def sample_size(problem: Problem, parameters: int) -> int:
    """Or 0, if a sample would not pay."""
    if problem.rows is None or not problem.in_blocks:
        return 0
    size = min(int(_SHARE * problem.rows.count), _MOST_ROWS * parameters)
    return size if size >= max(_FEWEST_ROWS * parameters, problem.rows.block_size()) else 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SampledNewton:
    shrinkage: Array

    def init(self, problem: Problem, theta: Array) -> _Memory:
        return _Memory(np.zeros((theta.size, theta.size), theta.dtype), np.array(np.inf, theta.dtype))  # type: ignore[arg-type]

    def step(self, problem: Problem, memory: _Memory, course: Course) -> Step:
        old, jumped = course.point._replace(hessian=memory.hessian), memory.promised == jnp.inf
        trial = problem.expand(course.theta)._replace(hessian=memory.hessian)
        usable = problem.usable(trial)
        accepted = usable & (course.fresh | (decrease(problem, old, trial) > 0))
        point = choose(accepted | course.fresh, choose(jumped, trial, secant_update(old, trial)), old)

        g = problem.slope(point)
        factor = cholesky(restrict(point.hessian, problem.free(point)))
        newton = jnp.where(factor.definite, -factor.solve(g), 0)
        promised = -dot(g, newton) / 2
        # The start may well be better than the sample's minimum, so that refusal is no failure.
        works = factor.definite & (accepted | jumped) & (promised <= _LAGGING * memory.promised)
        accurate = _MARGIN * tolerance.share(newton, jnp.abs(point.theta)) <= course.tol
        signal = jnp.where(works, jnp.where(accurate, NEAR, GOING), HANDED_ON)
        signal = jnp.where(course.fresh, jnp.where(usable, GOING, Ending.BAD_START), signal)

        onwards = point.theta + self.shrinkage * newton, like(memory, _Memory(point.hessian, promised))
        proposal, new = when(
            course.fresh & usable, lambda _: like(onwards, self._guess(problem, course)), onwards
        )
        nu = step_size(g, proposal - point.theta, self.shrinkage / jnp.mean(diagonal(new.hessian)))
        return Step(point._replace(hessian=new.hessian), proposal, new, nu, signal)

    def _guess(self, problem: Problem, course: Course) -> tuple[Array, _Memory]:
        """The sample's minimum, as nearly as it can stand for the whole's, and its Hessian."""
        assert problem.rows is not None
        theta, lean = course.theta, LeanNewton(self.shrinkage)
        rows = problem.rows.sample(sample_size(problem, theta.size))
        sample = dataclasses.replace(problem, rows=rows)

        def advance(carry: tuple) -> tuple:
            course, memory, first, _ = carry
            step = lean.step(sample, memory, course)
            first = jnp.where(course.fresh, step.point.loss, first)
            # Each parameter fits about one row's worth of the sample's own noise, so smaller gains mean nothing.
            noise = (first - step.point.loss) * theta.size / rows.count
            settled = (step.memory.promised > 0) & (step.memory.promised <= noise)
            course = course._replace(theta=step.proposal, point=Point(*step.point[:3]), fresh=False)
            return like(carry, (course, step.memory, first, (step.signal == GOING) & ~settled))

        start = course, lean.init(sample, theta), course.point.loss, np.True_
        end, memory, _, _ = lax.while_loop(lambda carry: carry[3], advance, start)
        return end.theta, _Memory(jnp.nan_to_num(memory.hessian), jnp.array(jnp.inf))
