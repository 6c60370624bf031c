"""What the round loop reads and carries."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from taylorjax.boosting.train.group_objective import GroupObjective
from taylorjax.boosting.train.objective import CoupledObjective, RowObjective
from taylorjax.boosting.train.recipe import Recipe
from taylorjax.boosting.tree.layout import Totals

type Objective = RowObjective | GroupObjective | CoupledObjective
HELD_OUT = -1
# A round is damped when rows without positive curvature hold more than this share of the gradient.
FLAT_SHARE = 0.01


class Rows(NamedTuple):
    """The rows of a fit, then the held-out rows, then padding of zero weight."""

    objective: Objective
    weight: Array
    ids: Array  # what the row is sampled by, the same on any device; or HELD_OUT


class Fixed(NamedTuple):
    """What stays the same through a run."""

    rows: Rows
    bins: Any
    recipe: Recipe


class Scores(NamedTuple):
    """Each row's score, and the expansion of its loss there."""

    F: Array
    loss: Array
    g: Array
    h: Array


class Progress(NamedTuple):
    round: Array
    totals: Totals
    reach: Array  # for each output: the typical step that the last search found
    blur: Array  # the distance over which damped rounds average g
    wary: Array  # the rounds left before Newton's step is trusted again


class Round(NamedTuple):
    """All that one round starts from."""

    rows: Rows
    bins: Any
    recipe: Recipe
    scores: Scores
    progress: Progress
    sample: Array  # each row's weight in this round: zero if it was not drawn, negative if it is held out
    salt: Array


def full_sample(rows: Rows) -> Array:
    return jnp.where(rows.ids == HELD_OUT, -1.0, rows.weight)


def is_flat(totals: Totals) -> Array:
    return totals.flat_slope > FLAT_SHARE * totals.slope


def needs_damping(progress: Progress, first_order: Array) -> Array:
    """For each output, whether its next tree cannot rely on h alone."""
    return is_flat(progress.totals) | (progress.wary > 0) | first_order
