"""Turning a table's values into bins."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from taylorjax.boosting.kernels.cpu.compiling import inlined, inner, threadable
from taylorjax.boosting.kernels.cpu.histograms import GROUP
from taylorjax.boosting.kernels.cpu.threads import in_threads
from taylorjax.boosting.tree.layout import MISSING, Binning
from taylorjax.inputs.copies import aligned_zeros

U = np.uint64
BLOCK = 256  # rows whose values stay in cache while each of their columns is visited
CELLS = 1024
type Flat = tuple[
    ndarray, int, int
]  # a matrix as a vector, and the steps to the next row and the next feature


class Index(NamedTuple):
    """A head start for the search among each column's edges: their range, cut into equal cells."""

    low: ndarray
    scale: ndarray
    before: ndarray  # (columns, cells): the edges in earlier cells
    stride: ndarray  # the first step of a binary search that covers the fullest cell


def extremes(values: ndarray, rows: ndarray) -> tuple[ndarray, ...]:
    table, width = flattened(values), values.shape[1]
    parts = np.array(in_threads(lambda a, b: _extremes(*table, rows[a:b], width), len(rows), width))
    return parts[:, 0].min(0), parts[:, 1].max(0), parts[:, 2].any(0)


def bin_rows(parts: Sequence[tuple[ndarray, ndarray]], binning: Binning, capacity: int) -> ndarray:
    columns, start = aligned_zeros((len(binning.feature), capacity), np.uint8), 0
    for values, rows in parts:
        work = functools.partial(_bin_rows, flattened(values), rows, binning, columns, start)
        in_threads(work, len(rows), 4 * len(columns))
        start += len(rows)
    return columns


def as_words(columns: ndarray) -> ndarray:
    """The same bins, eight columns to a word."""
    words = aligned_zeros((columns.shape[1], -(-len(columns) // GROUP)), np.uint64)
    in_threads(functools.partial(_pack, columns, words), columns.shape[1], len(columns) / 4)
    return words


def flattened(values: ndarray) -> Flat:
    """A read-only flat view and its steps, so that one compiled kernel serves both memory orders."""
    if values.flags.f_contiguous:
        flat, steps = values.T.reshape(-1), (1, values.shape[0])
    else:
        flat, steps = np.ascontiguousarray(values).reshape(-1), (values.shape[1], 1)
    flat.flags.writeable = False
    return flat, *steps


@threadable
def _extremes(flat: ndarray, row_step: int, step: int, rows: ndarray, width: int) -> ndarray:
    out = np.zeros((3, width))
    out[0], out[1] = np.inf, -np.inf
    for first in range(0, len(rows), BLOCK):
        for feature in range(width):
            low, high, missing = out[0, feature], out[1, feature], False
            for row in rows[first : first + BLOCK]:
                x = flat[U(feature * step + row * row_step)]
                low, high, missing = x if x < low else low, x if x > high else high, missing | (x != x)
            out[0, feature], out[1, feature] = low, high
            out[2, feature] += missing
    return out


@inlined
def _cell(x: float, low: float, scale: float, cells: int) -> np.uint64:
    place = (x - low) * scale
    return U(np.int64(min(place, cells - 1.0) if place > 0 else 0.0))


@inner
def index_edges(edges: ndarray, rows: int) -> Index:
    """For a few rows, one cell: the index would take longer to make than it saves."""
    count, cells = len(edges), CELLS if rows >= CELLS else 1
    index = Index(np.zeros(count), np.zeros(count), np.zeros((count, cells), np.uint8), np.full(count, 128))
    for c in range(count if cells > 1 else 0):
        own = edges[c][~np.isnan(edges[c])]
        if len(own) > 1:
            index.low[c], index.scale[c] = own[0], (cells - 1) / (own[-1] - own[0])
        held = np.zeros(cells, np.int64)
        for edge in own:
            held[_cell(edge, index.low[c], index.scale[c], cells)] += 1
        for cell in range(1, cells):
            index.before[c, cell] = index.before[c, cell - 1] + held[cell - 1]
        while index.stride[c] > max(held.max(), 1):
            index.stride[c] //= 2
    return index


@inlined
def bin_column(table: Flat, rows: ndarray, binning: Binning, index: Index, c: int, out: ndarray) -> None:
    (flat, row_step, _), offset, edges = table, binning.feature[c] * table[2], binning.edges[c]
    lookup = binning.lookup[binning.offsets[c] : binning.offsets[c + 1]]
    if len(lookup):
        for i in range(len(rows)):
            code = flat[U(offset + rows[i] * row_step)]
            out[i] = lookup[U(code)] if 0 <= code < len(lookup) else MISSING
        return
    low, scale, before, step = index.low[c], index.scale[c], index.before[c], index.stride[c]
    for i in range(len(rows)):
        x = flat[U(offset + rows[i] * row_step)]
        out[i] = before[_cell(x, low, scale, len(before))] | MISSING * (x != x)
    while step:
        for i in range(len(rows)):
            # The last edge is always NaN, which no value passes.
            edge = edges[U(min(out[i] + step - 1, MISSING - 1))]
            out[i] += step * (edge <= flat[U(offset + rows[i] * row_step)])
        step //= 2


@threadable
def _bin_rows(
    table: Flat, rows: ndarray, binning: Binning, out: ndarray, at: int, start: int, stop: int
) -> None:
    index = index_edges(binning.edges, stop - start)
    for first in range(start, stop, BLOCK):
        block = rows[first : min(first + BLOCK, stop)]
        for c in range(len(binning.feature)):
            bin_column(table, block, binning, index, c, out[c][at + first :])


@threadable
def _pack(columns: ndarray, words: ndarray, start: int, stop: int) -> None:
    packed = np.empty(2 * BLOCK, np.uint64)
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
