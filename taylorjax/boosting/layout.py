"""The arrays that tree growth and the row kernels hand to one another.

Nodes are numbered so that nothing has to be renumbered. The root is 0. When node `p` splits at `level`, its
heavier side keeps the number `p` and its lighter side moves to `p + 2**level`. That new number also names the
split, and tells where its histogram lives.
"""

from typing import Any, NamedTuple

BINS = 256
MISSING = BINS - 1  # the bin of missing values; the others hold values or categories
SET_BYTES = BINS // 8
NO_SPLIT = -1


class Binning(NamedTuple):
    """How features become binned columns. One feature may give several, or none."""

    feature: Any  # the feature that each column is made from
    edges: Any  # (columns, 255), padded with NaN; a number's bin is the count of edges at or below it
    offsets: Any  # column c's part of `lookup` is offsets[c]:offsets[c + 1], which is empty for numbers
    lookup: Any  # the bin of each category


class Columns(NamedTuple):
    """What split choice knows about each binned column."""

    bin_count: Any  # bins in use, besides MISSING
    unordered: Any  # whether any set of bins may be split off, not only a range
    has_missing: Any


class Totals(NamedTuple):
    """Weighted sums over the training rows, one for each output."""

    gradient: Any
    slope: Any  # of |g|
    curvature: Any  # of h, where it is positive
    flat_slope: Any  # of |g|, where h is not
    loss: Any
    held_loss: Any  # over the held-out rows instead


class Coding(NamedTuple):
    """How a row's g, h and weight become two int64, whose sums are exact in any order.

    The first holds g. The second holds the curvature `keep * h + floor` above `weight_bits` bits of weight.
    """

    g_scale: Any
    h_scale: Any
    weight_scale: Any
    weight_bits: Any
    keep: Any
    floor: Any


class Rules(NamedTuple):
    """What makes a split allowed and good, in the integer units of a `Coding`."""

    weight_bits: Any
    rows_per_weight: Any
    min_leaf: Any
    l2: Any
    row_curvature: Any  # of one unit of weight; turns `l2` from rows into XGBoost's lambda
    monotone: Any  # -1, 0 or 1 for each column
    shuffle: Any  # a permutation of the columns, from which each node takes a window
    window: Any
    salt: Any


class Growth(NamedTuple):
    """A tree being grown, indexed by node."""

    column: Any  # of the split that made this node, or NO_SPLIT
    moves: Any  # the set of bins that this split moves, as little-endian bits
    gain: Any
    sums: Any  # the coded sums of the rows now in this node
    lower: Any  # monotone constraints keep the node's value within these
    upper: Any


class Trees(NamedTuple):
    """Finished trees: each array is indexed by tree, then node."""

    column: Any
    moves: Any
    gain: Any
    value: Any  # what a row that ends in this node adds to its score
    rows: Any  # the weight of the training rows that ended there
