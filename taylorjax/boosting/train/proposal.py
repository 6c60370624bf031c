"""One output's tree for one round: Newton's where h can be trusted, and damped and searched where it cannot."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from taylorjax.boosting.train.objective import RowObjective
from taylorjax.boosting.train.state import Round, needs_damping
from taylorjax.boosting.tree import formulas
from taylorjax.boosting.tree.growth import Leaves, Plan, grow, newton_leaves
from taylorjax.boosting.tree.layout import Coding, Rules, Trees
from taylorjax.boosting.tree.leaves import Pace, search_values, search_weight


class Proposed(NamedTuple):
    tree: Trees
    leaves: Leaves
    leaf: Array  # of each row
    reach: Array


class _Expansion(NamedTuple):
    """What the tree is fitted to: g, and the curvature `keep * h + floor`."""

    g: Array
    steepness: Array  # the weighted sum of |g|
    keep: ArrayLike
    floor: ArrayLike
    mean_curvature: Array
    row_curvature: Array  # what one row of `l2` counts as


def propose(plan: Plan, now: Round, store: Array, output: int | Array) -> tuple[Array, Proposed]:
    """Return the histogram store for reuse, and the tree with its values not yet checked."""
    stepping, totals = now.recipe.stepping, now.progress.totals
    curvature = totals.curvature[output] / now.recipe.weighing.total
    row_curvature = jnp.maximum(stepping.start_curvature[output], curvature / 2)
    expansion = _Expansion(now.scores.g[output], totals.slope[output], 1.0, 0.0, curvature, row_curvature)
    damped = needs_damping(now.progress, stepping.first_order)[output]
    if plan.damps:
        expansion = lax.cond(damped, lambda: _damp(plan, now, expansion, output), lambda: expansion)

    coding, rules = _in_integers(now, expansion, output)
    fitted = expansion.g, now.scores.h[output], now.sample
    store, tree, leaf = grow(plan, store, now.bins, now.recipe.splitting.columns, rules, coding, fitted)
    leaves = newton_leaves(tree, rules, coding, now.recipe.weighing.scale)
    value, reach = leaves.value, now.progress.reach[output]
    gain = tree.gain * (coding.h_scale / coding.g_scale) / coding.g_scale
    if plan.damps:
        search = search_values if isinstance(now.rows.objective, RowObjective) else search_weight
        gradient_at = _leaf_gradients(plan, now, output, leaf, expansion.steepness)
        found, reach = search(
            gradient_at, leaves, Pace(reach, stepping.rate, stepping.l2, curvature > 0, damped)
        )
        value = jnp.where(damped, found, value)
        # A damped tree's gain is in the units of its stand-in curvature; its real steps convert that.
        gain *= jnp.nan_to_num((leaves.gradient @ value) / (leaves.gradient @ leaves.value)).clip(0)
    proposed = Trees._make([tree.column, tree.moves, gain, stepping.rate * value, leaves.rows])
    return store, Proposed(proposed, leaves, leaf, reach)


def _damp(plan: Plan, now: Round, newton: _Expansion, output: int | Array) -> _Expansion:
    """Levenberg's damping: every row's curvature gains the mean. Gradient boosting keeps only that constant."""
    g, steepness = newton.g, newton.steepness
    if isinstance(now.rows.objective, RowObjective):
        # At a kink, autodiff's g depends on how the loss is spelt. Its mean on both sides does not.
        F, width = now.scores.F, now.progress.blur[output]
        left, right = (now.rows.objective.slope(F, output, F[output] + shift) for shift in (-width, width))
        mean = (left + right) / 2
        g = jnp.where(jnp.isfinite(mean), mean, g)
        steepness = plan.totals(g, g[None], g[None], now.rows.weight, now.sample).slope[0]
    constant = now.recipe.stepping.first_order | (newton.mean_curvature == 0)
    mean = jnp.where(constant, 1.0, 2.0)
    return _Expansion(g, steepness, jnp.where(constant, 0.0, 1 / newton.mean_curvature), 1.0, mean, mean)


def _in_integers(now: Round, expansion: _Expansion, output: int | Array) -> tuple[Coding, Rules]:
    """Scales at which no sum of rows can overflow, and the rules of a split at those scales."""
    (stepping, splitting, sampling, weighing), salt = now.recipe, formulas.scramble(output, now.salt)
    h_bits = jnp.minimum(49, 60 - weighing.bits)
    coding = Coding(
        g_scale=_scale(expansion.steepness, 49),
        h_scale=_scale(expansion.mean_curvature * weighing.total, h_bits),
        weight_scale=jnp.where(weighing.by_count, 0, weighing.scale),
        weight_bits=weighing.bits,
        keep=jnp.float64(expansion.keep),
        floor=jnp.float64(expansion.floor),
    )
    return coding, Rules(
        weight_bits=weighing.bits,
        rows_per_weight=weighing.rows_per_unit,
        min_leaf=splitting.min_leaf,
        l2=stepping.l2 * weighing.scale,
        row_curvature=expansion.row_curvature * coding.h_scale / weighing.scale,
        monotone=splitting.monotone[output],
        feature=splitting.feature,
        sets=splitting.sets,
        shuffle=sampling.shuffles[salt % len(sampling.shuffles)],
        window=sampling.window,
        salt=salt,
    )


def _leaf_gradients(
    plan: Plan, now: Round, output: int | Array, leaf: Array, steepness: Array
) -> Callable[[Array], Array]:
    """A function that gives each leaf's sum of g after the leaves take trial values."""

    def gradient_at(value: Array) -> Array:
        moved = plan.kernels.add_leaves(now.scores.F[output][None], value[None], leaf[None])[0]
        g = now.rows.objective.slope(now.scores.F, output, moved)
        return plan.leaf_sums(leaf[None], g[None], (g, g), now.sample, jnp.full((1, 2), steepness))[0, :, 0]

    return gradient_at


def _scale(total: Array, bits: int | Array) -> Array:
    """The power of two that brings `total` between 2**bits and twice that, so that scaling is exact."""
    exponent = lax.bitcast_convert_type(jnp.maximum(total, 1e-280), jnp.int64) >> 52
    return lax.bitcast_convert_type((2 * 1023 + bits - exponent) << 52, jnp.float64)
