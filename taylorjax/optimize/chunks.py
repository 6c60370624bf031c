"""One traced function over many lanes: in chunks of bounded size, on all the cores or devices."""

import collections
import functools
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from taylorjax.progress import progress_bar
from taylorjax.tracing import Frozen

# The most entries in any one array of a chunk: a CPU's should stay near its cache, an accelerator's fill it.
CPU_ENTRIES, ACCELERATOR_ENTRIES = 2**17, 2**25
# A loop lasts as long as its slowest lane and cannot be interrupted, so a CPU gives it many short chunks.
LOOPING_LANES, LOOPING_CHUNKS = 2048, 8
# Finished chunks wait for an earlier, slower one; each thread may get this far ahead.
CHUNKS_AHEAD = 32
# These yield no more than they are given, and are often given data that all the lanes share.
_REARRANGING = {
    "transpose", "reshape", "squeeze", "slice", "convert_element_type", "stop_gradient", "device_put",
    "optimization_barrier",
}  # fmt: skip


def read_devices(devices: Any) -> Sequence[Any]:
    """The devices to use, where None stands for JAX's default one."""
    if devices is None:
        return [None]
    available = jax.local_devices()
    if isinstance(devices, numbers.Integral) and 1 <= int(devices) <= len(available):
        return available[: int(devices)]
    chosen = list(devices) if np.iterable(devices) else [devices]
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise ValueError(
            f"devices must be JAX devices or a number from 1 to {len(available)}, not {devices!r}."
        )
    return chosen


def in_chunks(
    function: Frozen, inputs_of: Callable[[np.ndarray], Any], lanes: int, devices: Sequence[Any], task: str
) -> Iterator[tuple[slice, Any]]:
    """Yield consecutive slices of the lanes, each with its results as NumPy arrays.

    `inputs_of(indices)` gives the function's one argument for those lanes, with a leading axis.
    """
    on_cpu = (devices[0].platform if devices[0] else jax.default_backend()) == "cpu"
    threads = max(_cores() if on_cpu else 1, len(devices))
    size, double = _chunk_size(function, lanes, threads, on_cpu), jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def inputs(first: int) -> Any:
        # The last chunk repeats its last lane, so that there is one shape to compile.
        return inputs_of(np.arange(first, first + size).clip(max=lanes - 1))

    def compiled_for(device: Any) -> Callable[[Any], Any]:
        placed = jax.device_put(function, device)
        return functools.partial(_batched(function.program).lower(placed, inputs(0)).compile(), placed)

    def finish(first: int, program: Callable[[Any], Any]) -> tuple[slice, Any]:
        with jax.enable_x64(double):  # the setting belongs to a thread
            results = jax.tree.map(lambda leaf: np.asarray(leaf)[: lanes - first], program(inputs(first)))
        return slice(first, min(first + size, lanes)), results

    programs = itertools.cycle(map(compiled_for, devices))
    # Waiting happens in threads, so Ctrl-C gets through however long a chunk runs.
    pool, pending = ThreadPoolExecutor(threads), collections.deque[Future[tuple[slice, Any]]]()
    firsts = iter(range(0, lanes, size))
    try:
        with progress_bar(lanes, task, "lane") as bar:
            while True:
                for first in itertools.islice(firsts, CHUNKS_AHEAD * threads - len(pending)):
                    pending.append(pool.submit(finish, first, next(programs)))
                if not pending:
                    return
                done = pending.popleft().result()
                bar.update(done[0].stop - done[0].start)
                yield done
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def lanes_in_memory(function: Frozen, on_cpu: bool) -> int:
    """How many lanes may run at once."""
    jaxpr = function.program.jaxpr
    widest = max([_widest(jaxpr), *map(_entries, [*jaxpr.invars[len(function.constants) :], *jaxpr.outvars])])
    return max(1, (CPU_ENTRIES if on_cpu else ACCELERATOR_ENTRIES) // widest)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _chunk_size(function: Frozen, lanes: int, threads: int, on_cpu: bool) -> int:
    """A power of two, so that similar numbers of lanes compile nothing new."""
    wanted = -(-lanes // threads)
    if on_cpu and (function.program.uses("while") or function.program.uses("scan")):
        wanted = min(-(-wanted // LOOPING_CHUNKS), LOOPING_LANES)
    return 1 << min((wanted - 1).bit_length(), lanes_in_memory(function, on_cpu).bit_length() - 1)


def _entries(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _widest(jaxpr: Jaxpr) -> int:
    """The entries in the largest array that a lane computes."""
    widest = 1
    for eqn in jaxpr.eqns:
        inner = list(map(_widest, jaxprs_in_params(eqn.params)))
        passes_on = eqn.primitive.name in _REARRANGING or (inner and eqn.primitive.name != "scan")
        widest = max([widest, *inner, *(() if passes_on else map(_entries, eqn.outvars))])
    return widest


@functools.lru_cache(maxsize=16)
def _batched(program: Any) -> Any:
    """A jitted function of its own for each program: JAX frees what it compiled when the function goes."""
    return jax.jit(lambda function, inputs: jax.vmap(function)(inputs))
