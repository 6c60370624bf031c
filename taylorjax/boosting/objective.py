"""A user's loss on all the rows, with its first two derivatives by autodiff."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from taylorjax.boosting.targets import read_target
from taylorjax.losses.loss import Loss
from taylorjax.tracing import Frozen, freeze

# Exact derivatives of a loss that couples rows cost a pass for each row.
MAX_COUPLED_ROWS = 50_000
# With more outputs, Hessians are taken a column at a time, so that memory grows with outputs, not its square.
FEW_OUTPUTS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowObjective:
    """A loss of one observation. Scores are (outputs, rows), so that each output is contiguous."""

    loss: Frozen
    y: Any
    mixing: Any = None

    def losses(self, F: Any) -> Any:
        return jax.vmap(self._row_loss, (0, 1))(self.y, F)

    def evaluate(self, F: Any) -> tuple[Any, Any, Any]:
        """Each row's loss, its gradient, and the diagonal of its Hessian."""
        if len(F) <= FEW_OUTPUTS:
            return jax.vmap(self._of_row, (0, 1), (0, 1, 1))(self.y, F)
        (g, loss), times_hessian = jax.linearize(lambda F: _gradient(self, F), F)

        def diagonal(output: Any) -> Any:
            return times_hessian(jnp.broadcast_to(_unit(F, output), F.shape))[0][output]

        return loss, g, lax.map(diagonal, jnp.arange(len(F)))

    def _row_loss(self, y: Any, F: Any) -> Any:
        return _apply(self.loss, self.loss, y, F, self.mixing)

    def _of_row(self, y: Any, F: Any) -> tuple[Any, Any, Any]:
        (loss, g), change = jax.linearize(functools.partial(jax.value_and_grad(self._row_loss, 1), y), F)
        if len(F) == 1:
            return loss, g, change(jnp.ones(1))[1]
        return loss, g, jnp.diag(jax.vmap(change)(jnp.eye(len(F)))[1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CoupledObjective:
    """A loss of all the rows at once, taken on the training rows and then on the held-out ones after them."""

    parts: tuple[tuple[Frozen, Any], ...]
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    mixing: Any = None

    def losses(self, F: Any) -> Any:
        """Each part's loss, shared equally among its rows."""
        shares, first = [], 0
        for (loss, y), size in zip(self.parts, self.sizes, strict=True):
            total = _apply(lambda y, F, loss=loss: loss(y, F.T), loss, y, F[:, first : first + size], None)
            shares.append(jnp.full(size, total / size))
            first += size
        return jnp.concatenate([*shares, jnp.zeros(F.shape[1] - first)])

    def evaluate(self, F: Any) -> tuple[Any, Any, Any]:
        """No cheap product gives this Hessian's diagonal, so it counts as zero: leaves come from a search."""
        g, loss = _gradient(self, F)
        return loss, g, jnp.zeros_like(g)


Objective = RowObjective | CoupledObjective


def slope(objective: Objective, F: Any, output: Any, own: Any) -> Any:
    """Each row's g for one output, when that output's scores are `own`. It is NaN outside the loss's domain."""
    others = jnp.arange(len(F))[:, None] != output
    losses, pull_back = jax.vjp(
        lambda own: objective.losses(jnp.where(others, F, own) if len(F) > 1 else own[None]), own
    )
    return jnp.where(jnp.isfinite(losses), pull_back(jnp.ones_like(losses))[0], jnp.nan)


def hessian_column(objective: Objective, F: Any, output: Any) -> Any:
    """How each row's gradient changes when one output rises in all rows."""
    direction = jnp.broadcast_to(_unit(F, output), F.shape)
    return jax.jvp(lambda F: _gradient(objective, F)[0], (F,), (direction,))[1]


def trace_loss(loss: Loss, y: Any, outputs: int) -> tuple[Frozen, Any]:
    """The loss as a program, and y in the form that it takes. Call this in the user's own float mode."""
    rows = len(jax.tree.leaves(y)[0])
    leading = (rows,) if loss.couples_rows else ()
    score = jax.ShapeDtypeStruct(
        (*leading, outputs) if outputs > 1 else leading, jax.dtypes.canonicalize_dtype(float)
    )
    errors = []
    for form in [loss.prepare(y)] if loss.prepare else _forms(y):
        form = jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False), form)
        example = (
            form
            if loss.couples_rows
            else jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), form)
        )
        try:
            frozen = freeze(loss.function, example, score)
        except (TypeError, IndexError, KeyError, ValueError) as error:
            errors.append(error)
            continue
        _check_output(frozen.output, loss, outputs)
        return frozen, form
    errors[0].add_note(
        f"The loss was called with F of shape {score.shape}, for outputs={outputs}, and "
        f"{'all of y' if loss.couples_rows else 'one row of y'}"
        + (f", with the keys {list(y)}." if isinstance(y, dict) else ".")
    )
    raise errors[0]


def as_loss(loss: Any) -> Loss:
    return loss if isinstance(loss, Loss) else Loss(loss)


def row_derivatives(loss: Any, y: Any, F: Any) -> tuple[Any, Any]:
    """Each observation's gradient g and Hessian h of `loss(y, F)`, by autodiff.

    For F of shape (rows,), both have that shape. For (rows, outputs), h is (rows, outputs, outputs).
    For a loss that couples rows, h holds the exact diagonal blocks.
    """
    loss = as_loss(loss)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(y)):
        y = jax.tree.map(jnp.asarray, y)
    else:
        y = read_target(y, None)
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
def _separate_derivatives(loss: Frozen, y: Any, F: Any) -> tuple[Any, Any]:
    F = _off_zero(F)
    return jax.vmap(jax.grad(loss, 1))(y, F), jax.vmap(jax.hessian(loss, 1))(y, F)


@jax.jit
def _coupled_derivatives(loss: Frozen, y: Any, F: Any) -> tuple[Any, Any]:
    g, times_hessian = jax.linearize(jax.grad(lambda F: loss(y, F)), _off_zero(F))

    def block(row: Any) -> Any:
        return jax.jacfwd(lambda own: times_hessian(jnp.zeros_like(F).at[row].set(own))[row])(F[row])

    return g, lax.map(block, jnp.arange(len(F)), batch_size=16)


def _gradient(objective: Objective, F: Any) -> tuple[Any, Any]:
    def total(F: Any) -> tuple[Any, Any]:
        losses = objective.losses(F)
        return losses.sum(), losses

    return jax.grad(total, has_aux=True)(F)


def _unit(F: Any, output: Any) -> Any:
    return (jnp.arange(len(F)) == output).astype(F.dtype)[:, None]


def _apply(function: Any, loss: Frozen, y: Any, F: Any, mixing: Any) -> Any:
    if mixing is not None:
        F = (F[:, None] * mixing).sum(0)
    F = _off_zero(F.astype(loss.program.jaxpr.invars[-1].aval.dtype))  # type: ignore[attr-defined]
    return function(y, F[0] if len(F) == 1 else F).astype(jnp.float64)


def _off_zero(F: Any) -> Any:
    """Smooth losses written with `abs` or `maximum` have a wrong autodiff gradient at exactly F = 0."""
    return F + jnp.where(F == 0, float(jnp.finfo(F.dtype).tiny) ** 0.25, 0).astype(F.dtype)


def _forms(y: Any) -> Iterator[Any]:
    """The ways in which a loss may expect y. Floats come first, as integers wrap around and overflow."""
    for shape in [*y.values(), y] if isinstance(y, dict) and len(y) == 1 else [y]:
        yield shape
        if not isinstance(jax.tree.leaves(shape)[0], jax.core.Tracer):
            yield jax.tree.map(lambda x: x.astype(int) if _is_whole(x) else x, shape)
            yield jax.tree.map(lambda x: x.astype(bool) if np.isin(x, (0, 1)).all() else x, shape)


def _is_whole(x: np.ndarray) -> bool:
    return bool(np.all((x == np.round(x)) & (np.abs(x) < 2**31)))


def _check_output(output: Any, loss: Loss, outputs: int) -> None:
    if not isinstance(output, jax.ShapeDtypeStruct) or output.shape != ():
        got = (
            f"an array of shape {output.shape}" if isinstance(output, jax.ShapeDtypeStruct) else repr(output)
        )
        what = "all the rows" if loss.couples_rows else "one observation"
        raise ValueError(f"the loss must return a scalar for {what}, but returned {got}; sum its terms")
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(
            f"the loss must return a float that varies smoothly with F, but returned {output.dtype}"
        )
