"""Derivatives of the solution, by the implicit function theorem: the conditions of a minimum go on holding."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from taylorjax.optimize.constrained.duals import by_constraint
from taylorjax.optimize.constrained.surface import active_rows, lagrangian, surface, within
from taylorjax.optimize.driver import Task
from taylorjax.optimize.judging import Outcome, with_root_checked
from taylorjax.optimize.lanes import solve_in_chunks
from taylorjax.optimize.linalg.dense import diagonal, dot, restrict
from taylorjax.optimize.linalg.krylov import FIRST_ROUNDS, SWEEPS, Product, conjugate_gradients, equilibrate
from taylorjax.optimize.problem import Point, Problem, only, only_block
from taylorjax.optimize.verdict.status import Ending
from taylorjax.program.derivatives import push_gradient, value_and_grad
from taylorjax.program.freezing import Frozen

# Up to this size a factorisation takes milliseconds, and unlike products it does not mind the conditioning.
_MAX_SOLVED_DENSELY = 1000
# A pivot below this power of eps leaves the derivative about two digits, so the minimum does not count as isolated.
_SINGULAR = 0.85
# Products solve to this power of eps, which is about as far as their own rounding lets them go.
_SOLVED = 0.7


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def differentiable_solve(task: Task, known: Outcome | None, rows: int) -> Outcome:
    """The outcome of the task, which may be `known` already."""
    outcome = solve_in_chunks(task, rows) if known is None else known
    return with_root_checked(task, outcome) if task.problem.root is not None else outcome


def _solve_jvp(rows: int, primals: tuple, tangents: tuple) -> tuple[Outcome, Outcome]:
    outcome = differentiable_solve(primals[0], primals[1], rows)
    plain, change, theta = primals[0].problem, tangents[0].problem, outcome.theta
    problem = lagrangian(plain, outcome.multipliers)
    point = problem.expand(theta) if problem.constraints else Point(theta, outcome.loss, outcome.gradient)
    free = problem.free(point)

    # A parameter that is fixed or on its bound moves with the bound.
    carried = jnp.zeros_like(theta)
    if free is not None:
        on_lower = jnp.where(problem.lower == problem.upper, point.gradient >= 0, theta == problem.lower)
        carried = jnp.where(free, 0, jnp.where(on_lower, _dense(change.lower), _dense(change.upper)))

    own = _direct(problem.function, change.function, problem.total, theta, carried)
    loss, pull = own.loss, own.gradient
    slack: list[Array] = []
    for each, moved, multiplier in zip(
        problem.constraints, change.constraints, outcome.multipliers, strict=True
    ):
        direct = _direct(each.function, moved.function, each.weighed, theta, carried)
        limit = jnp.where(multiplier > 0, _dense(moved.upper), _dense(moved.lower))
        loss += (direct.loss - each.weighed(limit)).astype(loss.dtype)
        pull, slack = pull + direct.gradient, [*slack, limit - direct.value]
    if slack:
        response, forces = _solve_on_surface(problem, theta, free, -only(free, pull), jnp.concatenate(slack))
    else:
        response, forces = _solve_hessian(problem, theta, free, -only(free, pull)), jnp.zeros(0)
    gradient = jnp.zeros_like(theta)
    if slack or free is not None:
        gradient = own.gradient + _linear_product(plain, theta, None)(response)
    if not slack and free is not None:
        gradient = only(~free, gradient)

    # An unconverged run solves no equation, so it has no derivative; nor has the path that a run took.
    solved = (outcome.ending == Ending.MINIMUM) | (outcome.ending == Ending.ROOT)
    known = jnp.where(solved, 1, jnp.nan).astype(theta.dtype)
    trace = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) * loss.astype(x.dtype), outcome.trace)
    for tangent in (tangents[0].theta0, change.lower, change.upper):
        if tangent is not None and not _is_zero(tangent):
            response += 0 * tangent  # so that the NaN reaches these too
    return outcome, jax.tree.map(jax.custom_derivatives.zero_from_primal, outcome)._replace(
        theta=known * (carried + response),
        loss=known.astype(loss.dtype) * loss,
        gradient=known * gradient,
        trace=trace,
        multipliers=tuple(known * each for each in by_constraint(problem, forces)),
    )


differentiable_solve.defjvp(_solve_jvp, symbolic_zeros=True)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _dense(tangent: Any) -> Array:
    return jnp.zeros(tangent.shape, tangent.dtype) if _is_zero(tangent) else tangent


class _Direct(NamedTuple):
    value: Array
    loss: Array
    gradient: Array


def _direct(function: Frozen, change: Frozen, total: Callable, theta: Array, carried: Array) -> _Direct:
    """How one term of the Lagrangian, `total(function(theta))`, changes while the free parameters stand still."""
    # Only what is being differentiated may enter: a zero tangent times an infinite derivative is NaN.
    moving = {i: t for i, t in enumerate(change.constants) if not _is_zero(t)}

    def expand(inputs: tuple[dict[int, Array], Array]) -> _Direct:
        merged = tuple(inputs[0].get(i, constant) for i, constant in enumerate(function.constants))
        moved = dataclasses.replace(function, constants=merged)
        return _Direct(moved(inputs[1]), *value_and_grad(moved, lambda x: total(moved(x)), inputs[1]))

    return push_gradient(
        function, expand, ({i: function.constants[i] for i in moving}, theta), (moving, carried)
    )


def _linear_product(problem: Problem, theta: Array, free: Array | None) -> Product:
    """v ↦ Hv in a form that can be transposed, which a loop or a difference cannot."""
    if problem.function.program.modes.are_usual:
        return problem.hessian_product(theta, free)
    return functools.partial(dot, restrict(problem.expand_twice(theta).hessian, free))


def _solve_hessian(problem: Problem, theta: Array, free: Array | None, target: Array) -> Array:
    """H⁻¹ target among the free parameters, or NaN if the minimum is not isolated."""
    constant, at = lax.stop_gradient((problem, theta))

    def densely(_: object, target: Array) -> Array:
        return _solve_densely(restrict(constant.expand_twice(at).hessian, free), target, problem.eps)

    def by_products(product: Product, target: Array) -> Array:
        scale, rtol = equilibrate(product, jnp.ones_like(target), 0, FIRST_ROUNDS), problem.eps**_SOLVED
        k = conjugate_gradients(lambda v: product(v / scale) / scale, target / scale, rtol, SWEEPS * at.size)
        return jnp.where(k.solved, k.solution / scale, jnp.nan)

    solve = densely if theta.size <= _MAX_SOLVED_DENSELY else by_products
    return lax.custom_linear_solve(_linear_product(problem, theta, free), target, solve, symmetric=True)


def _solve_densely(h: Array, target: Array, eps: float) -> Array:
    scale = jnp.sqrt(diagonal(h))
    root = jnp.linalg.cholesky(h / scale / scale[:, None])
    regular = jnp.min(diagonal(root)) ** 2 > eps**_SINGULAR
    return jnp.where(regular, cho_solve((root, True), target / scale) / scale, jnp.nan)


def _solve_on_surface(
    problem: Problem, theta: Array, free: Array | None, pull: Array, slack: Array
) -> tuple[Array, Array]:
    """The changes in theta and in the multipliers that take up this pull on the gradient and this slack in the rows."""
    whole = only_block(free, problem.expand_twice(theta).hessian)
    active, rows = active_rows(problem, theta, free)
    scale, inverse, across = surface(lax.stop_gradient(rows), diagonal(whole), problem.eps)
    h = restrict(lax.stop_gradient(whole) / scale / scale[:, None], free)

    def product(change: Array) -> Array:
        step, forces = jnp.split(change, [theta.size])
        return jnp.concatenate([dot(whole, step) + dot(rows.T, forces), dot(rows, step)])

    def solve(_: object, target: Array) -> Array:
        pull, step = only(free, target[: theta.size]) / scale, dot(inverse, target[theta.size :])
        left = pull - dot(h, step)
        step += _solve_densely(within(across, h), left - dot(across, left), problem.eps)
        return jnp.concatenate([only(free, step) / scale, dot(inverse.T, pull - dot(h, step))])

    both = lax.custom_linear_solve(
        product, jnp.concatenate([pull, only(active, slack)]), solve, symmetric=True
    )
    return both[: theta.size], both[theta.size :]
