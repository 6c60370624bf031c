"""A task with an axis of lanes, and the ways to run a function over it."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from taylorjax.optimize.driver import State, Task
from taylorjax.optimize.judging import Outcome, finish


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    task: Task
    # For each leaf, whether it has an axis of lanes.
    batched: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    count: int = dataclasses.field(metadata={"static": True})

    def take(self, rows: Callable[[Array], Array]) -> Task:
        flags = iter(self.batched)
        return jax.tree.map(lambda leaf: rows(leaf) if next(flags) else leaf, self.task)

    def part(self, start: Array, size: int) -> "Batch":
        return Batch(self.take(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size)), self.batched, size)

    def together(self, function: Callable, task: Task, *others: object) -> Any:
        flags = iter(self.batched)
        axes = jax.tree.map(lambda _: 0 if next(flags) else None, task)
        return jax.vmap(function, in_axes=(axes, *[0] * len(others)))(task, *others)

    def one_by_one[T](self, function: Callable[[Task], T]) -> T:
        lanes = jnp.arange(self.count, dtype=jnp.uint32)
        return lax.map(lambda lane: function(self.take(lambda leaf: leaf[lane])), lanes)

    def in_chunks[T](self, function: Callable[["Batch"], T], most: int) -> T:
        if self.count <= most:
            return function(self)
        size = -(-self.count // -(-self.count // most))  # so many chunks, as even as can be

        def run_from(start: Array) -> T:
            return function(self.part(start, size))

        return jax.tree.map(
            lambda parts: joined(jnp, parts, self.count), lax.map(run_from, chunk_starts(self.count, size))
        )

    def unfinished_apart(
        self, function: Callable[[Task, State], Outcome], states: State, few: int
    ) -> Outcome:
        """Gather the lanes that have not ended, a few at a time, for `function` to end them."""

        def end_some(carry: tuple[Array, Outcome]) -> tuple[Array, Outcome]:
            done, outcomes = carry
            # The last group is filled with copies of its last lane.
            chosen = unfinished[jnp.minimum(done + (jnp.arange(few) if few > 1 else 0), count - 1)]
            some = self.take(lambda leaf: leaf[chosen]), jax.tree.map(lambda leaf: leaf[chosen], states)
            ended = self.together(function, *some) if few > 1 else function(*some)
            return done + few, jax.tree.map(lambda whole, new: whole.at[chosen].set(new), outcomes, ended)

        unfinished, count = jnp.flatnonzero(states.code < 0, size=self.count), jnp.sum(states.code < 0)
        return lax.while_loop(lambda carry: carry[0] < count, end_some, (0 * count, finish(states)))[1]


def chunk_starts(count: int, size: int) -> np.ndarray:
    """Where each chunk begins. The last is shifted back to fit, so that there is one shape to compile."""
    return np.minimum(np.arange(0, count, size), count - size)


def joined(xp: ModuleType, parts: Any, count: int) -> Any:
    chunks, size, *shape = parts.shape
    return xp.concatenate(
        [parts[:-1].reshape((chunks - 1) * size, *shape), parts[-1, chunks * size - count :]]
    )
