"""From a covariance to intervals, p-values and the errors of other quantities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.fitting.covariance import standard_errors
from taylorjax.inputs.arguments import freeze_any_value
from taylorjax.inputs.theta import Layout
from taylorjax.program.derivatives import differentiable, jacobian
from taylorjax.program.freezing import Frozen, remembered
from taylorjax.program.tracing import is_traced, stopped


class Derived(NamedTuple):
    """A function of the estimates, with its standard error by the delta method. Both are shaped like its value."""

    value: Any
    standard_error: Any


def quantile(level: float, freedom: Array | np.ndarray | None) -> Array | np.ndarray:
    """The half-width of an interval in standard errors: by Student's t, or else by the normal distribution."""
    from scipy import special

    def student(freedom: np.ndarray) -> np.ndarray:
        return np.asarray(special.stdtrit(freedom, (1 + level) / 2), freedom.dtype)

    if freedom is None:
        return np.asarray(special.ndtri((1 + level) / 2))
    if is_traced(freedom):
        return jax.pure_callback(student, freedom, stopped(jnp.asarray(freedom)), vmap_method="expand_dims")
    return student(np.asarray(freedom))


def joint_quantile(levels: np.ndarray, freedom: Array | np.ndarray | None) -> np.ndarray:
    """The deviance that bounds a region for two parameters: of χ², or else twice that of F."""
    exponent = -2 * np.log1p(-levels)
    return exponent if freedom is None else float(freedom) * np.expm1(exponent / float(freedom))


def two_sided(z: np.ndarray, freedom: Array | np.ndarray | None) -> np.ndarray:
    from scipy import special

    return 2 * (special.ndtr(-np.abs(z)) if freedom is None else special.stdtr(freedom, -np.abs(z)))


def delta_method(fn: Callable, layout: Layout, theta: Array | np.ndarray, covariance: Array) -> Derived:
    """Theta is flat, and both may have leading axes of lanes."""
    traced, own = freeze_any_value("the derived function", fn, layout, theta.reshape(-1, layout.size)[0])
    function = differentiable(traced.function)

    def over_lanes(function: Frozen, theta: Array, covariance: Array) -> tuple[Array, Array]:
        one = jnp.vectorize(lambda *lane: _propagate(function, *lane), signature="(p),(p,p)->(k),(k)")
        return one(theta, covariance)

    compiled = remembered("delta method", function, lambda: jax.jit(over_lanes))
    return Derived(*map(own.unflatten, compiled(function, theta, covariance)))


def _propagate(function: Frozen, theta: Array, covariance: Array) -> tuple[Array, Array]:
    value, slopes = jacobian(function, theta)
    # A parameter with no error spoils only what depends on it, and a fixed one nothing.
    variances = jnp.diagonal(covariance)[:, None]
    slopes = jnp.where(variances == 0, 0, slopes)
    spoilt = jnp.any(jnp.isnan(variances) & (slopes != 0), axis=0)
    variance = jnp.sum(slopes * jnp.dot(jnp.nan_to_num(covariance), slopes, precision="highest"), axis=0)
    return value, jnp.where(spoilt, jnp.nan, standard_errors(jnp.maximum(variance, 0)))
