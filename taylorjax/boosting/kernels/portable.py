"""The row kernels in plain JAX: the accelerator path, and the oracle for the Numba kernels."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.boosting.kernels import portable_tables
from taylorjax.boosting.kernels.portable_tables import descend
from taylorjax.boosting.tree import formulas
from taylorjax.boosting.tree.layout import BINS, MISSING, NO_SPLIT, Coding, Growth, Search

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
    """See `tree.protocol.Kernels`. Here `bins` is one (rows, columns) array."""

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

    def partition(self, rows: Placed, bins: Array, tree: Growth, level: int) -> Placed:
        return rows._replace(node=descend(rows.node, bins, tree, level - 1)) if level else rows

    def histograms(self, store: Array, rows: Placed, bins: Array, tree: Growth, search: Search) -> Array:
        first, count = (1 << search.level) // 2, max((1 << search.level) // 2, 1)
        slot = rows.node.astype(jnp.int32) - first
        slot = jnp.where((slot >= 0) & (rows.coded[:, 1] != 0), slot, count)
        histogram = _histogram_by_pairs if self.paired and count <= PAIRED_NODES else _histogram
        parts = [
            histogram(bins[:, start : start + COLUMNS_AT_ONCE], slot, rows.coded, count)
            for start in range(0, bins.shape[1], COLUMNS_AT_ONCE)
        ]
        return store.at[first : first + count].set(jnp.concatenate(parts, axis=1))

    def split(self, store: Array, tree: Growth, search: Search) -> tuple[Array, Growth]:
        count, node = 1 << search.level, jnp.arange(1 << search.level)
        store = store.at[: count // 2].add(-store[count // 2 : count][: count // 2])
        best = jax.vmap(functools.partial(_best_split, tree=tree, search=search))
        column, moves, gain, moved = best(store[:count], node)
        # A node gets one chance to split, at the level after it was made or last split.
        made = (tree.column[node | (count // 2)] != NO_SPLIT) | (search.level == 0)
        splits = made & (gain > 0)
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
    histogram: Array, node: Array, tree: Growth, search: Search
) -> tuple[Array, Array, Array, Array]:
    """One node's column, set of moved bins, gain and moved sums."""
    (columns, rules, level), total = search, tree.sums[node]
    G, H, W = formulas.decode(total[0], total[1], rules.weight_bits)
    lam = formulas.penalty(H, W, rules)
    Gb, Hb, Wb = formulas.decode(histogram[..., 0], histogram[..., 1], rules.weight_bits)
    index = jnp.arange(BINS)
    unordered = columns.unordered[:, None]
    rank = jnp.where(Wb > 0, formulas.category_rank(Gb, Hb, G, H, lam), jnp.inf)
    order = jnp.argsort(jnp.where(unordered, rank, index), axis=1, stable=True)
    left = jnp.cumsum(jnp.take_along_axis(histogram, order[..., None], axis=1), axis=1)
    # Every cut is tried with the missing rows on the right, then with them on the left.
    missing = jnp.where(unordered, 0, histogram[:, MISSING])[:, None]
    left = jnp.stack([left, jnp.where(index[:, None] < MISSING, left + missing, 0)], axis=1)
    GL, HL, WL = formulas.decode(left[..., 0], left[..., 1], rules.weight_bits)
    sampled = formulas.in_window(jnp.arange(len(histogram)), formulas.window_start(node, level, rules), rules)
    allowed = sampled[:, None, None] & formulas.respects(
        rules.monotone[:, None, None], GL, HL, G, H, lam, tree.lower[node], tree.upper[node]
    )
    contrast = jnp.where(allowed, formulas.contrast(GL, HL, WL, G, H, W, lam, rules.min_leaf), 0.0)
    best = contrast.max()
    column, missing_left, cut = jnp.unravel_index(jnp.argmax(contrast >= best * formulas.TIE), contrast.shape)

    on_left = jnp.zeros(BINS, bool).at[order[column]].set(index <= cut)
    on_left = on_left.at[MISSING].set(on_left[MISSING] | (missing_left == 1))
    moves_left = formulas.moves_left(WL[column, missing_left, cut], W)
    # Values that training never put in this node follow the heavier side.
    never_missing = (index == MISSING) & ~columns.has_missing[column]
    unseen = jnp.where(columns.unordered[column], Wb[column] == 0, never_missing)
    moves = jnp.packbits((on_left == moves_left) & ~unseen, bitorder="little")
    moved = jnp.where(moves_left, left[column, missing_left, cut], total - left[column, missing_left, cut])
    gain = formulas.gain(best, G, H, lam)
    return column, moves, jnp.where(gain > formulas.rounding_gain(G, H, W, rules), gain, 0.0), moved
