"""A user's loss on all the rows, with its first two derivatives by autodiff."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.program.derivatives import linearize, off_zero, value_and_grad
from taylorjax.program.freezing import Frozen

# With more outputs, Hessians are taken a column at a time, so that memory grows with outputs, not its square.
FEW_OUTPUTS = 8
# A loss by group may hold an array of all its pairs of rows. Groups are taken so that these have about so many cells.
_PAIRS_AT_ONCE = 1 << 18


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
        return self._knowing_only(lambda known: jax.vmap(known._of_row, (0, 1), (0, 1, 1))(self.y, F))

    def slope(self, F: Array, output: int | Array, own: Array) -> Array:
        """Each row's g for one output, when that output's scores are `own`. It is NaN outside the loss's domain."""

        def of_row(known: RowObjective, y: Any, F: Array, own: Array) -> Array:
            loss, g = value_and_grad(self.loss, lambda own: known._row_loss(y, _with(F, output, own)), own)
            return jnp.where(jnp.isfinite(loss), g, jnp.nan)

        return self._knowing_only(
            lambda known: jax.vmap(functools.partial(of_row, known), (0, 1, 0))(self.y, F, own)
        )

    def hessian_column(self, F: Array, output: Array) -> tuple[Array, Array]:
        """Each row's g for one output, and how its whole gradient changes when that output rises."""

        def of_row(y: Any, F: Array) -> tuple[Array, Array]:
            _, g, times_hessian = linearize(self.loss, functools.partial(self._row_loss, y), F)
            return g[output], times_hessian(_unit(F, output))

        return jax.vmap(of_row, (0, 1), (0, 1))(self.y, F)

    def _knowing_only[T](self, work: Callable[["RowObjective"], T]) -> T:
        """A branch for each value of `only`, from which XLA drops the other outputs' derivatives."""
        if self.only is None or (outputs := self.y[1].shape[1]) > FEW_OUTPUTS:
            return work(self)
        known = [dataclasses.replace(self, only=output) for output in range(outputs)]
        return lax.switch(self.only, [functools.partial(work, each) for each in known])

    def _row_loss(self, y: Any, F: Array) -> Array:
        if self.only is not None:
            y, F = y[0], _with(y[1], self.only, F[0])
        F = F if self.mixing is None else (F[:, None] * self.mixing).sum(0)
        return _apply(self.loss, y, F)

    def _of_row(self, y: Any, F: Array) -> tuple[Array, Array, Array]:
        loss, g, times_hessian = linearize(self.loss, functools.partial(self._row_loss, y), F)
        if len(F) == 1:
            return loss, g, times_hessian(jnp.ones(1))
        if len(F) <= FEW_OUTPUTS:
            return loss, g, jnp.diag(jax.vmap(times_hessian)(jnp.eye(len(F))))
        return loss, g, lax.map(lambda output: times_hessian(_unit(F, output))[output], jnp.arange(len(F)))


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
            total, slopes = value_and_grad(loss, functools.partial(_apply, loss, y), F[:, rows])
            losses, g = losses.at[rows].set(total / size), g.at[:, rows].set(slopes)
        return losses, g, jnp.zeros_like(g)

    def slope(self, F: Array, output: int | Array, own: Array) -> Array:
        losses, g, _ = self.evaluate(_with(F, output, own))
        return jnp.where(jnp.isfinite(losses), g[output], jnp.nan)


class Bucket(NamedTuple):
    """Groups that are padded to one size, along the first axis."""

    y: Any
    present: Array
    rows: Array  # where each of their rows is among all the devices' scores


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupObjective:
    """A loss of each group, which is shared equally among its rows. Devices share out the groups."""

    losses: tuple[Frozen, ...]  # one for each bucket
    buckets: tuple[Bucket, ...]
    places: Array  # where each row is among all the devices' buckets, flattened
    diagonal: bool = dataclasses.field(metadata={"static": True})
    axis: str | None = dataclasses.field(metadata={"static": True})

    def evaluate(self, F: Array) -> tuple[Array, Array, Array]:
        def work(loss: Frozen, of_group: Callable, F: Array, present: Array) -> tuple[Array, ...]:
            total, g, times_hessian = linearize(loss, of_group, F)

            def term(place: Array) -> Array:
                return times_hessian(_unit(F.ravel(), place).reshape(F.shape)).ravel()[place]

            h = times_hessian(jnp.ones_like(F)) if self.diagonal else lax.map(term, jnp.arange(F.size))
            return jnp.full(len(present), total / present.sum()), g, h.reshape(F.shape)

        return self._by_row(work, F)

    def slope(self, F: Array, output: int | Array, own: Array) -> Array:
        def work(loss: Frozen, of_group: Callable, F: Array, present: Array) -> Array:
            total, g = value_and_grad(loss, of_group, F)
            return jnp.where(jnp.isfinite(total), g[output], jnp.nan)

        return self._by_row(work, _with(F, output, own))

    def hessian_column(self, F: Array, output: Array) -> tuple[Array, Array]:
        def work(loss: Frozen, of_group: Callable, F: Array, present: Array) -> tuple[Array, Array]:
            _, g, times_hessian = linearize(loss, of_group, F)
            return g[output], times_hessian(_unit(F, output)[:, None] * present)

        return self._by_row(work, F)

    def _by_row(self, work: Callable, F: Array) -> Any:
        """`work` on each group, whose results have the group's rows last."""
        F = self._gathered(F)

        def of_group(loss: Frozen, group: Bucket) -> Any:
            return work(loss, functools.partial(_apply, loss, group[:2]), F[:, group.rows], group.present)

        def in_order(*results: Array) -> Array:
            flat = [jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1) for x in results]
            return self._gathered(jnp.concatenate(flat, -1))[..., self.places]

        results = []
        for loss, bucket in zip(self.losses, self.buckets, strict=True):
            count, width = bucket.rows.shape
            at_once = count if self.diagonal else min(count, max(1, _PAIRS_AT_ONCE // width**2))
            # With no remainder, the loss is compiled once for each bucket.
            whole = jax.tree.map(lambda x, n=count + -count % at_once: jnp.resize(x, (n, *x.shape[1:])), bucket)
            found = lax.map(functools.partial(of_group, loss), whole, batch_size=at_once)
            results.append(jax.tree.map(lambda x, n=count: x[:n], found))
        return jax.tree.map(in_order, *results)

    def _gathered(self, array: Array) -> Array:
        return lax.all_gather(array, self.axis, axis=array.ndim - 1, tiled=True) if self.axis else array


type Objective = RowObjective | CoupledObjective | GroupObjective


def _unit(F: Array, output: int | Array) -> Array:
    return (jnp.arange(len(F)) == output).astype(F.dtype)


def _with(F: Array, output: int | Array, own: Array) -> Array:
    """F with one output's scores replaced."""
    if isinstance(output, int):
        return jnp.stack([*F[:output], own, *F[output + 1 :]])
    return jnp.where((jnp.arange(len(F)) == output).reshape(-1, *[1] * own.ndim), own, F)


def _apply(loss: Frozen, y: Any, F: Array) -> Array:
    F = off_zero(F.astype(loss.arguments[1].dtype))
    return loss(y, F[0] if len(F) == 1 else F.T).astype(jnp.float64)
