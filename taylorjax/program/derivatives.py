"""Derivatives of a frozen function, by whichever modes of autodiff it allows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from taylorjax.program.contents import uses
from taylorjax.program.freezing import Frozen


def push(function: Frozen, fn: Callable, primal: Any, tangent: Any) -> tuple[Any, Any]:
    """`jax.jvp` of an `fn` that calls `function`. A `custom_vjp` forbids that, and takes two reverse passes."""
    if not uses(function, "custom_vjp_call"):
        return jax.jvp(fn, (primal,), (tangent,))
    value, pull = jax.vjp(fn, primal)
    return value, jax.vjp(pull, jax.tree.map(jnp.zeros_like, value))[1]((tangent,))[0]


def hessian_product(function: Frozen, loss: Callable, theta: Array) -> Callable[[Array], Array]:
    """v ↦ Hv for a `loss` that calls `function`."""
    if not uses(function, "custom_vjp_call"):
        return jax.linearize(jax.grad(loss), theta)[1]
    pull = jax.vjp(jax.grad(loss), theta)[1]
    return lambda vector: pull(vector)[0]


def off_zero(F: Array) -> Array:
    """Smooth losses written with `abs` or `maximum` have a wrong autodiff gradient at exactly F = 0."""
    return F + jnp.where(F == 0, float(jnp.finfo(F.dtype).tiny) ** 0.25, 0).astype(F.dtype)
