"""Python's threads, for the kernels that run outside the round loop."""

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba

from taylorjax.inputs.devices import core_count

# Below this many steps, starting threads costs more than it saves.
THREADED_WORK = 1_000_000


def thread_count() -> int:
    """The cores that this process may use, within the limits set for OpenMP, Numba and threadpoolctl."""
    limits = [core_count(), numba.config.NUMBA_NUM_THREADS]
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    if openmp.isdigit():
        limits.append(int(openmp))
    try:
        numba.threading_layer()  # raises unless something, such as set_num_threads, has started Numba's pool
        limits.append(numba.get_num_threads())
    except ValueError:
        pass
    if "threadpoolctl" in sys.modules:  # it can have set no limit otherwise
        limits += [pool.num_threads for pool in _pools(len(sys.modules))]
    return max(1, min(limits))


@functools.lru_cache(1)
def _pools(modules: int) -> list[Any]:
    """OpenMP's, or else BLAS's. Finding them takes milliseconds, so it is done again only after an import."""
    found = sys.modules["threadpoolctl"].ThreadpoolController()
    return found.select(user_api="openmp").lib_controllers or found.lib_controllers


def in_threads[T](function: Callable[[int, int], T], count: int, cost: float) -> list[T]:
    """Call `function(start, stop)` on consecutive stretches of `range(count)`, where an item takes `cost` steps."""
    if count * cost < THREADED_WORK or (threads := min(thread_count(), count)) == 1:
        return [function(0, count)]
    # Short pieces keep the threads evenly loaded and let Ctrl-C through.
    pieces = min(count, threads * max(1, int(count * cost) // 100_000_000))
    pool, ends = ThreadPoolExecutor(threads), [count * i // pieces for i in range(pieces + 1)]
    try:
        return list(pool.map(function, ends[:-1], ends[1:]))
    finally:
        pool.shutdown(cancel_futures=True)
