"""What the driver asks of a method."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from taylorjax.optimize.linalg.dense import dot, ratio
from taylorjax.optimize.problem import Point, Problem
from taylorjax.optimize.verdict.status import RUNNING
from taylorjax.optimize.verdict.stopping import Course


class Proposal(NamedTuple):
    """The next point to try. It must lie in the box."""

    theta: Array
    nu: Array  # the step size, for the trace
    signal: Array | np.int32 = np.int32(RUNNING)  # or the method's own reason to stop or to be inspected
    landed: Array | np.bool_ = np.False_  # the last step fell by just what a quadratic predicted
    exact: Array | np.bool_ = np.False_  # the point holds the true Hessian


class Stepper(Protocol):
    """A method made ready for one problem: a pytree whose numbers are leaves, so new ones do not compile."""

    @property
    def safeguarded(self) -> bool:
        """Whether it only goes downhill. The driver may then move it to a lower point that it has found."""

    @property
    def knows_accuracy(self) -> bool:
        """Whether it signals convergence itself. If not, the driver watches the gradient."""

    @property
    def uses_hessian(self) -> bool:
        """Whether its points hold a dense matrix."""

    def init(self, problem: Problem, theta: Array) -> Any:
        """The memory that it carries from step to step."""

    def evaluate(self, problem: Problem, memory: Any, point: Point, theta: Array, fresh: Array) -> Point:
        """The expansion at the proposed theta. `fresh` marks the start, or a point that the driver chose."""

    def review(
        self, problem: Problem, memory: Any, point: Point, trial: Point, course: Course, fresh: Array
    ) -> tuple[Array, Any]:
        """Whether to move to the trial point, and the new memory."""

    def step(self, problem: Problem, memory: Any, point: Point, course: Course) -> tuple[Proposal, Any]:
        """Minimise the expansion at `point`."""


def step_size(g: Array, epsilon: Array, otherwise: ArrayLike = np.nan) -> Array:
    """The nu of the gradient step that would go as far downhill as epsilon; for scalar Newton it is 1/h."""
    return ratio(-dot(g, epsilon), dot(g, g), otherwise)
