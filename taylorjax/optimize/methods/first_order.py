"""Methods that take every step that their rule gives: gradient descent and the optax optimisers."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from taylorjax.inputs.options import check_traceable
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.control import like
from taylorjax.optimize.methods.protocol import Course, Method, Step, step_size
from taylorjax.optimize.problem import Point, Problem, only
from taylorjax.program.freezing import Frozen, freeze


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class GradientDescent:
    """Gradient descent: epsilon = −nu · g, where nu is `step_size`: a number or an optax schedule."""

    step_size: ArrayLike | Callable

    def prepare(self, problem: Problem, layout: Layout) -> tuple[Method, ArrayLike]:
        if callable(self.step_size):
            nu, valid = freeze(self.step_size, jax.ShapeDtypeStruct((), jnp.int32)), True
            if getattr(nu.output, "shape", None) != ():
                raise ValueError("A step_size schedule must map the step count to one number.")
        else:
            nu, valid = check_traceable("step_size", self.step_size, layout.dtype, above=0)
        return Rule(jax.tree_util.Partial(_gradient_step, nu), None), valid

    def tree_flatten(self) -> tuple[tuple, Hashable]:
        return ((), self.step_size) if callable(self.step_size) else ((self.step_size,), None)

    @classmethod
    def tree_unflatten(cls, schedule: Callable | None, numbers: tuple) -> "GradientDescent":
        return cls(*numbers) if schedule is None else cls(schedule)


def _gradient_step(
    step_size: Array | Frozen, point: Point, count: Array, state: None
) -> tuple[Array, Array, None]:
    nu = step_size(count).astype(point.theta.dtype) if isinstance(step_size, Frozen) else step_size
    return -nu * point.gradient, nu, None


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, init=False)
class Optax:
    """Any optax optimiser: `Optax(optax.adam, learning_rate=1e-2)`, or one already built, such as a chain."""

    optimizer: Any
    options: dict[str, Any]

    def __init__(self, optimizer: Any, **options: object) -> None:
        object.__setattr__(self, "optimizer", optimizer)
        object.__setattr__(self, "options", options)

    def prepare(self, problem: Problem, layout: Layout) -> tuple[Method, ArrayLike]:
        import optax

        if not callable(self.optimizer) and self.options:
            raise TypeError(f"This optimizer is already built, so it cannot take {', '.join(self.options)}.")
        rate, valid = self.options.get("learning_rate"), True
        if rate is not None and not callable(rate):
            _, valid = check_traceable("learning_rate", rate, layout.dtype, above=0)
        built = self.optimizer(**self.options) if callable(self.optimizer) else self.optimizer
        if not isinstance(built, optax.GradientTransformation):
            raise TypeError(f"Optax needs an optax optimiser such as optax.adam, not {self.optimizer!r}.")
        optimizer = optax.with_extra_args_support(built)

        def init(theta: Array) -> Any:
            state = optimizer.init(layout.unflatten(theta))
            return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)

        def loss(theta: Any) -> Array:
            return problem.loss(problem.clip(layout.flatten(theta)))

        def update(point: Point, count: Array, state: Any) -> tuple[Array, Array, Any]:
            g, theta = layout.unflatten(point.gradient), layout.unflatten(point.theta)
            updates, new_state = optimizer.update(g, state, theta, value=point.loss, grad=g, value_fn=loss)
            epsilon = layout.flatten(updates)
            nu = step_size(point.gradient, epsilon)
            return epsilon, nu, like(state, new_state)

        theta, count = layout.example, jax.ShapeDtypeStruct((), jnp.int32)
        start = freeze(init, theta)
        point = jax.eval_shape(lambda p, x: Point(x, p.loss(x), x), problem, theta)
        return Rule(freeze(update, point, count, start.output), start), valid

    def tree_flatten(self) -> tuple[tuple, Hashable]:
        # Integers and flags often decide the optimiser's structure, so they stay static.
        static = {k: v for k, v in self.options.items() if callable(v) or isinstance(v, int | str)}
        numbers = {k: v for k, v in self.options.items() if k not in static}
        return (numbers,), (self.optimizer, tuple(static.items()))

    @classmethod
    def tree_unflatten(cls, static: tuple, numbers: tuple) -> "Optax":
        return cls(static[0], **dict(static[1]), **numbers[0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rule:
    update: Callable[[Point, Array, Any], tuple[Array, Array, Any]]
    start: Callable[[Array], Any] | None

    def init(self, problem: Problem, theta: Array) -> Any:
        return None if self.start is None else self.start(theta)

    def step(self, problem: Problem, memory: Any, course: Course) -> Step:
        return self.move(problem, memory, problem.expand(course.theta), course.steps)

    def move(self, problem: Problem, memory: object, point: Point, count: Array) -> Step:
        epsilon, nu, memory = self.update(point._replace(gradient=problem.slope(point)), count, memory)
        return Step(point, point.theta + only(problem.free(point), epsilon), memory, nu)
