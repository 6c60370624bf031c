"""The round loop: expand the loss, fit a tree to the expansion, check the tree against the real loss."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from taylorjax.boosting import formulas
from taylorjax.boosting.layout import SET_BYTES, Totals, Trees
from taylorjax.boosting.leaves import check_values
from taylorjax.boosting.objective import RowObjective
from taylorjax.boosting.options import most_rounds
from taylorjax.boosting.proposal import Proposal, propose
from taylorjax.boosting.state import (
    HELD_OUT,
    Progress,
    Round,
    Rows,
    Scores,
    Settings,
    full_sample,
    needs_damping,
)
from taylorjax.boosting.tree import Plan

# After h has misjudged the curvature in much of a tree, so many rounds are damped before it is tried again.
WARY_ROUNDS = 10
# Damped rounds average g over this share of a typical step, so that rows at a kink do not steer the splits.
BLUR = 0.25


class Record(NamedTuple):
    """What rounds leave behind, indexed by round."""

    trees: Trees
    losses: Any  # the summed loss of the training rows, and of the held-out ones
    held_slope: Any  # for each output, how the held-out loss changes along its proposed tree


def evaluate(plan: Plan, rows: Rows, F: Any) -> tuple[Scores, Totals]:
    loss, g, h = rows.objective.evaluate(F)
    return Scores(F, loss, g, h), plan.totals(loss, g, h, rows.weight, full_sample(rows))


def chunk_capacity(depth: int, outputs: int) -> int:
    """The most rounds that one call can return."""
    return max(1, min(64, most_rounds(depth, outputs, 16 << 20)))


def run_rounds(
    plan: Plan, rows: Rows, bins: Any, settings: Settings, scores: Scores, progress: Progress, count: Any
) -> tuple[Scores, Progress, Record]:
    """Run `count` rounds, or fewer if one needs damping that `plan` lacks."""
    first = progress.round

    def advance(carried: Any) -> Any:
        scores, progress, store, sample, records = carried
        salt = formulas.scramble(progress.round, settings.seed)
        # A loop of one pass or none leaves the array in place, where a conditional would copy it.
        passes = jnp.int64(settings.subsample < 1)
        sample = lax.fori_loop(0, passes, lambda *_: _draw(rows, settings.subsample, salt), sample)
        scores, after, store, record = _round(
            plan, Round(rows, bins, settings, scores, progress, sample, salt), store
        )
        put = functools.partial(lax.dynamic_update_index_in_dim, index=progress.round - first, axis=0)
        return scores, after, store, sample, jax.tree.map(put, records, record)

    def unfinished(carried: Any) -> Any:
        progress = carried[1]
        return (progress.round < first + count) & (
            plan.damps | ~needs_damping(progress, settings.first_order).any()
        )

    shape = chunk_capacity(plan.depth, len(scores.F)), len(scores.F), 1 << plan.depth
    trees = Trees(
        jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, SET_BYTES), jnp.uint8), *[jnp.zeros(shape)] * 3
    )
    records = Record(trees, jnp.zeros((shape[0], 2)), jnp.zeros(shape[:2]))
    store = plan.kernels.new_store(bins, plan.depth)
    carried = lax.while_loop(unfinished, advance, (scores, progress, store, full_sample(rows), records))
    return carried[0], carried[1], carried[-1]


def _draw(rows: Rows, share: Any, salt: Any) -> Any:
    drawn = formulas.scramble(rows.ids.astype(jnp.int64), salt).astype(jnp.int32) < share * 2.0**31
    return jnp.where(drawn | (rows.ids == HELD_OUT), full_sample(rows), 0.0)


def _round(plan: Plan, now: Round, store: Any) -> tuple[Scores, Progress, Any, Record]:
    """One tree for each output from the same expansion, and one check of them all."""
    rows, progress, outputs = now.rows, now.progress, len(now.scores.F)
    if outputs == 1:
        store, proposal = propose(plan, now, store, 0)
        proposal = jax.tree.map(lambda x: x[None], proposal)
    else:
        store, proposal = lax.scan(functools.partial(propose, plan, now), store, jnp.arange(outputs))

    def attempt(value: Any) -> tuple[Scores, Any]:
        F = plan.kernels.add_leaves(now.scores.F, value, proposal.leaf)
        loss, g, h = rows.objective.evaluate(F)
        steepness = progress.totals.slope
        size = jnp.stack([steepness, jnp.full(outputs, steepness @ jnp.abs(value).max(1))], axis=1)
        sums = plan.kernels.leaf_sums(
            proposal.leaf, g, loss, now.scores.loss, now.sample, 1 << plan.depth, size
        )
        return Scores(F, loss, g, h), plan.across_devices(sums)

    damped = needs_damping(progress, now.settings.first_order)
    checked = check_values(
        attempt,
        proposal.leaves,
        jnp.where(now.settings.resting[:, None], 0.0, proposal.tree.value),
        now.scores,
        trusting=~damped,
        noise=1e-15 * jnp.abs(progress.totals.loss[0]),
        by_leaf=isinstance(rows.objective, RowObjective) and not plan.constrained,
    )
    scores, counts = checked.evaluation, ~checked.misjudged.any()  # a misjudged round is run again, damped
    progress = Progress(
        round=progress.round + counts,
        totals=plan.totals(scores.loss, scores.g, scores.h, rows.weight, now.sample),
        reach=proposal.reach,
        blur=jnp.where(damped, BLUR * proposal.reach, progress.blur),
        wary=jnp.where(checked.misjudged, WARY_ROUNDS, progress.wary - counts),
    )
    losses = jnp.stack([progress.totals.loss[0], progress.totals.held_loss[0]])
    held_slope = jnp.zeros(outputs)
    if outputs > 1:
        held_slope = lax.cond(
            now.settings.holds_out, lambda: _held_slope(plan, now, scores, proposal), lambda: held_slope
        )
    return scores, progress, store, Record(proposal.tree._replace(value=checked.value), losses, held_slope)


def _held_slope(plan: Plan, now: Round, scores: Scores, proposal: Proposal) -> Any:
    weight = jnp.where((now.rows.ids == HELD_OUT) & (now.rows.weight > 0), now.rows.weight, -1.0)
    size = jnp.stack([now.progress.totals.slope] * 2, axis=1)
    sums = plan.kernels.leaf_sums(
        proposal.leaf, scores.g, scores.loss, scores.loss, weight, 1 << plan.depth, size
    )
    return (plan.across_devices(sums)[..., 0] * proposal.tree.value).sum(1)
