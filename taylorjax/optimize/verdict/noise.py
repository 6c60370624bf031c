"""The rounding noise at a point, from a table of differences along a very short line (Moré and Wild, 2011)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from taylorjax.optimize.control import like
from taylorjax.optimize.linalg.dense import ROUNDINGS, dot, ratio, scrambled
from taylorjax.optimize.problem import Point, Problem, only, only_block
from taylorjax.optimize.verdict.glance import Curvature
from taylorjax.optimize.verdict.tolerance import doubtful

# The points are unevenly spaced, since even ones can fall in step with the rounding and hide it.
_POINTS = 12
_PLACES = np.arange(_POINTS) + (np.arange(_POINTS) ** 2 * 2**0.5 % 1) / 2
# Orthonormal weights that remove any cubic, which is all of a smooth function over so short a line.
_DIFFERENCES = np.linalg.qr(np.vander(_PLACES - _POINTS / 2, 4), mode="complete")[0][:, 4:].T
# The spacing is this share of √eps, which is a thousand floats in double precision, so that each point rounds in its
# own way. Single precision gets the fewest floats that do: further off a valley's floor, all the terms are larger.
_SHARE, _FEWEST_FLOATS = 2e-5, 2
# A parameter that is added to far larger numbers moves nothing at that spacing, and gets this many times as much.
_WIDER = 256
# At most, it is this power of eps times the distance over which the loss doubles. The differences still remove that.
_WIDEST = 0.3
# At this share of a stride, even a term that falls to underflow along it is smooth.
_OF_A_STRIDE = 2.0**-14
# A value is more than noise beyond this many deviations. The margin is for deviations that come from few samples.
_SIGNIFICANT = 16
# Gradient noise that accounts for this share of the loss's, across the spacing, is a kink and not rounding.
_KINK = 1e-3


class Noise(NamedTuple):
    loss: Array  # a larger change is real
    gradient: Array  # samples, one a row


def bar(samples: Array) -> Array:
    """The size beyond which a value is not noise like these rows."""
    largest = jnp.max(jnp.abs(samples), axis=0)  # squares of the samples themselves might overflow
    return _SIGNIFICANT * largest * jnp.sqrt(jnp.mean(ratio(samples, largest) ** 2, axis=0))


def loss_noise(problem: Problem, theta: Array, stride: Array) -> Array:
    """`Noise.loss` alone, at the end of a stride. Rounding that is too coarse for the finest spacing shows too.

    The line follows the stride: across a narrow valley the loss, and its noise with it, would be far larger.
    """
    spacing = _inwards(problem, theta, _unpatterned(_spacing(problem) * theta) + _OF_A_STRIDE * stride)
    return _loss_bar(problem, _along(problem, problem.loss, theta, spacing))


def residual_noise(problem: Problem, theta: Array) -> Array:
    """The size beyond which each residual is not rounding."""
    spacing = _inwards(problem, theta, _unpatterned(problem.eps**0.5 * theta))
    return bar(_samples(_along(problem, problem.function, theta, spacing)))


def measure(problem: Problem, point: Point, curvature: Curvature) -> Noise:
    theta, free, h = point.theta, problem.free(point), curvature.diagonal
    widest = problem.eps**_WIDEST * jnp.sqrt(ratio(jnp.abs(point.loss), h)).astype(h.dtype)

    def attempt(carry: tuple) -> tuple:
        wanted, *_ = carry
        spacing = only(free, _inwards(problem, theta, _unpatterned(wanted)))
        losses, gradients = _along(problem, lambda x: problem.expand(x)[1:3], theta, spacing)
        due = h * spacing if curvature.hessian is None else dot(only_block(free, curvature.hessian), spacing)
        unmoved = jnp.abs(gradients[-1] - gradients[0]) < (_POINTS - 1) * jnp.abs(due) / 2
        widen = unmoved & (wanted > 0) & (_WIDER * wanted < widest)
        return like(carry, (jnp.where(widen, _WIDER * wanted, wanted), jnp.any(widen), losses, gradients))

    first = _spacing(problem) * jnp.maximum(
        problem.coarsened(jnp.abs(theta)), jnp.minimum(ratio(jnp.abs(point.gradient), h), widest)
    )
    blank = jnp.zeros(_POINTS, point.loss.dtype), jnp.zeros((_POINTS, theta.size), theta.dtype)
    start = only(free, first), jnp.bool_(True), *blank
    spacing, _, losses, gradients = lax.while_loop(lambda carry: carry[1], attempt, start)
    # Two programs for one gradient can round differently, and each in the same way all along the line.
    samples = _samples(gradients).at[0].add(only(free, gradients[0] - point.gradient))
    samples, loss = jnp.nan_to_num(samples, posinf=0, neginf=0), _loss_bar(problem, losses)
    jumps = bar(samples)
    smooth = _POINTS * _SIGNIFICANT * h * (spacing + _spacing(problem) * curvature.drag)
    kinked = jnp.any((jumps > smooth) & (jumps * spacing > _KINK * loss))
    # Two large terms may round alike over the finest spacing. More than a doubtful roughness is the loss's own shape.
    wide = only(free, _inwards(problem, theta, _unpatterned(problem.eps**0.5 * theta)))
    coarse = _along(problem, problem.loss, theta, wide)
    loss = jnp.fmax(loss, jnp.minimum(_loss_bar(problem, coarse), doubtful(point.loss, problem.eps)))
    # So can two programs for the loss.
    loss = jnp.fmax(loss, 2 * jnp.abs(coarse[0] - point.loss))
    # The gradient's own last digits are noise too, even where the line finds none, as on the flat side of a hinge.
    last_digits = scrambled(samples.size, 6, theta.dtype).reshape(samples.shape) * problem.slope(point)
    return Noise(loss, jnp.where(kinked, 0, samples) + 2 * problem.eps * last_digits)


def _spacing(problem: Problem) -> float:
    return max(_SHARE * problem.eps**0.5, _FEWEST_FLOATS * problem.eps)


def _unpatterned(sizes: Array) -> Array:
    """A step of about these sizes, in a direction with no pattern."""
    pattern = scrambled(sizes.size, 4, sizes.dtype)
    return jnp.abs(sizes) * (pattern + jnp.sign(pattern)) / 2


def _inwards(problem: Problem, theta: Array, step: Array) -> Array:
    """The step, turned round where the line would leave the box."""
    return jnp.where(problem.clip(end := theta + _POINTS * step) == end, step, -step)


def _along(problem: Problem, fn: Callable, theta: Array, spacing: Array) -> Any:
    return lax.map(lambda k: fn(problem.clip(theta + k * spacing)), _PLACES.astype(theta.dtype))


def _samples(values: Array) -> Array:
    return jnp.dot(_DIFFERENCES.astype(values.dtype), values - values[0], precision="highest")


def _loss_bar(problem: Problem, losses: Array) -> Array:
    floor = ROUNDINGS * problem.eps * jnp.abs(losses[0]) + jnp.finfo(losses.dtype).tiny / problem.eps
    return jnp.fmax(bar(_samples(losses)), floor)
