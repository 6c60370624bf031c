"""The round loop: expand the loss, fit a tree to the expansion, check the tree against the real loss."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.boosting.options import most_rounds
from taylorjax.boosting.train.objective import FEW_OUTPUTS, RowObjective
from taylorjax.boosting.train.proposal import propose
from taylorjax.boosting.train.state import (
    HELD_OUT,
    Fixed,
    Progress,
    Round,
    Rows,
    Scores,
    full_sample,
    needs_damping,
)
from taylorjax.boosting.tree import formulas
from taylorjax.boosting.tree.growth import Plan
from taylorjax.boosting.tree.layout import SET_BYTES, Totals, Trees
from taylorjax.boosting.tree.leaves import check_values

# After h has misjudged the curvature in much of a tree, so many rounds are damped before it is tried again.
WARY_ROUNDS = 10
# Damped rounds average g over this share of a typical step, so that rows at a kink do not steer the splits.
BLUR = 0.25


class Record(NamedTuple):
    """What rounds leave behind, indexed by round."""

    trees: Trees
    losses: Array  # the summed loss of the training rows, and of the held-out ones


def evaluate(plan: Plan, rows: Rows, F: Array) -> tuple[Scores, Totals]:
    loss, g, h = rows.objective.evaluate(F)
    return Scores(F, loss, g, h), plan.totals(loss, g, h, rows.weight, full_sample(rows))


def chunk_capacity(depth: int, outputs: int) -> int:
    """The most rounds that one call can return."""
    return max(1, min(64, most_rounds(depth, outputs, 16 << 20)))


def run_rounds(
    plan: Plan, fixed: Fixed, scores: Scores, progress: Progress, count: Array
) -> tuple[Scores, Progress, Record]:
    """Run `count` rounds, or fewer if one needs damping that `plan` lacks."""
    (rows, bins, recipe), first = fixed, progress.round

    def advance(carried: tuple) -> tuple:
        scores, progress, store, sample, records = carried
        salt = formulas.scramble(progress.round, recipe.sampling.seed)
        # A loop of one pass or none leaves the array in place, where a conditional would copy it.
        passes = jnp.int64(recipe.sampling.subsample < 1)
        sample = lax.fori_loop(0, passes, lambda *_: _draw(rows, recipe.sampling.subsample, salt), sample)
        scores, after, store, record = _round(
            plan, Round(rows, bins, recipe, scores, progress, sample, salt), store
        )
        put = functools.partial(lax.dynamic_update_index_in_dim, index=progress.round - first, axis=0)
        return scores, after, store, sample, jax.tree.map(put, records, record)

    def unfinished(carried: tuple) -> Array:
        progress = carried[1]
        return (progress.round < first + count) & (
            plan.damps | ~needs_damping(progress, recipe.stepping.first_order).any()
        )

    shape = chunk_capacity(plan.depth, len(scores.F)), len(scores.F), 1 << plan.depth
    splits = jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, SET_BYTES), jnp.uint8)
    trees = Trees._make([*splits, *[jnp.zeros(shape)] * 3])
    records = Record(trees, jnp.zeros((shape[0], 2)))
    assert plan.grower is not None
    store = plan.grower.new_store(bins, plan.depth)
    carried = lax.while_loop(unfinished, advance, (scores, progress, store, full_sample(rows), records))
    return carried[0], carried[1], carried[-1]


def _draw(rows: Rows, share: Array, salt: Array) -> Array:
    drawn = formulas.scramble(rows.ids.astype(jnp.int64), salt).astype(jnp.int32) < share * 2.0**31
    return jnp.where(drawn | (rows.ids == HELD_OUT), full_sample(rows), 0.0)


def _round(plan: Plan, now: Round, store: Array) -> tuple[Scores, Progress, Array, Record]:
    """One tree for each output from the same expansion, and one check of them all."""
    rows, progress, outputs = now.rows, now.progress, len(now.scores.F)
    store, proposal = propose(plan, now, store)

    def attempt(value: Array) -> tuple[Scores, Array]:
        F = plan.kernels.add_leaves(now.scores.F, value, proposal.leaf)
        loss, g, h = rows.objective.evaluate(F)
        steepness = progress.totals.slope
        size = jnp.stack([steepness, jnp.full(outputs, steepness @ jnp.abs(value).max(1))], axis=1)
        sums = plan.leaf_sums(proposal.leaf, g, (loss, now.scores.loss), now.sample, size)
        return Scores(F, loss, g, h), sums

    damped = needs_damping(progress, now.recipe.stepping.first_order)
    checked = check_values(
        attempt,
        proposal.leaves,
        jnp.asarray(proposal.tree.value),
        now.scores,
        trusting=~damped,
        noise=1e-15 * jnp.abs(progress.totals.loss[0]),
        coupled=not isinstance(rows.objective, RowObjective),
        monotone=plan.constrained,
        many=outputs > FEW_OUTPUTS,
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
    tree = proposal.tree._replace(value=checked.value)  # type: ignore[arg-type]
    return scores, progress, store, Record(tree, losses)
