"""What the driver asks of a method. Anything with an `init` and a `step` like these can be passed as `method=`."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from taylorjax.optimize.linalg.dense import ROUNDINGS, dot, ratio
from taylorjax.optimize.problem import Point, Problem, only
from taylorjax.optimize.verdict.tolerance import doubtful

# What a method can tell the driver. These are negative, as are all states of a run that has not ended.
GOING = -1
SLOW = -2  # the steps gain little and do not shrink, so the point deserves a close look
STUCK = -3  # the steps no longer change theta
NEAR = -4  # the point may be the minimum
HANDED_ON = -7  # from an opening, with no need of a certificate

# On leaving a saddle, the fall may well grow by this factor in one step.
_WINDFALL = 100


class Course(NamedTuple):
    """Where a run stands."""

    theta: Array  # the point to expand now: the start, or else the last proposal, moved into the box
    point: Point  # the last point that the method took; NaN at the start
    fresh: Array  # theta is the start or the driver's own choice, and must be taken
    steps: Array  # the steps so far, counting the one to theta
    tol: Array


class Step(NamedTuple):
    """A method's answer."""

    point: Point  # the expansion at `course.theta`, or `course.point` to refuse that trial
    proposal: Array  # the theta to try next
    memory: Any = None
    nu: ArrayLike = np.nan  # the step size, for the trace
    signal: ArrayLike = GOING
    remaining: Array | None = None  # the step to the minimum, if the method can estimate it


@runtime_checkable
class Method(Protocol):
    """A rule for stepping. The driver counts and records the steps, keeps to the box, and gives the verdict.

    A method that never lets the loss rise may say so with an attribute `descends = True`. The driver then moves it
    off saddles and along flat directions.
    """

    def init(self, problem: Problem, theta: Array) -> Any:
        """The memory to carry from step to step: a pytree of arrays, or None."""

    def step(self, problem: Problem, memory: Any, course: Course) -> Step:
        """Expand the loss at `course.theta`, and minimise the expansion."""


def decrease(problem: Problem, point: Point, trial: Point) -> Array:
    """How far the loss fell. Where its values cannot tell, integrate the gradient, which has no constant."""
    step = trial.theta - point.theta
    before, after = (dot(jnp.where(step == 0, 0, p.gradient), step) for p in (point, trial))
    difference, integral = point.loss - trial.loss, -(before + after) / 2
    doubt = doubtful(point.loss, problem.eps)
    # A step that has levelled the slope is believed against a doubtful loss: the approximate Wolfe conditions.
    levelled = jnp.abs(after) <= jnp.abs(before) / 2
    noise = jnp.where(levelled, doubt, ROUNDINGS * problem.eps * jnp.abs(point.loss))
    hidden = (jnp.abs(difference) <= noise) & (jnp.abs(integral) <= 2 * noise)
    # Where a step should gain next to nothing, a great fall may be cancellation. The certificate's walk can tell.
    suspect = (jnp.abs(before) < doubt) & (difference > _WINDFALL * doubt)
    return jnp.where(hidden, integral, jnp.where(suspect, 0, difference)).astype(step.dtype)


def immobile(problem: Problem, point: Point, step: Array) -> Array:
    """Whether a step is too small to change theta."""
    return jnp.all(jnp.abs(only(problem.free(point), step)) <= problem.eps * jnp.abs(point.theta))


def step_size(g: Array, epsilon: Array, otherwise: ArrayLike = np.nan) -> Array:
    """The nu of the gradient step that would go as far downhill as epsilon; for scalar Newton it is 1/h."""
    return ratio(-dot(g, epsilon), dot(g, g), otherwise)
