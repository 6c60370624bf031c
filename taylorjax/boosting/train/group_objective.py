"""A loss of each group on all the rows, with its first two derivatives by autodiff."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.boosting.train.objective import applied, unit, with_output
from taylorjax.program.derivatives import linearize, value_and_grad
from taylorjax.program.freezing import Frozen

# A loss by group may hold an array of all its pairs of rows. Groups are taken so that these have about so many cells.
_PAIRS_AT_ONCE = 1 << 18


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
    mixing: Array | None
    diagonal: bool = dataclasses.field(metadata={"static": True})
    axis: str | None = dataclasses.field(metadata={"static": True})

    def evaluate(self, F: Array) -> tuple[Array, Array, Array]:
        def work(loss: Frozen, of_group: Callable, F: Array, present: Array) -> tuple[Array, ...]:
            total, g, times_hessian = linearize(loss, of_group, F)

            def term(place: Array) -> Array:
                return times_hessian(unit(F.ravel(), place).reshape(F.shape)).ravel()[place]

            h = times_hessian(jnp.ones_like(F)) if self.diagonal else lax.map(term, jnp.arange(F.size))
            return jnp.full(len(present), total / present.sum()), g, h.reshape(F.shape)

        return self._by_row(work, F)

    def slope(self, F: Array, output: int | Array, own: Array) -> Array:
        def work(loss: Frozen, of_group: Callable, F: Array, present: Array) -> Array:
            total, g = value_and_grad(loss, of_group, F)
            return jnp.where(jnp.isfinite(total), g[output], jnp.nan)

        return self._by_row(work, with_output(F, output, own))

    def hessian_column(self, F: Array, output: Array) -> tuple[Array, Array]:
        def work(loss: Frozen, of_group: Callable, F: Array, present: Array) -> tuple[Array, Array]:
            _, g, times_hessian = linearize(loss, of_group, F)
            return g[output], times_hessian(unit(F, output)[:, None] * present)

        return self._by_row(work, F)

    def _by_row(self, work: Callable, F: Array) -> Any:
        """`work` on each group, whose results have the group's rows last."""
        F = self._gathered(F)

        def of_group(loss: Frozen, group: tuple) -> Any:
            y, present, scores = group
            return work(loss, functools.partial(applied, loss, (y, present), self.mixing), scores, present)

        def in_order(*results: Array) -> Array:
            flat = [jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1) for x in results]
            return self._gathered(jnp.concatenate(flat, -1))[..., self.places]

        results = []
        for loss, bucket in zip(self.losses, self.buckets, strict=True):
            count, width = bucket.rows.shape
            at_once = count if self.diagonal else min(count, max(1, _PAIRS_AT_ONCE // width**2))
            # With no remainder, the loss is compiled once for each bucket.
            scores = jnp.moveaxis(F.at[:, bucket.rows].get(mode="promise_in_bounds"), 1, 0)
            groups, room = (*bucket[:2], scores), count + -count % at_once
            whole = jax.tree.map(lambda x, n=room: jnp.resize(x, (n, *x.shape[1:])), groups)
            found = lax.map(functools.partial(of_group, loss), whole, batch_size=at_once)
            results.append(jax.tree.map(lambda x, n=count: x[:n], found))
        return jax.tree.map(in_order, *results)

    def _gathered(self, array: Array) -> Array:
        return lax.all_gather(array, self.axis, axis=array.ndim - 1, tiled=True) if self.axis else array
