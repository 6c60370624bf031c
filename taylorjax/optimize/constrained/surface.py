"""The surface that the active constraints leave to theta, for standard errors and derivatives of the solution."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.constrained.duals import typical
from taylorjax.optimize.linalg.dense import ratio
from taylorjax.optimize.problem import Problem, only
from taylorjax.program import derivatives

# Rows that agree to this power of eps, which is how well the default tolerance places theta, are one constraint.
_REDUNDANT = 0.5


class Surface(NamedTuple):
    """In the coordinates scale · theta."""

    scale: Array
    inverse: Array  # takes a change in the active rows to the shortest step that makes it
    across: Array  # projects a step on the directions that the active rows forbid


def lagrangian(problem: Problem, multipliers: tuple[Array, ...]) -> Problem:
    """The problem whose loss has each constraint added, times its multiplier."""
    pairs = zip(problem.constraints, multipliers, strict=True)
    return dataclasses.replace(
        problem, constraints=tuple(dataclasses.replace(c, multiplier=u) for c, u in pairs)
    )


def active_rows(problem: Problem, theta: Array, free: Array | None) -> tuple[Array, Array]:
    """Which rows of a `lagrangian` hold theta, and their Jacobian by the free parameters, with zeros for the others."""
    active = jnp.concatenate([(c.multiplier != 0) | (c.lower == c.upper) for c in problem.constraints])
    slopes = jnp.hstack([derivatives.jacobian(c.function, theta)[1] for c in problem.constraints])
    return active, only(active[:, None], only(free, slopes.T))


def surface(rows: Array, curvature: Array, eps: float) -> Surface:
    """`curvature` is the Hessian's diagonal, which only sets the coordinates."""
    curvature = lax.stop_gradient(jnp.abs(curvature))
    scale = jnp.sqrt(jnp.where(curvature > eps * typical(curvature), curvature, typical(curvature)))
    unit = ratio(1, lax.stop_gradient(jnp.max(jnp.abs(rows / scale), axis=1)))
    scaled = rows / scale * unit[:, None]
    inverse = jnp.linalg.pinv(scaled, rtol=eps**_REDUNDANT)
    return Surface(scale, inverse * unit, jnp.dot(inverse, scaled, precision="highest"))


def within(across: Array, matrix: Array) -> Array:
    """The matrix along the surface, and the identity across it."""
    along = jnp.eye(len(across), dtype=across.dtype) - across
    return jnp.linalg.multi_dot([along, matrix, along], precision="highest") + across
