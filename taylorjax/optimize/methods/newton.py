"""Newton's method: minimise the second-order expansion."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from taylorjax.inputs.options import check_traceable
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.linalg.dense import diagonal, identity, restrict
from taylorjax.optimize.methods.lean_newton import LeanNewton
from taylorjax.optimize.methods.protocol import GOING, STUCK, Course, Method, Step, step_size
from taylorjax.optimize.methods.safeguarded_newton import REUSE_FROM, SafeguardedNewton
from taylorjax.optimize.methods.sampled_newton import SampledNewton, sample_size
from taylorjax.optimize.problem import MAX_DENSE, Problem, only
from taylorjax.program.contents import widest


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Newton:
    """Newton's method: epsilon = −shrinkage · (h + damping)⁻¹ g.

    With `damping="auto"` a trust region picks the damping: none while the plain step works, more when the
    loss disagrees with its expansion. A number is added to the Hessian's diagonal and every step is taken,
    so `damping=0` is the textbook method, which can head for a maximum.
    """

    damping: ArrayLike | str = "auto"
    shrinkage: ArrayLike = 1.0

    default_steps = 5000

    def prepare(self, problem: Problem, layout: Layout) -> tuple[Method, ArrayLike]:
        if layout.size > MAX_DENSE:
            raise ValueError(
                f"theta0 has {layout.size:,} parameters, and Newton's dense Hessian is limited to "
                f"{MAX_DENSE:,}. Use method=tj.NewtonCG(), which needs only Hessian-vector products."
            )
        shrinkage, valid = check_traceable("shrinkage", self.shrinkage, layout.dtype, above=0, at_most=1)
        if not isinstance(self.damping, str):
            damping, also_valid = check_traceable("damping", self.damping, layout.dtype, at_least=0)
            return _FixedDamping(damping, shrinkage), valid & also_valid
        if self.damping != "auto":
            raise ValueError(f'damping must be "auto" or a number, not {self.damping!r}.')
        return SafeguardedNewton(shrinkage, _opening(problem, layout.size, shrinkage)), valid

    def tree_flatten(self) -> tuple[tuple, Hashable]:
        word = self.damping if isinstance(self.damping, str) else None
        return (None if word else self.damping, self.shrinkage), word

    @classmethod
    def tree_unflatten(cls, word: str | None, numbers: tuple) -> "Newton":
        return cls(word or numbers[0], numbers[1])


def _opening(problem: Problem, size: int, shrinkage: Array) -> Method | None:
    if problem.constraints:
        return None
    if sample_size(problem, size):
        return SampledNewton(shrinkage)
    # The lean one takes a Hessian at every trial. With no array wider than theta, that is cheap beside its solve.
    lean = problem.least_squares or size < REUSE_FROM or widest(problem.function) <= size
    return LeanNewton(shrinkage) if lean else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _FixedDamping:
    damping: Array
    shrinkage: Array

    dense = True

    def init(self, problem: Problem, theta: Array) -> None:
        return None

    def step(self, problem: Problem, memory: None, course: Course) -> Step:
        point = (problem.expand_gauss_newton if problem.least_squares else problem.expand_twice)(course.theta)
        g, free = problem.slope(point), problem.free(point)
        h = restrict(point.hessian + jnp.where(identity(g.size), self.damping, 0), free) / self.shrinkage
        epsilon = -g / h[0] if g.size == 1 else -jnp.linalg.solve(h, g)
        solved = jnp.all(jnp.isfinite(epsilon))
        theta = point.theta + jnp.where(solved, only(free, epsilon), 0)
        nu = step_size(g, epsilon, 1 / jnp.mean(diagonal(h)))
        return Step(point, theta, None, nu, jnp.where(solved, GOING, STUCK))
