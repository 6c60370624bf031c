"""Derivatives of the solution, by the implicit function theorem: the free gradient stays zero."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from taylorjax.optimize.driver import Task
from taylorjax.optimize.judging import Outcome
from taylorjax.optimize.lanes import solve_in_chunks
from taylorjax.optimize.linalg.dense import diagonal, dot, restrict
from taylorjax.optimize.linalg.krylov import FIRST_ROUNDS, SWEEPS, Product, conjugate_gradients, equilibrate
from taylorjax.optimize.problem import Point, Problem, only
from taylorjax.optimize.verdict.status import Ending
from taylorjax.program.derivatives import push_gradient

# Up to this size a factorisation takes milliseconds, and unlike products it does not mind the conditioning.
_MAX_SOLVED_DENSELY = 1000
# A pivot below this power of eps leaves the derivative about two digits, so the minimum does not count as isolated.
_SINGULAR = 0.85
# Products solve to this power of eps, which is about as far as their own rounding lets them go.
_SOLVED = 0.7


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def differentiable_solve(task: Task, known: Outcome | None, rows: int) -> Outcome:
    """The outcome of the task, which may be `known` already."""
    return solve_in_chunks(task, rows) if known is None else known


def _solve_jvp(rows: int, primals: tuple, tangents: tuple) -> tuple[Outcome, Outcome]:
    outcome = differentiable_solve(primals[0], primals[1], rows)
    problem, change, theta = primals[0].problem, tangents[0].problem, outcome.theta
    free = problem.free(Point(theta, outcome.loss, outcome.gradient))

    # Only what is being differentiated may enter: a zero tangent times an infinite derivative is NaN.
    constants = problem.function.constants
    moving = {i: t for i, t in enumerate(change.function.constants) if not _is_zero(t)}

    def expand(inputs: tuple[dict[int, Array], Array]) -> Point:
        merged = tuple(inputs[0].get(i, constant) for i, constant in enumerate(constants))
        function = dataclasses.replace(problem.function, constants=merged)
        return dataclasses.replace(problem, function=function).expand(inputs[1])

    # A parameter that is fixed or on its bound moves with the bound.
    carried = jnp.zeros_like(theta)
    if free is not None:
        low, high = (carried if t is None or _is_zero(t) else t for t in (change.lower, change.upper))
        on_lower = jnp.where(problem.lower == problem.upper, outcome.gradient >= 0, theta == problem.lower)
        carried = jnp.where(free, 0, jnp.where(on_lower, low, high))

    inputs = {i: constants[i] for i in moving}, theta
    direct = push_gradient(problem.function, expand, inputs, (moving, carried))
    response = _solve_hessian(problem, theta, free, -only(free, direct.gradient))
    gradient = jnp.zeros_like(theta)
    if free is not None:
        gradient = jnp.where(free, 0, direct.gradient + _linear_product(problem, theta, None)(response))

    # An unconverged run solves no equation, so it has no derivative; nor has the path that a run took.
    known = jnp.where(outcome.ending == Ending.MINIMUM, 1, jnp.nan).astype(theta.dtype)
    trace = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) * direct.loss.astype(x.dtype), outcome.trace)
    count, heading = map(jax.custom_derivatives.zero_from_primal, (outcome.steps, outcome.heading))
    loss = known.astype(direct.loss.dtype) * direct.loss
    for tangent in (tangents[0].theta0, change.lower, change.upper):
        if tangent is not None and not _is_zero(tangent):
            response += 0 * tangent  # so that the NaN reaches these too
    return outcome, Outcome(
        known * (carried + response), loss, known * gradient, count, count, heading, trace
    )


differentiable_solve.defjvp(_solve_jvp, symbolic_zeros=True)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _linear_product(problem: Problem, theta: Array, free: Array | None) -> Product:
    """v ↦ Hv in a form that can be transposed, which a loop or a difference cannot."""
    if problem.function.program.modes.are_usual:
        return problem.hessian_product(theta, free)
    return functools.partial(dot, restrict(problem.expand_twice(theta).hessian, free))


def _solve_hessian(problem: Problem, theta: Array, free: Array | None, target: Array) -> Array:
    """H⁻¹ target among the free parameters, or NaN if the minimum is not isolated."""
    constant, at = lax.stop_gradient((problem, theta))

    def densely(_: object, target: Array) -> Array:
        h = restrict(constant.expand_twice(at).hessian, free)
        scale = jnp.sqrt(diagonal(h))
        root = jnp.linalg.cholesky(h / scale / scale[:, None])
        regular = jnp.min(diagonal(root)) ** 2 > problem.eps**_SINGULAR
        return jnp.where(regular, cho_solve((root, True), target / scale) / scale, jnp.nan)

    def by_products(product: Product, target: Array) -> Array:
        scale, rtol = equilibrate(product, jnp.ones_like(target), 0, FIRST_ROUNDS), problem.eps**_SOLVED
        k = conjugate_gradients(lambda v: product(v / scale) / scale, target / scale, rtol, SWEEPS * at.size)
        return jnp.where(k.solved, k.solution / scale, jnp.nan)

    solve = densely if theta.size <= _MAX_SOLVED_DENSELY else by_products
    return lax.custom_linear_solve(_linear_product(problem, theta, free), target, solve, symmetric=True)
