"""When a point is accurate enough, and how much of a change in the loss is rounding error.

Every test compares quantities in the same units, so none changes when the loss or a parameter is rescaled.
The size of the loss enters only as a measure of rounding error.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from taylorjax.optimize.linalg.dense import diagonal, dot, ratio
from taylorjax.optimize.problem import Point, Problem, only, only_block

# The relative error allowed for in a loss that runs a solver. It only decides when the gradient judges a step in
# place of the loss. Fits of ODEs converge with it at solver tolerances of up to 1e-4.
SOLVER_ERROR = 1e-6


class Course(NamedTuple):
    """What the run so far says about the problem's scales."""

    tol: Array
    first_loss: Array
    extent: Array  # the largest magnitude that each parameter has had
    last_step: Array
    steps: Array


class Stiffness(NamedTuple):
    """The two summaries of the Hessian that the tests need."""

    diagonal: Array  # |Hᵢᵢ|
    pull: Array  # (|H| |theta|)ᵢ: what the gradient loses when theta is off by all of itself


def default_tolerance(eps: float) -> float:
    return max(1e-8, 100 * eps)


def dense_stiffness(point: Point, free: Array | None) -> Stiffness:
    size = only_block(free, jnp.abs(point.hessian))
    return Stiffness(diagonal(size), dot(size, jnp.abs(point.theta)))


def loss_noise(problem: Problem, point: Point, course: Course, curvature: Array) -> Array:
    """The rounding error to expect in the loss, which may be a small difference of large terms."""
    size, terms = jnp.abs(point.loss), dot(curvature * point.theta, point.theta)
    cancelled = jnp.sqrt(size) * jnp.sqrt(terms) + jnp.minimum(terms, gain(point, course))
    return 8 * problem.eps * (size + cancelled)


def decrease(problem: Problem, point: Point, trial: Point, noise: Array) -> Array:
    """How far the loss fell. Where its values cannot tell, integrate the gradient, which has no constant."""
    step = trial.theta - point.theta
    noise = noise * max(1, SOLVER_ERROR / problem.eps) if problem.is_iterative else noise
    integral = -dot(jnp.where(step == 0, 0, point.gradient + trial.gradient), step) / 2
    difference = point.loss - trial.loss
    hidden = (jnp.abs(difference) <= noise) & (jnp.abs(integral) <= 2 * noise)
    return jnp.where(hidden, integral, difference).astype(step.dtype)


class Accuracy(NamedTuple):
    """How near a point is to a stationary one."""

    excess: Array  # the Newton step over what `tol` allows; at most 1 when the point is accurate
    near: Array  # accurate enough if rounding error stops the steps from doing better
    level: Array  # the gradient is small beside the curvature; this covers directions with no Newton step
    rounded: Array  # the gradient is no larger than its own rounding error


def in_sight(problem: Problem, point: Point, course: Course, decrement: Array) -> Array:
    """A cheap test that fails only where `accuracy` would: the Newton step still promises a real gain."""
    terms = point.theta.size * dot(jnp.abs(diagonal(point.hessian)) * point.theta, point.theta)
    scale = gain(point, course) + jnp.abs(point.loss) + terms
    return ~(decrement > (course.tol + 256 * problem.eps) * scale)


def accuracy(
    problem: Problem, point: Point, course: Course, stiffness: Stiffness, newton: Array, stuck: Array
) -> Accuracy:
    """Judge a point by the Newton step that remains from it."""
    eps, tol = problem.eps, jnp.where(course.tol > 0, course.tol, default_tolerance(problem.eps))
    rounding, coarse_rounding, coarse_tol = eps**0.9, eps**0.7, jnp.maximum(tol, eps ** (1 / 3))
    h, size, step = stiffness.diagonal, jnp.abs(point.theta), jnp.abs(newton)
    g = jnp.abs(problem.slope(point))
    # A large loss makes for a noisy gradient, unless it is a mere constant: believe it once the steps fail.
    variation = jnp.where(stuck, jnp.inf, gain(point, course) + dot(stiffness.pull, size))
    loss = jnp.minimum(jnp.abs(point.loss), variation).astype(h.dtype)

    # A parameter whose answer is zero has no digits to get right: it is done once it is lost in rounding.
    terms = stiffness.pull + jnp.sqrt(loss) * jnp.sqrt(h) + h * course.extent
    resolution = ratio(terms, h)
    zero = size + step <= rounding * resolution + tol**1.75 * course.extent
    digits = jnp.where(zero | (step == 0), 0, step / (tol * size + rounding * ratio(stiffness.pull, h)))

    # Many digits are not enough for a parameter far from the origin, such as a date.
    decrement = jnp.abs(dot(problem.slope(point), newton))
    spare = tol**1.5 * (gain(point, course) + loss) + 16 * eps**2 * dot(stiffness.pull, size)
    promise = jnp.sqrt(jnp.where(decrement == 0, 0, decrement / spare))

    near = jnp.all(step <= coarse_tol * size + coarse_rounding * resolution)
    return Accuracy(
        excess=jnp.maximum(jnp.max(digits), promise).astype(h.dtype),
        near=near & (decrement <= spare + 16 * loss_noise(problem, point, course, h)),
        level=jnp.all(g <= coarse_tol * stiffness.pull + (coarse_rounding + tol**1.75) * terms),
        rounded=jnp.all(g <= rounding * jnp.where(zero, terms, stiffness.pull)),
    )


def immobile(problem: Problem, point: Point, course: Course, step: Array) -> Array:
    """Whether a step is too small to change theta."""
    size, step = jnp.abs(point.theta), jnp.abs(only(problem.free(point), step))
    return jnp.all((step <= problem.eps * size) | (size + step <= problem.eps * course.extent))


def gain(point: Point, course: Course) -> Array:
    return jnp.maximum(course.first_loss - point.loss, 0)


def has_run_away(point: Point, theta0: Array, course: Course) -> Array:
    """Whether theta or the loss is on its way to overflow."""
    huge, size = float(jnp.finfo(theta0.dtype).max) ** 0.45, jnp.abs(point.theta)
    plunged = (point.loss < -huge) & (point.loss < -1e6 * jnp.abs(course.first_loss))
    return plunged | jnp.any((size > huge) & (size > 1e6 * jnp.abs(theta0)))
