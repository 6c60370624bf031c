"""Histograms of the nodes that are new at a level.

A stored histogram holds running sums over a column's bins, and the missing bin's own sum. Both subtraction and
the search for a cut can then work on many bins at once.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from taylorjax.boosting.kernels.cpu.compiling import Turn, choice, inlined, inner
from taylorjax.boosting.kernels.cpu.intrinsics import add_word, prefetch, running_pairs
from taylorjax.boosting.kernels.cpu.rows import SAMPLED, Sorted
from taylorjax.boosting.tree.layout import BINS, MISSING, Growth, Search

U = np.uint64
GROUP = 8  # columns in a word; their table fills the first-level cache
LINE = 8  # words in a cache line, which one pass over a node's rows takes together
BATCH = 4096  # rows gathered before they are counted, so that counting reads consecutive memory
LOOK_AHEAD = 24
NODE_COST = 200  # clearing and storing a histogram costs as much as counting this many rows


class Spill(NamedTuple):
    """Where a task that starts in the middle of a node's rows leaves its share."""

    histogram: ndarray  # (tasks, LINE * GROUP columns at most, BINS, 2)
    place: ndarray  # (tasks, 2): the node, or -1, and the first column


class _Part(NamedTuple):
    """Work to count: the columns from one word on, for a node's rows from `skip` to `stop`."""

    word: int
    node: int
    skip: int
    stop: int


class _Scratch(NamedTuple):
    words: ndarray
    coded: ndarray
    tables: ndarray


@inner
def histograms(
    turn: Turn,
    words: ndarray,
    rows: Sorted,
    tree: Growth,
    search: Search,
    in_cache: bool,
    store: ndarray,
    spill: Spill,
) -> None:
    """In stage 0 each task counts an equal stretch of all the work. Stage 1 adds up what tasks shared.

    The work runs through the columns in order, so a thread keeps its columns from level to level. A table that
    is `in_cache` is read where it lies, a word at a time; a larger one is gathered, a cache line at a time.
    """
    bin_count, rules, level = search.columns.bin_count, search.rules, search.level
    line, task, tasks = 1 if in_cache else LINE, turn.task, turn.tasks
    if turn.stage == 1:
        for other in range(len(spill.place)):
            node, first = spill.place[other, 0], spill.place[other, 1]
            if node >= 0:
                for k in range(task, min(line * GROUP, len(bin_count) - first), tasks):
                    add_histogram(store[node, first + k], spill.histogram[other, k], bin_count[first + k], 1)
        return
    first = (1 << level) >> 1
    costs, total = np.zeros(max(first, 1), np.int64), 0
    for parent in range(len(costs)):
        if choice.may_split(parent, level, tree, rules):  # the heavier of the pair
            costs[parent] = NODE_COST
            for spans in rows.spans:
                costs[parent] += spans[SAMPLED, first + parent, 1] - spans[SAMPLED, first + parent, 0]
            total += len(bin_count) * costs[parent]
    groups = min(line, words.shape[1])
    room = np.empty(groups * GROUP * BINS * 2 + 8, np.int64)
    aligned = room[8 - np.int64(room.ctypes.data % U(64)) // 8 :][: len(room) - 8]
    tables = aligned.reshape(groups, GROUP, BINS, 2)
    scratch = _Scratch(np.empty((groups, BATCH + 8), np.uint64), np.empty((BATCH, 2), np.int64), tables)
    begin, end = total * task // tasks, total * (task + 1) // tasks
    spill.place[task, 0] = -1
    for word in range(0, words.shape[1], line):
        span = slice(word * GROUP, (word + line) * GROUP)
        counts = bin_count[span]
        for parent in range(len(costs)):
            low, high = begin // len(counts), min(end // len(counts), costs[parent])
            if max(low, 0) < high:
                node = first + parent
                if low > 0:
                    spill.place[task, 0], spill.place[task, 1] = node, span.start
                out = spill.histogram[task] if low > 0 else store[node][span]
                part = _Part(word, node, max(low - NODE_COST, 0), high - NODE_COST)
                if in_cache:
                    _count_in_place(words, rows, part, counts, tables[0], out)
                else:
                    _count_gathered(words, rows, part, counts, scratch, out)
            begin, end = begin - len(counts) * costs[parent], end - len(counts) * costs[parent]


@inlined
def _stretch(rows: Sorted, block: int, node: int, skip: int, stop: int) -> tuple[ndarray, int, int]:
    """The block's part of the node's rows from `skip` to `stop`, and those two as the next block sees them."""
    begin, end = rows.spans[block, SAMPLED, node, 0], rows.spans[block, SAMPLED, node, 1]
    order = rows.order[block][begin + max(skip, 0) : min(begin + max(stop, 0), end)]
    return order, skip - (end - begin), stop - (end - begin)


@inner
def _count_in_place(
    words: ndarray, rows: Sorted, part: _Part, counts: ndarray, table: ndarray, out: ndarray
) -> None:
    word, node, skip, stop = part
    _clear(table, counts)
    for block in range(len(rows.order)):
        order, skip, stop = _stretch(rows, block, node, skip, stop)
        if len(order):
            own, coded = words[block * rows.order.shape[1] :], rows.coded[block * rows.order.shape[1] :]
            row, value = order[0], own[order[0], U(word)]
            for following in order[1:]:
                next_value = own[following, U(word)]  # loaded before the stores, so as not to wait for them
                add_word(table, value, coded, row, len(counts))
                row, value = following, next_value
            add_word(table, value, coded, row, len(counts))
    _accumulate(table, counts, out)


@inner
def _count_gathered(
    words: ndarray, rows: Sorted, part: _Part, counts: ndarray, scratch: _Scratch, out: ndarray
) -> None:
    word, node, skip, stop = part
    groups, filled, fresh = (len(counts) + GROUP - 1) // GROUP, 0, True
    for block in range(len(rows.order)):
        order, skip, stop = _stretch(rows, block, node, skip, stop)
        offset = block * rows.order.shape[1]
        while len(order):
            if filled == BATCH:
                for group in range(groups):
                    table, own = scratch.tables[group], counts[group * GROUP :][:GROUP]
                    _count_batch(table, fresh, own, scratch.words[group], scratch.coded, filled)
                filled, fresh = 0, False
            batch, order = order[: BATCH - filled], order[BATCH - filled :]
            _gather(words[offset:], word, groups, rows.coded[offset:], batch, scratch, filled)
            filled += len(batch)
    for group in range(groups):
        # A small node needs only one table, which then stays in the first-level cache.
        table, own = scratch.tables[0 if fresh else group], counts[group * GROUP :][:GROUP]
        _count_batch(table, fresh, own, scratch.words[group], scratch.coded, filled)
        _accumulate(table, own, out[group * GROUP :])


@inlined
def _gather(
    words: ndarray, word: int, groups: int, coded: ndarray, order: ndarray, to: _Scratch, at: int
) -> None:
    to_words, to_coded = to.words, to.coded
    for position in range(-min(LOOK_AHEAD, len(order)), len(order)):
        ahead = U(order[U(min(position + LOOK_AHEAD, len(order) - 1))])
        prefetch(words, ahead * U(words.shape[1]) + U(word))
        prefetch(words, ahead * U(words.shape[1]) + U(word + groups - 1))
        prefetch(coded, U(2) * ahead)
        if position >= 0:
            i, place = order[U(position)], U(at + position)
            to_coded[place, 0], to_coded[place, 1] = coded[i, 0], coded[i, 1]
            for group in range(LINE):
                if group < groups:
                    to_words[group, place] = words[i, U(word + group)]


@inner
def _count_batch(
    table: ndarray, fresh: bool, counts: ndarray, words: ndarray, coded: ndarray, size: int
) -> None:
    if fresh:
        _clear(table, counts)
    word = words[0]
    for i in range(U(size)):
        following = words[i + U(1)]
        add_word(table, word, coded, i, len(counts))
        word = following


@inlined
def _clear(table: ndarray, counts: ndarray) -> None:
    for k in range(len(counts)):
        for b in range(U(counts[k])):
            table[k, b, 0] = table[k, b, 1] = 0
        table[k, MISSING, 0] = table[k, MISSING, 1] = 0


@inlined
def _accumulate(table: ndarray, counts: ndarray, out: ndarray) -> None:
    for k in range(len(counts)):
        running_pairs(out[k], table[k], counts[k])
        out[k, MISSING, 0], out[k, MISSING, 1] = table[k, MISSING, 0], table[k, MISSING, 1]


@inlined
def add_histogram(target: ndarray, source: ndarray, bins: int, sign: int) -> None:
    """`target += sign * source` on the bins in use."""
    a, b = target.reshape(-1), source.reshape(-1)
    for i in range(U(2 * bins)):
        a[i] += sign * b[i]
    target[MISSING, 0] += sign * source[MISSING, 0]
    target[MISSING, 1] += sign * source[MISSING, 1]
