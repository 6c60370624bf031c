"""The covariance of the estimates, from the curvature at the minimum."""

import enum

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from taylorjax.optimize.linalg.dense import diagonal, restrict
from taylorjax.optimize.problem import Problem, only_block


class Caveat(enum.IntEnum):
    """Why some or all of the standard errors are NaN."""

    NONE = 0
    AT_BOUND = 1
    SINGULAR = 2
    NO_FREEDOM = 3
    NOT_CONVERGED = 4

    @property
    def message(self) -> str:
        return (
            "",
            "A parameter at a bound has no standard error; the others' are those with it held there.",
            "No standard errors: the curvature is singular, so the data do not identify every parameter. "
            "Remove or fix the redundant ones.",
            "No standard errors: estimating the noise takes more residuals than free parameters.",
            "No standard errors, since the run did not converge.",
        )[self]


def estimate_covariance(problem: Problem, theta: Array, converged: Array) -> tuple[Array, Array, Array]:
    """H⁻¹, or s²(JᵀJ)⁻¹ for least squares; a `Caveat`; and the degrees of freedom of s² (else infinity)."""
    if problem.function.program.modes.second == "forward":
        return _estimate(problem, theta, converged)
    # Its derivative would take a third one of the loss, and must not stand in the way of theta's.
    covariance, *rest = _estimate(*lax.stop_gradient((problem, theta)), converged)
    return covariance + _no_derivative(theta.sum()), rest[0], rest[1]


@jax.custom_jvp
def _no_derivative(value: Array) -> Array:
    return jnp.zeros_like(value)


_no_derivative.defjvps(lambda tangent, *_: jnp.nan * tangent)


def _estimate(problem: Problem, theta: Array, converged: Array) -> tuple[Array, Array, Array]:
    free, at_bound = jnp.ones(theta.shape, bool), jnp.zeros(theta.shape, bool)
    if problem.lower is not None and problem.upper is not None:
        free = (theta > problem.lower) & (theta < problem.upper)
        at_bound = ~free & (problem.lower < problem.upper)
    eye = jnp.eye(theta.size, dtype=theta.dtype)

    if problem.least_squares:
        residuals, rows = problem.jacobian(theta)
        freedom = (residuals.size - jnp.sum(free)).astype(theta.dtype)
        variance = jnp.sum(residuals**2) / freedom
        rows = jnp.where(free[:, None], rows, 0).astype(theta.dtype)
        squares = jnp.sum(rows**2, axis=1)
        scale = jnp.sqrt(jnp.where(squares > 0, squares, 1))
        # QR keeps the digits that forming JᵀJ would lose.
        root = jnp.linalg.qr(jnp.vstack([rows.T / scale, eye * ~free]), mode="r")
        worst = problem.eps**-1.5
    else:
        h = restrict(problem.expand_twice(theta).hessian, free)
        freedom, variance = jnp.full((), jnp.inf, theta.dtype), jnp.ones((), theta.dtype)
        scale = jnp.sqrt(diagonal(h))
        root = jnp.linalg.cholesky(h / scale / scale[:, None]).T
        worst = problem.eps**-0.8
    inverse_root = solve_triangular(root, eye)
    inverse = jnp.dot(inverse_root, inverse_root.T, precision="highest")

    # The scaled inverse's diagonal holds the variance inflation factors.
    caveat = jnp.where(jnp.any(at_bound), Caveat.AT_BOUND, Caveat.NONE)
    caveat = jnp.where(jnp.all(diagonal(inverse) < worst), caveat, Caveat.SINGULAR)
    caveat = jnp.where(converged, jnp.where(freedom > 0, caveat, Caveat.NO_FREEDOM), Caveat.NOT_CONVERGED)
    covariance = only_block(free, variance * inverse / scale / scale[:, None])
    unknown = at_bound | at_bound[:, None] | (caveat > Caveat.AT_BOUND)
    return jnp.where(unknown, jnp.nan, covariance).astype(theta.dtype), caveat, freedom


def standard_errors(covariance: Array) -> Array:
    variances = jnp.diagonal(covariance)
    # A fixed parameter's error is zero, where the square root has no derivative.
    return jnp.where(variances == 0, 0, jnp.sqrt(jnp.where(variances == 0, 1, variances)))
