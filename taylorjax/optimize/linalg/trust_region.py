"""Minimise a quadratic within a ball, and within a box; and adapt the ball to how well that worked."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from taylorjax.optimize.control import choose, like
from taylorjax.optimize.linalg import dense
from taylorjax.optimize.linalg.dense import diagonal, dot, identity, norm, ratio
from taylorjax.optimize.problem import Point, Problem

# A trial is taken if the loss falls by this share of what the expansion promised.
ACCEPTABLE = 0.01
# After this many refusals in a row the ball has shrunk by a hundred orders of magnitude.
MAX_REFUSALS = 40
# The search for the damping bisects its logarithm, so this many factorisations exhaust any range.
_MAX_FACTORISATIONS = 40
# A step fits the ball within these multiples of the radius, which is itself only a guess.
_SHORTEST, LONGEST = 0.75, 1.5
# Once the least curvature cancels this share of the damping, less damping would hardly lengthen the step.
_HARD_CASE = 0.7
# Damping that costs less than this share of the decrease leaves Newton's step, to all purposes.
_BARELY = 1e-3
# The search goes this far above a damping that failed, and never further down in one try than the second factor.
_CLEAR_OF_FAILURE, _LARGEST_DROP = 1.5, 1e-3
# It gives up on a bracket that is this narrow, since the radius is less exact than that.
_NARROW = 0.01
# The usual rule (Nocedal and Wright, 2006): the ball grows after a step that kept the first share of its promise, and
# shrinks after one that kept less than the second.
_VERY_GOOD, _POOR = 0.75, 0.2
# By these factors, the last after a refusal. They are not powers of one another, so that the radius cannot cycle.
_GROWTH, _CAUTION, _RETREAT = 2.5, 0.5, 0.3
# A ball that the steps leave far behind stays within this multiple of them, so that it can still stop a wild one.
_MOST_SLACK = 1e3


class BallStep(NamedTuple):
    step: Array
    damping: Array
    interior: Array  # the ball did not get in the way: this is the Newton step, or as good as


class _Search(NamedTuple):
    best: BallStep
    damping: Array
    low: Array
    high: Array
    weakest: Array
    tries: Array
    done: Array


def ball_step(h: Array, g: Array, radius: Array, newton_radius: Array, guess: Array) -> BallStep:
    """The step −(h + damping·I)⁻¹g whose length is about `radius` (Moré and Sorensen, 1983).

    The undamped step is taken if it is no longer than `newton_radius`. `guess` is the last damping used.
    """
    size, eps = g.size, jnp.finfo(g.dtype).eps
    bound = jnp.max(jnp.sum(jnp.abs(h), axis=1))  # no eigenvalue is larger
    negligible = 2 * dense.ROUNDINGS * size * eps * bound

    def attempt(search: _Search) -> _Search:
        damping, first = search.damping, search.tries == 0
        factor = dense.cholesky(h + jnp.where(identity(size), damping, 0))
        step = -factor.solve(g)
        length = norm(step)
        solved = factor.definite & jnp.isfinite(length)
        short = solved & (length < radius)

        # Inverse iteration finds the least curvature, which the gradient may say nothing about.
        weakest = factor.solve(search.weakest)
        weakest = jnp.where(short, weakest / norm(weakest), search.weakest)
        curvature = dot(weakest, dot(h, weakest))
        concave = curvature < -negligible
        hard_case = short & concave & (curvature <= -_HARD_CASE * damping)

        barely_damped = (damping * length**2 <= -_BARELY * dot(g, step)) | (damping <= 2 * negligible)
        interior = solved & jnp.where(first, length <= newton_radius, short & barely_damped & ~concave)
        fits = solved & (length >= _SHORTEST * radius) & (length <= LONGEST * radius)
        sideways = jnp.where(dot(weakest, g) > 0, -weakest, weakest)
        widened = step + dense.to_boundary(step, sideways, radius) * sideways
        cut = step * jnp.where(interior | short, 1, radius / length)
        found = BallStep(jnp.where(hard_case & ~fits, widened, cut), damping, interior)

        low = jnp.maximum(jnp.where(short, search.low, damping), jnp.maximum(search.low, -curvature))
        high = jnp.where(short, damping, search.high)
        # Newton's method on 1/length, which is nearly linear in the damping.
        secular = damping + length**2 / factor.energy(step) * (length / radius - 1)
        hint = jnp.where(solved, secular, jnp.where(first, jnp.maximum(guess, _CLEAR_OF_FAILURE * low), 0))
        between = jnp.maximum(jnp.sqrt(low) * jnp.sqrt(high), _LARGEST_DROP * high)
        following = jnp.where((hint > low) & (hint < high), hint, between)
        done = interior | fits | hard_case | (short & (high - low <= _NARROW * high))
        best = choose(solved, found, search.best)
        return like(search, _Search(best, following, low, high, weakest, search.tries + 1, done))

    zero, steepness = jnp.zeros((), g.dtype), ratio(norm(g), radius)
    downhill = BallStep(-ratio(g, steepness), steepness, jnp.bool_(False))
    low = jnp.maximum(jnp.maximum(-jnp.min(diagonal(h)), steepness - bound), 0)
    high, seed = steepness + 2 * bound, dense.scrambled(size, 0, g.dtype)
    start = _Search(downhill, zero, low, high, seed / norm(seed), jnp.int32(0), jnp.bool_(False))
    return lax.while_loop(lambda s: ~s.done & (s.tries < _MAX_FACTORISATIONS), attempt, start).best


def box_step(
    problem: Problem, point: Point, product: Callable, solve: Callable[..., BallStep], max_faces: int
) -> tuple[Array, BallStep]:
    """The next theta, and the unclipped step on the first face of the box.

    `solve(g, free)` steps among the free parameters. Those that reach a bound stay there, and the rest are
    solved for again.
    """
    theta, g, free = point.theta, problem.slope(point), problem.free(point)
    if problem.lower is None or free is None:
        first = solve(g, None)
        return theta + first.step, first

    def cross_face(carry: tuple) -> tuple:
        at, slope, free, first, faces, _ = carry
        found = solve(jnp.where(free, slope, 0), free)
        step = jnp.where(free, found.step, 0)
        wall = jnp.where(step < 0, problem.lower, problem.upper)  # type: ignore[arg-type]
        room = jnp.where(step == 0, jnp.inf, (wall - at) / step)

        def go(fraction: Array) -> tuple[Array, Array, Array, Array]:
            to = problem.clip(jnp.where(room <= fraction, wall, at + fraction * step))
            change = product(to - at)
            return dot(slope + change / 2, to - at), to, slope + change, free & (room > fraction)

        # Stopping at the first wall is sure to go down; sliding along the walls usually gets further.
        stopped, slid = go(jnp.minimum(jnp.min(room), 1)), go(jnp.ones((), at.dtype))
        _, *moved = choose(slid[0] < stopped[0], slid, stopped)
        return *moved, choose(faces == 0, found, first), faces + 1, jnp.min(room) < 1

    zero = jnp.zeros((), g.dtype)
    start = theta, g, free, BallStep(jnp.zeros_like(g), zero, jnp.bool_(False)), np.int32(0), np.True_
    to, _, _, first, _, _ = lax.while_loop(lambda c: c[5] & (c[4] < max_faces), cross_face, start)
    return to, first


class Ball(NamedTuple):
    """The trust region, as a multiple of the last step tried, so that it survives a change of metric."""

    step: Array
    reach: Array  # 0 before the first step
    promised: Array  # the decrease that the expansion predicts for `step`
    refusals: Array

    @staticmethod
    def unknown(theta: Array) -> "Ball":
        zero = jnp.zeros((), theta.dtype)
        return Ball(jnp.zeros_like(theta), zero, zero, jnp.int32(0))

    def radius(self, scale: Array, otherwise: Array) -> Array:
        radius = self.reach * norm(scale * self.step)
        return jnp.where(radius > 0, radius, otherwise)

    def tried(self, step: Array, scale: Array, radius: Array, promised: Array) -> "Ball":
        slack = jnp.clip(ratio(radius, norm(scale * step), 1), 1, _MOST_SLACK)
        return like(self, Ball(step, slack, promised, self.refusals))

    def agreement(self, problem: Problem, trial: Point, fall: Array) -> Array:
        """The fall in the loss over the promised one; NaN if the trial is not finite."""
        return jnp.where(problem.usable(trial), ratio(fall, self.promised, jnp.nan), jnp.nan)

    def reviewed(self, agreement: Array, fresh: Array) -> tuple[Array, "Ball"]:
        """Whether to take the trial, and the ball for the next one."""
        accepted = agreement > ACCEPTABLE
        grown = jnp.maximum(self.reach, jnp.where(agreement > _VERY_GOOD, _GROWTH, 1))
        # Repeated refusals mean that the scale is badly off, so shrink faster and faster.
        shrunk = _RETREAT / jnp.maximum(self.refusals, 1).astype(self.reach.dtype) ** 2
        reach = jnp.where(
            fresh, 0, jnp.where(agreement > _POOR, grown, jnp.where(accepted, _CAUTION, shrunk))
        )
        refusals = jnp.where(accepted | fresh, 0, self.refusals + 1)
        return accepted, like(self, self._replace(reach=reach, refusals=refusals))


def restraint(weight: Array, most: ArrayLike) -> Array:
    """By what to raise each parameter's stiffness, so that all move in proportion to their own sizes.

    `weight` is stiffness times size. By stiffness alone, a rate on which the loss hardly depends just now is flung
    to where it never matters again.
    """
    return jnp.clip(ratio(jnp.max(weight), weight, 1), 1, most)
