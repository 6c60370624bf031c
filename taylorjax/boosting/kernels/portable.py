"""The row kernels in plain JAX: the accelerator path, and the oracle for the Numba kernels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.boosting.kernels import portable_tables
from taylorjax.boosting.kernels.portable_tables import descend
from taylorjax.boosting.tree import cuts, formulas
from taylorjax.boosting.tree.layout import BINS, MISSING, NO_SPLIT, Coding, Growth, Search
from taylorjax.boosting.tree.protocol import Growing

# Atomic additions to one address queue up, so rows take turns among copies of a small table.
LEAF_COPIES = 512
HISTOGRAM_CELLS = 1 << 18
COLUMNS_AT_ONCE = 32
# Counting two columns as one of 256² bins halves the additions. It pays on long tables with no crowded bin,
# while the joint tables fit a GPU's cache.
PAIRED_ROWS, PAIRED_BIN_SHARE, PAIRED_NODES = 1_000_000, 1 / 16, 2


class Placed(NamedTuple):
    coded: Array
    node: Array


@dataclasses.dataclass(frozen=True)
class PortableKernels:
    """See `Kernels` and `Grower` in `tree.protocol`. Here `bins` is one (rows, columns) array."""

    paired: bool = False
    unrolled: bool = True
    row_axes: int = 0
    takes_one_core: bool = False

    bin_rows = staticmethod(portable_tables.bin_rows)
    scorer = staticmethod(portable_tables.scorer)

    def extremes(self, values: Array, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        return jax.device_get(portable_tables.extremes(values, rows))

    def suited_to(self, columns: Array, rows: int) -> "PortableKernels":
        sample = np.asarray(columns[:, : rows : rows // 2000]) if rows >= PAIRED_ROWS else None
        even = sample is not None and all(np.bincount(x).max() <= PAIRED_BIN_SHARE * len(x) for x in sample)
        return PortableKernels(paired=even)

    def arrange(self, columns: Array) -> Array:
        return jnp.transpose(columns)

    def totals(self, loss: Array, g: Array, h: Array, weight: Array, sample: Array) -> Array:
        parts = formulas.row_totals(loss, g, h, weight, sample)
        return jnp.stack([jnp.broadcast_to(part.sum(-1), g.shape[:1]) for part in parts], axis=1)

    def leaf_sums(
        self, leaf: Array, g: Array, losses: tuple, sample: Array, size: Array, nodes: int
    ) -> Array:
        change = jnp.broadcast_to(losses[0] - losses[1], g.shape)
        values = jnp.stack([formulas.sampled(g, sample), formulas.sampled(change, sample)], axis=-1)
        return jax.vmap(_exact_sums, (0, 0, 0, None))(leaf, values, size, nodes)

    def new_store(self, bins: Array, depth: int) -> Array:
        return jnp.zeros((1 << (depth - 1), bins.shape[1], BINS, 2), jnp.int64)

    def start(self, g: Array, h: Array, sample: Array, coding: Coding, depth: int) -> tuple[Placed, Array]:
        coded = jnp.stack(formulas.encode(g, h, sample, coding), axis=1)
        return Placed(coded, jnp.zeros(len(g), jnp.uint16)), coded.sum(0)

    def deepen(self, now: Growing, bins: Array, search: Search, shared: Callable) -> Growing:
        (store, rows, tree), level = now, search.level
        rows = rows._replace(node=descend(rows.node, bins, tree, level - 1)) if level else rows
        store, tree = self._split(shared(self._histograms(store, rows, bins, search)), tree, search)
        return Growing(store, rows, tree)

    def _histograms(self, store: Array, rows: Placed, bins: Array, search: Search) -> Array:
        """Of the nodes that are new at this level. The others' come by subtraction."""
        first, count = (1 << search.level) // 2, max((1 << search.level) // 2, 1)
        slot = rows.node.astype(jnp.int32) - first
        slot = jnp.where((slot >= 0) & (rows.coded[:, 1] != 0), slot, count)
        histogram = _histogram_by_pairs if self.paired and count <= PAIRED_NODES else _histogram
        parts = [
            histogram(bins[:, start : start + COLUMNS_AT_ONCE], slot, rows.coded, count)
            for start in range(0, bins.shape[1], COLUMNS_AT_ONCE)
        ]
        return store.at[first : first + count].set(jnp.concatenate(parts, axis=1))

    def _split(self, store: Array, tree: Growth, search: Search) -> tuple[Array, Growth]:
        count, node = 1 << search.level, jnp.arange(1 << search.level)
        store = store.at[: count // 2].add(-store[count // 2 : count][: count // 2])
        best = jax.vmap(functools.partial(_best_split, tree=tree, search=search))
        column, moves, gain, moved = best(store[:count], node)
        splits = cuts.may_split(node, search.level, tree, search.rules) & (gain > 0)
        moved = jnp.where(splits[:, None], moved, 0)
        new = slice(count, 2 * count)
        return store, tree._replace(
            column=tree.column.at[new].set(jnp.where(splits, column, NO_SPLIT).astype(jnp.int32)),
            moves=tree.moves.at[new].set(jnp.where(splits[:, None], moves, 0)),
            gain=tree.gain.at[new].set(jnp.where(splits, gain, 0)),
            sums=tree.sums.at[new].set(moved).at[:count].add(-moved),
        )

    def leaves(self, rows: Placed, bins: Array, tree: Growth, depth: int) -> Array:
        return descend(rows.node, bins, tree, depth - 1)

    def add_leaves(self, F: Array, value: Array, leaf: Array) -> Array:
        return F + jnp.take_along_axis(value, leaf.astype(jnp.int32), 1, mode="promise_in_bounds")


def _exact_sums(leaf: Array, values: Array, size: Array, nodes: int) -> Array:
    """Sums in fixed point, because float atomics would make runs differ."""
    unit = jnp.maximum(size, 1e-280) / 2.0**40
    scaled = values / unit
    wild = ~(jnp.abs(scaled) < 2.0**50).all(axis=1, keepdims=True)
    copy = jnp.arange(len(leaf), dtype=jnp.int32) % LEAF_COPIES
    table = jnp.zeros((LEAF_COPIES, nodes, 2), jnp.int64)
    table = table.at[copy, leaf].add(formulas.to_int(jnp.where(wild, 0, scaled)))
    spoilt = jnp.zeros(nodes, jnp.int32).at[jnp.where(wild[:, 0], leaf, nodes)].max(1, mode="drop")
    # A copy holds few enough rows not to overflow; floats then add the copies in a fixed order.
    return jnp.where(spoilt[:, None] > 0, jnp.nan, table.astype(jnp.float64).sum(0) * unit)


def _histogram(bins: Array, slot: Array, coded: Array, count: int, size: int = BINS) -> Array:
    rows, width = bins.shape
    cells = count * width * size
    copies = max(1, min(HISTOGRAM_CELLS // cells, rows // 4096))
    copy = jnp.arange(rows, dtype=jnp.int32) % copies
    first = jnp.where(slot < count, (copy * count + slot) * width * size, copies * cells)
    cell = first[:, None] + jnp.arange(width, dtype=jnp.int32) * size + bins
    table = jnp.zeros((copies * cells, 2), jnp.int64).at[cell].add(coded[:, None, :], mode="drop")
    return table.reshape(copies, count, width, size, 2).sum(0)


def _histogram_by_pairs(bins: Array, slot: Array, coded: Array, count: int) -> Array:
    width = bins.shape[1]
    first, second = bins[:, 0::2], jnp.pad(bins[:, 1::2], ((0, 0), (0, width % 2)))
    joint = _histogram(first.astype(jnp.int32) * BINS + second, slot, coded, count, BINS * BINS)
    joint = joint.reshape(count, -1, BINS, BINS, 2)
    return jnp.stack([joint.sum(3), joint.sum(2)], axis=2).reshape(count, -1, BINS, 2)[:, :width]


def _best_split(
    histogram: Array, index: Array, tree: Growth, search: Search
) -> tuple[Array, Array, Array, Array]:
    """One node's column, set of moved bins, gain and moved sums."""
    (columns, rules, level), node, number = search, cuts.node_at(index, tree, search.rules), jnp.arange(BINS)
    unordered = columns.unordered[:, None]
    rank = cuts.rank(histogram[..., 0], histogram[..., 1], node)
    order = jnp.argsort(jnp.where(unordered, rank, number), axis=1, stable=True)
    left = jnp.cumsum(jnp.take_along_axis(histogram, order[..., None], axis=1), axis=1)
    missing = jnp.where(unordered, 0, histogram[:, MISSING])[:, None]
    left = jnp.stack([left, jnp.where(number[:, None] < MISSING, left + missing, 0)], axis=1)
    first, second, start = left[..., 0], left[..., 1], formulas.window_start(index, level, rules)
    allowed = cuts.may_use(index, jnp.arange(len(histogram)), start, tree, search)[:, None, None]
    allowed &= cuts.is_monotone(rules.monotone[:, None, None], first, second, node)
    contrast = jnp.where(allowed, cuts.contrast(first, second, node), 0.0)
    top = contrast.max()
    column, side, place = jnp.unravel_index(jnp.argmax(cuts.is_best(contrast, top)), contrast.shape)

    sums, kind = left[column, side, place], (columns.unordered[column], columns.has_missing[column])
    cut = cuts.Cut._make([place, side == 1, cuts.moves_left(sums[0], sums[1], node), *kind])
    moves = cuts.bin_moves(
        number, jnp.zeros_like(number).at[order[column]].set(number), rank[column] < jnp.inf, cut
    )
    gain = cuts.gain(top, node, rules)
    return column, jnp.packbits(moves, bitorder="little"), gain, cuts.moved(sums, tree.sums[index], cut)
