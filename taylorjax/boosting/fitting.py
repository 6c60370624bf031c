"""A whole fit: survey the rows, find the start, and boost, judged by held-out rows where that is needed."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from taylorjax.boosting.data import kinship
from taylorjax.boosting.data.bins import stack
from taylorjax.boosting.data.folds import random_split
from taylorjax.boosting.judge.coupling import Coupling, read_coupling
from taylorjax.boosting.judge.refitting import fit_judged, fit_learnt, scorer
from taylorjax.boosting.judge.selection import Course, follow
from taylorjax.boosting.judge.splits import Masks, choose_splits
from taylorjax.boosting.judge.watch import History, Watch
from taylorjax.boosting.model.assembly import assemble
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.model.nodes import no_trees
from taylorjax.boosting.train.preparation import begin, evaluated
from taylorjax.boosting.train.start import find_start
from taylorjax.boosting.train.surface import Setup, Surface, place
from taylorjax.boosting.train.trainer import Trainer


class Wishes(NamedTuple):
    """The options that shape a fit, beyond those of its runs."""

    earlier: Forest | None
    guess: np.ndarray | None  # at the best constant
    shared: np.ndarray
    share: float | None  # of the rows to hold out
    masks: Masks
    watch: Watch


def fit(setup: Setup, wishes: Wishes) -> Forest:
    choosing, learnt = setup.options.rounds is None, False
    # A share of the rows has to be set aside before the start is found. Fixed rounds seldom need a survey at all.
    if surveyed := choosing or wishes.share is not None:
        setup, learnt = _survey(setup, wishes)
    data, can_sample = setup.data, not (setup.data.tallied or setup.criterion.loss.couples_all)
    setup = setup._replace(
        options=setup.options.with_defaults(data.counted, len(data.schema.features), can_sample)
    )
    setup, earlier, coupling, surface = _start(setup, wishes)
    arrangement = coupling.arrange(wishes.shared, choosing)
    constant = np.zeros(earlier.outputs) if wishes.earlier else earlier.start
    gradients = _checked_gradients(surface, constant, wanted=arrangement.judged)
    if arrangement.judged and not surveyed:
        setup, learnt = _survey(setup, wishes)

    divides = arrangement.judged or wishes.masks
    # A metric is owed every held-out row. Without one of its rows, a group would mean something else.
    tames = wishes.watch.metric is None and not setup.criterion.loss.by_group
    if (
        divides
        and (splits := choose_splits(setup, wishes.masks, gradients, arrangement.linked, tames)).judges
    ):
        del surface, gradients
        way = fit_learnt if learnt and arrangement.judged else fit_judged
        forest, history = way(setup, earlier, splits, arrangement, wishes.watch)
    else:  # also for a single row, from which nothing can be held out
        run = begin(setup, surface, constant)
        del surface
        rounds = 0 if arrangement.shares else setup.options.rounds or 0
        forest, history = _fit_plainly(setup, run, earlier, rounds, wishes.watch)
    before = {name: earlier.history.get(name, np.full(earlier.rounds, np.nan)) for name in history}
    history = {name: np.append(before[name][: earlier.rounds], curve) for name, curve in history.items()}
    return dataclasses.replace(forest, history=history, witnesses=kinship.witnesses(setup.data))


def _survey(setup: Setup, wishes: Wishes) -> tuple[Setup, bool]:
    """Find which rows belong together, and whether the earlier forest has learnt those that will be held out."""
    data, (features, targets) = setup.data, kinship.fingerprints(setup.data.parts[0])
    known = (
        wishes.earlier.witnesses
        if wishes.earlier and wishes.earlier.rounds and len(data.parts) == 1
        else None
    )
    learnt = known is not None and kinship.holds_learnt_rows(np.asarray(known), data, features)
    data = kinship.with_kinship(data, features, targets)
    if setup.options.rounds is None and not data.tallied:
        data = data._replace(weights_count=False)
    if wishes.share:
        data = data._replace(parts=random_split(data, wishes.share, setup.options.seed))
    return setup._replace(data=data), learnt


def _start(setup: Setup, wishes: Wishes) -> tuple[Setup, Forest, Coupling, Surface]:
    """The forest to add to, which may have no trees; and all the rows, at its scores if it was given."""
    data, outputs, link = setup.data, setup.criterion.outputs, setup.criterion.loss.link
    earlier, surface = jax.device_get(wishes.earlier), place(setup, data.parts, [])
    start = earlier.start @ earlier.mixing if earlier else find_start(surface, wishes.guess)
    coupling = Coupling(np.arange(outputs), np.eye(outputs))
    if outputs > 1 and setup.criterion.traced is not None:
        coupling = read_coupling(surface, start, wishes.shared)
    if earlier:
        earlier = dataclasses.replace(earlier, schema=data.schema, link=link)
        setup = setup._replace(mixing=earlier.mixing, done=earlier.rounds)
        return (
            setup,
            earlier,
            coupling,
            place(setup, data.parts, list(map(scorer(setup, earlier), data.parts))),
        )
    if not setup.shape.is_monotone:
        setup = setup._replace(mixing=coupling.mixing)
    start = np.linalg.solve(setup.mixing.T, start)
    blank = Forest(start, setup.mixing, stack([]), no_trees(), {}, data.schema, link)
    return setup, blank, coupling, surface if setup.mixed is None else place(setup, data.parts, [])


def _checked_gradients(surface: Surface, constant: np.ndarray, wanted: bool) -> list[np.ndarray] | None:
    scores, totals = evaluated(surface, constant)
    if not (totals.slope.any() or totals.curvature.any()):
        (of_rows,) = surface.cluster.gather(surface.of_part(scores.loss))
        if np.ptp(of_rows) > 0:
            raise ValueError("the loss has no gradient on any row, as when it counts errors; smooth it")
        widths = [column.shape[-1] for column in jax.tree.leaves(surface.parts[0].y) if column.ndim > 1]
        if len(constant) == 1 and widths:
            raise ValueError(
                f"the loss ignores F, which is one number. For a vector, pass outputs={widths[0]}"
            )
    return [surface.of_part(scores.g, index) for index in range(len(surface.parts))] if wanted else None


def _fit_plainly(
    setup: Setup, run: Trainer, earlier: Forest, rounds: int, watch: Watch
) -> tuple[Forest, History]:
    watched = setup.data.parts[-1:]
    course = Course(
        setup, [run], watch, watch.gauges(setup, watched, (scorer(setup, earlier)(p) for p in watched))
    )
    rounds, nothing = follow(run, rounds, course).rounds, np.zeros(earlier.outputs)
    draft = run.draft(rounds)._replace(constant=nothing)  # the run's constant is the forest's start
    return assemble(earlier, [draft], rounds, nothing), course.history()
