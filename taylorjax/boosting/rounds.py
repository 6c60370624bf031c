"""The round loop: expand the loss, fit a tree to the expansion, check the tree against the real loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from taylorjax.boosting import formulas
from taylorjax.boosting.layout import Coding, Columns, Rules, Totals, Trees
from taylorjax.boosting.leaves import check_values, search_values, search_weight
from taylorjax.boosting.objective import Objective, RowObjective, slope
from taylorjax.boosting.options import most_rounds
from taylorjax.boosting.tree import Leaves, Plan, grow, newton_leaves

# A round is damped when rows without positive curvature hold more than this share of the gradient.
FLAT_SHARE = 0.01
# After Newton's step has overshot in much of a tree, so many rounds are damped before it is tried again.
WARY_ROUNDS = 10
# Damped rounds average g over this share of a typical step, so that rows at a kink do not steer the splits.
BLUR = 0.25
HELD_OUT = -1


class Rows(NamedTuple):
    """The rows of a fit, then the held-out rows, then padding of zero weight."""

    objective: Objective
    weight: Any
    ids: Any  # the row's number in the whole data set, or HELD_OUT


class Settings(NamedTuple):
    columns: Columns
    monotone: Any  # (outputs, columns)
    shuffles: Any  # permutations of the columns
    window: Any
    rate: Any
    l2: Any
    min_leaf: Any
    subsample: Any
    seed: Any
    first_order: Any
    total_weight: Any
    weight_scale: Any
    weight_bits: Any
    start_curvature: Any


class Scores(NamedTuple):
    F: Any
    loss: Any
    g: Any
    h: Any


class Progress(NamedTuple):
    round: Any
    totals: Totals
    reach: Any  # for each output, the typical step that the last search found
    blur: Any
    wary: Any


def evaluate(plan: Plan, rows: Rows, F: Any) -> tuple[Scores, Totals]:
    loss, g, h = rows.objective.evaluate(F)
    return Scores(F, loss, g, h), plan.totals(loss, g, h, rows.weight, full_sample(rows))


def full_sample(rows: Rows) -> Any:
    return jnp.where(rows.ids == HELD_OUT, -1.0, rows.weight)


def is_flat(totals: Totals) -> Any:
    return totals.flat_slope > FLAT_SHARE * totals.slope


def needs_damping(progress: Progress, settings: Settings) -> Any:
    """For each output, whether its next tree cannot rely on h alone."""
    return is_flat(progress.totals) | (progress.wary > 0) | settings.first_order


def chunk_capacity(depth: int, outputs: int) -> int:
    return max(1, min(64, most_rounds(depth, outputs, 16 << 20)))


def run_rounds(
    plan: Plan, rows: Rows, bins: Any, settings: Settings, scores: Scores, progress: Progress, count: Any
) -> tuple[Scores, Progress, tuple[Trees, Any]]:
    """Run `count` rounds, or fewer if one needs damping that `plan` lacks. Return their trees and losses."""
    first = progress.round

    def advance(carried: Any) -> Any:
        scores, progress, store, sample, records = carried
        salt = formulas.scramble(progress.round, settings.seed)
        # A loop of one pass or none leaves the array in place, where a conditional would copy it.
        sample = lax.fori_loop(
            0, jnp.int64(settings.subsample < 1), lambda *_: _draw(rows, settings, salt), sample
        )
        scores, after, store, trees = _round(
            plan, rows, bins, settings, scores, progress, store, sample, salt
        )
        record = trees, jnp.stack([after.totals.loss[0], after.totals.held_loss[0]])
        records = jax.tree.map(
            lambda a, b: lax.dynamic_update_index_in_dim(a, b, progress.round - first, 0), records, record
        )
        return scores, after, store, sample, records

    def unfinished(carried: Any) -> Any:
        progress = carried[1]
        return (progress.round < first + count) & (plan.damps | ~needs_damping(progress, settings).any())

    outputs = len(scores.F)
    shape = chunk_capacity(plan.depth, outputs), outputs, 1 << plan.depth
    trees = Trees(jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, 32), jnp.uint8), *jnp.zeros((3, *shape)))
    carried = (
        scores,
        progress,
        plan.kernels.new_store(bins, plan.depth),
        full_sample(rows),
        (trees, jnp.zeros((shape[0], 2))),
    )
    scores, progress, _, _, records = lax.while_loop(unfinished, advance, carried)
    return scores, progress, records


def _draw(rows: Rows, settings: Settings, salt: Any) -> Any:
    drawn = (
        formulas.scramble(rows.ids.astype(jnp.int64), salt).astype(jnp.int32) < settings.subsample * 2.0**31
    )
    return jnp.where(drawn | (rows.ids == HELD_OUT), full_sample(rows), 0.0)


class _Proposal(NamedTuple):
    trees: Trees
    leaves: Leaves
    leaf: Any
    reach: Any


def _round(
    plan: Plan,
    rows: Rows,
    bins: Any,
    settings: Settings,
    scores: Scores,
    progress: Progress,
    store: Any,
    sample: Any,
    salt: Any,
) -> tuple[Scores, Progress, Any, Trees]:
    """One tree for each output from the same expansion, and one check of them all."""
    outputs, nodes = len(scores.F), 1 << plan.depth

    def propose(store: Any, output: Any) -> tuple[Any, _Proposal]:
        return _propose(
            plan,
            rows,
            bins,
            settings,
            scores,
            progress,
            store,
            sample,
            formulas.scramble(output, salt),
            output,
        )

    if outputs == 1:
        store, proposal = propose(store, 0)
        proposal = jax.tree.map(lambda x: x[None], proposal)
    else:
        store, proposal = lax.scan(propose, store, jnp.arange(outputs))

    def attempt(value: Any) -> tuple[Any, Any]:
        F = plan.kernels.add_leaves(scores.F, value, proposal.leaf)
        loss, g, h = rows.objective.evaluate(F)
        steepness = progress.totals.slope
        size = jnp.stack([steepness, jnp.full(outputs, (steepness * jnp.abs(value).max(1)).sum())], axis=1)
        sums = plan.kernels.leaf_sums(proposal.leaf, g, loss, scores.loss, sample, nodes, size)
        return Scores(F, loss, g, h), plan.across_devices(sums)

    checked = check_values(
        attempt,
        proposal.leaves,
        proposal.trees.value,
        scores,
        settings.rate,
        noise=1e-15 * jnp.abs(progress.totals.loss[0]),
        by_leaf=isinstance(rows.objective, RowObjective) and not plan.constrained,
    )
    scores = checked.evaluation
    damped = needs_damping(progress, settings)
    progress = Progress(
        round=progress.round + 1,
        totals=plan.totals(scores.loss, scores.g, scores.h, rows.weight, sample),
        reach=proposal.reach,
        blur=jnp.where(damped, BLUR * proposal.reach, progress.blur),
        wary=jnp.where(checked.overshot & ~damped, WARY_ROUNDS, progress.wary - 1),
    )
    return scores, progress, store, proposal.trees._replace(value=checked.value)


def _propose(
    plan: Plan,
    rows: Rows,
    bins: Any,
    settings: Settings,
    scores: Scores,
    progress: Progress,
    store: Any,
    sample: Any,
    salt: Any,
    output: Any,
) -> tuple[Any, _Proposal]:
    g, h, reach = scores.g[output], scores.h[output], progress.reach[output]
    steepness, curvature = (
        progress.totals.slope[output],
        progress.totals.curvature[output] / settings.total_weight,
    )
    keep, floor = jnp.float64(1), jnp.float64(0)
    row_curvature = jnp.maximum(settings.start_curvature[output], curvature / 2)
    if plan.damps:
        damped = needs_damping(progress, settings)[output]
        if isinstance(rows.objective, RowObjective):
            blurred = _blurred(plan, rows, scores, sample, output, progress.blur[output])
            g, steepness = lax.cond(damped, blurred, lambda: (g, steepness))
        # Levenberg's damping: every row's curvature gains the mean. Gradient boosting keeps only the constant.
        keep = jnp.where(damped, jnp.where(settings.first_order | (curvature == 0), 0, 1 / curvature), keep)
        floor = jnp.where(damped, 1.0, floor)
        curvature = keep * curvature + floor
        row_curvature = jnp.where(damped, curvature, row_curvature)

    h_bits = jnp.minimum(49, 60 - settings.weight_bits)
    coding = Coding(
        g_scale=_scale(steepness, 49),
        h_scale=_scale(curvature * settings.total_weight, h_bits),
        weight_scale=settings.weight_scale,
        weight_bits=settings.weight_bits,
        keep=keep,
        floor=floor,
    )
    rules = Rules(
        weight_bits=settings.weight_bits,
        min_leaf=settings.min_leaf,
        l2=settings.l2 * settings.weight_scale,
        row_curvature=row_curvature * coding.h_scale / settings.weight_scale,
        monotone=settings.monotone[output],
        shuffle=settings.shuffles[salt % len(settings.shuffles)],
        window=settings.window,
        salt=salt,
    )
    store, tree, leaf = grow(plan, store, bins, settings.columns, rules, coding, g, h, sample)
    leaves = newton_leaves(tree, rules, coding)
    value = leaves.value
    if plan.damps:

        def gradient_at(value: Any) -> Any:
            g = slope(
                rows.objective,
                scores.F,
                output,
                plan.kernels.add_leaves(scores.F[output][None], value[None], leaf[None])[0],
            )
            sums = plan.kernels.leaf_sums(
                leaf[None], g[None], g, g, sample, len(value), jnp.full((1, 2), steepness)
            )
            return plan.across_devices(sums[0, :, 0])

        search = search_values if isinstance(rows.objective, RowObjective) else search_weight
        found, reach = search(gradient_at, leaves, reach, settings.rate, settings.l2, damped)
        value = jnp.where(damped, found, value)
    # The gain of a damped tree is in the units of its stand-in curvature; its real steps convert that.
    gain = tree.gain * (coding.h_scale / coding.g_scale) / coding.g_scale
    if plan.damps:
        gain *= jnp.nan_to_num((leaves.gradient * value).sum() / (leaves.gradient * leaves.value).sum()).clip(
            0
        )
    return store, _Proposal(
        Trees(tree.column, tree.moves, gain, settings.rate * value, leaves.rows), leaves, leaf, reach
    )


def _blurred(plan: Plan, rows: Rows, scores: Scores, sample: Any, output: Any, width: Any) -> Any:
    def blurred() -> tuple[Any, Any]:
        g = scores.g[output]
        mean = sum(slope(rows.objective, scores.F, output, scores.F[output] + s) for s in (-width, width)) / 2
        g = jnp.where(jnp.isfinite(mean), mean, g)
        return g, plan.totals(g, g[None], g[None], rows.weight, sample).slope[0]

    return blurred


def _scale(total: Any, bits: Any) -> Any:
    """The power of two that brings `total` between 2**bits and twice that, so that scaling is exact."""
    exponent = lax.bitcast_convert_type(jnp.maximum(total, 1e-280), jnp.int64) >> 52
    return lax.bitcast_convert_type((2 * 1023 + bits - exponent) << 52, jnp.float64)
