"""Whether values are known now, or only when a JAX transformation runs."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_traced(*trees: object) -> bool:
    return any(map(is_tracer, jax.tree.leaves(trees)))


def is_transformed(*trees: object) -> bool:
    """Whether work on these values would be traced. Inside `jit`, so is work on known ones."""
    return is_traced(trees, jax.device_put(0))


def is_float(value: object) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


def stopped(value: Array) -> Array:
    return lax.stop_gradient(value) if is_tracer(value) else value
