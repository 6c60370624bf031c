"""Each observation's g and h, for users to look at."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from taylorjax.boosting.train.criterion import trace_loss
from taylorjax.inputs.tables.targets import read_target
from taylorjax.losses.loss import as_loss
from taylorjax.program.derivatives import hessian, linearize, off_zero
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
    def of_row(y: Any, F: Array) -> tuple[Array, Array]:
        _, g, h = hessian(loss, lambda flat: loss(y, flat.reshape(F.shape)), F.ravel())
        return g.reshape(F.shape), h.reshape(F.shape * 2)

    return jax.vmap(of_row)(y, off_zero(F))


@jax.jit
def _coupled_derivatives(loss: Frozen, y: Any, F: Array) -> tuple[Array, Array]:
    _, g, times_hessian = linearize(loss, functools.partial(loss, y), off_zero(F))

    def block(row: Array) -> Array:
        basis = jnp.eye(F[0].size, dtype=F.dtype).reshape(-1, *F.shape[1:])
        columns = jax.vmap(lambda own: times_hessian(jnp.zeros_like(F).at[row].set(own))[row])(basis)
        return columns.reshape(F.shape[1:] * 2)

    return g, lax.map(block, jnp.arange(len(F)), batch_size=16)
