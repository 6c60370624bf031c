"""The options as arrays, so that new values compile nothing."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from taylorjax.boosting.data.bins import BinnedColumn, searched
from taylorjax.boosting.data.dataset import Dataset
from taylorjax.boosting.options import Options
from taylorjax.boosting.shape import Shape
from taylorjax.boosting.tree.layout import Columns, Totals

SHUFFLES = 32


class Stepping(NamedTuple):
    """How far a leaf moves."""

    rate: Array
    l2: Array
    first_order: Array
    start_curvature: Array  # (outputs,): the mean h at the start


class Splitting(NamedTuple):
    """Which splits are allowed."""

    columns: Columns
    monotone: Array  # (outputs, columns)
    feature: Array
    sets: Array
    min_leaf: Array  # in whole units of weight


class Sampling(NamedTuple):
    """Which rows a round sees, and which columns a node."""

    subsample: Array
    shuffles: Array  # (SHUFFLES, columns): permutations
    window: Array  # how many columns of one
    seed: Array


class Weighing(NamedTuple):
    """Weights are counted in whole units, in as few bits as will do, which leaves the rest to the curvature."""

    total: Array
    by_count: Array  # every row is one unit, whatever its weight
    scale: Array  # units in a weight of 1
    bits: Array
    rows_per_unit: Array


class Recipe(NamedTuple):
    stepping: Stepping
    splitting: Splitting
    sampling: Sampling
    weighing: Weighing


def weigh(data: Dataset, by_count: bool) -> Weighing:
    weight = data.parts[0].take(data.parts[0].weight)
    rows, total = data.cluster.total(np.array([len(weight), weight.sum()]))
    whole = all(data.cluster.exchange(bool((weight == np.round(weight)).all())))
    scale = min(1.0 if whole else 256.0, 2.0 ** np.floor(np.log2(max(2**24, 16 * rows) / total)))
    most = total * scale + (0 if whole and scale == 1 else rows)
    scale, most = (rows / total, rows) if by_count else (scale, most)
    return Weighing._make(
        map(np.array, (total, by_count, scale, int(most).bit_length(), rows / (total * scale)))
    )


def make_recipe(
    options: Options,
    shape: Shape,
    columns: list[BinnedColumn],
    weighing: Weighing,
    totals: Totals,
    done: int,
) -> Recipe:
    """`done` is the number of rounds that a continued forest has, so that it draws new samples."""
    feature, random = (
        np.array([column.feature for column in columns]),
        np.random.default_rng([options.seed, done]),
    )
    min_leaf = np.round(options.min_leaf * weighing.scale) if weighing.scale != 1 else options.min_leaf
    shuffles = random.permuted(np.tile(np.arange(len(columns)), (SHUFFLES, 1)), axis=1)
    window = int(max(1, options.colsample * len(columns) + 0.5))
    stepping = options.learning_rate, options.l2, options.order == 1, totals.curvature / weighing.total
    splitting = searched(columns), shape.signs[:, feature], feature, shape.sets[feature], max(1.0, min_leaf)
    sampling = options.subsample, shuffles, window, random.integers(2**31)
    recipe = Recipe(Stepping._make(stepping), Splitting._make(splitting), Sampling._make(sampling), weighing)
    return jax.tree.map(np.asarray, recipe)
