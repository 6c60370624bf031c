"""The search of a level's histograms for each node's best split. What is best is `tree.cuts`' business."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from taylorjax.boosting.kernels.cpu.compiling import Turn, choice, inlined, inner, scalar, share
from taylorjax.boosting.kernels.cpu.histograms import add_histogram
from taylorjax.boosting.tree.cuts import Node
from taylorjax.boosting.tree.layout import BINS, MISSING, SET_BYTES, Growth, Search

U = np.uint64


class Scratch(NamedTuple):
    contrast: ndarray  # of each cut, with the missing rows on the right and then on the left
    order: ndarray  # the categories present, by rank
    rank: ndarray
    running: ndarray  # their running sums in that order
    place: ndarray  # of each bin in the order


@inlined
def new_scratch() -> Scratch:
    order, running = np.empty(BINS, np.int64), np.empty((BINS, 2), np.int64)
    return Scratch(np.empty((2, BINS)), order, np.empty(BINS), running, np.empty(BINS, np.int64))


@inner
def split(turn: Turn, search: Search, store: ndarray, tree: Growth, best: ndarray) -> None:
    """Stage 0 finds the best contrast of each node and column, and stage 1 makes each node's split."""
    (columns, rules, level), scratch = search, new_scratch()
    if turn.stage == 1:
        for index in share(1 << level, turn):
            if choice.may_split(index, level, tree, rules):
                column, top = first_best(best[index])
                make_split(index, column, store[index, column], top, search, tree, scratch)
        return
    first, width = (1 << level) >> 1, store.shape[1]
    span = share(width, turn)
    for parent in range(max(first, 1)):
        if not choice.may_split(parent, level, tree, rules):
            continue
        heavy, light = choice.node_at(parent, tree, rules), choice.node_at(first + parent, tree, rules)
        heavy_start = scalar.window_start(parent, level, rules)
        light_start = scalar.window_start(first + parent, level, rules)
        both = level > 0 and choice.may_split(first + parent, level, tree, rules)
        for column in span:
            bins, unordered = columns.bin_count[column], columns.unordered[column]
            sign = rules.monotone[column]
            if level > 0:
                add_histogram(store[parent, column], store[first + parent, column], bins, -1)
            for side in range(1 + both):
                index, top = parent + side * first, 0.0
                if choice.may_use(index, column, light_start if side else heavy_start, tree, search):
                    own = light if side else heavy
                    top = try_column(store[index, column], bins, unordered, sign, own, scratch)[0]
                best[index, column] = top


@inlined
def first_best(contrasts: ndarray) -> tuple[int, float]:
    """The place of the winner, and the greatest contrast."""
    place, top = 0, 0.0
    for contrast in contrasts:
        top = max(top, contrast)
    while not choice.is_best(contrasts[place], top):
        place += 1
    return place, top


@inlined
def try_column(
    histogram: ndarray, bins: int, unordered: bool, sign: int, node: Node, scratch: Scratch
) -> tuple[float, int]:
    """Fill `scratch.contrast`. Return its largest value and the number of cuts."""
    if unordered:
        cuts = _sort_categories(histogram, bins, node, scratch.order, scratch.rank, scratch.running)
        return try_cuts(scratch.running, cuts, 0, 0, sign, node, scratch.contrast[0]), cuts
    first, second = histogram[MISSING, 0], histogram[MISSING, 1]
    top = try_cuts(histogram, bins, 0, 0, sign, node, scratch.contrast[0])
    if second != 0:
        top = max(top, try_cuts(histogram, bins, first, second, sign, node, scratch.contrast[1]))
    return top, bins


@inner
def try_cuts(
    running: ndarray, cuts: int, first: int, second: int, sign: int, node: Node, out: ndarray
) -> float:
    """Each cut's left side has its pair of `running` sums, plus the pair `first` and `second`."""
    # Floats that are not negative order as their bits do, and an integer maximum vectorises.
    top, sums = np.int64(0), running.flat
    for cut in range(cuts):
        contrast = choice.contrast(sums[U(2 * cut)] + first, sums[U(2 * cut + 1)] + second, node)
        out[U(cut)] = contrast
        top = max(top, np.float64(contrast).view(np.int64))
    if sign != 0:
        top = np.int64(0)
        for cut in range(cuts):
            out[cut] *= choice.is_monotone(sign, sums[2 * cut] + first, sums[2 * cut + 1] + second, node)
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
        key, place = choice.rank(first, second, node), present
        if key == np.inf:
            continue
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
def make_split(
    index: int, column: int, histogram: ndarray, top: float, search: Search, tree: Growth, scratch: Scratch
) -> None:
    """Split a node at the column's first cut that ties with `top`, if that gains anything."""
    columns, rules, level = search
    node, new, unordered = choice.node_at(index, tree, rules), index + (1 << level), columns.unordered[column]
    gain = choice.gain(top, node, rules)
    if gain == 0:
        return
    cuts = try_column(histogram, columns.bin_count[column], unordered, rules.monotone[column], node, scratch)[
        1
    ]
    side = place = 0
    while not choice.is_best(scratch.contrast[side, place], top):
        side, place = (1, 0) if place + 1 == cuts else (side, place + 1)

    running = scratch.running if unordered else histogram
    left = running[place, 0] + side * histogram[MISSING, 0], running[place, 1] + side * histogram[MISSING, 1]
    moves_left = choice.moves_left(left[0], left[1], node)
    cut = choice.Cut(place, side == 1, moves_left, unordered, columns.has_missing[column])
    tree.column[new], tree.gain[new] = column, gain
    for k in range(2):
        tree.sums[new, k] = choice.moved(left[k], tree.sums[index, k], cut)
        tree.sums[index, k] -= tree.sums[new, k]

    places, moves = scratch.place, tree.moves[new]
    for number in range(BINS):
        places[number] = BINS if unordered else number
    for each in range(cuts if unordered else 0):
        places[scratch.order[each]] = each
    for byte in range(SET_BYTES):
        bits = 0
        for bit in range(8):
            number = 8 * byte + bit
            bits |= choice.bin_moves(number, places[U(number)], places[U(number)] < BINS, cut) << bit
        moves[byte] = bits
