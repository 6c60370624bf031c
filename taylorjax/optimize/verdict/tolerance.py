"""What `tol` asks of a point. Each test compares like with like, so none depends on the units of theta or the loss."""

import jax.numpy as jnp
from jax import Array

from taylorjax.optimize.linalg.dense import ROUNDINGS, diagonal, dot, ratio
from taylorjax.program.derivatives import nudge

# A change in the loss of less than this share may be an error in computing it (Hager and Zhang, 2005).
_DOUBTFUL = 1e-6
# If the curvature changes by less than this share over the Newton step, the minimum lies within about that step.
# Kantorovich's theorem allows a half.
STEADY = 0.1
# At a minimum like that of x¹⁰, Newton's step leaves this share of the distance.
_SLOWEST_APPROACH = 0.91
# The default tolerance is half of a double's digits, or so many eps of a coarser type, which a long sum rounds by.
_HALF_THE_DIGITS, _LONG_SUM = 1e-8, 100


def default_tolerance(eps: float) -> float:
    return max(_HALF_THE_DIGITS, _LONG_SUM * eps)


def drag(theta: Array, hessian: Array) -> Array:
    """How far each parameter's best value moves when all of theta is off by its own size."""
    return ratio(dot(jnp.abs(hessian), jnp.abs(theta)), jnp.abs(diagonal(hessian)))


def sizes(theta: Array, drag: Array, tol: Array, eps: float) -> Array:
    """What `tol` is a share of: a parameter's own size, unless rounding the others moves it by more."""
    return jnp.abs(theta) + ROUNDINGS / tol * (eps * drag + grain(theta, 0))


def grain(theta: Array, eps: float) -> Array:
    """How finely each parameter can be set. One that stands in for zero can be set no nearer to it."""
    return jnp.abs(theta) * jnp.where(theta == nudge(theta.dtype), 1, eps)


def share(step: Array, sizes: Array) -> Array:
    """The largest share of its size by which a step moves any parameter."""
    return jnp.max(jnp.where(step == 0, 0, jnp.abs(step) / sizes))


def polished(change: Array, gain: Array, loss: Array, tol: Array, eps: float) -> Array:
    """Whether a step that would `gain` so much, and `change` the curvature by this share, can be left untaken.

    Digits alone are not enough for a parameter far from zero, such as a date. Others have a third of them to spare.
    """
    return (change <= tol ** (2 / 3)) | ((change <= STEADY) & (gain <= eps * jnp.abs(loss)))


def doubtful(loss: Array, eps: float) -> Array:
    """The largest change in the loss that may be no change at all."""
    return max(_DOUBTFUL, ROUNDINGS * eps) * jnp.abs(loss)


def heads_for_zero(theta: Array, step: Array) -> Array:
    return jnp.abs(theta + step) < _SLOWEST_APPROACH * jnp.abs(theta)
