"""Moving and adding rows, in plain JAX (`portable`) and in Numba (`cpu`). Nothing here knows of losses."""

from collections.abc import Sequence

import jax

from taylorjax.boosting.kernels.cpu import CpuKernels
from taylorjax.boosting.kernels.cpu.threads import in_threads, thread_count
from taylorjax.boosting.kernels.portable import PortableKernels
from taylorjax.boosting.tree.protocol import Kernels

__all__ = ["IN_JAX", "ON_HOST", "for_tables", "for_training", "in_threads", "thread_count"]

# Below this many cells, passing histograms between cores costs more than a second core saves.
THREADED_CELLS = 150_000
ON_HOST: Kernels = CpuKernels(threads=1)
IN_JAX: Kernels = PortableKernels()


def for_tables(*values: object) -> Kernels:
    """Tables are binned where they lie."""
    return IN_JAX if any(isinstance(matrix, jax.Array) for matrix in values) else ON_HOST


def for_training(devices: Sequence[jax.Device], cells: int, threads: int) -> Kernels:
    """Trees grow on the devices, with up to so many `threads` for each."""
    if devices[0].platform != "cpu":
        return IN_JAX
    return CpuKernels(max(1, threads) if cells >= THREADED_CELLS else 1, unrolled=len(devices) > 1)
