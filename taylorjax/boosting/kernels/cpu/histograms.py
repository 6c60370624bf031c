"""Histograms of the nodes that are new at a level.

A stored histogram holds running sums over a column's bins, and the missing bin's own sum. Both subtraction and
the search for a cut can then work on many bins at once.
"""

from typing import Any, NamedTuple

import numpy as np

from taylorjax.boosting import formulas
from taylorjax.boosting.kernels.cpu.compiling import inlined, inner
from taylorjax.boosting.kernels.cpu.intrinsics import add_word, prefetch, running_pairs
from taylorjax.boosting.kernels.cpu.rows import SAMPLED, Rows
from taylorjax.boosting.layout import BINS, MISSING, NO_SPLIT, Growth, Rules

U = np.uint64
GROUP = 8  # columns in a word; their table fills the first-level cache
LINE = 8  # words in a cache line, which one pass over a node's rows takes together
BATCH = 4096  # rows gathered before they are counted, so that counting reads consecutive memory
LOOK_AHEAD = 24
NODE_COST = 200  # clearing and storing a histogram costs as much as counting this many rows


class Spill(NamedTuple):
    """Where a task that starts in the middle of a node's rows leaves its share."""

    histogram: Any  # (tasks, LINE * GROUP columns at most, BINS, 2)
    place: Any  # (tasks, 2): the node, or -1, and the first column


class _Scratch(NamedTuple):
    words: Any
    coded: Any
    tables: Any


@inlined
def may_split(node: int, level: int, tree: Growth, rules: Rules) -> bool:
    """Whether the level above made or split this node, and it is heavy enough for two leaves."""
    W = formulas.decode(tree.sums[node, 0], tree.sums[node, 1], rules.weight_bits)[2]
    return (level == 0 or tree.column[node | ((1 << level) >> 1)] != NO_SPLIT) and 2 * rules.min_leaf <= W


@inner
def histograms(
    stage: int,
    task: int,
    tasks: int,
    words: Any,
    rows: Rows,
    bin_count: Any,
    tree: Growth,
    rules: Rules,
    level: int,
    in_cache: bool,
    store: Any,
    spill: Spill,
) -> None:
    """In stage 0 each task counts an equal stretch of all the work. Stage 1 adds up what tasks shared.

    The work runs through the columns in order, so a thread keeps its columns from level to level. A table that
    is `in_cache` is read where it lies, a word at a time; a larger one is gathered, a cache line at a time.
    """
    line = 1 if in_cache else LINE
    if stage == 1:
        for other in range(len(spill.place)):
            node, first = spill.place[other, 0], spill.place[other, 1]
            if node >= 0:
                for k in range(task, min(line * GROUP, len(bin_count) - first), tasks):
                    add_histogram(store[node, first + k], spill.histogram[other, k], bin_count[first + k], 1)
        return
    first = (1 << level) >> 1
    costs, total = np.zeros(max(first, 1), np.int64), 0
    for parent in range(len(costs)):
        if may_split(parent, level, tree, rules):  # the heavier of the pair
            costs[parent] = NODE_COST
            for spans in rows.spans:
                costs[parent] += spans[SAMPLED, first + parent, 1] - spans[SAMPLED, first + parent, 0]
            total += len(bin_count) * costs[parent]
    groups = min(line, words.shape[1])
    room = np.empty(groups * GROUP * BINS * 2 + 8, np.int64)
    tables = room[8 - np.int64(room.ctypes.data % U(64)) // 8 :][: len(room) - 8].reshape(
        groups, GROUP, BINS, 2
    )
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
                skip, stop = max(low - NODE_COST, 0), high - NODE_COST
                if in_cache:
                    _count_in_place(words, word, rows, node, skip, stop, counts, tables[0], out)
                else:
                    _count_gathered(words, word, rows, node, skip, stop, counts, scratch, out)
            begin, end = begin - len(counts) * costs[parent], end - len(counts) * costs[parent]


@inlined
def _stretch(rows: Rows, block: int, node: int, skip: int, stop: int) -> tuple[Any, int, int]:
    """The block's part of the node's rows from `skip` to `stop`, and those two as the next block sees them."""
    begin, end = rows.spans[block, SAMPLED, node, 0], rows.spans[block, SAMPLED, node, 1]
    order = rows.order[block][begin + max(skip, 0) : min(begin + max(stop, 0), end)]
    return order, skip - (end - begin), stop - (end - begin)


@inner
def _count_in_place(
    words: Any, word: int, rows: Rows, node: int, skip: int, stop: int, counts: Any, table: Any, out: Any
) -> None:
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
    words: Any,
    word: int,
    rows: Rows,
    node: int,
    skip: int,
    stop: int,
    counts: Any,
    scratch: _Scratch,
    out: Any,
) -> None:
    groups, filled, fresh = (len(counts) + GROUP - 1) // GROUP, 0, True
    for block in range(len(rows.order)):
        order, skip, stop = _stretch(rows, block, node, skip, stop)
        offset = block * rows.order.shape[1]
        while len(order):
            if filled == BATCH:
                for group in range(groups):
                    own = counts[group * GROUP :][:GROUP]
                    _count_batch(
                        scratch.tables[group], fresh, own, scratch.words[group], scratch.coded, filled
                    )
                filled, fresh = 0, False
            batch, order = order[: BATCH - filled], order[BATCH - filled :]
            _gather(
                words[offset:], word, groups, rows.coded[offset:], batch, scratch.words, scratch.coded, filled
            )
            filled += len(batch)
    for group in range(groups):
        # A small node needs only one table, which then stays in the first-level cache.
        table, own = scratch.tables[0 if fresh else group], counts[group * GROUP :][:GROUP]
        _count_batch(table, fresh, own, scratch.words[group], scratch.coded, filled)
        _accumulate(table, own, out[group * GROUP :])


@inlined
def _gather(
    words: Any, word: int, groups: int, coded: Any, order: Any, to_words: Any, to_coded: Any, at: int
) -> None:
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
def _count_batch(table: Any, fresh: bool, counts: Any, words: Any, coded: Any, size: int) -> None:
    if fresh:
        _clear(table, counts)
    word = words[0]
    for i in range(U(size)):
        following = words[i + U(1)]
        add_word(table, word, coded, i, len(counts))
        word = following


@inlined
def _clear(table: Any, counts: Any) -> None:
    for k in range(len(counts)):
        for b in range(U(counts[k])):
            table[k, b, 0] = table[k, b, 1] = 0
        table[k, MISSING, 0] = table[k, MISSING, 1] = 0


@inlined
def _accumulate(table: Any, counts: Any, out: Any) -> None:
    for k in range(len(counts)):
        running_pairs(out[k], table[k], counts[k])
        out[k, MISSING, 0], out[k, MISSING, 1] = table[k, MISSING, 0], table[k, MISSING, 1]


@inlined
def add_histogram(target: Any, source: Any, bins: int, sign: int) -> None:
    """`target += sign * source` on the bins in use."""
    a, b = target.reshape(-1), source.reshape(-1)
    for i in range(U(2 * bins)):
        a[i] += sign * b[i]
    target[MISSING, 0] += sign * source[MISSING, 0]
    target[MISSING, 1] += sign * source[MISSING, 1]
