"""Growing trees from lists of cells, with no histogram for each node, so that time and memory follow the cells.

Each level reads every column once. Node 0, which keeps nearly all the rows when splits are on rare values, gets its
sums by subtraction from the root's. What a node then lacks of its total is in the column's usual bin.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from numpy import ndarray

from taylorjax.boosting.kernels.cpu.cells import Runs
from taylorjax.boosting.kernels.cpu.compiling import Turn, choice, inlined, inner, scalar, share, uncounted
from taylorjax.boosting.kernels.cpu.histograms import LOOK_AHEAD
from taylorjax.boosting.kernels.cpu.intrinsics import prefetch
from taylorjax.boosting.kernels.cpu.rows import encode
from taylorjax.boosting.kernels.cpu.splits import (
    Scratch,
    first_best,
    make_split,
    new_scratch,
    try_column,
    try_cuts,
)
from taylorjax.boosting.tree.cuts import Node
from taylorjax.boosting.tree.layout import BINS, MISSING, NO_SPLIT, Coding, Growth, Search

U = np.uint64
type Pair = tuple[int, int]
# Columns are searched in so many blocks. Only a block's best contrast is kept, and winning blocks are read again.
BLOCKS = 256
_SLOT = BINS + 1  # a node's entries for one column: zeros, then one for each bin
_CLOSED, _UNMET = -2, -1
# Up to this share of the rows outside node 0, a branch on that is mostly foreseen. Every so many rows tell the share.
_FEW_MOVED, _STRIDE = 0.1, 61


class Placed(NamedTuple):
    coded: ndarray
    node: ndarray


class Store(NamedTuple):
    best: ndarray  # (nodes, blocks)
    root: ndarray  # (runs, 2): all the rows' running sums within each column


class _Tally(NamedTuple):
    """One column's running sums for each node that has cells in it. Nodes take slots of entries as they are met."""

    last: (
        ndarray  # each node's latest entry; _UNMET before it has any, and _CLOSED if it is not to be searched
    )
    last_bin: ndarray
    start: ndarray  # of each node's sample of columns
    node: ndarray  # in each slot
    bin: ndarray  # of each entry
    running: ndarray
    histogram: ndarray  # one node's, as `histograms` would store it
    sums: ndarray  # each node's in one run
    spread: np.bool_  # so many rows have left node 0 that testing each for it does not pay


@inner
def start(
    turn: Turn, g: ndarray, h: ndarray, sample: ndarray, coding: Coding, rows: Placed, sums: ndarray
) -> None:
    span = share(len(g), turn)
    part = slice(span.start, span.stop)
    encode(g[part], h[part], sample[part], coding, rows.coded[part].reshape(-1), sums[turn.task])
    rows.node[part] = 0


@inlined
def _moves(tree: Growth, split: int, number: int) -> int | Array:
    return (tree.moves[split, number >> 3] >> (number & 7)) & 1


@inner
def descend(turn: Turn, runs: Runs, tree: Growth, level: int, node: ndarray) -> None:
    """Move the rows through a level's splits: all as the usual bin goes, then those that have a cell."""
    if level < 0:
        return
    count, read = 1 << level, np.zeros(len(runs.usual), np.bool_)
    column, usually = tree.column[count:], np.zeros(count, np.uint16)
    for parent in range(count):
        usually[parent] = _moves(tree, count + parent, runs.usual[column[parent]]) << level
    for i in range(len(node)):
        node[i] |= usually[node[i]]
    for c in column[:count]:
        if c != NO_SPLIT and not read[c]:
            read[c], end = True, runs.ends[c]
            for run in range(runs.first[c], runs.first[c + 1]):
                for row in runs.row[end : end + runs.size[run]]:
                    parent = node[row] & (count - 1)
                    if column[parent] == c:
                        node[row] = parent | _moves(tree, count + parent, runs.bin[run]) << level
                end += runs.size[run]


@inner
def split(turn: Turn, runs: Runs, rows: Placed, search: Search, tree: Growth, store: Store) -> None:
    """Stage 0 finds the best contrast of each node and block. Stage 1 splits each node in the block that won."""
    rules, level, count, width = search.rules, search.level, 1 << search.level, len(runs.usual)
    entries, scratch, blocks = min(count, len(rows.node)) * _SLOT, new_scratch(), store.best.shape[1]
    lists = np.empty(entries, np.int64), np.empty((entries, 2), np.int64), np.empty((BINS, 2), np.int64)
    by_node = np.empty((4, count), np.int64)
    spread, sums = (
        np.count_nonzero(rows.node[::_STRIDE]) * _STRIDE > _FEW_MOVED * len(rows.node),
        np.empty((count, 2), np.int64),
    )
    tally = _Tally(by_node[0], by_node[1], by_node[2], by_node[3], lists[0], lists[1], lists[2], sums, spread)
    winner, top = np.full(count, -1), np.zeros(count)
    for index in range(count):
        tally.start[index] = scalar.window_start(index, level, rules)
        if turn.stage:
            winner[index], top[index] = first_best(store.best[index])
    # Tasks take turns, since columns with many cells often lie together.
    for block in range(turn.task, blocks, turn.tasks):
        waiting, columns = 0, (width * block // blocks, width * (block + 1) // blocks)
        for index in range(count):
            won = winner[index] == block and top[index] > 0
            is_open = won if turn.stage else choice.may_split(index, level, tree, rules)
            tally.last[index], waiting = _UNMET if is_open else _CLOSED, waiting + is_open
        if waiting:
            if level == turn.stage == 0:
                _sum_root(runs, columns, rows.coded, store.root)
            _scan(runs, columns, rows, store.root, search, tree, tally, scratch, top, turn.stage)
        for index in range(0 if turn.stage else count):
            store.best[index, block], top[index] = top[index], 0


@uncounted
def _sum_root(runs: Runs, columns: Pair, coded: ndarray, root: ndarray) -> None:
    row_of, end = runs.row, U(runs.ends[columns[0]])
    for column in range(columns[0], columns[1]):
        first = second = 0
        for run in range(U(runs.first[column]), U(runs.first[column + 1])):
            begin, end = end, end + U(runs.size[run])
            for i in range(begin, end):
                first, second = first + coded[U(row_of[i]), 0], second + coded[U(row_of[i]), 1]
            root[run, 0], root[run, 1] = first, second


@uncounted
def _scan(
    runs: Runs,
    columns: Pair,
    rows: Placed,
    root: ndarray,
    search: Search,
    tree: Growth,
    tally: _Tally,
    scratch: Scratch,
    top: ndarray,
    splits: int,
) -> None:
    """Raise each open node's `top` contrast by these columns, or else split it in the first that reaches that."""
    long_run = U(len(tally.sums) if tally.spread else len(runs.row))
    for column in range(columns[0], columns[1]):
        for slot in range(_tally(runs, column, rows, root, search.level, long_run, tally)):
            index, usual = tally.node[slot], runs.usual[column]
            if tally.last[index] == _CLOSED:
                continue
            span, tally.last[index] = (slot * _SLOT, tally.last[index]), _UNMET
            if not choice.may_use(index, column, tally.start[index], tree, search):
                continue
            running, last = tally.running, span[1]
            rest = tree.sums[index, 0] - running[last, 0], tree.sums[index, 1] - running[last, 1]
            node = choice.node_at(index, tree, search.rules)
            contrast = _search(tally, span, usual, rest, column, search, node, scratch)
            if not splits:
                top[index] = max(top[index], contrast)
            elif choice.is_best(contrast, top[index]):
                _fill_histogram(tally, span, usual, rest, search.columns.bin_count[column])
                make_split(index, column, tally.histogram, top[index], search, tree, scratch)
                tally.last[index] = _CLOSED


@inlined
def _tally(
    runs: Runs, column: int, rows: Placed, root: ndarray, level: int, long_run: int, tally: _Tally
) -> int:
    """Return the number of slots taken, of which the first is node 0's. Long runs are summed by node first."""
    (coded, node), running, bins, sums, row_of = rows, tally.running, tally.bin, tally.sums, runs.row
    taken, own, end, gone_first, gone_second = 1, U(0), U(runs.ends[column]), 0, 0
    tally.node[0] = running[0, 0] = running[0, 1] = 0
    for run in range(U(runs.first[column]), U(runs.first[column + 1])):
        number, begin, end = runs.bin[run], end, end + U(runs.size[run] if level else 0)
        if end - begin > long_run:
            sums[:] = 0
            for i in range(begin, end):
                row = U(row_of[i])
                sums[node[row], 0] += coded[row, 0]
                sums[node[row], 1] += coded[row, 1]
            for index in range(1, len(sums)):
                if sums[index, 1]:
                    gone_first, gone_second = gone_first + sums[index, 0], gone_second + sums[index, 1]
                    taken = _add(tally, taken, index, number, sums[index, 0], sums[index, 1])
        else:
            for i in range(begin, end):
                row = U(row_of[i])
                if node[row]:
                    prefetch(coded, U(2) * U(row_of[min(i + U(LOOK_AHEAD), U(len(row_of) - 1))]))
                    gone_first, gone_second = gone_first + coded[row, 0], gone_second + coded[row, 1]
                    taken = _add(tally, taken, node[row], number, coded[row, 0], coded[row, 1])
        own += U(1)
        running[own, 0], running[own, 1], bins[own] = (
            root[run, 0] - gone_first,
            root[run, 1] - gone_second,
            number,
        )
    if tally.last[0] != _CLOSED:
        tally.last[0] = own
    return taken


@inlined
def _add(tally: _Tally, taken: int, index: int, number: int, first: int, second: int) -> int:
    """Add to a node's sums in this bin, and return the slots now taken."""
    running, last = tally.running, tally.last[U(index)]
    if last < 0:
        if last == _CLOSED:
            return taken
        last, tally.node[U(taken)], tally.last_bin[U(index)], taken = taken * _SLOT, index, -1, taken + 1
        running[U(last), 0] = running[U(last), 1] = 0
    place = U(last) + U(tally.last_bin[U(index)] != number)
    running[place, 0], running[place, 1] = running[U(last), 0] + first, running[U(last), 1] + second
    tally.bin[place], tally.last_bin[U(index)], tally.last[U(index)] = number, number, place
    return taken


@inlined
def _search(
    tally: _Tally,
    span: Pair,
    usual: int,
    rest: Pair,
    column: int,
    search: Search,
    node: Node,
    scratch: Scratch,
) -> float:
    """The greatest contrast of a node that has this `span` of entries, and the `rest` in the usual bin."""
    (zeros, last), sign, unordered = span, search.rules.monotone[column], search.columns.unordered[column]
    if unordered or (last > zeros and tally.bin[last] == MISSING):
        bins = search.columns.bin_count[column]
        _fill_histogram(tally, span, usual, rest, bins)
        return try_column(tally.histogram, bins, unordered, sign, node, scratch)[0]
    # Empty bins add no cut. The usual bin is on the right of the cuts below it, and on the left of the others.
    below = zeros
    while below < last and tally.bin[below + 1] < usual:
        below += 1
    top = try_cuts(tally.running[below:], last - below, rest[0], rest[1], sign, node, scratch.rank)
    if below > zeros:
        top = max(top, try_cuts(tally.running[zeros + 1 :], below - zeros, 0, 0, sign, node, scratch.rank))
    return top


@inner
def _fill_histogram(tally: _Tally, span: Pair, usual: int, rest: Pair, bins: int) -> None:
    place, last = span
    for number in range(bins):
        place += place < last and tally.bin[place + 1] == number
        for k in range(2):
            tally.histogram[number, k] = tally.running[place, k] + (number >= usual) * rest[k]
    for k in range(2):
        tally.histogram[MISSING, k] = tally.running[last, k] - tally.running[place, k]
