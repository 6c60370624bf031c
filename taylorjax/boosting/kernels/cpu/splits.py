"""The search of a level's histograms for each node's best split. What is best is `formulas`' business."""

from typing import Any, NamedTuple

import numpy as np

from taylorjax.boosting import formulas
from taylorjax.boosting.kernels.cpu.compiling import inlined, inner, share
from taylorjax.boosting.kernels.cpu.histograms import add_histogram, may_split
from taylorjax.boosting.layout import BINS, MISSING, Columns, Growth, Rules

U = np.uint64


class Node(NamedTuple):
    G: float
    H: float
    W: float
    lam: float
    lower: float
    upper: float
    weight_bits: int
    min_leaf: float


class Scratch(NamedTuple):
    contrast: Any  # of each cut, with the missing rows on the right and then on the left
    order: Any  # the categories present, by rank
    rank: Any
    running: Any  # their running sums in that order


@inner
def split(
    stage: int,
    task: int,
    tasks: int,
    columns: Columns,
    rules: Rules,
    level: int,
    store: Any,
    tree: Growth,
    best: Any,
) -> None:
    """Stage 0 finds the best contrast of each node and column, and stage 1 makes each node's split."""
    scratch = Scratch(
        np.empty((2, BINS)), np.empty(BINS, np.int64), np.empty(BINS), np.empty((BINS, 2), np.int64)
    )
    if stage == 1:
        for node in share(1 << level, task, tasks):
            if may_split(node, level, tree, rules):
                _make_split(node, level, store[node], best[node], columns, tree, rules, scratch)
        return
    first, width = (1 << level) >> 1, store.shape[1]
    span = share(width, task, tasks)
    for parent in range(max(first, 1)):
        if not may_split(parent, level, tree, rules):
            continue
        heavy, light = _node(parent, tree, rules), _node(first + parent, tree, rules)
        heavy_start = formulas.window_start(parent, level, rules)
        light_start = formulas.window_start(first + parent, level, rules)
        both = level > 0 and may_split(first + parent, level, tree, rules)
        for column in span:
            bins, unordered, sign = (
                columns.bin_count[column],
                columns.unordered[column],
                rules.monotone[column],
            )
            if level > 0:
                add_histogram(store[parent, column], store[first + parent, column], bins, -1)
            for side in range(1 + both):
                node, top = parent + side * first, 0.0
                if formulas.in_window(column, light_start if side else heavy_start, rules):
                    top = _search(
                        store[node, column], bins, unordered, sign, light if side else heavy, scratch
                    )[0]
                best[node, column] = top


@inlined
def _node(node: int, tree: Growth, rules: Rules) -> Node:
    G, H, W = formulas.decode(tree.sums[node, 0], tree.sums[node, 1], rules.weight_bits)
    lam = formulas.penalty(H, W, rules)
    return Node(G, H, W, lam, tree.lower[node], tree.upper[node], rules.weight_bits, rules.min_leaf)


@inlined
def _search(
    histogram: Any, bins: int, unordered: bool, sign: int, node: Node, scratch: Scratch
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
def _try_cuts(running: Any, cuts: int, first: int, second: int, sign: int, node: Node, out: Any) -> float:
    G, H, W, lam, lower, upper, weight_bits, min_leaf = node
    top = np.int64(
        0
    )  # floats that are not negative order as their bits do, and an integer maximum vectorises
    for cut in range(cuts):
        GL, HL, WL = formulas.decode(
            running[U(2 * cut)] + first, running[U(2 * cut + 1)] + second, weight_bits
        )
        contrast = formulas.contrast(GL, HL, WL, G, H, W, lam, min_leaf)
        out[U(cut)] = contrast
        top = max(top, np.float64(contrast).view(np.int64))
    if sign != 0:
        top = np.int64(0)
        for cut in range(cuts):
            GL, HL, WL = formulas.decode(running[2 * cut] + first, running[2 * cut + 1] + second, weight_bits)
            out[cut] *= formulas.respects(sign, GL, HL, G, H, lam, lower, upper)
            top = max(top, np.float64(out[cut]).view(np.int64))
    return np.int64(top).view(np.float64)


@inlined
def _own_sums(histogram: Any, category: int) -> tuple[int, int]:
    if category == 0 or category == MISSING:
        return histogram[category, 0], histogram[category, 1]
    return histogram[category, 0] - histogram[category - 1, 0], histogram[category, 1] - histogram[
        category - 1, 1
    ]


@inner
def _sort_categories(histogram: Any, bins: int, node: Node, order: Any, rank: Any, running: Any) -> int:
    present = 0
    for index in range(bins + 1):
        category = index if index < bins else MISSING
        first, second = _own_sums(histogram, category)
        if second == 0:
            continue
        Gc, Hc, _ = formulas.decode(first, second, node.weight_bits)
        key, place = formulas.category_rank(Gc, Hc, node.G, node.H, node.lam), present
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
    index: int,
    level: int,
    histograms: Any,
    best: Any,
    columns: Columns,
    tree: Growth,
    rules: Rules,
    scratch: Scratch,
) -> None:
    node, top = _node(index, tree, rules), 0.0
    for contrast in best:
        top = max(top, contrast)
    gain = formulas.gain(top, node.G, node.H, node.lam)
    if not gain > formulas.rounding_gain(node.G, node.H, node.W, rules):
        return
    column = 0
    while best[column] < top * formulas.TIE:
        column += 1
    histogram, unordered = histograms[column], columns.unordered[column]
    cuts = _search(histogram, columns.bin_count[column], unordered, rules.monotone[column], node, scratch)[1]
    missing_left = cut = 0
    while scratch.contrast[missing_left, cut] < top * formulas.TIE:
        missing_left, cut = (1, 0) if cut + 1 == cuts else (missing_left, cut + 1)

    running = scratch.running if unordered else histogram
    first = running[cut, 0] + missing_left * histogram[MISSING, 0]
    second = running[cut, 1] + missing_left * histogram[MISSING, 1]
    moves_left = formulas.moves_left(formulas.decode(first, second, node.weight_bits)[2], node.W)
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
