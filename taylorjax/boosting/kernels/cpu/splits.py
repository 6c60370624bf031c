"""The search of a level's histograms for each node's best split. What is best is `formulas`' business."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from numpy import ndarray

from taylorjax.boosting.kernels.cpu.compiling import Turn, inlined, inner, scalar, share
from taylorjax.boosting.kernels.cpu.histograms import add_histogram, may_split
from taylorjax.boosting.tree.layout import BINS, MISSING, Growth, Rules, Search

U = np.uint64


class Node(NamedTuple):
    G: float
    H: float
    W: float
    lam: float
    lower: ArrayLike
    upper: ArrayLike
    weight_bits: ArrayLike
    min_leaf: ArrayLike


class Scratch(NamedTuple):
    contrast: ndarray  # of each cut, with the missing rows on the right and then on the left
    order: ndarray  # the categories present, by rank
    rank: ndarray
    running: ndarray  # their running sums in that order


@inner
def split(turn: Turn, search: Search, store: ndarray, tree: Growth, best: ndarray) -> None:
    """Stage 0 finds the best contrast of each node and column, and stage 1 makes each node's split."""
    columns, rules, level = search
    order, running = np.empty(BINS, np.int64), np.empty((BINS, 2), np.int64)
    scratch = Scratch(np.empty((2, BINS)), order, np.empty(BINS), running)
    if turn.stage == 1:
        for node in share(1 << level, turn):
            if may_split(node, level, tree, rules):
                _make_split(node, store[node], best[node], search, tree, scratch)
        return
    first, width = (1 << level) >> 1, store.shape[1]
    span = share(width, turn)
    for parent in range(max(first, 1)):
        if not may_split(parent, level, tree, rules):
            continue
        heavy, light = _node(parent, tree, rules), _node(first + parent, tree, rules)
        heavy_start = scalar.window_start(parent, level, rules)
        light_start = scalar.window_start(first + parent, level, rules)
        both = level > 0 and may_split(first + parent, level, tree, rules)
        for column in span:
            bins, unordered = columns.bin_count[column], columns.unordered[column]
            sign = rules.monotone[column]
            if level > 0:
                add_histogram(store[parent, column], store[first + parent, column], bins, -1)
            for side in range(1 + both):
                node, top = parent + side * first, 0.0
                if scalar.in_window(column, light_start if side else heavy_start, rules):
                    own = light if side else heavy
                    top = _search(store[node, column], bins, unordered, sign, own, scratch)[0]
                best[node, column] = top


@inlined
def _node(node: int, tree: Growth, rules: Rules) -> Node:
    G, H, W = scalar.decode(tree.sums[node, 0], tree.sums[node, 1], rules.weight_bits)
    lam = scalar.penalty(H, W, rules)
    return Node(G, H, W, lam, tree.lower[node], tree.upper[node], rules.weight_bits, rules.min_leaf)


@inlined
def _search(
    histogram: ndarray, bins: int, unordered: bool, sign: int, node: Node, scratch: Scratch
) -> tuple[float, int]:
    """Fill `scratch.contrast`. Return its largest value and the number of cuts."""
    if unordered:
        cuts = _sort_categories(histogram, bins, node, scratch.order, scratch.rank, scratch.running)
        return _try_cuts(scratch.running.reshape(-1), cuts, 0, 0, sign, node, scratch.contrast[0]), cuts
    running, first, second = histogram.reshape(-1), histogram[MISSING, 0], histogram[MISSING, 1]
    top = _try_cuts(running, bins, 0, 0, sign, node, scratch.contrast[0])
    if second != 0:
        top = max(top, _try_cuts(running, bins, first, second, sign, node, scratch.contrast[1]))
    return top, bins


@inner
def _try_cuts(
    running: ndarray, cuts: int, first: int, second: int, sign: int, node: Node, out: ndarray
) -> float:
    G, H, W, lam, lower, upper, weight_bits, min_leaf = node
    # Floats that are not negative order as their bits do, and an integer maximum vectorises.
    top = np.int64(0)
    for cut in range(cuts):
        GL, HL, WL = scalar.decode(running[U(2 * cut)] + first, running[U(2 * cut + 1)] + second, weight_bits)
        contrast = scalar.contrast(GL, HL, WL, G, H, W, lam, min_leaf)
        out[U(cut)] = contrast
        top = max(top, np.float64(contrast).view(np.int64))
    if sign != 0:
        top = np.int64(0)
        for cut in range(cuts):
            GL, HL, WL = scalar.decode(running[2 * cut] + first, running[2 * cut + 1] + second, weight_bits)
            out[cut] *= scalar.respects(sign, GL, HL, G, H, lam, lower, upper)
            top = max(top, np.float64(out[cut]).view(np.int64))
    return np.int64(top).view(np.float64)


@inlined
def _own_sums(histogram: ndarray, category: int) -> tuple[int, int]:
    if category == 0 or category == MISSING:
        return histogram[category, 0], histogram[category, 1]
    last = category - 1
    return histogram[category, 0] - histogram[last, 0], histogram[category, 1] - histogram[last, 1]


@inner
def _sort_categories(
    histogram: ndarray, bins: int, node: Node, order: ndarray, rank: ndarray, running: ndarray
) -> int:
    present = 0
    for index in range(bins + 1):
        category = index if index < bins else MISSING
        first, second = _own_sums(histogram, category)
        if second == 0:
            continue
        Gc, Hc, _ = scalar.decode(first, second, node.weight_bits)
        key, place = scalar.category_rank(Gc, Hc, node.G, node.H, node.lam), present
        while place > 0 and rank[U(place - 1)] > key:
            rank[U(place)], order[U(place)] = rank[U(place - 1)], order[U(place - 1)]
            place -= 1
        rank[place], order[place] = key, category
        present += 1
    first_sum = second_sum = 0
    for place in range(present):
        first, second = _own_sums(histogram, order[place])
        first_sum, second_sum = first_sum + first, second_sum + second
        running[place, 0], running[place, 1] = first_sum, second_sum
    return present


@inner
def _make_split(
    index: int, histograms: ndarray, best: ndarray, search: Search, tree: Growth, scratch: Scratch
) -> None:
    columns, rules, level = search
    node, top = _node(index, tree, rules), 0.0
    for contrast in best:
        top = max(top, contrast)
    gain = scalar.gain(top, node.G, node.H, node.lam)
    if not gain > scalar.rounding_gain(node.G, node.H, node.W, rules):
        return
    column = 0
    while best[column] < top * scalar.TIE:
        column += 1
    histogram, unordered = histograms[column], columns.unordered[column]
    cuts = _search(histogram, columns.bin_count[column], unordered, rules.monotone[column], node, scratch)[1]
    missing_left = cut = 0
    while scratch.contrast[missing_left, cut] < top * scalar.TIE:
        missing_left, cut = (1, 0) if cut + 1 == cuts else (missing_left, cut + 1)

    running = scratch.running if unordered else histogram
    first = running[cut, 0] + missing_left * histogram[MISSING, 0]
    second = running[cut, 1] + missing_left * histogram[MISSING, 1]
    moves_left = scalar.moves_left(scalar.decode(first, second, node.weight_bits)[2], node.W)
    if not moves_left:
        first, second = tree.sums[index, 0] - first, tree.sums[index, 1] - second
    new = index + (1 << level)
    tree.column[new], tree.gain[new] = column, gain
    tree.sums[new, 0], tree.sums[new, 1] = first, second
    tree.sums[index, 0] -= first
    tree.sums[index, 1] -= second

    moves = tree.moves[new]
    for place in range(
        0 if moves_left else cut + 1, cut + 1 if moves_left else cuts if unordered else MISSING
    ):
        moved = scratch.order[place] if unordered else place
        moves[moved >> 3] |= 1 << (moved & 7)
    if not unordered and columns.has_missing[column] and (missing_left == 1) == moves_left:
        moves[MISSING >> 3] |= 1 << (MISSING & 7)
