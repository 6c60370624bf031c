"""Checking a tree's leaf values against the real loss, and finding them where curvature cannot."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from taylorjax.boosting.tree.growth import Leaves

MAX_SEARCH_STEPS = 60
# The search ends when the leaves that it has pinned down hold this share of the rows.
RESOLVED_SHARE = 0.97
# A step this small, beside the typical one, is as good as none.
NEGLIGIBLE_STEP = 1e-4
# A tree is thrown away if leaves whose h was wrong promised more than this share of its gain.
MISJUDGED_SHARE = 0.25
# h is wrong if the real curvature along the step differs from it by this factor.
_WRONG = 3
# Shortening one leaf is far cheaper than growing a round again, so it is done from this factor on.
_STEEP = 1.5
# A gain of so many times the loss's rounding gives the real curvature to three digits.
_ABOVE_NOISE = 1e3
# Each retry shortens a step twice as much as the last, so these many reach any length.
RETRIES = 14
# A step this many times the last typical one, or this small a part of it, is beyond any scale of the problem.
_BEYOND_SCALE = 1e30
# A slope that has all but vanished, yet has not turned this many times as far away, never will.
_FURTHER = 16


class Checked(NamedTuple):
    value: Array  # (outputs, nodes)
    evaluation: Any  # the loss, g and h after these values
    misjudged: Array  # for each output: whether h misjudged the curvature in much of the tree
    tries: Array
    done: Array


def check_values(
    attempt: Callable[[Array], tuple[Any, Array]],
    leaves: Leaves,
    value: Array,
    evaluation: Any,
    trusting: Array,
    noise: Array,
    coupled: bool,
    monotone: bool,
    many: bool,
) -> Checked:
    """Shorten `value` until the real loss does not rise: first the leaves at fault, then the whole tree.

    `attempt(value)` returns the evaluation there, and each leaf's sums of g and of the change in loss. A good
    step is accepted at the first attempt, whose evaluation the next round needs anyway. If h misled an output
    that was `trusting` it, no step is taken. If the loss has `coupled` rows, or the tree must stay `monotone`, it is
    shortened only as a whole. Otherwise, among `many` outputs, a misled leaf takes the step of its real curvature.
    """
    single, by_leaf = len(value) == 1 and not coupled, not (coupled or monotone)
    rescales = many and by_leaf  # growing the round again would cost every output a search
    steepness, promised = jnp.abs(leaves.gradient), jnp.abs(leaves.gradient * value)
    telling = promised > _ABOVE_NOISE * noise
    # Other outputs' trees move a leaf's rows too, so then a small rise is not this leaf's fault.
    slack = 0.0 if single else 0.01 * promised.sum()

    def retry(state: Checked) -> Checked:
        evaluation, sums = attempt(state.value)
        slope, change = sums[..., 0] * jnp.sign(state.value), sums[..., 1]
        broken = ~jnp.isfinite(slope + change)

        # The real curvature along the step, over the expansion's. Other outputs and coupled rows blur that ratio.
        ratio = (slope + steepness) / (leaves.curvature * jnp.abs(state.value))
        wrong = (ratio > _WRONG) | (ratio < 1 / _WRONG) if single else (ratio > _WRONG) & (slope > 0)
        share = _share((broken | wrong) & telling, promised)
        judged = trusting & (state.tries == 0)
        misjudged = judged & (share > MISJUDGED_SHARE) & (not rescales)
        steep = judged[:, None] & (ratio > _STEEP) & telling & rescales

        at_fault = by_leaf & (state.value != 0) & (broken | ((change > slack) & (single | (slope > 0))))
        accepted = ~(at_fault | steep).any() & ~broken.any() & (change[0].sum() <= 0) & ~misjudged.any()
        done = accepted | (state.tries > RETRIES) | state.misjudged.any()
        left = jnp.abs(leaves.gradient * state.value)
        worth_it = jnp.where(at_fault.any(), (broken | (slope > 0)) & (left > noise), left.sum() > noise)
        factor = jnp.where(at_fault | ~at_fault.any(), worth_it * 0.5 / (1 << state.tries), 1.0)
        factor = jnp.where(steep.any(), jnp.where(steep, 1 / ratio, 1.0), factor)
        factor = jnp.where(misjudged.any() | (state.tries >= RETRIES), 0, factor)
        value = jnp.where(done, state.value, jnp.where(factor > 0, state.value * factor, 0))
        return Checked(value, evaluation, state.misjudged | misjudged, state.tries + 1, done)

    first = Checked(value, evaluation, jnp.zeros(len(value), bool), jnp.int64(0), jnp.bool_(False))
    return lax.while_loop(lambda state: ~state.done, retry, first)


class _Bracket(NamedTuple):
    low: Array
    high: Array
    low_slope: Array
    high_slope: Array
    trial: Array
    stride: Array
    steps: Array
    done: Array


class Pace(NamedTuple):
    """What a search needs to know besides the leaves."""

    reach: Array  # the typical step that the last one found
    rate: Array
    l2: float | Array
    curved: Array  # whether the loss has curvature anywhere, without which no slope can fade
    wanted: Array


def search_values(gradient_at: Callable[[Array], Array], leaves: Leaves, pace: Pace) -> tuple[Array, Array]:
    """Each leaf's best step on the real loss, from slopes alone, and the typical size of those steps.

    All leaves are bracketed at once. `gradient_at(value)` gives each leaf's sum of g. A leaf goes far only to a
    minimum that is really there. Several trees may lie along a leading axis, with a last axis of 1 in `pace`.
    """
    reach, rate, l2, curved, wanted = pace
    direction, steepness = -jnp.sign(leaves.gradient), jnp.abs(leaves.gradient)
    # Stopping where this much slope remains shrinks a quadratic's step by rows / (rows + l2), as lambda does.
    remaining = steepness * jnp.maximum(l2 / jnp.maximum(leaves.rows + l2, 1e-300), 1e-9)
    # A step that is then cut to a tenth needs little precision; a full step needs a lot.
    tolerance = jnp.maximum(0.6 * (1 - rate) ** 8, 1e-7)
    idle = (direction == 0) | (leaves.value == 0) | ~wanted
    expected = _typical(jnp.abs(leaves.value), leaves.rows, 1.0)

    def narrow(old: _Bracket) -> _Bracket:
        slope = direction * gradient_at(direction * old.trial) + remaining
        descends = slope < 0
        low = jnp.where(descends, jnp.maximum(old.trial, old.low), old.low)
        high = jnp.where(descends, old.high, old.trial)
        # A long leap could pass the edge of the loss's domain, so leaps wait until short strides have failed.
        outwards = jnp.where(old.steps < 20, jnp.minimum(old.stride, 4), old.stride)
        trial = jnp.where(low == 0, high / old.stride, jnp.sqrt(low) * jnp.sqrt(high))
        trial = jnp.where(jnp.isinf(high), jnp.minimum(low * outwards, 1e300), trial)
        over = idle | (low > _BEYOND_SCALE * reach)
        tiny = (high < NEGLIGIBLE_STEP * _typical(low, leaves.rows, 0.0)) | (high < reach / _BEYOND_SCALE)
        resolved = over | tiny | (high <= low * (1 + tolerance))
        enough = _share(resolved, leaves.rows) >= jnp.maximum(RESOLVED_SHARE, rate - 1e-12)
        return _Bracket(
            low,
            high,
            jnp.where(descends, slope, old.low_slope),
            jnp.where(descends, old.high_slope, slope),
            jnp.where(over, 0, trial),
            jnp.minimum(old.stride**2, _BEYOND_SCALE),
            old.steps + 1,
            (enough.all() & (over | jnp.isfinite(high)).all()) | (old.steps >= MAX_SEARCH_STEPS),
        )

    zero, stride = jnp.zeros_like(steepness), jnp.float64(1.5)
    guess = jnp.where(idle, 0, reach * jnp.abs(leaves.value) / expected)
    first = _Bracket(
        zero, zero + jnp.inf, remaining - steepness, zero, guess, stride, jnp.int64(0), ~wanted.any()
    )
    end = lax.while_loop(lambda state: ~state.done, narrow, first)

    crossing = end.low + (end.high - end.low) * end.low_slope / (end.low_slope - end.high_slope)
    step = jnp.where(jnp.isfinite(crossing) & (end.high * rate <= end.low), crossing, end.low)
    # Where the loss only levels off, as in a leaf with no positive, the step is Newton's: the slope falls by e.
    endless = end.low > _BEYOND_SCALE * reach
    step = jnp.where(endless, 0, step)
    unsure = curved & (step > 0) & (end.high_slope <= remaining)
    fades = lax.cond(
        unsure.any(),
        lambda: unsure & (direction * gradient_at(_FURTHER * direction * step) <= 0),
        lambda: unsure,
    )
    step = jnp.where(fades, step / jnp.maximum(jnp.log(steepness / remaining), 1), step)
    typical = _typical(step, leaves.rows, reach)
    # Where it falls without limit, nothing speaks for more than the last round's typical step.
    step = jnp.where(endless, jnp.minimum(typical, reach), step)
    # Any positive multiple of the tree's bounds keeps it monotone.
    value = jnp.clip(direction * step, leaves.lower * typical / expected, leaves.upper * typical / expected)
    return jnp.where(leaves.rows > 0, value, 0), typical


def search_weight(gradient_at: Callable[[Array], Array], leaves: Leaves, pace: Pace) -> tuple[Array, Array]:
    """Like `search_values`, but for the note's single tree weight a_m. Leaves that interact need this."""
    shape = leaves.value / _typical(jnp.abs(leaves.value), leaves.rows, 1.0)
    one = jnp.ones(1)
    whole = Leaves(one * (leaves.gradient @ shape), one, one, one, -jnp.inf * one, jnp.inf * one)
    a, reach = search_values(lambda a: one * (gradient_at(a * shape) @ shape), whole, pace._replace(l2=0))
    return a * shape, reach


def _share(chosen: Array, weight: Array) -> Array:
    return jnp.where(chosen, weight, 0).sum(-1) / weight.sum(-1)


def _typical(size: Array, rows: Array, default: ArrayLike) -> Array:
    """The geometric mean of the positive sizes, by rows. One wild leaf hardly moves it."""
    weight = jnp.where(size > 0, rows, 0)
    total = functools.partial(jnp.sum, axis=-1, keepdims=size.ndim > 1)
    mean_log = total(weight * jnp.log(jnp.where(size > 0, size, 1))) / total(weight)
    return jnp.where(total(weight) > 0, jnp.exp(mean_log), default)
