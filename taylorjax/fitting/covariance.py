"""The covariance of the estimates, from the curvature at the minimum."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from taylorjax.fitting.sandwich import scatter
from taylorjax.optimize.constrained.surface import active_rows, lagrangian, surface, within
from taylorjax.optimize.control import first_that_applies
from taylorjax.optimize.judging import Outcome
from taylorjax.optimize.linalg.dense import diagonal, ratio, restrict
from taylorjax.optimize.problem import Problem, only, only_block
from taylorjax.optimize.verdict.status import Ending
from taylorjax.program.derivatives import gram, has_large_jacobian

# The curvature is singular along eigenvalues of the scaled Hessian below this power of eps: a fifth of the digits is
# the least that is worth reporting. Least squares works with the Jacobian, whose singular values it applies to.
_SINGULAR = 0.8
# A parameter is not identified if its squared share in those directions exceeds this power, which rounding does not.
_INVOLVED = 0.7


class Basis(enum.Enum):
    """What the standard errors rest on."""

    LIKELIHOOD = enum.auto()  # H⁻¹
    SANDWICH = enum.auto()  # H⁻¹ M H⁻¹, where M is the scatter of the gradients of rows or clusters
    RESIDUALS = enum.auto()  # s²(JᵀJ)⁻¹
    SIGMA = enum.auto()  # (JᵀJ)⁻¹


class Caveat(enum.IntEnum):
    """Why some or all of the standard errors are NaN."""

    NONE = 0
    HELD = 1  # none are, but constraints have narrowed them
    AT_BOUND = 2
    SINGULAR = 3
    NO_FREEDOM = 4
    KINK = 5
    NOT_CONVERGED = 6


class Details(NamedTuple):
    """What is found beside the covariance."""

    caveat: Array
    freedom: Array  # of the residuals; infinite for a likelihood
    parameters: Array  # not fixed, not determined by equalities, and identified
    observations: Array  # NaN if the loss is not known to be a sum
    dispersion: Array  # for each parameter, its variance over that which the curvature alone implies


class _Curvature(NamedTuple):
    """In the coordinates scale · theta. A singular direction has unit curvature, which the others do not feel."""

    scale: Array
    across: Array  # projects on what the active constraints forbid
    root: Array  # upper triangular
    null: Array  # the singular directions, one a row, and rows of zeros


def estimate_covariance(
    problem: Problem, outcome: Outcome, basis: Basis, hessian: Array | None
) -> tuple[Array, Details]:
    """`hessian` is that of the loss at the outcome, if it is known."""
    problem = lagrangian(problem, outcome.multipliers)
    if all(function.program.modes.second == "forward" for function in problem.functions):
        return _estimate(problem, outcome, basis, hessian)
    # Its derivative would take a third one of the loss, and must not stand in the way of theta's.
    covariance, details = _estimate(*lax.stop_gradient((problem, outcome)), basis, hessian)
    return covariance + _no_derivative(outcome.theta.sum()), details


@jax.custom_jvp
def _no_derivative(value: Array) -> Array:
    return jnp.zeros_like(value)


_no_derivative.defjvps(lambda tangent, *_: jnp.nan * tangent)


def _estimate(problem: Problem, outcome: Outcome, basis: Basis, h: Array | None) -> tuple[Array, Details]:
    theta, ending, running = outcome.theta, outcome.ending, outcome.heading != 0
    free = movable = jnp.ones(theta.shape, bool)
    if problem.lower is not None and problem.upper is not None:
        free, movable = (theta > problem.lower) & (theta < problem.upper), problem.lower < problem.upper
    if problem.least_squares and not has_large_jacobian(problem.function):
        scale, across, root, null = _from_jacobian(problem, theta, free)
    else:
        h = gram(problem.function, theta)[2] if problem.least_squares else h
        h = problem.expand_twice(theta).hessian if h is None else h
        scale, across, root, null = _from_matrix(problem, h, theta, free, running)
    inverse_root = solve_triangular(root, jnp.eye(theta.size, dtype=root.dtype))
    if problem.constraints:
        inverse_root -= jnp.dot(across, inverse_root, precision="highest")
    inverse = only_block(
        free, jnp.dot(inverse_root, inverse_root.T, precision="highest") / scale / scale[:, None]
    )

    # At a kink or on the way to infinity, a curvature of zero says nothing of what the data identify.
    redundant = jnp.where(ending == Ending.MINIMUM, jnp.round(jnp.sum(null**2)), 0)
    parameters = jnp.sum(movable) - _equalities(problem, theta, movable, scale) - redundant
    freedom, observations, covariance, dispersion = (
        jnp.array(jnp.inf),
        jnp.array(jnp.nan),
        inverse,
        jnp.ones_like(theta),
    )
    if problem.least_squares:
        observations = jnp.array(problem.function.output.size)
        freedom = observations - jnp.sum(free) + jnp.round(jnp.sum(null**2) + jnp.trace(across))
    elif problem.rows is not None:
        observations = jnp.sum(problem.rows.weights_or_ones)
    if basis == Basis.RESIDUALS:
        dispersion *= 2 * outcome.loss / freedom
        covariance = dispersion * inverse
    elif basis == Basis.SANDWICH:
        assert problem.rows is not None
        meat = only_block(free, scatter(problem.rows, theta, parameters))
        covariance = jnp.linalg.multi_dot([inverse, meat, inverse], precision="highest")
        dispersion = ratio(diagonal(covariance), diagonal(inverse), jnp.nan)

    unidentified, at_bound = ~(jnp.sum(null**2, axis=0) <= problem.eps**_INVOLVED) & ~running, movable & ~free
    caveats = (
        (ending == Ending.KINK, Caveat.KINK),
        ((ending != Ending.MINIMUM) & (ending != Ending.LIMIT), Caveat.NOT_CONVERGED),
        ((freedom <= 0) & (basis == Basis.RESIDUALS), Caveat.NO_FREEDOM),
        (jnp.any(unidentified), Caveat.SINGULAR),
        (jnp.any(at_bound), Caveat.AT_BOUND),
        (jnp.any(across != 0), Caveat.HELD),
    )
    caveat = first_that_applies(caveats, Caveat.NONE)
    unknown = at_bound | running | unidentified | (caveat > Caveat.SINGULAR)
    covariance = jnp.where(unknown | unknown[:, None], jnp.nan, covariance)
    if basis == Basis.SANDWICH:
        dispersion = jnp.where(unknown, jnp.nan, dispersion)
    numbers = (
        lax.stop_gradient(x.astype(theta.dtype)) for x in (freedom, parameters, observations, dispersion)
    )
    return covariance.astype(theta.dtype), Details(caveat, *numbers)


def _from_jacobian(problem: Problem, theta: Array, free: Array) -> _Curvature:
    """QR keeps the digits that forming JᵀJ would lose."""
    rows = only(free[:, None], problem.jacobian(theta)[1]).astype(theta.dtype)
    scale, across = _coordinates(problem, theta, free, jnp.sum(rows**2, axis=1))
    rows /= scale[:, None]
    rows = rows - jnp.dot(across, rows, precision="highest") if problem.constraints else rows
    scaled = jnp.vstack([rows.T, jnp.diag(~free) + across])
    _, values, vectors = jnp.linalg.svd(jnp.linalg.qr(lax.stop_gradient(scaled), mode="r"))
    null = only(values[:, None] <= problem.eps**_SINGULAR, vectors)
    return _Curvature(scale, across, jnp.linalg.qr(jnp.vstack([scaled, null]), mode="r"), null)


def _from_matrix(problem: Problem, h: Array, theta: Array, free: Array, running: Array) -> _Curvature:
    # On the way to infinity a curvature fades into noise, of either sign.
    h = restrict(h, free & ~(running & (diagonal(h) <= 0)))
    scale, across = _coordinates(problem, theta, free, diagonal(h))
    scaled = h / scale / scale[:, None]
    scaled = within(across, scaled) if problem.constraints else scaled
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(scaled))
    null = only(values <= problem.eps**_SINGULAR, vectors).T
    root = jnp.linalg.cholesky(scaled + jnp.dot(null.T * (1 - values), null, precision="highest")).T
    return _Curvature(scale, across, root, null)


def _coordinates(problem: Problem, theta: Array, free: Array, curvature: Array) -> tuple[Array, Array]:
    if not problem.constraints:
        scale = jnp.sqrt(jnp.where(curvature == 0, 1, jnp.abs(curvature)))
        return scale, jnp.zeros((theta.size, theta.size), theta.dtype)
    found = surface(active_rows(problem, theta, free)[1], curvature, problem.eps)
    return found.scale, found.across


def _equalities(problem: Problem, theta: Array, movable: Array, scale: Array) -> Array | int:
    """How many of them are independent."""
    if not problem.constraints:
        return 0
    equal = jnp.concatenate([each.lower == each.upper for each in problem.constraints])
    rows = lax.stop_gradient(only(equal[:, None], active_rows(problem, theta, movable)[1]))
    return jnp.round(jnp.trace(surface(rows, scale**2, problem.eps).across))


def standard_errors(variances: Array) -> Array:
    # A fixed parameter's error is zero, where the square root has no derivative.
    return jnp.where(variances == 0, 0, jnp.sqrt(jnp.where(variances == 0, 1, variances)))
