"""One traced function over many lanes: in chunks of bounded size, on all the cores or devices."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from taylorjax.inputs.devices import core_count
from taylorjax.optimize.lanes import lanes_at_once
from taylorjax.program.contents import uses, widest
from taylorjax.program.freezing import Frozen, Program
from taylorjax.progress import progress_bar

# A loop lasts as long as its slowest lane and cannot be interrupted, so a CPU gives it many short chunks.
LOOPING_LANES, LOOPING_CHUNKS = 2048, 8
# Finished chunks wait for an earlier, slower one; each thread may get this far ahead.
CHUNKS_AHEAD = 32


def in_chunks(
    function: Frozen,
    inputs_of: Callable[[np.ndarray], Any],
    lanes: int,
    devices: Sequence[jax.Device | None],
    task: str,
) -> Iterator[tuple[slice, Any]]:
    """Yield consecutive slices of the lanes, each with its results as NumPy arrays.

    `inputs_of(indices)` gives the function's one argument for those lanes, with a leading axis.
    """
    on_cpu = (devices[0].platform if devices[0] else jax.default_backend()) == "cpu"
    threads = max(core_count() if on_cpu else 1, len(devices))
    wanted = -(-lanes // threads)
    if on_cpu and uses(function, "while", "scan"):
        wanted = min(-(-wanted // LOOPING_CHUNKS), LOOPING_LANES)
    # A power of two, so that similar numbers of lanes compile nothing new.
    size = 1 << min((wanted - 1).bit_length(), lanes_at_once(widest(function), on_cpu).bit_length() - 1)
    double = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def inputs(first: int) -> Any:
        # The last chunk repeats its last lane, so that there is one shape to compile.
        return inputs_of(np.arange(first, first + size).clip(max=lanes - 1))

    placed = [jax.device_put(function, device) for device in devices]

    def finish(first: int, program: Callable) -> tuple[slice, Any]:
        with jax.enable_x64(double):  # the setting belongs to a thread
            results = jax.tree.map(lambda leaf: np.asarray(leaf)[: lanes - first], program(inputs(first)))
        return slice(first, min(first + size, lanes)), results

    programs = itertools.cycle(
        [
            functools.partial(_batched(function.program).lower(each, inputs(0)).compile(), each)
            for each in placed
        ]
    )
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


@functools.lru_cache(maxsize=16)
def _batched(program: Program) -> jax.stages.Wrapped:
    """A jitted function of its own for each program: JAX frees what it compiled when the function goes."""
    return jax.jit(lambda function, inputs: jax.vmap(function)(inputs))
