"""The trees of one round: Newton's where h can be trusted, and damped and searched where it cannot."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from taylorjax.boosting.train.objective import FEW_OUTPUTS, RowObjective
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
    steepness: Array


class _Expansion(NamedTuple):
    """What the tree is fitted to: g, and the curvature `keep * h + floor`."""

    g: Array
    steepness: Array  # the weighted sum of |g|
    keep: ArrayLike
    floor: ArrayLike
    mean_curvature: Array
    row_curvature: Array  # what one row of `l2` counts as


def propose(plan: Plan, now: Round, store: Array) -> tuple[Array, Proposed]:
    """Return the histogram store for reuse, and each output's tree with its values not yet checked.

    A search evaluates every output, so many of them are searched together, and their cost is not its square.
    """
    objective, F, blurred = now.rows.objective, now.scores.F, None
    if plan.damps and len(F) > FEW_OUTPUTS and isinstance(objective, RowObjective):
        blurred = _blurred(
            lambda shift: objective.slopes(F + shift), now.progress.blur[:, None], now.scores.g
        )
    one = functools.partial(_propose_one, plan, now, blurred)
    if len(F) == 1:
        store, proposed = one(store, 0)
        proposed = jax.tree.map(lambda x: x[None], proposed)
    else:
        store, proposed = lax.scan(one, store, jnp.arange(len(F)))
    if blurred is not None:
        proposed = _searched_together(plan, now, proposed)
    tree = proposed.tree._replace(value=now.recipe.stepping.rate * proposed.tree.value)  # type: ignore[arg-type]
    return store, proposed._replace(tree=tree)


def _propose_one(
    plan: Plan, now: Round, blurred: Array | None, store: Array, output: int | Array
) -> tuple[Array, Proposed]:
    """Every output's g is given already `blurred` if they will be searched together."""
    stepping, totals = now.recipe.stepping, now.progress.totals
    curvature = totals.curvature[output] / now.recipe.weighing.total
    row_curvature = jnp.maximum(stepping.start_curvature[output], curvature / 2)
    expansion = _Expansion(now.scores.g[output], totals.slope[output], 1.0, 0.0, curvature, row_curvature)
    damped = needs_damping(now.progress, stepping.first_order)[output]
    if plan.damps:
        expansion = lax.cond(damped, lambda: _damp(plan, now, expansion, blurred, output), lambda: expansion)

    coding, rules = _in_integers(now, expansion, output)
    fitted = expansion.g, now.scores.h[output], now.sample
    store, tree, leaf = grow(plan, store, now.bins, now.recipe.splitting.columns, rules, coding, fitted)
    leaves = newton_leaves(tree, rules, coding, now.recipe.weighing.scale)
    gain = tree.gain * (coding.h_scale / coding.g_scale) / coding.g_scale
    newton = Trees._make([tree.column, tree.moves, gain, leaves.value, leaves.rows])
    proposed = Proposed(newton, leaves, leaf, now.progress.reach[output], expansion.steepness)
    if plan.damps and blurred is None:
        search = search_values if isinstance(now.rows.objective, RowObjective) else search_weight
        gradient_at = _leaf_gradients(plan, now, output, leaf, expansion.steepness)
        pace = Pace(proposed.reach, stepping.rate, stepping.l2, curvature > 0, damped)
        proposed = _with_steps(proposed, damped, *search(gradient_at, leaves, pace))
    return store, proposed


def _searched_together(plan: Plan, now: Round, proposed: Proposed) -> Proposed:
    objective, stepping, leaf = now.rows.objective, now.recipe.stepping, proposed.leaf
    assert isinstance(objective, RowObjective)

    def gradient_at(value: Array) -> Array:
        g, size = objective.slopes(plan.kernels.add_leaves(now.scores.F, value, leaf)), proposed.steepness
        return plan.leaf_sums(leaf, g, (g[0], g[0]), now.sample, jnp.stack([size, size], 1))[..., 0]

    damped, curved = needs_damping(now.progress, stepping.first_order), now.progress.totals.curvature > 0
    pace = Pace(proposed.reach[:, None], stepping.rate, stepping.l2, curved[:, None], damped[:, None])
    found, reach = search_values(gradient_at, proposed.leaves, pace)
    return jax.vmap(_with_steps)(proposed, damped, found, reach[:, 0])


def _with_steps(proposed: Proposed, damped: Array, found: Array, reach: Array) -> Proposed:
    tree, leaves = proposed.tree, proposed.leaves
    value = jnp.where(damped, found, leaves.value)
    # A damped tree's gain is in the units of its stand-in curvature; its real steps convert that.
    gain = tree.gain * jnp.nan_to_num((leaves.gradient @ value) / (leaves.gradient @ leaves.value)).clip(0)
    return proposed._replace(tree=tree._replace(gain=gain, value=value), reach=reach)  # type: ignore[arg-type]


def _blurred(slope: Callable[[Array], Array], width: Array, g: Array) -> Array:
    """At a kink, autodiff's g depends on how the loss is spelt. Its mean on both sides does not."""
    mean = (slope(-width) + slope(width)) / 2
    return jnp.where(jnp.isfinite(mean), mean, g)


def _damp(
    plan: Plan, now: Round, newton: _Expansion, blurred: Array | None, output: int | Array
) -> _Expansion:
    """Levenberg's damping: every row's curvature gains the mean. Gradient boosting keeps only that constant."""
    g, steepness = newton.g, newton.steepness
    if isinstance(now.rows.objective, RowObjective):
        F, slope, width = now.scores.F, now.rows.objective.slope, now.progress.blur[output]
        if blurred is None:
            g = _blurred(lambda shift: slope(F, output, F[output] + shift), width, g)
        else:
            g = blurred[output]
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
