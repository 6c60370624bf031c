"""From the turns that held-out rows have judged to the forest of all the rows, with its history."""

import dataclasses

import numpy as np

from taylorjax.boosting.data.bins import unstack
from taylorjax.boosting.data.dataset import Part
from taylorjax.boosting.judge.coupling import Arrangement
from taylorjax.boosting.judge.history import replayed
from taylorjax.boosting.judge.selection import follow, mean_curve
from taylorjax.boosting.judge.splits import Splits
from taylorjax.boosting.judge.turns import Scorer, Turn, Turns
from taylorjax.boosting.judge.watch import History, Watch, mean_metric
from taylorjax.boosting.model.assembly import Draft, assemble
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.model.nodes import no_trees
from taylorjax.boosting.train.surface import Setup, place
from taylorjax.boosting.tree.layout import Trees


def scorer(setup: Setup, forest: Forest) -> Scorer:
    if not forest.rounds:
        return lambda part: np.repeat(forest.start[:, None], len(part.rows), axis=1)
    sums = {id(part.values): np.asarray(forest.sums(part.values)) for part in setup.data.parts}
    return lambda part: sums[id(part.values)][:, part.rows]


def fit_judged(
    setup: Setup, earlier: Forest, splits: Splits, arrangement: Arrangement, watch: Watch
) -> tuple[Forest, History]:
    own, train = scorer(setup, earlier), setup.data.parts[0]
    (turns := Turns(setup, splits, arrangement, own, watch)).fit()
    kept, level, held = list(turns.kept.values()), turns.verdict.level, [part for _, part in splits.judges]
    gauges = watch.gauges(setup, held, turns.verdict.scores) if level.any() and not arrangement.linked else []
    if gauges:
        for gauge in gauges:
            gauge.curve.append(gauge.measure(gauge.F + level[:, None]))
        unshifted, shifted = mean_metric(gauges)
        level = level * (shifted <= unshifted)  # the loss sets the level, but the metric has the last word
    finals = [_refitted(turn, own, splits.final) for turn in kept]
    forest = _assembled(setup, earlier, [draft for draft, _ in finals], level, watch)
    rounds = forest.rounds - earlier.rounds
    if not arrangement.together:
        judges = [
            assemble(earlier, [turn.drafts[i] for turn in kept], rounds, level) for i in range(len(held))
        ]
        history = {"train": replayed(setup, [forest], [train]), "validation": replayed(setup, judges, held)}
        return forest, history | _replayed_metric(setup, watch, own, judges, held)
    history = kept[0].history | {"train": finals[0][1][: rounds + 1]}
    if level.any():
        totals = place(setup, [train], [scorer(setup, forest)(train)]).at(0 * level)[1]
        history["train"][-1] = totals.loss[0] / train.total_weight(setup.data.cluster)
        history["validation"][rounds] = turns.verdict.loss
        if gauges:
            history["metric"][rounds] = shifted
    return forest, history


def fit_learnt(
    setup: Setup, earlier: Forest, splits: Splits, arrangement: Arrangement, watch: Watch
) -> tuple[Forest, History]:
    """Rows that a forest has learnt cannot judge it, so the judges start afresh.

    The forest gets the rounds that they took after reaching the training loss that it has now.
    """
    own, train, options = scorer(setup, earlier), setup.data.parts[0], setup.options
    longer = dataclasses.replace(
        options, rounds=options.rounds and options.rounds + earlier.rounds, max_rounds=None
    )
    origin = scorer(setup, dataclasses.replace(earlier, trees=no_trees()))
    turns = Turns(setup._replace(options=longer), splits._replace(alike=False), arrangement, origin, watch)
    turns.fit()
    # An output with no turn keeps its trees, around the level that the judges found for a constant.
    mean = setup.data.cluster.total(own(train).sum(1)) / setup.data.cluster.total(len(train.rows))
    offset, drafts = earlier.start - mean, []
    for turn in turns.kept.values():
        run = turn.footing.run(own, [train], [], centres=True)
        ahead = np.count_nonzero(
            turn.history["train"][: turn.drafts[0].rounds] <= mean_curve([run], held_out=False)[0]
        )
        rounds = min(int(most) for most in (ahead, options.rounds, options.max_rounds) if most is not None)
        drafts.append(follow(run, rounds).draft(rounds))
        offset[turn.footing.outputs] = 0
    forest = _assembled(setup, earlier, drafts, turns.verdict.level + offset, watch)
    losses = (
        mean_curve([run], held_out=False)
        if setup.criterion.traced is None
        else replayed(setup, [forest], [train])
    )
    return forest, {"train": losses} | _replayed_metric(setup, watch, own, [forest], [train])


def _replayed_metric(
    setup: Setup, watch: Watch, own: Scorer, forests: list[Forest], parts: list[Part]
) -> History:
    """Of each forest on its part, from the rounds that were `done` onwards."""
    gauges = watch.gauges(setup, parts, map(own, parts))
    for gauge, forest in zip(gauges, forests, strict=False):
        new = Trees(*(array[setup.done * forest.outputs :] for array in forest.trees))
        gauge.catch_up(Draft(np.arange(forest.outputs), forest.start, unstack(forest.binning), new))
    return {"metric": mean_metric(gauges)} if gauges else {}


def _refitted(turn: Turn, own: Scorer, rows: Part | None) -> tuple[Draft, np.ndarray]:
    """A turn's trees for the forest, and their training loss by round."""
    if rows is None:
        return turn.drafts[0], turn.history["train"]
    run = follow(turn.footing.run(own, [rows], [], centres=False), turn.drafts[0].rounds)
    return run.draft(run.rounds), mean_curve([run], held_out=False)


def _assembled(setup: Setup, earlier: Forest, drafts: list[Draft], level: np.ndarray, watch: Watch) -> Forest:
    asked = None if watch.stopped else setup.options.rounds
    rounds = asked or max((draft.rounds for draft in drafts), default=0)
    return assemble(earlier, drafts, rounds, level)
