"""Many runs at once. A batched loop lasts as long as its slowest lane, so lanes are regrouped."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.driver import Outcome, State, Task, advance, begin, conclude, finish, solve
from taylorjax.optimize.verdict.status import RUNNING
from taylorjax.program.contents import widest

# The most entries in any one array of a chunk: a CPU's should stay near its cache, an accelerator's fill it.
CPU_ENTRIES, ACCELERATOR_ENTRIES = 2**17, 2**25
_MAX_CHUNK = 256
# A batched loop copies all that it carries at every step, so long traces are made one by one.
_MAX_BATCHED_ROWS = 256
# From jax 0.12 a loop over small arrays compiles to one native function, and lanes are fastest one by one.
_NATIVE_ELEMENTS = 256 if jax.__version_info__ >= (0, 12) else 0
# An accelerator wants all lanes at once, but with this many it pays to finish the slowest few on their own.
_MANY_LANES, _STRAGGLERS = 2**14, 1 / 16


def solve_in_chunks(task: Task, rows: int) -> Outcome:
    """`solve`, with its own rule for `vmap`."""

    @jax.custom_batching.custom_vmap
    def run(task: Task) -> Outcome:
        return solve(task, rows)

    size = 1 if rows > _MAX_BATCHED_ROWS else _lanes_together(task)

    @run.def_vmap
    def run_lanes(lanes: int, batched: list[Task], task: Task) -> tuple[Outcome, Outcome]:
        if jax.default_backend() == "cpu":
            outcome = _in_chunks(task, batched[0], lanes, size, rows)
        elif lanes < _MANY_LANES:
            outcome = _in_chunks(task, batched[0], lanes, max(lanes, 2), rows)
        else:
            outcome = stragglers_apart(task, batched[0], lanes, rows)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return run(task)


def stragglers_apart(task: Task, batched: Task, lanes: int, rows: int) -> Outcome:
    """Step all lanes while many run. Then gather those that are slow or need inspection, a few at a time."""
    few = max(1, int(lanes * _STRAGGLERS))

    def over_lanes(function: Callable) -> Callable:
        return jax.vmap(function, in_axes=(_axes(batched), 0))

    def conclude_some(states: State) -> State:
        chosen = jnp.argsort(states.status > RUNNING)[:few]
        some = jax.tree.map(lambda leaf: leaf[chosen], states)
        some = over_lanes(conclude)(_part(task, batched, lambda leaf: leaf[chosen]), some)
        return jax.tree.map(lambda whole, new: whole.at[chosen].set(new), states, some)

    states = over_lanes(lambda task, _: begin(task, rows))(task, jnp.arange(lanes))
    states = lax.while_loop(
        lambda states: jnp.sum(states.status == RUNNING) > few,
        lambda states: over_lanes(lambda task, state: advance(task, state, jnp.int32(1)))(task, states),
        states,
    )
    states = lax.while_loop(lambda states: jnp.any(states.status <= RUNNING), conclude_some, states)
    return over_lanes(finish)(task, states)


def _axes(batched: Task) -> Task:
    return jax.tree.map(lambda flag: 0 if flag else None, batched)


def _part(task: Task, batched: Task, take: Callable[[Array], Array]) -> Task:
    return jax.tree.map(lambda flag, leaf: take(leaf) if flag else leaf, batched, task)


def _in_chunks(task: Task, batched: Task, lanes: int, most: int, rows: int) -> Outcome:
    part = functools.partial(_part, task, batched)
    if most == 1 and lanes:
        return lax.map(lambda lane: solve_in_chunks(part(lambda leaf: leaf[lane]), rows), jnp.arange(lanes))
    run_together = jax.vmap(lambda task: solve(task, rows), in_axes=(_axes(batched),))
    if lanes <= most:
        return run_together(task)
    chunks = -(-lanes // most)
    size = -(-lanes // chunks)

    def run_from(start: Array) -> Outcome:
        return run_together(part(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size)))

    def join(parts: Array) -> Array:
        return jnp.concatenate([lax.collapse(parts[:-1], 0, 2), parts[-1, chunks * size - lanes :]])

    # The last chunk is shifted back to fit, so that there is one shape to compile.
    return jax.tree.map(join, lax.map(run_from, jnp.minimum(jnp.arange(chunks) * size, lanes - size)))


def lanes_at_once(entries: int, on_cpu: bool) -> int:
    """The size of a chunk, where each lane's largest array has so many entries."""
    return max(1, (CPU_ENTRIES if on_cpu else ACCELERATOR_ENTRIES) // entries)


def _lanes_together(task: Task) -> int:
    entries = widest(task.problem.function) * (task.theta0.size if task.method.uses_hessian else 1)
    # First-order lanes on shared data gain more from batching, which makes matrix products of them.
    if entries <= _NATIVE_ELEMENTS * (64 if task.method.uses_hessian else 1):
        return 1
    return min(_MAX_CHUNK, lanes_at_once(2 * entries, on_cpu=True))  # each array has its derivative beside it
