"""Signs, gathered over many steps, that it is time to ask for the certificate. They never decide the verdict."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from taylorjax.optimize.control import like
from taylorjax.optimize.linalg.dense import ROUNDINGS, dot, ratio
from taylorjax.optimize.methods.protocol import GOING, NEAR, SLOW, STUCK, Course, Step
from taylorjax.optimize.problem import Point, Problem
from taylorjax.optimize.verdict import tolerance

# So many steps in a row that head outwards undiminished call for a look ahead; fewer, once they gain next to nothing.
_DRIFT_STEPS, _FADING_STEPS = 24, 3
_UNDIMINISHED = 0.9
# After so many steps that improve neither the loss nor the gauge, a run may be at rest; after the second, it is stuck.
_IDLE_STEPS, _HOPELESS_STEPS = 32, 512
# After a certificate fails, the gauge must fall by as much as the Newton step has to: by half at least, and at most
# by this, as the step may be a poor guide.
_MOST_DEMANDED = 1e-4
# The share of recent steps that turn back, from which a run counts as cycling. A smooth approach has none.
_CYCLING = 0.25


class Watch(NamedTuple):
    extent: Array  # the largest size that each parameter has had
    last_step: Array
    gauge: Array  # the least so far of the method's own estimate of its error, or else of the gradient
    threshold: Array  # a gauge below this calls for the certificate
    lowest: Array  # the lowest loss so far
    idle: Array  # steps since either improved
    fading: Array  # steps in a row that gained next to nothing
    drift: Array  # steps in a row that headed outwards
    turning: Array  # the share of recent steps that turned back
    patience: Array  # steps to wait after a certificate that found nothing
    wait: Array  # of those, how many are left

    @staticmethod
    def blank(point: Point) -> "Watch":
        zeros, zero, count = jnp.zeros_like(point.theta), jnp.zeros((), point.theta.dtype), jnp.int32(0)
        lowest = jnp.full_like(point.loss, jnp.inf)
        return Watch(zeros, zeros, zero + jnp.inf, zero, lowest, count, count, count, zero, count + 1, count)

    @property
    def cycling(self) -> Array:
        return self.turning > _CYCLING

    def vanishing(self, theta: Array, step: Array, tol: Array) -> Array:
        """The parameters that have shrunk by a factor of tol, and go on shrinking."""
        return (jnp.abs(theta) <= tol * self.extent) & tolerance.heads_for_zero(theta, step)

    def after(self, problem: Problem, course: Course, step: Step) -> "Watch":
        point, tol = step.point, course.tol
        epsilon = point.theta - course.point.theta
        if step.remaining is None:
            gauge = jnp.max(jnp.abs(problem.slope(point)))
            threshold = tol * gauge
        else:
            remaining = jnp.where(self.vanishing(point.theta, step.remaining, tol), 0, step.remaining)
            gauge, threshold = tolerance.share(remaining, problem.coarsened(jnp.abs(point.theta))), tol
        lower = point.loss < self.lowest - ROUNDINGS * problem.eps * jnp.abs(point.loss)
        # The parameter that moves most for its size keeps moving away from zero, by no less each time.
        shares = ratio(jnp.abs(epsilon), jnp.abs(point.theta))
        outwards = (epsilon * point.theta > 0) & (jnp.abs(epsilon) >= _UNDIMINISHED * jnp.abs(self.last_step))
        slight = course.point.loss - point.loss <= tolerance.doubtful(point.loss, problem.eps)
        turned = dot(epsilon, self.last_step) < 0
        new = self._replace(
            extent=jnp.maximum(self.extent, jnp.abs(point.theta)),
            last_step=epsilon,
            gauge=jnp.where(course.fresh, gauge, jnp.fmin(self.gauge, gauge)),
            threshold=jnp.where(course.fresh, threshold, self.threshold),
            lowest=jnp.where(lower, point.loss, self.lowest),
            idle=jnp.where(lower | (gauge < self.gauge), 0, self.idle + 1),
            fading=jnp.where(slight, self.fading + 1, 0),
            drift=jnp.where(jnp.any(outwards & (shares >= jnp.max(shares) / 2)), self.drift + 1, 0),
            turning=self.turning + (turned - self.turning) / jnp.clip(course.steps, 1, _IDLE_STEPS),
            wait=self.wait - 1,
        )
        return like(self, new)

    def signal(self, step: Step, fresh: Array, descends: bool) -> Array:
        """The method's signal, or the watch's own."""
        near = (self.gauge < self.threshold) | (self.gauge == 0) & (self.wait <= 0)
        if not descends:
            resting = (self.idle >= _IDLE_STEPS) & jnp.all(step.proposal == step.point.theta)
            near |= (self.idle == _IDLE_STEPS) & ~self.cycling
            return jnp.where((step.signal == STUCK) | resting, STUCK, jnp.where(near, NEAR, GOING))
        drifts = self.drift >= jnp.where(self.fading > 0, _FADING_STEPS, _DRIFT_STEPS)
        slow = ((step.signal == SLOW) | drifts | (self.fading >= _IDLE_STEPS)) & (self.wait <= 0)
        # A walk outwards ends where the noise begins, and the method would go on into it.
        slow |= fresh & (self.drift > 0)
        stuck = (step.signal == STUCK) | (self.idle >= _HOPELESS_STEPS)
        return jnp.where(stuck, STUCK, jnp.where(slow, SLOW, jnp.where(near, NEAR, GOING)))

    def put_off(self, excess: Array, helped: Array) -> "Watch":
        """After a certificate that settled nothing. `helped` says whether it found a better point."""
        demanded = jnp.clip(jnp.nan_to_num(0.5 / excess), _MOST_DEMANDED, 0.5)
        new = self._replace(
            threshold=jnp.minimum(self.threshold, self.gauge * demanded),
            patience=jnp.where(helped, 1, jnp.minimum(2 * self.patience, _HOPELESS_STEPS)),
            wait=self.patience,
        )
        return like(self, new)
