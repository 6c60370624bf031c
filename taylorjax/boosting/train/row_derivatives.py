"""Each observation's g and h, for users to look at."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from taylorjax.boosting.data.targets import read_target
from taylorjax.boosting.train.criterion import trace_loss
from taylorjax.losses.loss import as_loss
from taylorjax.program.derivatives import off_zero
from taylorjax.program.freezing import Frozen
from taylorjax.program.tracing import is_traced

# Exact derivatives of a loss that couples rows cost a pass for each row.
MAX_COUPLED_ROWS = 50_000


def row_derivatives(loss: Callable, y: Any, F: Any) -> tuple[Array, Array]:
    """Each observation's gradient g and Hessian h of `loss(y, F)`, by autodiff.

    For F of shape (rows,), both have that shape. For (rows, outputs), h is (rows, outputs, outputs).
    For a loss that couples rows, h holds the exact diagonal blocks.
    """
    loss = as_loss(loss)
    y = jax.tree.map(jnp.asarray, y) if is_traced(y) else read_target(y, None)
    rows, F = len(jax.tree.leaves(y)[0]), jnp.asarray(F if isinstance(F, jax.Array) else np.asarray(F), float)
    if F.ndim == 0:
        F = jnp.full(rows, F)
    if F.ndim > 2 or len(F) != rows:
        raise ValueError(f"F must have shape ({rows},) or ({rows}, outputs) to match y, not {F.shape}")
    if loss.couples_rows and rows > MAX_COUPLED_ROWS:
        raise ValueError(f"the exact h of a loss that couples rows is limited to {MAX_COUPLED_ROWS:,} rows")
    F = F[:, 0] if F.shape[1:] == (1,) else F
    frozen, y = trace_loss(loss, y, F.shape[1] if F.ndim > 1 else 1)
    return (_coupled_derivatives if loss.couples_rows else _separate_derivatives)(frozen, y, F)


@jax.jit
def _separate_derivatives(loss: Frozen, y: Any, F: Array) -> tuple[Array, Array]:
    F = off_zero(F)
    return jax.vmap(jax.grad(loss, 1))(y, F), jax.vmap(jax.hessian(loss, 1))(y, F)


@jax.jit
def _coupled_derivatives(loss: Frozen, y: Any, F: Array) -> tuple[Array, Array]:
    g, times_hessian = jax.linearize(jax.grad(lambda F: loss(y, F)), off_zero(F))

    def block(row: Array) -> Array:
        return jax.jacfwd(lambda own: times_hessian(jnp.zeros_like(F).at[row].set(own))[row])(F[row])

    return g, lax.map(block, jnp.arange(len(F)), batch_size=16)
