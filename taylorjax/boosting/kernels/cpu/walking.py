"""Scoring rows with finished trees."""

from typing import Any, NamedTuple

import numpy as np

from taylorjax.boosting.kernels.cpu.binning import bin_column, flattened, index_edges
from taylorjax.boosting.kernels.cpu.compiling import inlined, threadable
from taylorjax.boosting.kernels.cpu.threads import in_threads
from taylorjax.boosting.layout import BINS, NO_SPLIT, Binning, Trees

U = np.uint64
BLOCK = 1024
# Testing one split on a whole block with vector instructions costs about this share of a level of lookups.
VECTOR_SPLIT_COST = 1 / 40


class Walk(NamedTuple):
    """Trees laid out for prediction."""

    column: Any
    moves: Any
    value: Any
    shift: (
        Any  # a split that is a range moves the bins with int8(bin + shift) < limit, a test that vectorises
    )
    limit: Any
    depth: Any
    by_ranges: Any  # for each tree: whether all its splits are ranges, and few enough to test every one


def plan_walk(trees: Trees) -> Walk:
    count, nodes = trees.column.shape
    walk = Walk(
        column=trees.column,
        moves=trees.moves,
        value=trees.value,
        shift=np.zeros((count, nodes), np.uint8),
        limit=np.full((count, nodes), -128, np.int8),
        depth=np.zeros(count, np.int64),
        by_ranges=np.zeros(count, bool),
    )
    _find_ranges(*walk)
    return walk


def add_scores(values: np.ndarray, binning: Binning, walk: Walk, trees: int, scores: np.ndarray) -> None:
    """Add the first `trees` trees to `scores`, of shape (outputs, rows); tree t belongs to output t % outputs."""
    flat, steps = flattened(values)
    in_threads(
        lambda part: _score_rows(flat, *steps, *binning, *walk, trees, scores, part.start, part.stop),
        len(values),
        trees + 4 * len(binning.feature),
    )


@inlined
def _holds(moves: Any, value: Any) -> Any:
    return (moves[U(value) >> U(3)] >> (value & 7)) & 1


@threadable
def _find_ranges(
    column: Any, moves: Any, value: Any, shift: Any, limit: Any, depth: Any, by_ranges: Any
) -> None:
    for tree in range(len(column)):
        splits, all_ranges = 0, True
        for split in range(1, column.shape[1]):
            if column[tree, split] == NO_SPLIT:
                continue
            bits, runs, size = moves[tree, split], 0, 0
            for b in range(BINS):
                size += _holds(bits, b)
                if _holds(bits, b) and not _holds(bits, (b - 1) & 255):
                    runs += 1
                    shift[tree, split] = 128 - b
            limit[tree, split] = size - 128
            all_ranges &= runs == 1
            splits += 1
            depth[tree] = int(np.log2(split + 0.5)) + 1
        by_ranges[tree] = all_ranges and depth[tree] <= 8 and splits * VECTOR_SPLIT_COST <= depth[tree]


@threadable
def _score_rows(
    flat: Any, row_step: int, step: int, feature: Any, edges: Any, offsets: Any, lookup: Any,
    column: Any, moves: Any, value: Any, shift: Any, limit: Any, depth: Any, by_ranges: Any,
    trees: int, scores: Any, start: int, stop: int,
) -> None:  # fmt: skip
    size = min(BLOCK, stop - start)
    bins = np.zeros((max(len(feature), 1), size), np.uint8)
    narrow, wide = np.empty(size, np.uint8), np.empty(size, np.uint16)
    index = index_edges(edges, stop - start)
    for begin in range(start, stop, BLOCK):
        rows = np.arange(begin, min(begin + BLOCK, stop))
        for c in range(len(feature)):
            table = lookup[offsets[c] : offsets[c + 1]]
            bin_column(flat, row_step, feature[c] * step, rows, edges[c], table, index, c, bins[c])
        for t in range(trees):
            out = scores[t % len(scores)][begin : begin + len(rows)]
            if by_ranges[t] and len(rows) >= 64:
                _walk_ranges(bins, column[t], shift[t], limit[t], depth[t], narrow[: len(rows)])
                _add_leaves(value[t], narrow, out)
            else:
                _walk_sets(bins, column[t], moves[t], depth[t], wide[: len(rows)])
                _add_leaves(value[t], wide, out)


@inlined
def _walk_ranges(bins: Any, column: Any, shift: Any, limit: Any, depth: int, node: Any) -> None:
    """Test every split on every row of the block, 32 or more rows to an instruction."""
    node[:] = 0
    for level in range(depth):
        step, last = np.uint8(1 << level), (2 << level) - 1
        for split in range(1 << level, last + 1, 4):
            # Four splits share a pass over the rows. The top levels have fewer, and repeat their last.
            a, b = (
                _range(bins, column, shift, limit, split, step),
                _range(bins, column, shift, limit, min(split + 1, last), step),
            )
            c, d = (
                _range(bins, column, shift, limit, min(split + 2, last), step),
                _range(bins, column, shift, limit, min(split + 3, last), step),
            )
            if max(a[3], b[3], c[3], d[3]) == -128:
                continue
            for i in range(len(node)):
                at = node[i]
                moves = _moves(a, at, i) | _moves(b, at, i) | _moves(c, at, i) | _moves(d, at, i)
                node[i] = at | (step if moves else np.uint8(0))


@inlined
def _range(
    bins: Any, column: Any, shift: Any, limit: Any, split: int, step: Any
) -> tuple[Any, Any, Any, Any]:
    return np.uint8(split - step), bins[U(max(column[U(split)], 0))], shift[U(split)], limit[U(split)]


@inlined
def _moves(split: Any, node: Any, row: int) -> Any:
    parent, values, shift, limit = split
    return (node == parent) & (np.int8(values[U(row)] + shift) < limit)


@inlined
def _walk_sets(bins: Any, column: Any, moves: Any, depth: int, node: Any) -> None:
    node[:] = 0
    for level in range(depth):
        for i in range(len(node)):
            split = U(node[i]) + U(1 << level)
            value = bins[U(max(column[split], 0)), i]
            node[i] += ((moves[split, U(value) >> U(3)] >> (value & 7)) & 1) << level


@inlined
def _add_leaves(value: Any, node: Any, out: Any) -> None:
    for i in range(len(out)):
        out[i] += value[node[i]]
