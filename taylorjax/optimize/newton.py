"""Newton's method: minimise the second-order expansion."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from taylorjax.optimize.checks import check_number
from taylorjax.optimize.control import choose, like, when
from taylorjax.optimize.inputs import Layout
from taylorjax.optimize.linalg import diagonal, dot, identity, norm, ratio, restrict
from taylorjax.optimize.method import Proposal, Stepper
from taylorjax.optimize.problem import MAX_DENSE, Point, Problem, only, only_block
from taylorjax.optimize.status import RUNNING, SETTLED, STUCK, Status
from taylorjax.optimize.stopping import Course, accuracy, decrease, dense_stiffness, immobile, loss_noise
from taylorjax.optimize.trust_region import MAX_REFUSALS, Ball, BallStep, ball_step, box_step


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Newton:
    """Newton's method: epsilon = −shrinkage · (h + damping)⁻¹ g.

    With `damping="auto"` a trust region picks the damping: none while the plain step works, more when the
    loss disagrees with its expansion. A number is added to the Hessian's diagonal and every step is taken,
    so `damping=0` is the textbook method, which can head for a maximum.
    """

    damping: Any = "auto"
    shrinkage: Any = 1.0

    default_steps = 2000

    def prepare(self, problem: Problem, layout: Layout) -> tuple[Stepper, Any]:
        if layout.size > MAX_DENSE:
            raise ValueError(
                f"theta0 has {layout.size:,} parameters, and Newton's dense Hessian is limited to "
                f"{MAX_DENSE:,}. Use method=tj.NewtonCG(), which needs only Hessian-vector products."
            )
        shrinkage, valid = check_number("shrinkage", self.shrinkage, layout.dtype, above=0, at_most=1)
        if not isinstance(self.damping, str):
            damping, also_valid = check_number("damping", self.damping, layout.dtype, at_least=0)
            return _FixedDamping(damping, shrinkage), valid & also_valid
        if self.damping != "auto":
            raise ValueError(f'damping must be "auto" or a number, not {self.damping!r}.')
        return _TrustRegion(shrinkage), valid

    def tree_flatten(self) -> tuple[Any, Any]:
        word = self.damping if isinstance(self.damping, str) else None
        return (None if word else self.damping, self.shrinkage), word

    @classmethod
    def tree_unflatten(cls, word: Any, numbers: Any) -> "Newton":
        return cls(word or numbers[0], numbers[1])


def _step_size(g: Array, epsilon: Array, h: Array) -> Array:
    """The nu of the gradient step that would go as far downhill; in one dimension it is 1/h."""
    return ratio(-dot(g, epsilon), dot(g, g), 1 / jnp.mean(diagonal(h)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _FixedDamping:
    damping: Array
    shrinkage: Array

    safeguarded = False
    knows_accuracy = False
    uses_hessian = True

    def init(self, problem: Problem, theta: Array) -> None:
        return None

    def evaluate(self, problem: Problem, memory: None, point: Point, theta: Array, fresh: Array) -> Point:
        return problem.expand_gauss_newton(theta) if problem.least_squares else problem.expand_twice(theta)

    def review(self, problem: Problem, memory: None, *_: Any) -> tuple[Array, None]:
        return jnp.bool_(True), None

    def step(self, problem: Problem, memory: None, point: Point, course: Course) -> tuple[Proposal, None]:
        g, free = problem.slope(point), problem.free(point)
        h = restrict(point.hessian + jnp.where(identity(g.size), self.damping, 0), free) / self.shrinkage
        epsilon = -g / h[0] if g.size == 1 else -jnp.linalg.solve(h, g)
        solved = jnp.all(jnp.isfinite(epsilon))
        theta = problem.clip(point.theta + jnp.where(solved, only(free, epsilon), 0))
        return Proposal(theta, _step_size(g, epsilon, h), jnp.where(solved, RUNNING, STUCK)), None


class _Memory(NamedTuple):
    ball: Ball
    scale: Array  # a step's length is ‖scale · step‖
    damping: Array
    exact: Array  # the point's Hessian is the true one, not Gauss-Newton's or an update
    wants_exact: Array  # the next one has to be
    interior: Array  # the step being tried is undamped
    decrement: Array  # −g·epsilon for that step
    steady: Array  # the last step was undamped, and the curvature hardly changed along it
    landed: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _TrustRegion:
    shrinkage: Array

    safeguarded = True
    knows_accuracy = True
    uses_hessian = True

    def init(self, problem: Problem, theta: Array) -> _Memory:
        zero, no = jnp.zeros((), theta.dtype), jnp.bool_(False)
        exact = jnp.bool_(not problem.least_squares)
        return _Memory(Ball.unknown(theta), jnp.zeros_like(theta), zero, exact, exact, no, zero, no, no)

    def evaluate(self, problem: Problem, memory: _Memory, point: Point, theta: Array, fresh: Array) -> Point:
        if not problem.approximates_hessian(theta):
            return problem.expand_twice(theta)
        if problem.least_squares:
            trial = problem.expand_gauss_newton(theta)
        else:
            trial = _secant_update(point, problem.expand(theta))
        wanted = _wants_exact(problem, memory, fresh)
        return when(wanted, lambda p: p._replace(hessian=problem.expand_twice(p.theta).hessian), trial)

    def review(
        self, problem: Problem, memory: _Memory, point: Point, trial: Point, course: Course, fresh: Array
    ) -> tuple[Array, _Memory]:
        free = problem.free(point)
        before, after = (only(free, jnp.abs(diagonal(p.hessian))) for p in (point, trial))
        fall = decrease(point, trial, loss_noise(problem, point, course, before))
        agreement = jnp.where(problem.usable(trial), ratio(fall, memory.ball.promised, jnp.nan), jnp.nan)
        accepted, ball = memory.ball.reviewed(agreement, fresh)
        undamped = accepted & memory.interior & ~fresh
        new = memory._replace(
            ball=ball,
            steady=undamped & jnp.all(jnp.abs(after - before) <= 0.1 * after),
            landed=jnp.where(accepted & ~fresh, jnp.abs(agreement - 1) < 1e-3, memory.landed),
        )
        if not problem.approximates_hessian(point.theta):
            return accepted, new
        if problem.least_squares:
            # Gauss-Newton drops a term that matters once the residuals have stopped shrinking.
            wants_exact = jnp.where(accepted, fall < 1e-4 * trial.loss, memory.exact) & ~fresh
        else:
            promising = (agreement > 0.5) & (agreement < 1.9) & memory.interior
            wants_exact = ~fresh & ~promising
        # A trial at the point itself was only a request for the true Hessian.
        same = jnp.all(trial.theta == point.theta) & ~fresh & ~memory.exact
        exact = jnp.where(accepted | fresh | same, _wants_exact(problem, memory, fresh), memory.exact)
        new = choose(same, memory, new)._replace(exact=exact, wants_exact=wants_exact | same)
        return accepted | same, new

    def step(self, problem: Problem, memory: _Memory, point: Point, course: Course) -> tuple[Proposal, Any]:
        free, g = problem.free(point), problem.slope(point)
        h = only_block(free, point.hessian)
        scale = _metric(h, g, course, memory.scale)
        radius = memory.ball.radius(scale, _first_radius(problem, g, point.theta, scale))
        untried = (memory.ball.reach == 0) & (not problem.least_squares)
        newton_radius = jnp.where(untried, jnp.inf, 1.5 * radius)

        def solve(slope: Array, free: Array | None) -> BallStep:
            scaled = restrict(h / scale / scale[:, None], free)
            found = ball_step(scaled, slope / scale, radius, newton_radius, memory.damping)
            return found._replace(step=self.shrinkage * found.step / scale)

        theta, found = box_step(problem, point, lambda v: dot(h, v), solve, g.size)
        epsilon, newton = theta - point.theta, found.step / self.shrinkage
        decrement = -dot(g, newton)

        judged = accuracy(problem, point, course, dense_stiffness(point, free), newton)
        accurate = found.interior & (judged.excess <= 1)
        # Quadratic convergence under a steady, definite Hessian is proof of a minimum. Anything less is inspected.
        quadratic = memory.steady & (decrement <= 1e-2 * memory.decrement) & (found.pivot > problem.eps**0.5)
        wavering = (memory.ball.refusals > 0) | (memory.interior & (decrement >= memory.decrement))
        stuck = immobile(problem, point, course, epsilon) | (memory.ball.refusals >= MAX_REFUSALS)
        stuck |= found.interior & judged.near & judged.level & wavering & memory.exact
        signal = jnp.where(stuck, STUCK, jnp.where(accurate | judged.rounded, SETTLED, RUNNING))
        signal = jnp.where(accurate & quadratic, Status.CONVERGED, signal)

        promised = -dot(g + dot(h, epsilon) / 2, epsilon)
        new = memory._replace(
            ball=memory.ball.tried(epsilon, scale, radius, promised),
            scale=scale,
            damping=found.damping,
            interior=found.interior,
            decrement=decrement,
        )
        if problem.approximates_hessian(theta):
            slow = memory.interior & (decrement > 0.5 * memory.decrement) & (not problem.least_squares)
            new = new._replace(wants_exact=memory.wants_exact | slow | (judged.excess <= 1))
            # No verdict rests on an approximate Hessian: stay here and get the true one.
            unproven = (signal != RUNNING) & ~memory.exact
            new = choose(unproven, memory._replace(wants_exact=jnp.bool_(True)), new)
            theta, signal = jnp.where(unproven, point.theta, theta), jnp.where(unproven, RUNNING, signal)
        nu = _step_size(g, found.step, h / self.shrinkage)
        return Proposal(theta, nu, signal, memory.landed), like(memory, new)


def _wants_exact(problem: Problem, memory: _Memory, fresh: Array) -> Array:
    return memory.wants_exact | (fresh & (not problem.least_squares))


def _secant_update(point: Point, trial: Point) -> Point:
    """The trial with the point's Hessian, corrected by the change in the gradient (BFGS)."""
    step, change = trial.theta - point.theta, trial.gradient - point.gradient
    image = dot(point.hessian, step)
    gained, lost = jnp.outer(ratio(change, dot(change, step)), change), ratio(image, dot(image, step))
    return trial._replace(hessian=point.hessian + gained - jnp.outer(lost, image))


def _metric(h: Array, g: Array, course: Course, previous: Array) -> Array:
    """A weight for each parameter that makes the trust region indifferent to its units."""
    # Where the curvature vanishes, the slope over the parameter's own size stands in for it.
    scale = jnp.sqrt(jnp.abs(diagonal(h)) + ratio(jnp.abs(g), course.extent))
    scale = jnp.maximum(scale, 0.7 * previous)
    coupled = jnp.max(jnp.abs(h) * ratio(1, scale), axis=1)
    sloped = ratio(jnp.abs(g), jnp.max(jnp.abs(g) * ratio(1, scale)))
    borrowed = jnp.maximum(coupled, sloped)
    unitless = jnp.sqrt(jnp.maximum(jnp.max(jnp.abs(h), axis=1), jnp.abs(g)))
    return jnp.where(
        scale > 0, scale, jnp.where(borrowed > 0, borrowed, jnp.where(unitless > 0, unitless, 1))
    )


def _first_radius(problem: Problem, g: Array, theta: Array, scale: Array) -> Array:
    gradient_step, own_size = norm(g / scale), norm(scale * only(g != 0, theta))
    return jnp.maximum(own_size, gradient_step) if problem.least_squares else gradient_step
