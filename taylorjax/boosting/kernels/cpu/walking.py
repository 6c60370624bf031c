"""Scoring rows with finished trees."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from taylorjax.boosting.kernels.cpu.binning import Flat, bin_column, flattened, index_edges
from taylorjax.boosting.kernels.cpu.cells import Cells, bin_cells
from taylorjax.boosting.kernels.cpu.compiling import inlined, threadable
from taylorjax.boosting.kernels.cpu.threads import in_threads
from taylorjax.boosting.tree.layout import BINS, NO_SPLIT, Binning, Trees
from taylorjax.boosting.tree.protocol import Scorer
from taylorjax.inputs.tables.table import is_sparse

U = np.uint64
BLOCK = 1024
# Testing one split on a whole block with vector instructions costs about this share of a level of lookups.
VECTOR_SPLIT_COST = 1 / 40


class Walk(NamedTuple):
    """Trees laid out for prediction."""

    column: ndarray
    moves: ndarray
    value: ndarray
    # A split that is a range moves the bins with int8(bin + shift) < limit, a test that vectorises.
    shift: ndarray
    limit: ndarray
    depth: ndarray
    by_ranges: ndarray  # for each tree: whether its splits are all ranges, and few enough to test each


def scorer(binning: Binning, trees: Trees, start: ndarray) -> Scorer:
    shift, limit = np.zeros_like(trees.column, np.uint8), np.full_like(trees.column, -128, np.int8)
    depth, by_ranges = np.zeros(len(shift), np.int64), np.zeros(len(shift), bool)
    walk = Walk(trees.column, trees.moves, trees.value, shift, limit, depth, by_ranges)
    _find_ranges(walk)
    arrays = tuple(binning), tuple(walk)  # Numba is many times slower to take in a named tuple

    def score(values: Any, trees: int) -> ndarray:
        scores = np.repeat(start[:, None], rows := values.shape[0], axis=1)
        if is_sparse(values):
            work = functools.partial(_score_cells, bin_cells(values, binning, rows), arrays[1], trees, scores)
        else:
            work = functools.partial(_score_rows, flattened(values), *arrays, trees, scores)
        in_threads(work, rows, trees + (0 if is_sparse(values) else 4 * len(binning.feature)))
        return scores

    return score


@inlined
def _holds(moves: ndarray, value: int) -> int:
    return (moves[U(value) >> U(3)] >> (value & 7)) & 1


@threadable
def _find_ranges(walk: Walk) -> None:
    column, moves, _, shift, limit, depth, by_ranges = walk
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
    table: Flat, bins_of: tuple, walk: tuple, trees: int, scores: ndarray, start: int, stop: int
) -> None:
    binning = Binning(*bins_of)
    bins = np.zeros((max(len(binning.feature), 1), min(BLOCK, stop - start)), np.uint8)
    index = index_edges(binning.edges, stop - start)
    for begin in range(start, stop, BLOCK):
        rows = np.arange(begin, min(begin + BLOCK, stop))
        for c in range(len(binning.feature)):
            bin_column(table, rows, binning, index, c, bins[c])
        _add_trees(bins, walk, trees, scores, begin, len(rows))


@threadable
def _score_cells(cells: Cells, walk: tuple, trees: int, scores: ndarray, start: int, stop: int) -> None:
    """A block of rows holds the usual bins, and only its own cells are written and taken back."""
    (usual, ends, row, number, _), width = cells, len(cells.usual)
    bins, first, last = (
        np.zeros((max(width, 1), min(BLOCK, stop - start)), np.uint8),
        ends.copy(),
        ends.copy(),
    )
    for c in range(width):
        bins[c] = usual[c]
        first[c] = last[c] = ends[c] + np.searchsorted(row[ends[c] : ends[c + 1]], start)
    for begin in range(start, stop, BLOCK):
        end = min(begin + BLOCK, stop)
        for c in range(width):
            for i in range(first[c], last[c]):
                bins[c, row[i] - begin + BLOCK] = usual[c]
            first[c] = i = last[c]
            while i < ends[c + 1] and row[i] < end:
                bins[c, row[i] - begin] = number[i]
                i += 1
            last[c] = i
        _add_trees(bins, walk, trees, scores, begin, end - begin)


@inlined
def _add_trees(bins: ndarray, walk: tuple, trees: int, scores: ndarray, begin: int, rows: int) -> None:
    column, moves, value, shift, limit, depth, by_ranges = walk
    narrow, wide = np.empty(rows, np.uint8), np.empty(rows, np.uint16)
    for t in range(trees):
        out = scores[t % len(scores)][begin : begin + rows]
        if by_ranges[t] and rows >= 64:
            _walk_ranges(bins, column[t], shift[t], limit[t], depth[t], narrow)
            _add_leaves(value[t], narrow, out)
        else:
            _walk_sets(bins, column[t], moves[t], depth[t], wide)
            _add_leaves(value[t], wide, out)


@inlined
def _walk_ranges(
    bins: ndarray, column: ndarray, shift: ndarray, limit: ndarray, depth: int, node: ndarray
) -> None:
    """Test every split on every row of the block, 32 or more rows to an instruction."""
    node[:] = 0
    for level in range(depth):
        step, last = np.uint8(1 << level), (2 << level) - 1
        for split in range(1 << level, last + 1, 4):
            # Four splits share a pass over the rows. The top levels have fewer, and repeat their last.
            a = _range(bins, column, shift, limit, split, step)
            b = _range(bins, column, shift, limit, min(split + 1, last), step)
            c = _range(bins, column, shift, limit, min(split + 2, last), step)
            d = _range(bins, column, shift, limit, min(split + 3, last), step)
            if max(a[3], b[3], c[3], d[3]) == -128:
                continue
            for i in range(len(node)):
                at = node[i]
                moves = _moves(a, at, i) | _moves(b, at, i) | _moves(c, at, i) | _moves(d, at, i)
                node[i] = at | (step if moves else np.uint8(0))


@inlined
def _range(
    bins: ndarray, column: ndarray, shift: ndarray, limit: ndarray, split: int, step: np.uint8
) -> tuple:
    return np.uint8(split - step), bins[U(max(column[U(split)], 0))], shift[U(split)], limit[U(split)]


@inlined
def _moves(split: tuple, node: int, row: int) -> bool:
    parent, values, shift, limit = split
    return (node == parent) & (np.int8(values[U(row)] + shift) < limit)


@inlined
def _walk_sets(bins: ndarray, column: ndarray, moves: ndarray, depth: int, node: ndarray) -> None:
    node[:] = 0
    for level in range(depth):
        for i in range(len(node)):
            split = U(node[i]) + U(1 << level)
            value = bins[U(max(column[split], 0)), i]
            node[i] += ((moves[split, U(value) >> U(3)] >> (value & 7)) & 1) << level


@inlined
def _add_leaves(value: ndarray, node: ndarray, out: ndarray) -> None:
    for i in range(len(out)):
        out[i] += value[node[i]]
