"""One output's tree for one round: Newton's where h can be trusted, and damped and searched where it cannot."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from taylorjax.boosting import formulas
from taylorjax.boosting.layout import Coding, Rules, Trees
from taylorjax.boosting.leaves import search_values, search_weight
from taylorjax.boosting.objective import RowObjective, slope
from taylorjax.boosting.state import Round, needs_damping
from taylorjax.boosting.tree import Leaves, Plan, grow, newton_leaves


class Proposal(NamedTuple):
    tree: Trees
    leaves: Leaves
    leaf: Any  # of each row
    reach: Any


class _Expansion(NamedTuple):
    """What the tree is fitted to: g, and the curvature `keep * h + floor`."""

    g: Any
    steepness: Any  # the weighted sum of |g|
    keep: Any
    floor: Any
    mean_curvature: Any
    row_curvature: Any  # what one row of `l2` counts as


def propose(plan: Plan, now: Round, store: Any, output: Any) -> tuple[Any, Proposal]:
    """Return the histogram store for reuse, and the tree with its values not yet checked."""
    settings, totals = now.settings, now.progress.totals
    curvature = totals.curvature[output] / settings.total_weight
    row_curvature = jnp.maximum(settings.start_curvature[output], curvature / 2)
    expansion = _Expansion(now.scores.g[output], totals.slope[output], 1.0, 0.0, curvature, row_curvature)
    damped = needs_damping(now.progress, settings.first_order)[output]
    if plan.damps:
        expansion = lax.cond(damped, lambda: _damp(plan, now, expansion, output), lambda: expansion)

    coding, rules = _in_integers(now, expansion, output)
    h = now.scores.h[output]
    store, tree, leaf = grow(
        plan, store, now.bins, settings.columns, rules, coding, expansion.g, h, now.sample
    )
    leaves = newton_leaves(tree, rules, coding)
    value, reach = leaves.value, now.progress.reach[output]
    gain = tree.gain * (coding.h_scale / coding.g_scale) / coding.g_scale
    if plan.damps:
        search = search_values if isinstance(now.rows.objective, RowObjective) else search_weight
        gradient_at = _leaf_gradients(plan, now, output, leaf, expansion.steepness)
        found, reach = search(gradient_at, leaves, reach, settings.rate, settings.l2, damped)
        value = jnp.where(damped, found, value)
        # A damped tree's gain is in the units of its stand-in curvature; its real steps convert that.
        gain *= jnp.nan_to_num((leaves.gradient @ value) / (leaves.gradient @ leaves.value)).clip(0)
    proposed = Trees(tree.column, tree.moves, gain, settings.rate * value, leaves.rows)
    return store, Proposal(proposed, leaves, leaf, reach)


def _damp(plan: Plan, now: Round, newton: _Expansion, output: Any) -> _Expansion:
    """Levenberg's damping: every row's curvature gains the mean. Gradient boosting keeps only that constant."""
    g, steepness = newton.g, newton.steepness
    if isinstance(now.rows.objective, RowObjective):
        # At a kink, autodiff's g depends on how the loss is spelt. Its mean on both sides does not.
        F, width = now.scores.F, now.progress.blur[output]
        mean = sum(slope(now.rows.objective, F, output, F[output] + shift) for shift in (-width, width)) / 2
        g = jnp.where(jnp.isfinite(mean), mean, g)
        steepness = plan.totals(g, g[None], g[None], now.rows.weight, now.sample).slope[0]
    constant = now.settings.first_order | (newton.mean_curvature == 0)
    mean = jnp.where(constant, 1.0, 2.0)
    return _Expansion(g, steepness, jnp.where(constant, 0.0, 1 / newton.mean_curvature), 1.0, mean, mean)


def _in_integers(now: Round, expansion: _Expansion, output: Any) -> tuple[Coding, Rules]:
    """Scales at which no sum of rows can overflow, and the rules of a split at those scales."""
    settings, salt = now.settings, formulas.scramble(output, now.salt)
    h_bits = jnp.minimum(49, 60 - settings.weight_bits)
    coding = Coding(
        g_scale=_scale(expansion.steepness, 49),
        h_scale=_scale(expansion.mean_curvature * settings.total_weight, h_bits),
        weight_scale=settings.weight_scale,
        weight_bits=settings.weight_bits,
        keep=jnp.float64(expansion.keep),
        floor=jnp.float64(expansion.floor),
    )
    return coding, Rules(
        weight_bits=settings.weight_bits,
        rows_per_weight=settings.rows_per_weight,
        min_leaf=settings.min_leaf,
        l2=settings.l2 * settings.weight_scale,
        row_curvature=expansion.row_curvature * coding.h_scale / settings.weight_scale,
        monotone=settings.monotone[output],
        shuffle=settings.shuffles[salt % len(settings.shuffles)],
        window=settings.window,
        salt=salt,
    )


def _leaf_gradients(plan: Plan, now: Round, output: Any, leaf: Any, steepness: Any) -> Any:
    """A function that gives each leaf's sum of g after the leaves take trial values."""

    def gradient_at(value: Any) -> Any:
        moved = plan.kernels.add_leaves(now.scores.F[output][None], value[None], leaf[None])[0]
        g = slope(now.rows.objective, now.scores.F, output, moved)
        sums = plan.kernels.leaf_sums(
            leaf[None], g[None], g, g, now.sample, len(value), jnp.full((1, 2), steepness)
        )
        return plan.across_devices(sums[0, :, 0])

    return gradient_at


def _scale(total: Any, bits: Any) -> Any:
    """The power of two that brings `total` between 2**bits and twice that, so that scaling is exact."""
    exponent = lax.bitcast_convert_type(jnp.maximum(total, 1e-280), jnp.int64) >> 52
    return lax.bitcast_convert_type((2 * 1023 + bits - exponent) << 52, jnp.float64)
