"""Fitting outputs in turn, each for as long as held-out rows support.

An output sees the others at scores that came from other rows, so a scale is never fitted to residuals that its own
rows have shrunk. Its trees are kept only if they beat what there was before, so a model is no worse than the one that
it contains. A loss of one output, or of outputs that are fitted together, takes a single turn.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from taylorjax.boosting.data.dataset import Part
from taylorjax.boosting.data.folds import Split
from taylorjax.boosting.judge.coupling import Arrangement
from taylorjax.boosting.judge.level import Jury, Verdict
from taylorjax.boosting.judge.selection import Course, best_rounds, follow
from taylorjax.boosting.judge.splits import Splits
from taylorjax.boosting.judge.watch import History, Watch
from taylorjax.boosting.model.assembly import Draft
from taylorjax.boosting.train.constant import best_shift
from taylorjax.boosting.train.preparation import begin
from taylorjax.boosting.train.surface import Setup, place
from taylorjax.boosting.train.trainer import Trainer

# Outputs take another turn each while the last pass brought this share of all the gain, up to so many passes.
_WORTH_ANOTHER, _MAX_PASSES = 0.05, 4
type Scorer = Callable[[Part], np.ndarray]  # the scores that some rows start from


class Footing(NamedTuple):
    """What one turn's runs start from."""

    setup: Setup
    only: int | None  # the output that learns, or None for all
    constant: np.ndarray  # the level that it had before its first turn
    others: np.ndarray  # every output's scores on the training table, from other rows and with their level

    @property
    def outputs(self) -> slice:
        return slice(None) if self.only is None else slice(self.only, self.only + 1)

    def run(self, own: Scorer, parts: list[Part], held: list[np.ndarray], centres: bool) -> Trainer:
        """`held` has the others' scores for a second part. A run that `centres` finds its own constant."""
        scores = [self.others[:, parts[0].rows], *map(np.copy, held)]
        for part, each in zip(parts, scores, strict=True):
            each[self.outputs] = own(part)[self.outputs]
        surface, constant = place(self.setup, parts, scores, self.only), self.constant
        if centres:
            constant = best_shift(surface, constant, np.ones(len(constant), bool), follows=False)
        return begin(self.setup, surface, constant)


class Turn(NamedTuple):
    footing: Footing
    drafts: list[Draft]  # one for each judge
    history: History  # the judges' means


class Turns:
    """The best scores so far, and the turn of each output that gave them."""

    def __init__(
        self, setup: Setup, splits: Splits, arrangement: Arrangement, origin: Scorer, watch: Watch
    ) -> None:
        self.watch = watch
        self.setup, self.splits, self.arrangement, self.origin = setup, splits, arrangement, origin
        train, outputs = setup.data.parts[0], setup.criterion.outputs
        self.honest = origin(train._replace(rows=np.arange(len(train.weight))))
        self.kept: dict[int | None, Turn] = {}
        self.first_levels: dict[int | None, np.ndarray] = {}
        held = [part for _, part in splits.judges]
        # A loss that couples rows has no term for each, to tell a level's evidence by.
        self.jury = Jury(setup, held) if arrangement.judged and setup.criterion.traced is not None else None
        self.verdict = Verdict(list(map(origin, held)), np.zeros(outputs), np.empty(0), np.nan)
        if self.jury and arrangement.linked:
            self.verdict = self.jury.hear(*self.verdict[:2], np.zeros(outputs, bool), follows=False)

    def fit(self) -> None:
        turns, linked, shares, _ = self.arrangement
        first, stale = self.verdict.loss, set(turns)
        for _pass in range(_MAX_PASSES):
            before = self.verdict.loss
            for only in turns:
                if only in stale:
                    stale.remove(only)
                    if self._take_turn(only, linked) and linked:
                        # A shared output has moved with this one, which may now have more to learn.
                        stale |= set(turns) - (set() if shares else {only})
            if self.watch.stopped or not before - self.verdict.loss > _WORTH_ANOTHER * (
                first - self.verdict.loss
            ):
                break

    def _take_turn(self, only: int | None, linked: bool) -> bool:
        """Whether the output has new trees."""
        setup, judges, old = self.setup, self.splits.judges, self.verdict
        constant = self.first_levels.setdefault(only, old.level if only is None else old.level[[only]])
        footing = Footing(setup, only, constant, self.honest + old.level[:, None])
        start = functools.partial(footing.run, self.origin, centres=not self.splits.alike)
        runs = [
            start(parts, [held + old.level[:, None]]) for parts, held in zip(judges, old.scores, strict=True)
        ]
        held = [part for _, part in judges]
        firsts = (
            self._with(footing, others + old.level[:, None], run.draft(0), part)
            for others, run, part in zip(old.scores, runs, held, strict=True)
        )
        course = Course(setup, runs, self.watch, self.watch.gauges(setup, held, firsts))
        rounds, history = best_rounds(course), course.history()
        asked = None if setup.options.rounds is None else runs[0].rounds
        if self.watch.metric is not None and asked is None:
            self._check_direction(footing, runs[0], history)
        drafts, new = [run.draft(rounds if asked is None else asked) for run in runs], old
        if self.jury:
            new = self._hear(self.jury, footing, drafts, linked)
            if rounds < (asked or 0):  # the rounds that were asked for stand, unless fewer are clearly better
                fewer = [run.draft(rounds) for run in runs]
                if self.jury.prefers(other := self._hear(self.jury, footing, fewer, linked), new):
                    drafts, new = fewer, other
            if linked:
                # An output's first trees have to earn their place. Later ones only replace them.
                better = new.loss < old.loss if only in self.kept else self.jury.prefers(new, old)
                if not (drafts[0].rounds and better):
                    return False
        self.verdict = new
        self.kept[only] = Turn(footing, drafts, history)
        del runs, course, firsts
        if linked:
            self._cross_fit(footing, drafts, start)
        return True

    def _hear(self, jury: Jury, footing: Footing, drafts: list[Draft], linked: bool) -> Verdict:
        scores = [
            self._with(footing, each, draft, held)
            for each, (_, held), draft in zip(self.verdict.scores, self.splits.judges, drafts, strict=True)
        ]
        free = np.full(len(self.honest), linked)
        free[footing.outputs] = drafts[0].rounds > 0  # the start is the best constant already
        return jury.hear(scores, self.verdict.level, free, follows=linked)

    def _cross_fit(
        self, footing: Footing, drafts: list[Draft], start: Callable[[Split, list], Trainer]
    ) -> None:
        """Score each training row by a run that held it out."""
        known = {id(split): draft for split, draft in zip(self.splits.judges, drafts, strict=True)}
        for index, split in enumerate(self.splits.folds):
            rounds = drafts[0].rounds
            draft = known.get(id(split)) or follow(start(split[:1], []), rounds).draft(rounds)
            # Wild rows are in no fold.
            held = split[1] if index else self.setup.data.parts[0]
            self.honest[footing.outputs, held.rows] = self._after(draft, held)

    def _check_direction(self, footing: Footing, run: Trainer, history: History) -> None:
        """A score such as AUC, which rises as a fit improves, would choose no trees."""
        metric = history["metric"]
        first = int(np.isfinite(metric).argmax())  # a correlation is NaN at a constant
        if metric[np.nanargmin(history["validation"])] > metric[first]:
            part = self.splits.judges[0][0]
            ends = [
                self._with(footing, footing.others[:, part.rows], run.draft(n), part)
                for n in (first, run.rounds)
            ]
            (gauge,) = self.watch.gauges(self.setup, [part], ends[:1])
            if gauge.measure(ends[1]) > gauge.curve[0]:
                raise ValueError(
                    "the metric rises as the loss falls, on the training rows too, but the lowest metric is taken "
                    "for the best. If more is better, as with AUC, return its negative"
                )

    def _with(self, footing: Footing, scores: np.ndarray, draft: Draft, part: Part) -> np.ndarray:
        """The scores, with the draft's in place of the outputs that learn."""
        scores = scores.copy()
        scores[footing.outputs] = self._after(draft, part)
        return scores

    def _after(self, draft: Draft, part: Part) -> np.ndarray:
        return self.origin(part)[draft.outputs] + draft.sums(part.take(part.values))
