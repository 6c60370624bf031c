"""Turning a table's values into bins."""

from typing import Any, NamedTuple

import numpy as np

from taylorjax.boosting.kernels.cpu.compiling import inlined, inner, threadable
from taylorjax.boosting.kernels.cpu.histograms import GROUP
from taylorjax.boosting.kernels.cpu.threads import in_threads
from taylorjax.boosting.layout import MISSING, Binning

U = np.uint64
BLOCK = 256  # rows whose values stay in cache while each of their columns is visited
CELLS = 1024


class Index(NamedTuple):
    """A head start for the search among each column's edges: their range, cut into equal cells."""

    low: Any
    scale: Any
    before: Any  # (columns, cells): the edges in earlier cells
    stride: Any  # the first step of a binary search that covers the fullest cell


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that JAX's CPU device can adopt without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = np.zeros(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def extremes(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each feature's least and greatest value in these rows, and whether any is missing."""
    flat, steps = flattened(values)
    width = values.shape[1]
    parts = np.array(in_threads(lambda part: _extremes(flat, *steps, rows[part], width), len(rows), width))
    return parts[:, 0].min(0), parts[:, 1].max(0), parts[:, 2].any(0)


def bin_rows(values: np.ndarray, rows: np.ndarray, binning: Binning, columns: np.ndarray, start: int) -> None:
    """Bin `values[rows]` into `columns[:, start:]`."""
    flat, steps = flattened(values)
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


def flattened(values: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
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
def _cell(x: float, low: float, scale: float, cells: int) -> Any:
    place = (x - low) * scale
    return U(np.int64(min(place, cells - 1.0) if place > 0 else 0.0))


@inner
def index_edges(edges: Any, rows: int) -> Index:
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
def bin_column(
    flat: Any, row_step: int, offset: int, rows: Any, edges: Any, lookup: Any, index: Index, c: int, out: Any
) -> None:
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
    index = index_edges(edges, len(rows))
    for first in range(0, len(rows), BLOCK):
        block = rows[first : first + BLOCK]
        for c in range(len(feature)):
            table = lookup[offsets[c] : offsets[c + 1]]
            bin_column(
                flat, row_step, feature[c] * step, block, edges[c], table, index, c, out[c][start + first :]
            )


@threadable
def _pack(columns: Any, words: Any, start: int, stop: int) -> None:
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
