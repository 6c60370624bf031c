"""Many runs at once. A batched loop lasts as long as its slowest lane, so on a CPU lanes go in chunks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from taylorjax.optimize.driver import Outcome, Task, solve

# A chunk's arrays should stay in the processor's cache, yet be long enough to pay for each operation's call.
_CHUNK_ELEMENTS = 2**16
_MAX_CHUNK = 256


def solve_in_chunks(task: Task, rows: int) -> Outcome:
    """`solve`, with its own rule for `vmap`."""
    if jax.default_backend() != "cpu":
        return solve(task, rows)

    @jax.custom_batching.custom_vmap
    def run(task: Task) -> Outcome:
        return solve(task, rows)

    @run.def_vmap
    def run_lanes(lanes: int, batched: list[Task], task: Task) -> tuple[Outcome, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, batched[0])
        run_chunk = jax.vmap(lambda task: solve(task, rows), in_axes=(axes,))
        chunks = -(-lanes // _chunk_size(task))
        if chunks <= 1:
            outcome = run_chunk(task)
        else:
            size = -(-lanes // chunks)

            def run_from(done: Outcome, start: Any) -> tuple[Outcome, None]:
                # The last chunk is shifted back to fit, so that there is one shape to compile.
                take = lambda flag, x: lax.dynamic_slice_in_dim(x, start, size) if flag else x  # noqa: E731
                return None, run_chunk(jax.tree.map(take, batched[0], task))

            starts = jnp.minimum(jnp.arange(chunks) * size, lanes - size)
            _, parts = lax.scan(run_from, None, starts)
            repeated = chunks * size - lanes
            outcome = jax.tree.map(
                lambda x: jnp.concatenate([x[:-1].reshape(-1, *x.shape[2:]), x[-1, repeated:]]), parts
            )
        return outcome, jax.tree.map(lambda _: True, outcome)

    return run(task)


def _chunk_size(task: Task) -> int:
    jaxpr = task.problem.function.program.jaxpr
    widest = max((v.aval.size for eqn in jaxpr.eqns for v in eqn.outvars), default=1)
    parameters = task.theta0.shape[-1]
    per_lane = max(widest, parameters) * (parameters if task.method.uses_hessian else 1)
    return max(1, min(_MAX_CHUNK, _CHUNK_ELEMENTS // per_lane))
