"""The mathematics of one row, one node and one split, written once.

Each function is plain arithmetic: JAX runs it on arrays, and Numba compiles it for scalars.
Capital G, H and W are a node's sums of g, curvature and weight.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from taylorjax.boosting.tree.layout import Coding, Rules

# Lambda counts as at most this many times `l2` of a node's own rows, so that rows of huge curvature
# elsewhere (large Poisson counts) cannot freeze the node.
PENALTY_CAP = 30.0
# Categories are ordered as if each had this many times lambda more curvature: rare ones stay in the middle.
CATEGORY_SMOOTHING = 10.0


def to_float(count: Array) -> Array:
    """An int64 below 2**51 as a float."""
    return count.astype(jnp.float64)


def to_int(number: Array) -> Array:
    """The nearest int64 to a float below 2**51."""
    return jnp.rint(number).astype(jnp.int64)


def usable(h: Array) -> Array:
    """The curvature where it is positive and finite, and otherwise zero."""
    return jnp.where((h > 0) & (h < jnp.inf), h, 0.0)


def row_totals(loss: Array, g: Array, h: Array, weight: Array, sample: Array) -> tuple[Array, ...]:
    """One row's part of `layout.Totals`. A negative `sample` marks a row that is not trained on."""
    trained = sample >= 0
    slope = jnp.where(trained, weight * jnp.abs(g), 0.0)
    curvature = usable(h)
    weighted_loss = jnp.where(weight > 0, weight * loss, 0.0)
    return (
        jnp.where(trained, weight * g, 0.0),
        slope,
        jnp.where(trained, weight * curvature, 0.0),
        jnp.where(curvature > 0, 0.0, slope),
        jnp.where(trained, weighted_loss, 0.0),
        jnp.where(trained, 0.0, weighted_loss),
    )


def sampled(value: Array, sample: Array) -> Array:
    """A row's part of a leaf's sum. A training row left out of the sample still passes on a NaN."""
    return jnp.where(sample >= 0, sample * value, 0.0)


def encode(g: Array, h: Array, sample: Array, coding: Coding) -> tuple[Array, Array]:
    """A sampled row as two integers. Curvature and weight round to at least 1, so no row is lost."""
    curvature = jnp.maximum(to_int(sample * (coding.keep * usable(h) + coding.floor) * coding.h_scale), 1)
    weight = jnp.maximum(to_int(sample * coding.weight_scale), 1)
    return (
        jnp.where(sample > 0, to_int(sample * g * coding.g_scale), 0),
        jnp.where(sample > 0, (curvature << coding.weight_bits) + weight, 0),
    )


def decode(first: Array, second: Array, weight_bits: Array) -> tuple[Array, Array, Array]:
    """G, H and W from a sum of encoded rows."""
    return to_float(first), to_float(second >> weight_bits), to_float(second & ((1 << weight_bits) - 1))


def penalty(H: Array, W: Array, rules: Rules) -> Array:
    """XGBoost's lambda for a node: `l2` rows of typical curvature."""
    return rules.l2 * jnp.minimum(rules.row_curvature, PENALTY_CAP * H / jnp.maximum(W, 1.0))


def newton_value(G: Array, H: Array, lam: Array, lower: Array, upper: Array) -> Array:
    """The step -G / (H + lambda) that minimises the node's second-order expansion, within its bounds."""
    return jnp.minimum(jnp.maximum(-G / jnp.maximum(H + lam, 1.0), lower), upper)


def contrast(
    GL: Array, HL: Array, WL: Array, G: Array, H: Array, W: Array, lam: Array, min_leaf: Array
) -> Array:
    """The part of the gain that differs between a node's splits, or zero if a side is too light.

    Unlike a sum of squared sums, it loses no digits when the node's own step dwarfs the split.
    """
    left, both = HL + lam, H + 2 * lam
    cross = GL * both - G * left
    return jnp.where((min_leaf <= WL) & (min_leaf <= W - WL), cross * cross / (left * (both - left)), 0.0)


def gain(best_contrast: Array, G: Array, H: Array, lam: Array) -> Array:
    """XGBoost's gain, (GL²/(HL + λ) + GR²/(HR + λ) − G²/(H + λ)) / 2, rearranged."""
    return (best_contrast - G * G * lam / (H + lam)) / (2 * (H + 2 * lam))


def rounding_gain(G: Array, H: Array, W: Array, rules: Rules) -> Array:
    """The most gain that rounding alone could show, when each row's g and h are off by one unit."""
    return ((W * rules.rows_per_weight) ** 2 * (1 + (G / H) ** 2) + 1e-28 * G * G) / H


def respects(
    sign: Array, GL: Array, HL: Array, G: Array, H: Array, lam: Array, lower: Array, upper: Array
) -> Array:
    """Whether the values of the two sides are in the order that a monotone constraint asks for."""
    rise = newton_value(G - GL, H - HL, lam, lower, upper) - newton_value(GL, HL, lam, lower, upper)
    return (sign == 0) | (sign * rise > 0)


def category_rank(Gc: Array, Hc: Array, G: Array, H: Array, lam: Array) -> Array:
    """What categories are sorted by. The best set split is a cut in the order of their Newton steps."""
    return (Gc - Hc * (G / H)) / (Hc + CATEGORY_SMOOTHING * lam)


def scramble(number: Any, salt: int | Array) -> Any:
    """A 31-bit hash of two non-negative int64, so that every device draws the same random numbers."""
    bits = (number * 0x3779B1 + salt * 0x2C1B3C6D + 0x1B873593) & 0x7FFFFFFF
    bits = ((bits ^ (bits >> 15)) * 0x45D9F3B) & 0x7FFFFFFF
    bits = ((bits ^ (bits >> 13)) * 0x297A2D39) & 0x7FFFFFFF
    return bits ^ (bits >> 16)


def window_start(node: Array, level: int, rules: Rules) -> Array:
    """Where this node's window on the shuffled columns begins."""
    return scramble(node + (1 << level), rules.salt) % rules.shuffle.shape[0]


def in_window(column: Array, start: Array, rules: Rules) -> Array:
    """Whether column sampling lets a node split on this column."""
    offset = rules.shuffle[column] - start
    return jnp.where(offset < 0, offset + rules.shuffle.shape[0], offset) < rules.window
