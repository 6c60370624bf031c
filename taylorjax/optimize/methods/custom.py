"""A user's own method, traced afresh like a loss, so that its numbers are never stale and never compile again."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.optimize.control import like
from taylorjax.optimize.methods.protocol import Course, Method, Step
from taylorjax.optimize.problem import Point, Problem
from taylorjax.program.freezing import Frozen, freeze


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Custom:
    start: Frozen
    update: Frozen
    descends: bool = dataclasses.field(metadata={"static": True})

    def init(self, problem: Problem, theta: Array) -> Any:
        return self.start(theta)

    def step(self, problem: Problem, memory: Any, course: Course) -> Step:
        return self.update(memory, course)


def frozen_method(method: Method, problem: Problem, theta: jax.ShapeDtypeStruct) -> Method:
    def init(theta: Array) -> Any:
        return jax.tree.map(
            lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), method.init(problem, theta)
        )

    def step(memory: Any, course: Course) -> Step:
        answer = method.step(problem, memory, course)
        if not (isinstance(answer, Step) and isinstance(answer.point, Point)):
            raise TypeError(
                f"A method's step must return tj.Step(problem.expand(course.theta), proposal), not {answer!r}."
            )
        if jnp.shape(answer.proposal) != theta.shape:
            raise ValueError(
                f"A method's proposal must be flat, of shape {theta.shape}, not {jnp.shape(answer.proposal)}."
            )
        if len(set(map(jax.tree.structure, (answer.memory, memory)))) > 1:
            raise TypeError("A method's step must return a memory of the structure that its init gave.")
        # As an operand, and not a bare result, a new step size is not a new program.
        return answer._replace(memory=like(memory, answer.memory), nu=0 * course.tol + answer.nu)

    start, number = freeze(init, theta, source=method.init), functools.partial(jax.ShapeDtypeStruct, ())
    point = Point(theta, number(problem.function.output.dtype), theta)  # type: ignore[arg-type]
    course = Course(theta, point, number(bool), number(np.int32), number(theta.dtype))  # type: ignore[arg-type]
    return _Custom(
        start,
        freeze(step, start.output, course, source=method.step),
        bool(getattr(method, "descends", False)),
    )
