"""A user's loss on all the rows, with its first two derivatives by autodiff."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.program.derivatives import off_zero
from taylorjax.program.freezing import Frozen

# With more outputs, Hessians are taken a column at a time, so that memory grows with outputs, not its square.
FEW_OUTPUTS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowObjective:
    """A loss of one observation. Scores are (outputs, rows), so that each output is contiguous."""

    loss: Frozen
    y: Any
    mixing: Array | None = None

    def losses(self, F: Array) -> Array:
        return jax.vmap(self._row_loss, (0, 1))(self.y, F)

    def evaluate(self, F: Array) -> tuple[Array, Array, Array]:
        """Each row's loss, its gradient, and the diagonal of its Hessian."""
        if len(F) <= FEW_OUTPUTS:
            return jax.vmap(self._of_row, (0, 1), (0, 1, 1))(self.y, F)
        (g, loss), times_hessian = jax.linearize(lambda F: _gradient(self, F), F)

        def diagonal(output: Array) -> Array:
            return times_hessian(jnp.broadcast_to(_unit(F, output), F.shape))[0][output]

        return loss, g, lax.map(diagonal, jnp.arange(len(F)))

    def _row_loss(self, y: Any, F: Array) -> Array:
        return _apply(self.loss, self.loss, y, F, self.mixing)

    def _of_row(self, y: Any, F: Array) -> tuple[Array, Array, Array]:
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
    mixing: Array | None = None

    def losses(self, F: Array) -> Array:
        """Each part's loss, shared equally among its rows."""
        shares, first = [], 0
        for (loss, y), size in zip(self.parts, self.sizes, strict=True):
            total = _apply(lambda y, F, loss=loss: loss(y, F.T), loss, y, F[:, first : first + size], None)
            shares.append(jnp.full(size, total / size))
            first += size
        return jnp.concatenate([*shares, jnp.zeros(F.shape[1] - first)])

    def evaluate(self, F: Array) -> tuple[Array, Array, Array]:
        """No cheap product gives this Hessian's diagonal, so it counts as zero: leaves come from a search."""
        g, loss = _gradient(self, F)
        return loss, g, jnp.zeros_like(g)


Objective = RowObjective | CoupledObjective


def slope(objective: Objective, F: Array, output: int | Array, own: Array) -> Array:
    """Each row's g for one output, when that output's scores are `own`. It is NaN outside the loss's domain."""
    others = jnp.arange(len(F))[:, None] != output
    losses, pull_back = jax.vjp(
        lambda own: objective.losses(jnp.where(others, F, own) if len(F) > 1 else own[None]), own
    )
    return jnp.where(jnp.isfinite(losses), pull_back(jnp.ones_like(losses))[0], jnp.nan)


def hessian_column(objective: Objective, F: Array, output: Array) -> Array:
    """How each row's gradient changes when one output rises in all rows."""
    direction = jnp.broadcast_to(_unit(F, output), F.shape)
    return jax.jvp(lambda F: _gradient(objective, F)[0], (F,), (direction,))[1]


def _gradient(objective: Objective, F: Array) -> tuple[Array, Array]:
    def total(F: Array) -> tuple[Array, Array]:
        losses = objective.losses(F)
        return losses.sum(), losses

    return jax.grad(total, has_aux=True)(F)


def _unit(F: Array, output: Array) -> Array:
    return (jnp.arange(len(F)) == output).astype(F.dtype)[:, None]


def _apply(function: Any, loss: Frozen, y: Any, F: Array, mixing: Array | None) -> Array:
    if mixing is not None:
        F = (F[:, None] * mixing).sum(0)
    F = off_zero(F.astype(loss.arguments[1].dtype))
    return function(y, F[0] if len(F) == 1 else F).astype(jnp.float64)
