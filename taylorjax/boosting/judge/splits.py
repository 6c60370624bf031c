"""Which held-out rows judge a fit, and which rows the forest is then trained on."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from taylorjax.boosting.data.dataset import Part
from taylorjax.boosting.data.folds import FOLDS, Split, folds, given_splits
from taylorjax.boosting.train.influence import rarity, tame_rows
from taylorjax.boosting.train.surface import Setup

# Folds are added until this many informative rows have been held out, so that small data gets a steady curve too.
HELD_OUT_ROWS = 2500
type Masks = list[tuple[np.ndarray, np.ndarray]]


class Splits(NamedTuple):
    judges: list[Split]
    folds: list[Split]  # they hold out each training row once, if outputs need that; some may be judges too
    final: Part | None  # the rows to train on in the end, or None if the one judge's run is the forest
    alike: bool  # the judges' rows are drawn at random from those that the start was found on


def choose_splits(
    setup: Setup, masks: Masks, gradients: list[np.ndarray] | None, linked: bool, tames: bool
) -> Splits:
    """If it `tames`, wild rows are set aside by the `gradients` of each part of the data, if those are given."""
    data, seed, train = setup.data, setup.options.seed, setup.data.parts[0]
    tame, informative = data.parts, float(data.counted)
    if gradients is not None:
        if tames:
            tame = [part.only(tame_rows(data, part, g)) for part, g in zip(tame, gradients, strict=True)]
        informative /= rarity(data, gradients[0])
    pool = data._replace(parts=tame[:1])
    every = list(folds(pool, seed)) if linked else []
    if len(tame) > 1:
        return Splits([[train, tame[1]]], every, None, True)
    if masks:
        return Splits(given_splits(pool, masks), every, train, False)
    most = 1 if setup.criterion.loss.couples_all else FOLDS  # such a loss compiles anew for each fold
    count = min(most, math.ceil(HELD_OUT_ROWS * FOLDS / informative))
    return Splits(list(itertools.islice(every or folds(pool, seed), count)), every, train, train.keys is None)
