"""The arrays that tree growth and the row kernels hand to one another.

Nodes are numbered so that nothing has to be renumbered. The root is 0. When node `p` splits at `level`, its
heavier side keeps the number `p` and its lighter side moves to `p + 2**level`. That new number also names the
split, and tells where its histogram lives.

Each record is annotated as it is made. JAX sees all its fields as JAX arrays, and Numba as NumPy arrays or scalars.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

BINS = 256
MISSING = BINS - 1  # the bin of missing values; the others hold values or categories
SET_BYTES = BINS // 8
NO_SPLIT = -1


def histogram_bytes(columns: int, depth: int) -> int:
    """Two int64 for each bin, in the nodes of the last level that is searched."""
    return columns * BINS * 16 << (depth - 1)


class Binning(NamedTuple):
    """How features become binned columns. One feature may give several, or none."""

    feature: np.ndarray  # the feature that each column is made from
    edges: np.ndarray  # (columns, 255), padded with NaN; a number's bin is the count of edges at or below it
    offsets: np.ndarray  # column c has lookup[offsets[c]:offsets[c + 1]], which is empty for numbers
    lookup: np.ndarray  # the bin of each category


class Columns(NamedTuple):
    """What split choice knows about each binned column."""

    bin_count: np.ndarray  # bins in use, besides MISSING
    unordered: np.ndarray  # whether any set of bins may be split off, not only a range
    has_missing: np.ndarray


class Totals(NamedTuple):
    """Weighted sums over the training rows, one for each output."""

    gradient: Array
    slope: Array  # of |g|
    curvature: Array  # of h, where it is positive
    flat_slope: Array  # of |g|, where h is not
    loss: Array
    held_loss: Array  # over the held-out rows instead


class Coding(NamedTuple):
    """How a row's g, h and weight become two int64, whose sums are exact in any order.

    The first holds g. The second holds the curvature `keep * h + floor` above `weight_bits` bits of weight.
    """

    g_scale: Array
    h_scale: Array
    weight_scale: Array  # at 0, every row has one unit of weight
    weight_bits: Array
    keep: Array
    floor: Array


class Rules(NamedTuple):
    """What makes a split allowed and good, in the integer units of a `Coding`."""

    weight_bits: Array
    rows_per_weight: Array
    min_leaf: Array
    l2: Array
    row_curvature: Array  # of one unit of weight; turns `l2` from rows into XGBoost's lambda
    monotone: Array  # -1, 0 or 1 for each column
    feature: Array  # that each column is made from
    sets: Array  # (columns, words): as bits, the sets of interacting features that hold the column
    shuffle: Array  # a permutation of the columns, from which each node takes a window
    window: Array
    salt: Array


class Growth(NamedTuple):
    """A tree being grown, indexed by node."""

    column: Array  # of the split that made this node, or NO_SPLIT
    moves: Array  # the set of bins that this split moves, as little-endian bits
    gain: Array
    sums: Array  # the coded sums of the rows now in this node
    lower: Array  # monotone constraints keep the node's value within these
    upper: Array
    sets: Array  # those of `Rules.sets` that hold every column on the way here


class Search(NamedTuple):
    """What a level's splits are chosen by."""

    columns: Columns
    rules: Rules
    level: Any  # from 0 at the root; a Python integer where the levels are unrolled


class Trees(NamedTuple):
    """Finished trees: each array is indexed by tree, then node."""

    column: np.ndarray
    moves: np.ndarray
    gain: np.ndarray
    value: np.ndarray  # what a row that ends in this node adds to its score
    rows: np.ndarray  # the weight of the training rows that ended there
