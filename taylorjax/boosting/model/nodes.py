"""A forest's trees in the usual form: nodes with two children, numbered breadth-first, that test features."""

from typing import NamedTuple

import numpy as np

from taylorjax.boosting.model.contents import Contents
from taylorjax.boosting.tree.layout import BINS, MISSING, NO_SPLIT, SET_BYTES, Binning, Trees

LEAF = -1
MAX_LISTED_CATEGORIES = 50_000_000
_PREFIXES = np.packbits(np.arange(BINS) < np.arange(BINS)[:, None], axis=1, bitorder="little")


class Nodes(NamedTuple):
    """Tree t is the nodes from `first[t]` to `first[t + 1]`. Children are numbered within their tree."""

    first: np.ndarray
    left: np.ndarray  # LEAF for a leaf; the right child is the next node
    column: np.ndarray
    threshold: np.ndarray  # smaller numbers go left; NaN unless the node tests a number
    missing_left: np.ndarray
    right_bins: np.ndarray  # as little-endian bits
    gain: np.ndarray
    value: np.ndarray  # the mean, by rows, of the leaves below
    rows: np.ndarray

    @property
    def tree(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.first) - 1), np.diff(self.first))


def no_trees(count: int = 0, width: int = 2) -> Trees:
    shape = count, width
    return Trees(
        np.full(shape, NO_SPLIT, np.int32), np.zeros((*shape, SET_BYTES), np.uint8), *np.zeros((3, *shape))
    )


def live_nodes(trees: Trees) -> np.ndarray:
    """Which node numbers are in use: the root's, and those that a split made."""
    return (trees.column != NO_SPLIT) | (np.arange(trees.column.shape[1]) == 0)


def parents(nodes: int) -> np.ndarray:
    """The node that each node was split from: its number without the highest bit."""
    number = np.arange(nodes)
    return number - (1 << np.frexp(number)[1] >> 1)


def breadth_first(trees: Trees, binning: Binning) -> Nodes:
    count, width = trees.column.shape
    # Every leaf has had a row, if only one too light to count.
    rows = np.where(live_nodes(trees), np.maximum(trees.rows, 1e-6), 0)
    levels, tree, node = [], np.arange(count), np.zeros(count, int)
    for level in range(width.bit_length()):
        # The leaves below a node are those whose numbers end in its bits.
        below = np.stack([rows, rows * trees.value]).reshape(2, count, width >> level, 1 << level).sum(2)
        weight, total = below[:, tree, node]
        split = _next_split(trees.column, tree, node, level)
        column, moves = trees.column[tree, split], trees.moves[tree, split]
        threshold, right_bins, right_moves = _tests(binning, column, moves)
        value = np.where(split > 0, total / weight, trees.value[tree, node])
        levels.append((tree, column, threshold, right_bins, trees.gain[tree, split], value, weight))
        children = np.where(right_moves, [node, split], [split, node])
        tree, node = tree[split > 0].repeat(2), children.T[split > 0].ravel()
    tree, *fields = map(np.concatenate, zip(*levels, strict=True))
    order = np.argsort(tree, kind="stable")
    tree, column, threshold, right_bins, gain, value, weight = (array[order] for array in (tree, *fields))
    first, splits = np.searchsorted(tree, np.arange(count + 1)), column != NO_SPLIT
    earlier = np.cumsum(splits) - splits
    left = np.where(splits, 1 + 2 * (earlier - earlier[first[tree]]), LEAF)
    missing_left = splits & (right_bins[:, -1] >> 7 == 0)
    return Nodes(first, left, column, threshold, missing_left, right_bins, gain * splits, value, weight)


def exported_nodes(forest: Contents) -> Nodes:
    """Other formats need a tree for each output, if only an empty one."""
    return breadth_first(forest.trees if forest.rounds else no_trees(forest.outputs), forest.binning)


def right_categories(nodes: Nodes, binning: Binning) -> dict[int, np.ndarray]:
    """For each node that tests categories, the codes of those that go right."""
    entries = np.append(np.diff(binning.offsets), 0)[nodes.column]
    if entries.sum() > MAX_LISTED_CATEGORIES:
        raise ValueError(
            f"categories have to be listed one by one in every split, and this forest tests {entries.sum():,} "
            f"in all; the limit is {MAX_LISTED_CATEGORIES:,}"
        )
    lookups = np.split(binning.lookup, binning.offsets[1:-1])
    return {
        node: np.flatnonzero(
            np.unpackbits(nodes.right_bins[node], bitorder="little")[lookups[nodes.column[node]]]
        )
        for node in np.flatnonzero(entries).tolist()
    }


def _next_split(column: np.ndarray, tree: np.ndarray, node: np.ndarray, level: int) -> np.ndarray:
    """The first split of each node at this level or a later one, or 0 if there is none."""
    split = np.zeros_like(node)
    for later in reversed(range(level, column.shape[1].bit_length() - 1)):
        split = np.where(column[tree, node + (1 << later)] != NO_SPLIT, node + (1 << later), split)
    return split


def _tests(binning: Binning, column: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each split's threshold, the bins that go right, and whether those are the ones that move."""
    numeric = np.append(np.diff(binning.offsets) == 0, False)[column]
    # The side of bin 0 is the left for numbers. For categories it is the side of missing and unknown ones.
    right_moves = np.where(numeric, moves[:, 0] & 1, moves[:, -1] >> 7) == 0
    left = np.where(right_moves[:, None], ~moves, moves)[numeric]
    left[:, -1] &= 0x7F
    bins_left = np.bitwise_count(left).sum(1, dtype=int)
    if (left != _PREFIXES[bins_left]).any():
        raise ValueError("this forest is corrupt: a split of a number is not a threshold")
    threshold = np.full(len(column), np.nan)
    threshold[numeric] = binning.edges[column[numeric], np.minimum(bins_left, MISSING) - 1]
    # With no edge above, every number is on one side. Only the right can hold both infinities.
    all_right = numeric & np.isnan(threshold)
    threshold[all_right] = -np.inf
    right_moves ^= all_right
    return threshold, np.where(right_moves[:, None], moves, ~moves), right_moves
