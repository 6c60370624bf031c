"""A first-order rule on a few rows at a time. One step of the driver is one pass over the shuffled rows.

Each pass starts from the gradient of all the rows, and a batch only says how that has changed since (SVRG: Johnson and
Zhang, 2013). The noise then fades near the minimum, so a constant step size converges.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.control import like
from taylorjax.optimize.methods.first_order import Rule
from taylorjax.optimize.methods.protocol import Course, Step
from taylorjax.optimize.problem import Point, Problem
from taylorjax.program.derivatives import value_and_grad


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Minibatches:
    rule: Rule
    seed: Array
    size: int = dataclasses.field(metadata={"static": True})

    # Passes. Each is many updates, so a rule that suits the problem needs a few dozen.
    default_steps = 200

    def init(self, problem: Problem, theta: Array) -> object:
        return self.rule.init(problem, theta)

    def step(self, problem: Problem, memory: object, course: Course) -> Step:
        rows, start = problem.rows, problem.expand(course.theta)
        assert rows is not None
        size = min(self.size, rows.count)
        batches = rows.count // size
        order = jax.random.permutation(
            jax.random.fold_in(jax.random.key(self.seed), course.steps), rows.count
        )

        def update(carry: tuple, turn: tuple[Array, Array]) -> tuple[tuple, Array]:
            (theta, memory), batch = carry, rows.take(turn[0])
            now, then = (value_and_grad(batch.function, batch.loss, at) for at in (theta, start.theta))
            point = Point(theta, start.loss + (now[0] - then[0]), start.gradient + (now[1] - then[1]))
            step = self.rule.move(problem, memory, point, turn[1])
            return like(carry, (problem.clip(step.proposal), step.memory)), jnp.asarray(step.nu)

        counts = course.steps * batches + jnp.arange(batches, dtype=course.steps.dtype)
        turns = order[: batches * size].reshape(batches, size), counts
        (theta, memory), nu = lax.scan(update, (start.theta, memory), turns)
        return Step(start, theta, memory, nu[0])
