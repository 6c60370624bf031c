"""Each observation's g and h, for users to look at."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from taylorjax.boosting.train.criterion import Criterion, trace_loss
from taylorjax.boosting.train.group_objective import GroupObjective
from taylorjax.boosting.train.grouping import NEEDS_GROUPS, check_padding, group_objective
from taylorjax.inputs.cluster import choose_cluster
from taylorjax.inputs.groups import read_groups
from taylorjax.inputs.tables.targets import read_target, rows_of
from taylorjax.losses.loss import Loss, as_loss
from taylorjax.program.derivatives import hessian, linearize, off_zero
from taylorjax.program.freezing import Frozen
from taylorjax.program.tracing import is_traced

# Exact derivatives of a loss that couples rows cost a pass for each row.
MAX_COUPLED_ROWS = 50_000


def row_derivatives(loss: Callable, y: Any, F: Any, groups: object = None) -> tuple[Array, Array]:
    """Each observation's gradient g and Hessian h of `loss(y, F)`, by autodiff.

    For F of shape (rows,), both have that shape. For (rows, outputs), h is (rows, outputs, outputs).
    For a loss that couples rows, h holds the exact diagonal blocks. A loss by group needs `groups`, and gives
    only the diagonal, in the shape of F.
    """
    loss = as_loss(loss)
    y = jax.tree.map(jnp.asarray, y) if is_traced(y) else read_target(y, None)
    rows, F = len(jax.tree.leaves(y)[0]), jnp.asarray(F if isinstance(F, jax.Array) else np.asarray(F), float)
    if F.ndim == 0:
        F = jnp.full(rows, F)
    if F.ndim > 2 or len(F) != rows:
        raise ValueError(f"F must have shape ({rows},) or ({rows}, outputs) to match y, not {F.shape}")
    if loss.couples_all and rows > MAX_COUPLED_ROWS:
        raise ValueError(f"the exact h of a loss that couples rows is limited to {MAX_COUPLED_ROWS:,} rows")
    F = F[:, 0] if F.shape[1:] == (1,) else F
    if loss.by_group:
        return by_groups(loss, y, F, groups)[1:]
    frozen, y = trace_loss(loss, y, F.shape[1] if F.ndim > 1 else 1)
    return (_coupled_derivatives if loss.couples_rows else _separate_derivatives)(frozen, y, F)


def by_groups(loss: Loss, y: Any, F: Any, groups: object) -> tuple[Array, Array, Array]:
    """Each row's share of its group's loss, its g, and its h."""
    if groups is None:
        raise ValueError(NEEDS_GROUPS)
    keys, scores = read_groups(groups, len(F), table="y")[0], jnp.reshape(F, (len(F), -1)).T
    y = trace_loss(loss, y, len(scores))[1]
    criterion = Criterion(loss, None, rows_of(y, 0), len(scores), jnp.result_type(float) == np.float64)
    check_padding(criterion, y, keys)
    here = choose_cluster(jax.local_devices()[:1])
    objective = group_objective(criterion, y, keys, np.unique(keys, return_counts=True)[1], here, len(F))
    with jax.enable_x64(True):
        losses, g, h = _evaluate_groups(objective, scores.astype(float))
        return losses.astype(scores.dtype), *(x.T.reshape(F.shape).astype(scores.dtype) for x in (g, h))


_evaluate_groups = jax.jit(GroupObjective.evaluate)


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
