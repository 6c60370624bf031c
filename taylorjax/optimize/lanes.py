"""Many runs at once. A batched loop lasts as long as its slowest lane, so on a CPU lanes go in chunks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.driver import Outcome, Task, solve

# A chunk's arrays should stay in the processor's cache, yet be long enough to pay for each operation's call.
_CHUNK_ELEMENTS = 2**16
_MAX_CHUNK = 256
# A batched loop copies all that it carries at every step, so long traces are made one by one.
_MAX_BATCHED_ROWS = 256
# From jax 0.12 a loop over small arrays compiles to one native function, and lanes are fastest one by one.
_NATIVE_ELEMENTS = 256 if jax.__version_info__ >= (0, 12) else 0


def solve_in_chunks(task: Task, rows: int) -> Outcome:
    """`solve`, with its own rule for `vmap`."""
    if jax.default_backend() != "cpu":
        return solve(task, rows)

    @jax.custom_batching.custom_vmap
    def run(task: Task) -> Outcome:
        return solve(task, rows)

    size = 1 if rows > _MAX_BATCHED_ROWS else _chunk_size(task)

    @run.def_vmap
    def run_lanes(lanes: int, batched: list[Task], task: Task) -> tuple[Outcome, Any]:
        outcome = _in_chunks(task, batched[0], lanes, size, rows)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return run(task)


def _in_chunks(task: Task, batched: Task, lanes: int, most: int, rows: int) -> Outcome:
    def part(take: Any) -> Task:
        return jax.tree.map(lambda flag, leaf: take(leaf) if flag else leaf, batched, task)

    if most == 1 and lanes:
        return lax.map(lambda lane: solve_in_chunks(part(lambda leaf: leaf[lane]), rows), jnp.arange(lanes))
    axes = jax.tree.map(lambda flag: 0 if flag else None, batched)
    run_together = jax.vmap(lambda task: solve(task, rows), in_axes=(axes,))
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


def _chunk_size(task: Task) -> int:
    equations = task.problem.function.program.jaxpr.eqns
    sizes = [getattr(variable.aval, "size", 1) for equation in equations for variable in equation.outvars]
    parameters = task.theta0.size
    elements = max(parameters, *sizes, 1) * (parameters if task.method.uses_hessian else 1)
    # First-order lanes on shared data gain more from batching, which makes matrix products of them.
    if elements <= _NATIVE_ELEMENTS * (64 if task.method.uses_hessian else 1):
        return 1
    return max(1, min(_MAX_CHUNK, _CHUNK_ELEMENTS // elements))
