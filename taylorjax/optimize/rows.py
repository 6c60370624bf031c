"""A loss that is a sum over rows. It can be taken in blocks, so that memory does not grow with the data."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.control import like
from taylorjax.optimize.linalg.dense import scrambled
from taylorjax.program.contents import widest, widest_computed
from taylorjax.program.derivatives import COLUMNS_AT_ONCE, ENTRIES_AT_ONCE, differentiable
from taylorjax.program.freezing import Frozen, remembered

# On a CPU, a block's arrays have about this many entries, so that its data is still cached for the backward pass.
_CACHED_ENTRIES = 2**15
# A Hessian's blocks are larger, since its matrix products gain more from size than from the cache.
_HESSIAN_ENTRIES = 2**17
# Work on theta alone is repeated for each block, so a block does at least this many times as much on its rows.
_AMORTISED = 8
# Data that would make fewer blocks is cached as a whole.
_FEWEST_BLOCKS = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    function: Frozen  # of the cells of one row, each with a leading axis of 1, and of theta
    columns: tuple[Array, ...]
    weights: Array | None
    groups: Array | None = None  # numbered from 0
    group_count: int = dataclasses.field(default=0, metadata={"static": True})
    shards: int = dataclasses.field(default=1, metadata={"static": True})  # equal parts, one on each device

    @property
    def count(self) -> int:
        return len(self.columns[0])

    @property
    def are_many(self) -> bool:
        """Whether blocks pay. On several devices they always do, as each then adds up its own."""
        size = remembered("block size", self.function, self.block_size)
        return self.shards > 1 or self.count > _FEWEST_BLOCKS * size

    @property
    def weights_or_ones(self) -> Array:
        return jnp.ones(self.count, self.function.output.dtype) if self.weights is None else self.weights

    def each[T](self, fn: Callable[[Callable[[Array], Array]], T]) -> T:
        """`fn(loss)` for each row's own loss of theta."""

        def of_row(cells: tuple) -> T:
            return fn(lambda theta: self.function(tuple(cell[None] for cell in cells), theta))

        return jax.vmap(of_row)(self.columns)

    def loss(self, theta: Array) -> Array:
        return weighted_sum(self.each(lambda loss: loss(theta)), self.weights)

    def take(self, places: Array) -> "Rows":
        """These rows, weighted to stand for all."""
        return self._standing_for_all(self._with(lambda column: column[places]))

    def sample(self, count: int) -> "Rows":
        """About so many rows that stand for all: one from each stretch, so that no order of them can mislead."""
        each, stretch = count // self.shards, self.count // count
        offsets = ((scrambled(each, 7, jnp.float32) + 1) * stretch / 2).astype(int)
        places = jnp.arange(each) * (self.count // self.shards) // each + jnp.minimum(offsets, stretch - 1)
        sampled = self._with(lambda column: lax.collapse(self._by_shard(column)[:, places], 0, 2))
        return self._standing_for_all(sampled)

    def summed[T](self, fn: Callable[["Rows"], T], directions: int = 1) -> T:
        """The sum of `fn(block)`, which takes derivatives in so many directions."""
        shapes = jax.eval_shape(fn, self._block(0, 1))
        # The rounding of thousands of additions in single precision would pass for the loss's own shape.
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, float if x.dtype.kind == "f" else x.dtype), shapes)
        total = self.fold(lambda total, block: jax.tree.map(jnp.add, total, fn(block)), zeros, directions)
        return like(shapes, total)

    def fold[T](self, add: Callable[[T, "Rows"], T], zeros: T, directions: int = 1) -> T:
        if self.shards > 1:

            def on_shard(parts: tuple) -> T:
                own = Rows(self.function, parts[0], parts[1], parts[2], self.group_count)
                return own.fold(add, zeros, directions)

            totals = jax.vmap(on_shard)(jax.tree.map(self._by_shard, self._arrays))
            return jax.tree.map(lambda total: total.sum(0), totals)
        blocks = -(-self.count // self.block_size(directions))
        size = -(-self.count // blocks)

        def add_block(number: Array, total: T) -> T:
            # The last block is shifted back to fit, and the rows that it repeats get no weight.
            start = jnp.minimum(number * size, self.count - size)
            block, new = self._block(start, size), start + jnp.arange(size) >= number * size
            return add(total, dataclasses.replace(block, weights=jnp.where(new, block.weights_or_ones, 0)))

        return add(zeros, self) if blocks == 1 else lax.fori_loop(0, blocks, add_block, zeros)

    def block_size(self, directions: int = 1) -> int:
        shared, computed = widest(self.function), _computed_per_row(self.function)
        cells = sum(math.prod(column.shape[1:]) for column in self.columns)
        entries = _CACHED_ENTRIES if directions == 1 else _HESSIAN_ENTRIES
        entries = entries if jax.default_backend() == "cpu" else ENTRIES_AT_ONCE
        width = max(cells, computed * min(directions, COLUMNS_AT_ONCE))
        return max(1, entries // width, _AMORTISED * shared // max(cells, computed))

    @property
    def _arrays(self) -> tuple:
        return self.columns, self.weights, self.groups

    def _with(self, change: Callable[[Array], Array]) -> "Rows":
        columns, weights, groups = jax.tree.map(change, self._arrays)
        return dataclasses.replace(self, columns=columns, weights=weights, groups=groups)

    def _block(self, start: Array | int, size: int) -> "Rows":
        return self._with(lambda column: lax.dynamic_slice_in_dim(column, start, size))

    def _by_shard(self, column: Array) -> Array:
        return column.reshape(self.shards, -1, *column.shape[1:])

    def _standing_for_all(self, some: "Rows") -> "Rows":
        return dataclasses.replace(some, weights=some.weights_or_ones * (self.count / some.count))


def weighted_sum(losses: Array, weights: Array | None) -> Array:
    return jnp.sum(losses if weights is None else weights.astype(losses.dtype) * losses)


def of_one_row(row: Frozen) -> Frozen:
    """`Rows.function`, from the loss of bare cells. With an axis, guards can tell a cell from a mere factor."""
    cells, theta = row.arguments
    return differentiable(row.inside(_of_rows, None, _with_axis(cells, 1), theta))


def of_all_rows(row: Frozen, columns: tuple, weights: Array | None) -> Frozen:
    """The whole sum at once, as a function of theta."""
    return row.inside(_of_theta, (columns, weights), row.arguments[1])


def _of_rows(row: Frozen, weights: Array | None, columns: tuple, theta: Array) -> Array:
    return weighted_sum(jax.vmap(row, (0, None))(columns, theta), weights)


def _of_theta(row: Frozen, data: tuple, theta: Array) -> Array:
    return _of_rows(row, data[1], data[0], theta)


def _with_axis(cells: tuple, length: int) -> tuple:
    return tuple(jax.ShapeDtypeStruct((length, *cell.shape), cell.dtype) for cell in cells)


def _computed_per_row(function: Frozen) -> int:
    """The entries that each row adds to the widest array, found from so many rows that they dwarf all else."""
    (cells, theta), many = function.arguments, widest(function)
    return -(-widest_computed(function.inside(_of_rows, None, _with_axis(cells, many), theta)) // many)
