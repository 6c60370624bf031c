"""Keeping each node's rows together.

Rows are cut into blocks, and each block is sorted by node on its own. Blocks are independent work for threads,
and what a block touches stays in cache. Rows outside the sample are kept apart, so histograms skip them.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from taylorjax.boosting.kernels.cpu.compiling import Turn, inlined, inner, scalar, share
from taylorjax.boosting.kernels.cpu.intrinsics import copy_shuffled
from taylorjax.boosting.tree.layout import BINS, NO_SPLIT, Coding, Growth

U = np.uint64
SAMPLED, LEFT_OUT = 0, 1

# For each set of eight rows, as bits: how many are chosen, and the byte shuffle that brings those first.
_CHOSEN = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_COUNTS = _CHOSEN.sum(1, dtype=np.uint8)
_SHUFFLES = (2 * np.argsort(1 - _CHOSEN, axis=1, stable=True)[..., None] + [0, 1]).astype(np.uint8)


class Bins(NamedTuple):
    """The binned table twice, since each layout is several times faster at its own job."""

    columns: ndarray  # (columns, rows) bytes, for partitioning
    words: ndarray  # (rows, groups) uint64 of eight columns each, for histograms


class Sorted(NamedTuple):
    coded: ndarray  # (rows, 2)
    order: ndarray  # (blocks, block size): positions within the block
    spans: ndarray  # (blocks, SAMPLED or LEFT_OUT, nodes, 2): each node's first row in `order`, and its end


@inner
def start(
    turn: Turn, g: ndarray, h: ndarray, sample: ndarray, coding: Coding, rows: Sorted, sums: ndarray
) -> None:
    size = rows.order.shape[1]
    for block in share(len(rows.order), turn):
        part = slice(block * size, (block + 1) * size)
        weights, order = sample[part], rows.order[block]
        encode(g[part], h[part], weights, coding, rows.coded[part].reshape(-1), sums[block])
        count, kept = len(weights), 0
        for i in range(count):
            kept += weights[i] > 0
        if kept == count:
            for i in range(count):
                order[i] = i
        else:
            inside, outside = U(0), U(kept)
            for i in range(count):
                drawn = U(weights[i] > 0)
                order[outside + drawn * (inside - outside)] = i
                inside, outside = inside + drawn, outside + U(1) - drawn
        spans = rows.spans[block]
        spans[:] = 0
        spans[SAMPLED, 0, 1] = spans[LEFT_OUT, 0, 0] = kept
        spans[LEFT_OUT, 0, 1] = count


@inner
def encode(g: ndarray, h: ndarray, sample: ndarray, coding: Coding, out: ndarray, sums: ndarray) -> None:
    first_sum = second_sum = 0
    for i in range(len(g)):
        first, second = scalar.encode(g[i], h[i], sample[i], coding)
        out[U(2 * i)], out[U(2 * i + 1)] = first, second
        first_sum, second_sum = first_sum + first, second_sum + second
    sums[0], sums[1] = first_sum, second_sum


@inlined
def _unpacked(moves: ndarray, level: int) -> ndarray:
    """The sets of one level's splits with a byte for each bin, which is quicker to look up than a bit."""
    table = np.empty((1 << level, BINS), np.uint8)
    words, bits = table.reshape(-1).view(np.uint64), moves[1 << level : 2 << level].reshape(-1)
    for i in range(len(words)):
        spread = (U(bits[i]) * U(0x0101010101010101)) & U(0x8040201008040201)
        words[i] = ((spread + U(0x7F7F7F7F7F7F7F7F)) >> U(7)) & U(0x0101010101010101)
    return table


@inner
def partition(turn: Turn, columns: ndarray, tree: Growth, level: int, order: ndarray, spans: ndarray) -> None:
    if level == 0:
        return
    column, count, size = tree.column, 1 << (level - 1), order.shape[1]
    table, spare = _unpacked(tree.moves, level - 1), np.empty(size + 8, np.uint16)
    for block in share(len(order), turn):
        for node in range(count):
            if column[count + node] == NO_SPLIT:
                continue
            values = columns[column[count + node]][block * size :]
            for side in range(2):
                span, new = spans[block, side, node], spans[block, side, count + node]
                new[1] = span[1]
                stay = _sift(order[block][span[0] : span[1]], values, table[node], spare)
                new[0] = span[1] = span[0] + stay


@inlined
def _sift(order: ndarray, values: ndarray, moves: ndarray, spare: ndarray) -> np.int64:
    """Put the rows that move last, keeping both parts in order, without a branch. Return how many stay."""
    whole, moved = U(len(order) & ~7), U(0)
    for position in range(U(0), whole, U(8)):
        chosen = U(0)
        for k in range(8):
            chosen += U(moves[values[order[position + U(k)]]]) << U(k)
        copy_shuffled(spare, moved, order, position, _SHUFFLES, chosen)
        copy_shuffled(order, position - moved, order, position, _SHUFFLES, U(255) - chosen)
        moved += U(_COUNTS[chosen])
    for position in range(whole, U(len(order))):
        order[position - moved] = spare[moved] = i = order[position]
        moved += U(moves[values[i]])
    stay = U(len(order)) - moved
    for position in range(moved):
        order[stay + position] = spare[position]
    return np.int64(stay)


@inner
def leaves(turn: Turn, columns: ndarray, tree: Growth, order: ndarray, spans: ndarray, leaf: ndarray) -> None:
    column, count, size = tree.column, len(tree.column) // 2, order.shape[1]
    level = int(np.log2(count) + 0.5)
    table = _unpacked(tree.moves, level)
    for block in share(len(order), turn):
        out, positions = leaf[block * size :], order[block]
        for node in range(count):
            values, moved = columns[max(int(column[count + node]), 0)][block * size :], table[node]
            for side in range(2):
                for position in range(U(spans[block, side, node, 0]), U(spans[block, side, node, 1])):
                    i = positions[position]
                    out[i] = node + (moved[values[i]] << level)


@inner
def add_leaves(turn: Turn, F: ndarray, value: ndarray, leaf: ndarray, out: ndarray) -> None:
    own = share(F.shape[1], turn)
    for output in range(len(F)):
        old, new, values, nodes = F[output], out[output], value[output], leaf[output]
        for i in range(U(own.start), U(own.stop)):
            new[i] = old[i] + values[nodes[i]]
