"""The known errors of residuals."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from taylorjax.inputs.arguments import one_vector
from taylorjax.inputs.arrays import as_array
from taylorjax.inputs.bounds import spread
from taylorjax.inputs.theta import Layout
from taylorjax.program.tracing import is_traced


def standardising(sigma: object) -> Callable[[object], Array]:
    """What turns residuals into one vector with unit errors. A traced sigma that is out of range makes them NaN."""

    def standardised(residuals: object) -> Array:
        leaves, structure = jax.tree.flatten(residuals)
        leaves = list(map(jnp.asarray, leaves))
        if len(leaves) == 1 and leaves[0].ndim == 1 and as_array(sigma).shape == 2 * leaves[0].shape:
            return one_vector(solve_triangular(_root(as_array(sigma)), leaves[0], lower=True))
        real = jnp.result_type(*(leaf.real for leaf in leaves), float)
        layout = Layout(structure, tuple(leaf.shape for leaf in leaves), (real,) * len(leaves))
        errors = spread("sigma", sigma, layout, np.nan, "the residuals")
        usable = (errors > 0) & (errors < np.inf)
        if not is_traced(errors) and not usable.all():
            place = np.argmin(usable)
            raise ValueError(
                f"sigma must be positive and finite, but it is {errors[place]} for residual {place}."
            )
        errors = jnp.where(usable, errors, jnp.nan) if is_traced(errors) else errors
        return one_vector(list(map(jnp.divide, leaves, jax.tree.leaves(layout.unflatten(errors)))))

    return standardised


def _root(covariance: Array | np.ndarray) -> Array | np.ndarray:
    if is_traced(covariance):
        return jnp.linalg.cholesky(covariance)
    covariance = np.asarray(covariance, float)
    variances = np.abs(covariance.diagonal())
    rounding = np.finfo(np.float32).eps * np.sqrt(np.outer(variances, variances))
    if not (np.abs(covariance - covariance.T) <= rounding).all():
        raise ValueError(
            "As a matrix, sigma is the residuals' covariance, so it must be symmetric and finite."
        )
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError as error:
        raise ValueError(
            "As a matrix, sigma is the residuals' covariance, so it must be positive definite."
        ) from error
