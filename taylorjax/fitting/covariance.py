"""The covariance of the estimates, from the curvature at the minimum."""

import enum

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from taylorjax.optimize.constrained.surface import active_rows, lagrangian, surface
from taylorjax.optimize.control import first_that_applies
from taylorjax.optimize.judging import Outcome
from taylorjax.optimize.linalg.dense import diagonal, restrict
from taylorjax.optimize.problem import Problem, only_block
from taylorjax.optimize.verdict.status import Ending

# The curvature is singular along eigenvalues of the scaled Hessian below this power of eps: a fifth of the digits is
# the least that is worth reporting. Least squares works with the Jacobian, whose singular values it applies to.
_SINGULAR = 0.8
# A parameter is not identified if its squared share in those directions exceeds this power, which rounding does not.
_INVOLVED = 0.7


class Caveat(enum.IntEnum):
    """Why some or all of the standard errors are NaN."""

    NONE = 0
    HELD = 1  # none are, but constraints have narrowed them
    AT_BOUND = 2
    SINGULAR = 3
    NO_FREEDOM = 4
    KINK = 5
    NOT_CONVERGED = 6


def estimate_covariance(problem: Problem, outcome: Outcome) -> tuple[Array, Array, Array]:
    """H⁻¹, or s²(JᵀJ)⁻¹ for least squares; a `Caveat`; and the degrees of freedom of s² (else infinity)."""
    theta, problem = outcome.theta, lagrangian(problem, outcome.multipliers)
    if all(function.program.modes.second == "forward" for function, _ in problem.terms):
        return _estimate(problem, theta, outcome.ending, outcome.heading != 0)
    # Its derivative would take a third one of the loss, and must not stand in the way of theta's.
    covariance, *rest = _estimate(*lax.stop_gradient((problem, theta)), outcome.ending, outcome.heading != 0)
    return covariance + _no_derivative(theta.sum()), rest[0], rest[1]


@jax.custom_jvp
def _no_derivative(value: Array) -> Array:
    return jnp.zeros_like(value)


_no_derivative.defjvps(lambda tangent, *_: jnp.nan * tangent)


def _estimate(problem: Problem, theta: Array, ending: Array, running: Array) -> tuple[Array, Array, Array]:
    free, at_bound = jnp.ones(theta.shape, bool), jnp.zeros(theta.shape, bool)
    if problem.lower is not None and problem.upper is not None:
        free = (theta > problem.lower) & (theta < problem.upper)
        at_bound = ~free & (problem.lower < problem.upper)
    eye, least = jnp.eye(theta.size, dtype=theta.dtype), problem.eps**_SINGULAR

    def coordinates(curvature: Array) -> tuple[Array, Array]:
        """Each parameter's scale, and the projection on what the active constraints forbid."""
        if not problem.constraints:
            return jnp.sqrt(jnp.where(curvature == 0, 1, jnp.abs(curvature))), 0 * eye
        found = surface(active_rows(problem, theta, free)[1], curvature, problem.eps)
        return found.scale, found.across

    def along(matrix: Array) -> Array:
        return matrix - jnp.dot(across, matrix, precision="highest") if problem.constraints else matrix

    # Giving the singular directions a unit curvature changes nothing for the parameters that take no part in them.
    if problem.least_squares:
        residuals, rows = problem.jacobian(theta)
        rows = jnp.where(free[:, None], rows, 0).astype(theta.dtype)
        scale, across = coordinates(jnp.sum(rows**2, axis=1))
        # QR keeps the digits that forming JᵀJ would lose.
        scaled = jnp.vstack([along(rows / scale[:, None]).T, eye * ~free + across])
        _, values, vectors = jnp.linalg.svd(jnp.linalg.qr(lax.stop_gradient(scaled), mode="r"))
        singular = values <= least
        null = jnp.where(singular[:, None], vectors, 0)
        root = jnp.linalg.qr(jnp.vstack([scaled, null]), mode="r")
        freedom = (residuals.size - jnp.sum(free) + jnp.sum(singular)).astype(theta.dtype) + jnp.round(
            jnp.trace(across)
        )
        variance = jnp.sum(residuals**2) / freedom
    else:
        h = problem.expand_twice(theta).hessian
        # On the way to infinity a curvature fades into noise, of either sign.
        h = restrict(h, free & ~(running & (diagonal(h) <= 0)))
        scale, across = coordinates(diagonal(h))
        scaled = along(along(h / scale / scale[:, None]).T) + across
        values, vectors = jnp.linalg.eigh(lax.stop_gradient(scaled))
        null = jnp.where(values <= least, vectors, 0).T
        root = jnp.linalg.cholesky(scaled + jnp.dot(null.T * (1 - values), null, precision="highest")).T
        freedom, variance = jnp.full((), jnp.inf, theta.dtype), jnp.ones((), theta.dtype)
    inverse_root = along(solve_triangular(root, eye))
    inverse = jnp.dot(inverse_root, inverse_root.T, precision="highest")

    unidentified = ~(jnp.sum(null**2, axis=0) <= problem.eps**_INVOLVED) & ~running
    caveats = (
        (ending == Ending.KINK, Caveat.KINK),
        ((ending != Ending.MINIMUM) & (ending != Ending.LIMIT), Caveat.NOT_CONVERGED),
        (freedom <= 0, Caveat.NO_FREEDOM),
        (jnp.any(unidentified), Caveat.SINGULAR),
        (jnp.any(at_bound), Caveat.AT_BOUND),
        (jnp.any(across != 0), Caveat.HELD),
    )
    caveat = first_that_applies(caveats, Caveat.NONE)
    covariance = only_block(free, variance * inverse / scale / scale[:, None])
    unknown = at_bound | running | unidentified | (caveat > Caveat.SINGULAR)
    return jnp.where(unknown | unknown[:, None], jnp.nan, covariance).astype(theta.dtype), caveat, freedom


def standard_errors(covariance: Array) -> Array:
    variances = jnp.diagonal(covariance)
    # A fixed parameter's error is zero, where the square root has no derivative.
    return jnp.where(variances == 0, 0, jnp.sqrt(jnp.where(variances == 0, 1, variances)))
