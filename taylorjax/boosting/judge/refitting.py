"""From the turns that held-out rows have judged to the forest of all the rows, with its history."""

import dataclasses

import numpy as np

from taylorjax.boosting.data.dataset import Part
from taylorjax.boosting.judge.coupling import Arrangement
from taylorjax.boosting.judge.history import replayed
from taylorjax.boosting.judge.selection import follow, mean_curve
from taylorjax.boosting.judge.splits import Splits
from taylorjax.boosting.judge.turns import Scorer, Turn, Turns
from taylorjax.boosting.model.assembly import Draft, assemble, no_trees
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.train.surface import Setup, place

type History = dict[str, np.ndarray]


def scorer(setup: Setup, forest: Forest) -> Scorer:
    if not forest.rounds:
        return lambda part: np.repeat(forest.start[:, None], len(part.rows), axis=1)
    sums = {id(part.values): np.asarray(forest.sums(part.values)) for part in setup.data.parts}
    return lambda part: sums[id(part.values)][:, part.rows]


def fit_judged(
    setup: Setup, earlier: Forest, splits: Splits, arrangement: Arrangement
) -> tuple[Forest, History]:
    own, train = scorer(setup, earlier), setup.data.parts[0]
    (turns := Turns(setup, splits, arrangement, own)).fit()
    kept, level = list(turns.kept.values()), turns.verdict.level
    finals = [_refitted(turn, own, splits.final) for turn in kept]
    forest = _assembled(setup, earlier, [draft for draft, _ in finals], level)
    rounds = forest.rounds - earlier.rounds
    if not arrangement.together:
        held = [part for _, part in splits.judges]
        judges = [
            assemble(earlier, [turn.drafts[i] for turn in kept], rounds, level) for i in range(len(held))
        ]
        return forest, {
            "train": replayed(setup, [forest], [train]),
            "validation": replayed(setup, judges, held),
        }
    history = {"train": finals[0][1][: rounds + 1], "validation": kept[0].held_out}
    if level.any():
        totals = place(setup, [train], [scorer(setup, forest)(train)]).at(0 * level)[1]
        history["train"][-1] = totals.loss[0] / train.total_weight(setup.data.cluster)
        history["validation"][rounds] = turns.verdict.loss
    return forest, history


def fit_learnt(
    setup: Setup, earlier: Forest, splits: Splits, arrangement: Arrangement
) -> tuple[Forest, History]:
    """Rows that a forest has learnt cannot judge it, so the judges start afresh.

    The forest gets the rounds that they took after reaching the training loss that it has now.
    """
    own, train, options = scorer(setup, earlier), setup.data.parts[0], setup.options
    longer = dataclasses.replace(
        options, rounds=options.rounds and options.rounds + earlier.rounds, max_rounds=None
    )
    origin = scorer(setup, dataclasses.replace(earlier, trees=no_trees()))
    (turns := Turns(setup._replace(options=longer), splits._replace(alike=False), arrangement, origin)).fit()
    # An output with no turn keeps its trees, around the level that the judges found for a constant.
    mean = setup.data.cluster.total(own(train).sum(1)) / setup.data.cluster.total(len(train.rows))
    offset, drafts = earlier.start - mean, []
    for turn in turns.kept.values():
        run = turn.footing.run(own, [train], [], centres=True)
        ahead = np.count_nonzero(turn.train[: turn.drafts[0].rounds] <= mean_curve([run], held_out=False)[0])
        rounds = min(int(most) for most in (ahead, options.rounds, options.max_rounds) if most is not None)
        drafts.append(follow(run, rounds).draft(rounds))
        offset[turn.footing.outputs] = 0
    forest = _assembled(setup, earlier, drafts, turns.verdict.level + offset)
    if setup.criterion.traced is None:
        return forest, {"train": mean_curve([run], held_out=False)}
    return forest, {"train": replayed(setup, [forest], [train])}


def _refitted(turn: Turn, own: Scorer, rows: Part | None) -> tuple[Draft, np.ndarray]:
    """A turn's trees for the forest, and their training loss by round."""
    if rows is None:
        return turn.drafts[0], turn.train
    run = follow(turn.footing.run(own, [rows], [], centres=False), turn.drafts[0].rounds)
    return run.draft(run.rounds), mean_curve([run], held_out=False)


def _assembled(setup: Setup, earlier: Forest, drafts: list[Draft], level: np.ndarray) -> Forest:
    rounds = setup.options.rounds or max((draft.rounds for draft in drafts), default=0)
    return assemble(earlier, drafts, rounds, level)
