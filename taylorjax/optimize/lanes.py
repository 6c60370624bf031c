"""Many runs at once. A batched loop lasts as long as its slowest lane, so lanes are regrouped."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from taylorjax.inputs.devices import core_count
from taylorjax.optimize.batch import Batch, chunk_starts, joined
from taylorjax.optimize.driver import State, Task, advance, begin
from taylorjax.optimize.judging import Outcome, conclude, finish, open_alone, solve
from taylorjax.optimize.methods.protocol import GOING
from taylorjax.program.contents import widest
from taylorjax.program.tracing import is_transformed

# The most entries in any one array of a chunk: a CPU's should stay near its cache, an accelerator's fill it.
CPU_ENTRIES, ACCELERATOR_ENTRIES = 2**17, 2**25
# A chunk lasts as long as its slowest lane.
_MAX_CHUNK = 256
# A batched loop copies all that it carries at every step, so long traces are made one by one.
_MAX_BATCHED_ROWS = 256
# A loop over small arrays compiles to one native function, and lanes are fastest one by one.
_NATIVE_ELEMENTS = 256
# Lanes that form Hessians do more arithmetic for each array, and stay fastest so up to this many times that size.
_DENSE_ADVANTAGE = 64
# An accelerator wants all lanes at once, but with this many it pays to finish the slowest few on their own.
_MANY_LANES, _STRAGGLERS = 2**14, 1 / 16


def solve_in_chunks(task: Task, rows: int) -> Outcome:
    """`solve`, with its own rule for `vmap`."""

    def many(lanes: Batch) -> Outcome:
        return _end(lanes, _lead(lanes, rows), rows)

    return _with_rule(lambda task: solve(task, rows), many)(task)


def eager_solver(rows: int) -> Callable[[Task], Outcome]:
    """The same outside `jit`, where lanes can go to threads, and what no lane needs is never compiled."""
    whole = jax.jit(lambda task: solve_in_chunks(task, rows))
    programs: dict[Hashable, Callable] = {}

    def on_threads(stage: Callable, lanes: Batch, *earlier: Sequence) -> list:
        size = -(-lanes.count // min(core_count(), lanes.count))
        starts, key = chunk_starts(lanes.count, size), (stage, lanes.batched, lanes.count)
        if key not in programs:  # here, since JAX's settings belong to a thread
            share = jax.jit(lambda lanes, start, *led: stage(lanes.part(start, size), *led, rows))
            programs[key] = share.lower(lanes, starts[0], *(column[0] for column in earlier)).compile()
        double = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def call(*inputs: object) -> Any:
            with jax.enable_x64(double):
                return jax.device_get(programs[key](lanes, *inputs))

        with ThreadPoolExecutor(len(starts)) as pool:
            return list(pool.map(call, starts, *earlier))

    def run(lanes: Batch) -> Outcome:
        one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
        if is_transformed(lanes) or not (one_cpu and lanes.count):
            return lanes.together(whole, lanes.task)
        parts = on_threads(_lead, lanes := jax.device_put(lanes))
        if isinstance(parts[0], State):
            unfinished = any((part.code < 0).any() for part in parts)
            parts = on_threads(_end, lanes, parts) if unfinished else list(map(finish, parts))
        return jax.device_put(jax.tree.map(lambda *leaves: joined(np, np.stack(leaves), lanes.count), *parts))

    return _with_rule(whole, run)


def _with_rule(one: Callable[[Task], Outcome], many: Callable[[Batch], Outcome]) -> Callable[[Task], Outcome]:
    run = jax.custom_batching.custom_vmap(one)

    @run.def_vmap
    def run_lanes(count: int, batched: list[Task], task: Task) -> tuple[Outcome, Outcome]:
        outcome = many(Batch(task, tuple(jax.tree.leaves(batched)), count))
        return outcome, jax.tree.map(lambda _: True, outcome)

    return run


def _lead(lanes: Batch, rows: int) -> State | Outcome:
    """What all the lanes do together: the whole run, or as much as leaves few of them unfinished."""
    if _has_stragglers(lanes):
        return lax.while_loop(
            lambda states: jnp.sum(states.code == GOING) > lanes.count * _STRAGGLERS,
            lambda states: lanes.together(
                lambda task, state: advance(task, state, jnp.int32(1)), lanes.task, states
            ),
            lanes.together(lambda task: begin(task, rows), lanes.task),
        )
    if not lanes.count:
        return lanes.together(lambda task: solve(task, rows), lanes.task)
    size, opens = _chunk(lanes, rows), lanes.task.opening is not None
    if size == 1:
        return lanes.one_by_one(lambda task: (open_alone if opens else solve)(task, rows))

    def lead(chunk: Batch) -> State | Outcome:
        if opens:
            return chunk.together(lambda task: open_alone(task, rows), chunk.task)
        # A method's memory may be large, so these lanes end before the next chunk begins.
        return _end(chunk, chunk.together(lambda task: advance(task, begin(task, rows)), chunk.task), rows)

    return lanes.in_chunks(lead, size)


def _end(lanes: Batch, led: State | Outcome, rows: int) -> Outcome:
    if isinstance(led, Outcome):
        return led
    if not _has_stragglers(lanes):
        # A batch would pay, in each of the certificate's nested searches, for the lane that takes longest in it.
        return lanes.unfinished_apart(conclude, led, 1 if jax.default_backend() == "cpu" else lanes.count)

    def end(task: Task, state: State) -> Outcome:
        return conclude(task, state if task.opening is None else advance(task, state))

    return lanes.unfinished_apart(end, led, max(1, int(lanes.count * _STRAGGLERS)))


def _has_stragglers(lanes: Batch) -> bool:
    return jax.default_backend() != "cpu" and lanes.count >= _MANY_LANES


def lanes_at_once(entries: int, on_cpu: bool) -> int:
    """The size of a chunk, where each lane's largest array has so many entries."""
    return max(1, (CPU_ENTRIES if on_cpu else ACCELERATOR_ENTRIES) // entries)


def _chunk(lanes: Batch, rows: int) -> int:
    if jax.default_backend() != "cpu":
        return lanes.count
    if lanes.task.problem.constraints:
        return 1
    dense = getattr(lanes.task.method, "dense", False)
    entries = widest(lanes.task.problem.function) * (lanes.task.theta0.shape[-1] if dense else 1)
    # First-order lanes on shared data gain more from batching, which makes matrix products of them.
    if rows > _MAX_BATCHED_ROWS or entries <= _NATIVE_ELEMENTS * (_DENSE_ADVANTAGE if dense else 1):
        return 1
    return min(_MAX_CHUNK, lanes_at_once(2 * entries, on_cpu=True))  # each array has its derivative beside it
