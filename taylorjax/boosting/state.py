"""What the round loop reads and carries."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from taylorjax.boosting.layout import Columns, Totals
from taylorjax.boosting.objective import Objective

HELD_OUT = -1
# A round is damped when rows without positive curvature hold more than this share of the gradient.
FLAT_SHARE = 0.01


class Rows(NamedTuple):
    """The rows of a fit, then the held-out rows, then padding of zero weight."""

    objective: Objective
    weight: Any
    ids: Any  # the row's number in the whole data set, or HELD_OUT


class Settings(NamedTuple):
    """The numbers that stay the same through a chunk of rounds."""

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
    rows_per_weight: Any
    start_curvature: Any
    holds_out: Any
    resting: Any  # for each output: whether its trees are only proposed, not added


class Scores(NamedTuple):
    """Each row's score, and the expansion of its loss there."""

    F: Any
    loss: Any
    g: Any
    h: Any


class Progress(NamedTuple):
    round: Any
    totals: Totals
    reach: Any  # for each output: the typical step that the last search found
    blur: Any  # the distance over which damped rounds average g
    wary: Any  # the rounds left before Newton's step is trusted again


class Round(NamedTuple):
    """All that one round starts from."""

    rows: Rows
    bins: Any
    settings: Settings
    scores: Scores
    progress: Progress
    sample: Any  # each row's weight in this round: zero if it was not drawn, negative if it is held out
    salt: Any


def full_sample(rows: Rows) -> Any:
    return jnp.where(rows.ids == HELD_OUT, -1.0, rows.weight)


def is_flat(totals: Totals) -> Any:
    return totals.flat_slope > FLAT_SHARE * totals.slope


def needs_damping(progress: Progress, first_order: Any) -> Any:
    """For each output, whether its next tree cannot rely on h alone."""
    return is_flat(progress.totals) | (progress.wary > 0) | first_order
