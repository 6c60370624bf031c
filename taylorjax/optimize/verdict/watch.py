"""Signs, gathered over many steps, that a run has finished or gone wrong."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from taylorjax.optimize.linalg.dense import ratio
from taylorjax.optimize.problem import Point, Problem
from taylorjax.optimize.verdict.stopping import Course

# So many steps in a row that head outwards undiminished, or that achieve nothing, call for an inspection.
DRIFT_STEPS = 24
IDLE_STEPS = 32
# Newton's method is crawling if it takes this many steps; a look ahead may find a short cut.
SLOW_STEPS = 100
# A method that only goes downhill has been stopped by rounding error after this many idle steps.
HOPELESS_STEPS = 512


class Watch(NamedTuple):
    threshold: Array  # a gradient this small calls for an inspection
    least: Array  # the smallest gradient so far
    lowest: Array  # the lowest loss so far
    idle: Array  # steps since either improved
    drift: Array  # steps in a row that headed outwards
    drifted: Array  # there has been a long run of those

    @staticmethod
    def blank(point: Point) -> "Watch":
        zero, count = jnp.zeros((), point.theta.dtype), jnp.int32(0)
        return Watch(zero, zero + jnp.inf, jnp.full_like(point.loss, jnp.inf), count, count, jnp.bool_(False))

    def after(self, problem: Problem, point: Point, epsilon: Array, course: Course, fresh: Array) -> "Watch":
        """Take note of the step `epsilon`, which led to `point`."""
        steepest = jnp.max(jnp.abs(problem.slope(point)))
        lower = point.loss < self.lowest - _resolution(problem, point)
        # The parameter that moves most for its size keeps moving away from zero, by no less each time.
        share = ratio(jnp.abs(epsilon), jnp.abs(point.theta))
        outwards = (epsilon * point.theta > 0) & (jnp.abs(epsilon) >= 0.9 * jnp.abs(course.last_step))
        drift = jnp.where(jnp.any(outwards & (share >= 0.5 * jnp.max(share))), self.drift + 1, 0)
        return Watch(
            threshold=jnp.where(fresh, course.tol * steepest, self.threshold),
            least=jnp.where(fresh, steepest, jnp.minimum(self.least, steepest)),
            lowest=jnp.where(lower, point.loss, self.lowest),
            idle=jnp.where(lower | (steepest < self.least), 0, self.idle + 1),
            drift=drift,
            drifted=self.drifted | (drift >= DRIFT_STEPS // 2),
        )

    def at_rest(self, problem: Problem, point: Point) -> Array:
        """Nothing has improved for long, and not because the steps are bouncing around."""
        return (self.idle >= IDLE_STEPS) & (point.loss <= self.lowest + _resolution(problem, point))


def _resolution(problem: Problem, point: Point) -> Array:
    return 8 * problem.eps * jnp.abs(point.loss)
