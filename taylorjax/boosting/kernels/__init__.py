"""Moving and adding rows, in plain JAX (`portable`) and in Numba (`cpu`). Nothing here knows of losses."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from taylorjax.boosting.kernels.cpu import CpuKernels, Scanner, abi
from taylorjax.boosting.kernels.cpu.cells import Cells, as_bytes, as_cells
from taylorjax.boosting.kernels.cpu.threads import in_threads, thread_count
from taylorjax.boosting.kernels.portable import PortableKernels
from taylorjax.boosting.tree.layout import histogram_bytes
from taylorjax.boosting.tree.protocol import Grower, Kernels

__all__ = [
    "IN_JAX",
    "ON_HOST",
    "can_scan",
    "for_growing",
    "for_tables",
    "for_training",
    "in_threads",
    "thread_count",
]

# Below this many cells, passing histograms between cores costs more than a second core saves.
THREADED_CELLS = 150_000
# Scanning a cell costs about as much as counting this many into histograms.
SCANNED_CELL_COST = 16
# Histograms are quicker on a full table. They are stored if they take at most so many bytes, or so many for each cell.
STORE_BYTES, STORE_BYTES_PER_CELL = 1 << 27, 32
ON_HOST: Kernels = CpuKernels(threads=1)
IN_JAX: Kernels = PortableKernels()


def for_tables(*values: object) -> Kernels:
    """Tables are binned where they lie."""
    return IN_JAX if any(isinstance(matrix, jax.Array) for matrix in values) else ON_HOST


def for_training(devices: Sequence[jax.Device], cells: int, threads: int) -> Kernels:
    """Trees grow on the devices, with up to so many `threads` for each."""
    if not _runs_numba(devices[0]):
        return IN_JAX
    return CpuKernels(max(1, threads) if cells >= THREADED_CELLS else 1, unrolled=len(devices) > 1)


def can_scan(devices: Sequence[jax.Device]) -> bool:
    """Whether trees can grow there without stored histograms, which is what devices share."""
    return len(devices) == 1 and _runs_numba(devices[0])


def for_growing(kernels: Kernels, columns: Any, rows: int, depth: int) -> tuple[Grower, Any]:
    """What suits the result of `bin_rows`, whose first `rows` rows are trained on; and that result in its form."""
    listed = isinstance(columns, Cells)
    width, length = (len(columns.usual), columns.rows) if listed else columns.shape
    thin = listed and SCANNED_CELL_COST * len(columns.bin) < width * length
    room = max(STORE_BYTES, STORE_BYTES_PER_CELL * width * length)
    if (
        isinstance(kernels, CpuKernels)
        and not kernels.unrolled
        and (thin or histogram_bytes(width, depth) > room)
    ):
        return Scanner(kernels), columns if listed else as_cells(np.asarray(columns))
    columns = as_bytes(columns) if listed else columns
    return kernels.suited_to(columns, rows), columns


def _runs_numba(device: jax.Device) -> bool:
    return device.platform == "cpu" and abi.matches_jaxlib()
