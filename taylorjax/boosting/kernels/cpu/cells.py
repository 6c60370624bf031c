"""A binned table as lists of cells, without those in each column's usual bin. For sparse X, that is the bin of 0."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy import ndarray

from taylorjax.boosting.kernels.cpu.binning import bin_column, index_edges
from taylorjax.boosting.kernels.cpu.compiling import threadable
from taylorjax.boosting.kernels.cpu.threads import in_threads
from taylorjax.boosting.tree.layout import BINS, Binning
from taylorjax.inputs.copies import aligned_zeros

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Cells(NamedTuple):
    usual: ndarray
    ends: ndarray  # column c has the cells from ends[c] to ends[c + 1]
    row: ndarray
    bin: ndarray
    rows: int


class Runs(NamedTuple):
    """`Cells` in the order of their bins within each column, and with none in the usual one. A run shares a bin."""

    usual: ndarray
    ends: ndarray
    row: ndarray
    first: ndarray  # column c has the runs from first[c] to first[c + 1]
    bin: ndarray  # of each run
    size: ndarray


def extremes(values: "csr_array") -> tuple[ndarray, ...]:
    rows, width = values.shape
    has_zero = np.bincount(values.indices, minlength=width) < rows
    low, high = (np.where(has_zero, 0, limit).astype(values.dtype) for limit in (np.inf, -np.inf))
    np.fmin.at(low, values.indices, values.data)
    np.fmax.at(high, values.indices, values.data)
    missing = np.bincount(values.indices[np.isnan(values.data)], minlength=width) > 0
    return low.astype(float), high.astype(float), missing


def bin_cells(values: "csr_array", binning: Binning, rows: int) -> Cells:
    """Within a column, the cells are in the order of their rows."""
    stored = values[:, binning.feature].tocsc()
    usual, bins = np.empty(len(binning.feature), np.uint8), np.empty(stored.nnz, np.uint8)
    cells = Cells(usual, stored.indptr.astype(np.int64), stored.indices.astype(np.int32), bins, rows)
    in_threads(
        functools.partial(_bin_cells, stored.data, binning, cells),
        len(usual),
        8 * stored.nnz / max(len(usual), 1),
    )
    return cells


def as_bytes(cells: Cells) -> ndarray:
    columns = aligned_zeros((len(cells.usual), cells.rows), np.uint8)
    columns[:] = cells.usual[:, None]
    columns[np.repeat(np.arange(len(columns)), np.diff(cells.ends)), cells.row] = cells.bin
    return columns


def as_cells(columns: ndarray) -> Cells:
    width, rows = columns.shape
    row = np.tile(np.arange(rows, dtype=np.int32), width)
    return Cells(np.zeros(width, np.uint8), rows * np.arange(width + 1), row, columns.ravel(), rows)


def as_runs(cells: Cells) -> Runs:
    def room(count: int, dtype: type) -> ndarray:
        return aligned_zeros((1 << count.bit_length(),), dtype)  # folds then share a shape

    count, (ends, first) = len(cells.bin), np.zeros((2, len(cells.ends)), np.int64)
    runs = Runs(cells.usual, ends, room(count, np.int32), first, room(count, np.uint8), room(count, np.int32))
    _sort(cells, runs)
    kept = slice(1 << int(first[-1]).bit_length())
    return runs._replace(bin=runs.bin[kept], size=runs.size[kept])


@threadable
def _bin_cells(data: ndarray, binning: Binning, out: Cells, start: int, stop: int) -> None:
    index, zero, first = index_edges(binning.edges, 1), np.zeros(1, data.dtype), np.arange(1)
    for c in range(start, stop):
        own = np.arange(out.ends[c], out.ends[c + 1])
        bin_column((data, 1, 0), own, binning, index, c, out.bin[out.ends[c] :])
        bin_column((zero, 1, 0), first, binning, index, c, out.usual[c:])


@threadable
def _sort(cells: Cells, out: Runs) -> None:
    places, end, run = np.zeros(BINS, np.int64), 0, 0
    for c in range(len(cells.usual)):
        own, usual, highest = range(cells.ends[c], cells.ends[c + 1]), cells.usual[c], 0
        for i in own:
            places[cells.bin[i]] += cells.bin[i] != usual
            highest = max(highest, cells.bin[i])
        for number in range(highest + 1):
            if places[number]:
                out.bin[run], out.size[run], run = number, places[number], run + 1
            places[number], end = end, end + places[number]
        for i in own:
            number = cells.bin[i]
            if number != usual:
                out.row[places[number]] = cells.row[i]
                places[number] += 1
        out.ends[c + 1], out.first[c + 1], places[: highest + 1] = end, run, 0
