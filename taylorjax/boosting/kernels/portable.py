"""The row kernels in plain JAX: the accelerator path, and the oracle for the Numba kernels."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from taylorjax.boosting import formulas
from taylorjax.boosting.layout import BINS, MISSING, NO_SPLIT, Coding, Columns, Growth, Rules

# Atomic additions to one address queue up, so rows take turns among copies of a small table.
LEAF_COPIES = 512
HISTOGRAM_CELLS = 1 << 18
COLUMNS_AT_ONCE = 32
# Counting two columns as one of 256² bins halves the additions. It pays on long tables with no crowded bin,
# while the joint tables fit a GPU's cache.
PAIRED_ROWS, PAIRED_BIN_SHARE, PAIRED_NODES = 1_000_000, 1 / 16, 2


class Rows(NamedTuple):
    coded: Any
    node: Any


@dataclasses.dataclass(frozen=True)
class PortableKernels:
    """See `kernels.Kernels`. Here `bins` is one (rows, columns) array."""

    paired: bool = False
    unrolled: bool = True
    row_axes: int = 0

    def arrange(self, columns: Any) -> Any:
        return jnp.transpose(columns)

    def totals(self, loss: Any, g: Any, h: Any, weight: Any, sample: Any) -> Any:
        parts = formulas.row_totals(loss, g, h, weight, sample)
        return jnp.stack([jnp.broadcast_to(part.sum(-1), g.shape[:1]) for part in parts], axis=1)

    def leaf_sums(self, leaf: Any, g: Any, new: Any, old: Any, sample: Any, nodes: int, size: Any) -> Any:
        change = jnp.broadcast_to(new - old, g.shape)
        values = jnp.stack([formulas.sampled(g, sample), formulas.sampled(change, sample)], axis=-1)
        return jax.vmap(_exact_sums, (0, 0, 0, None))(leaf, values, size, nodes)

    def new_store(self, bins: Any, depth: int) -> Any:
        return jnp.zeros((1 << (depth - 1), bins.shape[1], BINS, 2), jnp.int64)

    def start(self, g: Any, h: Any, sample: Any, coding: Coding, depth: int) -> tuple[Rows, Any]:
        coded = jnp.stack(formulas.encode(g, h, sample, coding), axis=1)
        return Rows(coded, jnp.zeros(len(g), jnp.uint16)), coded.sum(0)

    def partition(self, rows: Rows, bins: Any, tree: Growth, level: int) -> Rows:
        return rows._replace(node=descend(rows.node, bins, tree, level - 1)) if level else rows

    def histograms(
        self, store: Any, rows: Rows, bins: Any, columns: Columns, tree: Growth, rules: Rules, level: int
    ) -> Any:
        first, count = (1 << level) // 2, max((1 << level) // 2, 1)
        slot = rows.node.astype(jnp.int32) - first
        slot = jnp.where((slot >= 0) & (rows.coded[:, 1] != 0), slot, count)
        histogram = _histogram_by_pairs if self.paired and count <= PAIRED_NODES else _histogram
        parts = [
            histogram(bins[:, start : start + COLUMNS_AT_ONCE], slot, rows.coded, count)
            for start in range(0, bins.shape[1], COLUMNS_AT_ONCE)
        ]
        return store.at[first : first + count].set(jnp.concatenate(parts, axis=1))

    def split(
        self, store: Any, columns: Columns, tree: Growth, rules: Rules, level: int
    ) -> tuple[Any, Growth]:
        count = 1 << level
        store = store.at[: count // 2].add(-store[count // 2 : count][: count // 2])
        node = jnp.arange(count)
        column, moves, gain, moved = jax.vmap(_best_split, (0, 0, None, None, None, None))(
            store[:count], node, level, columns, tree, rules
        )
        # A node gets one chance to split, at the level after it was made or last split.
        made = (tree.column[node | (count // 2)] != NO_SPLIT) | (level == 0)
        splits = made & (gain > 0)
        moved = jnp.where(splits[:, None], moved, 0)
        new = slice(count, 2 * count)
        return store, tree._replace(
            column=tree.column.at[new].set(jnp.where(splits, column, NO_SPLIT).astype(jnp.int32)),
            moves=tree.moves.at[new].set(jnp.where(splits[:, None], moves, 0)),
            gain=tree.gain.at[new].set(jnp.where(splits, gain, 0)),
            sums=tree.sums.at[new].set(moved).at[:count].add(-moved),
        )

    def leaves(self, rows: Rows, bins: Any, tree: Growth, depth: int) -> Any:
        return descend(rows.node, bins, tree, depth - 1)

    def add_leaves(self, F: Any, value: Any, leaf: Any) -> Any:
        return F + jnp.take_along_axis(value, leaf.astype(jnp.int32), 1, mode="promise_in_bounds")


def suits_pairs(columns: Any, rows: int) -> bool:
    """Whether the first `rows` rows of a (columns, rows) array of bins are quicker to count in pairs."""
    if rows < PAIRED_ROWS:
        return False
    sample = np.asarray(columns[:, : rows : max(1, rows // 2000)])
    return all(np.bincount(column).max() <= PAIRED_BIN_SHARE * len(column) for column in sample)


def descend(node: Any, bins: Any, tree: Any, level: int) -> Any:
    """Each row's node after the splits of one level."""
    split = node.astype(jnp.int32) + (1 << level)
    # A split that does not exist moves no bin, so any column will do for it.
    column = jnp.maximum(tree.column[split], 0)
    value = jnp.take_along_axis(bins, column[:, None], axis=1, mode="promise_in_bounds")[:, 0]
    moves = (tree.moves[split, value >> 3] >> (value & 7)) & 1
    return node + (moves.astype(node.dtype) << level)


def _exact_sums(leaf: Any, values: Any, size: Any, nodes: int) -> Any:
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


def _histogram(bins: Any, slot: Any, coded: Any, count: int, size: int = BINS) -> Any:
    rows, width = bins.shape
    cells = count * width * size
    copies = max(1, min(HISTOGRAM_CELLS // cells, rows // 4096))
    copy = jnp.arange(rows, dtype=jnp.int32) % copies
    first = jnp.where(slot < count, (copy * count + slot) * width * size, copies * cells)
    cell = first[:, None] + jnp.arange(width, dtype=jnp.int32) * size + bins
    table = jnp.zeros((copies * cells, 2), jnp.int64).at[cell].add(coded[:, None, :], mode="drop")
    return table.reshape(copies, count, width, size, 2).sum(0)


def _histogram_by_pairs(bins: Any, slot: Any, coded: Any, count: int) -> Any:
    width = bins.shape[1]
    first, second = bins[:, 0::2], jnp.pad(bins[:, 1::2], ((0, 0), (0, width % 2)))
    joint = _histogram(first.astype(jnp.int32) * BINS + second, slot, coded, count, BINS * BINS)
    joint = joint.reshape(count, -1, BINS, BINS, 2)
    return jnp.stack([joint.sum(3), joint.sum(2)], axis=2).reshape(count, -1, BINS, 2)[:, :width]


def _best_split(
    histogram: Any, node: Any, level: int, columns: Columns, tree: Growth, rules: Rules
) -> tuple[Any, Any, Any, Any]:
    """One node's column, set of moved bins, gain and moved sums."""
    total = tree.sums[node]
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
    unseen = jnp.where(
        columns.unordered[column], Wb[column] == 0, (index == MISSING) & ~columns.has_missing[column]
    )
    moves = jnp.packbits((on_left == moves_left) & ~unseen, bitorder="little")
    moved = jnp.where(moves_left, left[column, missing_left, cut], total - left[column, missing_left, cut])
    gain = formulas.gain(best, G, H, lam)
    return column, moves, jnp.where(gain > formulas.rounding_gain(G, H, W, rules), gain, 0.0), moved
