"""A user's loss on all the rows, with its first two derivatives by autodiff."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.boosting.train.outer_form import OuterForm, outer_form
from taylorjax.program.derivatives import linearize, off_zero, value_and_grad
from taylorjax.program.freezing import Frozen

# With more outputs, no row's Hessian is formed, so that memory grows with the outputs and not their square.
FEW_OUTPUTS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowObjective:
    """A loss of one observation. Scores are (outputs, rows), so that each output is contiguous.

    With `only`, it is a loss of that one output, and y is a pair: the user's y, and the scores of all the outputs.
    """

    loss: Frozen
    y: Any
    mixing: Array | None = None
    only: Array | int | None = None

    def losses(self, F: Array) -> Array:
        return jax.vmap(self._row_loss, (0, 1))(self.y, F)

    def evaluate(self, F: Array) -> tuple[Array, Array, Array]:
        """Each row's loss, its gradient, and the diagonal of its Hessian."""
        if len(F) <= FEW_OUTPUTS:
            return self._knowing_only(lambda known: jax.vmap(known._of_row, (0, 1), (0, 1, 1))(self.y, F))
        loss, g, form, misfits = self.in_outer_form(F)

        def by_columns() -> Array:
            return lax.map(lambda output: self.hessian_column(F, output)[1][output], jnp.arange(len(F)))

        return loss, g.T, lax.cond(misfits == 0, lambda: form.h.T, by_columns)

    def in_outer_form(self, F: Array) -> tuple[Array, Array, OuterForm, Array]:
        """The loss, g and Hessian with rows first, which sums quicker; and how many rows lack that form."""

        def of_row(y: object, F: Array) -> tuple[Array, Array, OuterForm]:
            loss, g, times_hessian = linearize(self.loss, functools.partial(self._row_loss, y), F)
            return loss, g, outer_form(times_hessian, len(F))

        loss, g, form = jax.vmap(of_row)(self.y, F.T)
        return loss, g, form, form.misfits(float(jnp.finfo(self.loss.arguments[1].dtype).eps))

    def slope(self, F: Array, output: int | Array, own: Array) -> Array:
        """Each row's g for one output, when that output's scores are `own`. It is NaN outside the loss's domain."""

        def of_row(known: RowObjective, y: Any, F: Array, own: Array) -> Array:
            loss, g = value_and_grad(
                self.loss, lambda own: known._row_loss(y, with_output(F, output, own)), own
            )
            return jnp.where(jnp.isfinite(loss), g, jnp.nan)

        return self._knowing_only(
            lambda known: jax.vmap(functools.partial(of_row, known), (0, 1, 0))(self.y, F, own)
        )

    def slopes(self, F: Array) -> Array:
        """Like `slope`, for all the outputs at once."""

        def of_row(y: object, F: Array) -> Array:
            loss, g = value_and_grad(self.loss, functools.partial(self._row_loss, y), F)
            return jnp.where(jnp.isfinite(loss), g, jnp.nan)

        return jax.vmap(of_row)(self.y, F.T).T

    def hessian_column(self, F: Array, output: Array) -> tuple[Array, Array]:
        """Each row's g for one output, and how its whole gradient changes when that output rises."""

        def of_row(y: Any, F: Array) -> tuple[Array, Array]:
            _, g, times_hessian = linearize(self.loss, functools.partial(self._row_loss, y), F)
            return g[output], times_hessian(unit(F, output))

        return jax.vmap(of_row, (0, 1), (0, 1))(self.y, F)

    def _knowing_only[T](self, work: Callable[["RowObjective"], T]) -> T:
        """A branch for each value of `only`, from which XLA drops the other outputs' derivatives."""
        if self.only is None or (outputs := self.y[1].shape[1]) > FEW_OUTPUTS:
            return work(self)
        known = [dataclasses.replace(self, only=output) for output in range(outputs)]
        return lax.switch(self.only, [functools.partial(work, each) for each in known])

    def _row_loss(self, y: Any, F: Array) -> Array:
        if self.only is not None:
            y, F = y[0], with_output(y[1], self.only, F[0])
        return applied(self.loss, y, self.mixing, F)

    def _of_row(self, y: Any, F: Array) -> tuple[Array, Array, Array]:
        loss, g, times_hessian = linearize(self.loss, functools.partial(self._row_loss, y), F)
        if len(F) == 1:
            return loss, g, times_hessian(jnp.ones(1))
        return loss, g, jnp.diag(jax.vmap(times_hessian)(jnp.eye(len(F))))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CoupledObjective:
    """A loss of all the rows at once, taken on the training rows and then on the held-out ones after them."""

    parts: tuple[tuple[Frozen, Any], ...]
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    mixing: Array | None = None

    def evaluate(self, F: Array) -> tuple[Array, Array, Array]:
        """Each part's loss is shared equally among its rows.

        No cheap product gives this Hessian's diagonal, so it counts as zero: leaves come from a search.
        """
        losses, g, first = jnp.zeros(F.shape[1]), jnp.zeros_like(F), 0
        for (loss, y), size in zip(self.parts, self.sizes, strict=True):
            rows, first = slice(first, first + size), first + size
            total, slopes = value_and_grad(loss, functools.partial(applied, loss, y, self.mixing), F[:, rows])
            losses, g = losses.at[rows].set(total / size), g.at[:, rows].set(slopes)
        return losses, g, jnp.zeros_like(g)

    def slope(self, F: Array, output: int | Array, own: Array) -> Array:
        losses, g, _ = self.evaluate(with_output(F, output, own))
        return jnp.where(jnp.isfinite(losses), g[output], jnp.nan)


def unit(F: Array, output: int | Array) -> Array:
    return (jnp.arange(len(F)) == output).astype(F.dtype)


def with_output(F: Array, output: int | Array, own: Array) -> Array:
    """F with one output's scores replaced."""
    if isinstance(output, int):
        return jnp.stack([*F[:output], own, *F[output + 1 :]])
    return jnp.where((jnp.arange(len(F)) == output).reshape(-1, *[1] * own.ndim), own, F)


def applied(loss: Frozen, y: object, mixing: Array | None, F: Array) -> Array:
    """The loss of scores that have their outputs first."""
    F = F if mixing is None else (F.T[..., None] * mixing).sum(-2).T
    F = off_zero(F.astype(loss.arguments[1].dtype))
    return loss(y, F[0] if len(F) == 1 else F.T).astype(jnp.float64)
