"""Binning a table and walking finished trees, outside the round loop and on Python's threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numba
import numpy as np

from taylorjax.boosting.kernels.cpu.compiling import inlined, threadable
from taylorjax.boosting.kernels.cpu.histograms import GROUP
from taylorjax.boosting.layout import BINS, MISSING, NO_SPLIT, Binning, Trees

U = np.uint64
BLOCK = 1024
# Below this many steps, starting threads costs more than it saves.
THREADED_WORK = 200_000
# Testing one split on a whole block with vector instructions costs about this share of a level of lookups.
VECTOR_SPLIT_COST = 1 / 30


class Walk(NamedTuple):
    """Trees laid out for prediction."""

    column: Any
    moves: Any
    value: Any
    first: Any  # a split that is a range moves the bins from `first` to `first + extent`, wrapping at 256
    extent: Any
    depth: Any
    by_ranges: Any  # for each tree: whether all its splits are ranges, and few enough to test every one


def thread_count() -> int:
    """The cores that this process may use, within the limits set for OpenMP and for Numba."""
    limits = [numba.config.NUMBA_NUM_THREADS]  # type: ignore[attr-defined]
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    if openmp.isdigit():
        limits.append(int(openmp))
    try:
        numba.threading_layer()  # raises unless something, such as set_num_threads, has started Numba's pool
        limits.append(numba.get_num_threads())
    except ValueError:
        pass
    return max(1, min(limits))


def in_threads(function: Callable[[slice], Any], count: int, cost: float) -> list[Any]:
    """Call `function` on consecutive slices of `range(count)`, where an item takes `cost` steps."""
    if count * cost < THREADED_WORK or (threads := min(thread_count(), count)) == 1:
        return [function(slice(0, count))]
    # Short pieces keep the threads evenly loaded and let Ctrl-C through.
    pieces = min(count, threads * max(1, int(count * cost) // 100_000_000))
    pool = ThreadPoolExecutor(threads)
    try:
        return list(
            pool.map(function, [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)])
        )
    finally:
        pool.shutdown(cancel_futures=True)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that JAX's CPU device can adopt without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = np.zeros(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def extremes(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each feature's least and greatest value in these rows, and whether any is missing."""
    flat, steps = _flattened(values)
    width = values.shape[1]
    parts = np.array(in_threads(lambda part: _extremes(flat, *steps, rows[part], width), len(rows), width))
    return parts[:, 0].min(0), parts[:, 1].max(0), parts[:, 2].any(0)


def bin_rows(values: np.ndarray, rows: np.ndarray, binning: Binning, columns: np.ndarray, start: int) -> None:
    """Bin `values[rows]` into `columns[:, start:]`."""
    flat, steps = _flattened(values)
    in_threads(
        lambda part: _bin_rows(flat, *steps, rows[part], *binning, columns, start + part.start),
        len(rows),
        4 * len(columns),
    )


def as_words(columns: np.ndarray) -> np.ndarray:
    """The same bins, eight columns to a word."""
    words = aligned_zeros((columns.shape[1], -(-len(columns) // GROUP)), np.uint64)
    in_threads(lambda part: _pack(columns, words, part.start, part.stop), columns.shape[1], len(columns) / 4)
    return words


def plan_walk(trees: Trees) -> Walk:
    count, nodes = trees.column.shape
    walk = Walk(
        *(np.ascontiguousarray(array) for array in (trees.column, trees.moves, trees.value)),
        first=np.zeros((count, nodes), np.uint8),
        extent=np.zeros((count, nodes), np.uint8),
        depth=np.zeros(count, np.int64),
        by_ranges=np.zeros(count, bool),
    )
    _find_ranges(*walk)
    return walk


def add_scores(values: np.ndarray, binning: Binning, walk: Walk, trees: int, scores: np.ndarray) -> None:
    """Add the first `trees` trees to `scores`, of shape (outputs, rows); tree t belongs to output t % outputs."""
    flat, steps = _flattened(values)
    in_threads(
        lambda part: _score_rows(flat, *steps, *binning, *walk, trees, scores, part.start, part.stop),
        len(values),
        trees + 4 * len(binning.feature),
    )


def _flattened(values: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
    """A read-only flat view and its steps, so that one compiled kernel serves both memory orders."""
    if values.flags.f_contiguous:
        flat, steps = values.T.reshape(-1), (1, values.shape[0])
    else:
        flat, steps = np.ascontiguousarray(values).reshape(-1), (values.shape[1], 1)
    flat.flags.writeable = False
    return flat, steps


@threadable
def _extremes(flat: Any, row_step: int, step: int, rows: Any, width: int) -> Any:
    out = np.zeros((3, width))
    out[0], out[1] = np.inf, -np.inf
    for first in range(0, len(rows), BLOCK // 4):
        for feature in range(width):
            low, high, missing = out[0, feature], out[1, feature], False
            for row in rows[first : first + BLOCK // 4]:
                x = flat[U(feature * step + row * row_step)]
                low, high, missing = x if x < low else low, x if x > high else high, missing | (x != x)
            out[0, feature], out[1, feature] = low, high
            out[2, feature] += missing
    return out


@inlined
def _bin_column(flat: Any, row_step: int, offset: int, rows: Any, edges: Any, lookup: Any, out: Any) -> None:
    if len(lookup):
        for i in range(len(rows)):
            code = flat[U(offset + rows[i] * row_step)]
            out[i] = lookup[U(code)] if 0 <= code < len(lookup) else MISSING
        return
    for i in range(len(rows)):
        x, below = flat[U(offset + rows[i] * row_step)], U(0)
        for step in (128, 64, 32, 16, 8, 4, 2, 1):
            below += U(step) * U(edges[below + U(step - 1)] <= x)
        out[i] = below | U(MISSING * (x != x))


@threadable
def _bin_rows(
    flat: Any,
    row_step: int,
    step: int,
    rows: Any,
    feature: Any,
    edges: Any,
    offsets: Any,
    lookup: Any,
    out: Any,
    start: int,
) -> None:
    for first in range(0, len(rows), BLOCK // 4):
        block = rows[first : first + BLOCK // 4]
        for c in range(len(feature)):
            table = lookup[offsets[c] : offsets[c + 1]]
            _bin_column(flat, row_step, feature[c] * step, block, edges[c], table, out[c][start + first :])


@threadable
def _pack(columns: Any, words: Any, start: int, stop: int) -> None:
    packed = np.empty(BLOCK // 2, np.uint64)
    for first in range(start, stop, len(packed)):
        rows = slice(first, min(first + len(packed), stop))
        for group in range(words.shape[1]):
            packed[:] = 0
            for k in range(min(GROUP, len(columns) - group * GROUP)):
                source = columns[group * GROUP + k][rows]
                for i in range(len(source)):
                    packed[i] |= U(source[i]) << U(8 * k)
            for i in range(rows.stop - first):
                words[first + i, group] = packed[i]


@inlined
def _holds(moves: Any, value: Any) -> Any:
    return (moves[U(value) >> U(3)] >> (value & 7)) & 1


@threadable
def _find_ranges(
    column: Any, moves: Any, value: Any, first: Any, extent: Any, depth: Any, by_ranges: Any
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
                    first[tree, split] = b
            extent[tree, split] = size - 1
            all_ranges &= runs == 1
            splits += 1
            depth[tree] = int(np.log2(split + 0.5)) + 1
        by_ranges[tree] = all_ranges and depth[tree] <= 8 and splits * VECTOR_SPLIT_COST <= depth[tree]


@threadable
def _score_rows(
    flat: Any, row_step: int, step: int, feature: Any, edges: Any, offsets: Any, lookup: Any,
    column: Any, moves: Any, value: Any, first: Any, extent: Any, depth: Any, by_ranges: Any,
    trees: int, scores: Any, start: int, stop: int,
) -> None:  # fmt: skip
    size = min(BLOCK, stop - start)
    bins = np.zeros((max(len(feature), 1), size), np.uint8)
    narrow, wide = np.empty(size, np.uint8), np.empty(size, np.uint16)
    for begin in range(start, stop, BLOCK):
        rows = np.arange(begin, min(begin + BLOCK, stop))
        for c in range(len(feature)):
            _bin_column(
                flat,
                row_step,
                feature[c] * step,
                rows,
                edges[c],
                lookup[offsets[c] : offsets[c + 1]],
                bins[c],
            )
        for t in range(trees):
            out = scores[t % len(scores)][begin : begin + len(rows)]
            if by_ranges[t] and len(rows) >= 64:
                _walk_ranges(bins, column[t], first[t], extent[t], depth[t], narrow[: len(rows)])
                _add_leaves(value[t], narrow, out)
            else:
                _walk_sets(bins, column[t], moves[t], depth[t], wide[: len(rows)])
                _add_leaves(value[t], wide, out)


@inlined
def _walk_ranges(bins: Any, column: Any, first: Any, extent: Any, depth: int, node: Any) -> None:
    """Test every split on every row of the block, 32 or more rows to an instruction."""
    node[:] = 0
    for level in range(depth):
        for parent in range(1 << level):
            split = parent + (1 << level)
            if column[split] == NO_SPLIT:
                continue
            values, low, width = bins[column[split]], first[split], extent[split]
            old, new = np.uint8(parent), np.uint8(split)
            for i in range(len(node)):
                node[i] = new if (node[i] == old) & (np.uint8(values[i] - low) <= width) else node[i]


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
