"""Histograms of the nodes that are new at a level.

A stored histogram holds running sums over a column's bins, and the missing bin's own sum. Both subtraction and
the search for a cut can then work on many bins at once.
"""

from typing import Any

import numpy as np

from taylorjax.boosting import formulas
from taylorjax.boosting.kernels.cpu.compiling import inlined, inner
from taylorjax.boosting.kernels.cpu.intrinsics import add_word, prefetch
from taylorjax.boosting.kernels.cpu.rows import SAMPLED, Rows
from taylorjax.boosting.layout import BINS, MISSING, NO_SPLIT, Growth, Rules

U = np.uint64
GROUP = 8  # columns in a word; their table fills the first-level cache
LOOK_AHEAD = 16


@inlined
def may_split(node: int, level: int, tree: Growth, rules: Rules) -> bool:
    """Whether the level above made or split this node, and it is heavy enough for two leaves."""
    W = formulas.decode(tree.sums[node, 0], tree.sums[node, 1], rules.weight_bits)[2]
    return (level == 0 or tree.column[node | ((1 << level) >> 1)] != NO_SPLIT) and W >= 2 * rules.min_leaf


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
    store: Any,
    spill: Any,
) -> None:
    """Stage 0 counts, and stage 1 adds up the parts of nodes that several tasks shared."""
    first, blocks = (1 << level) >> 1, len(rows.order)
    units = max(first, 1) * len(words)
    parts = max(1, min(len(spill) // units, blocks))
    if stage == 1 and parts == 1:
        return
    table = np.empty((GROUP, BINS, 2), np.int64)
    for job in range(task, units * parts if stage == 0 else units, tasks):
        part, unit = divmod(job, units)
        parent, group = divmod(unit, len(words))
        if not may_split(parent, level, tree, rules):  # the heavier of the pair
            continue
        span = slice(group * GROUP, (group + 1) * GROUP)
        counts, out = bin_count[span], store[first + parent][span]
        if stage == 0:
            for k in range(len(counts)):
                table[k].reshape(-1)[: 2 * counts[k]] = 0
                table[k, MISSING, 0] = table[k, MISSING, 1] = 0
            for block in range(blocks * part // parts, blocks * (part + 1) // parts):
                _count(table, len(counts), words[group], rows, block, first + parent)
            _accumulate(table, counts, spill[job] if part else out)
        else:
            for other in range(1, parts):
                for k in range(len(counts)):
                    add_histogram(out[k], spill[other * units + unit, k], counts[k], 1)


@inlined
def _count(table: Any, width: int, words: Any, rows: Rows, block: int, node: int) -> None:
    offset = block * rows.order.shape[1]
    order, values, coded = rows.order[block], words[offset:], rows.coded[offset:]
    begin, end = rows.spans[block, SAMPLED, node, 0], rows.spans[block, SAMPLED, node, 1]
    if node == 0 and width == GROUP:
        for position in range(U(begin), U(end)):
            i = order[position]
            add_word(table, values[i], coded, i, GROUP)
        return
    for position in range(U(begin), U(end)):
        ahead = U(order[min(position + U(LOOK_AHEAD), U(end - 1))])
        prefetch(values, ahead)
        prefetch(coded, U(2) * ahead)
        i = order[position]
        add_word(table, values[i], coded, i, width)


@inlined
def _accumulate(table: Any, counts: Any, out: Any) -> None:
    for k in range(len(counts)):
        first = second = 0
        for b in range(U(counts[k])):
            first, second = first + table[k, b, 0], second + table[k, b, 1]
            out[k, b, 0], out[k, b, 1] = first, second
        out[k, MISSING, 0], out[k, MISSING, 1] = table[k, MISSING, 0], table[k, MISSING, 1]


@inlined
def add_histogram(target: Any, source: Any, bins: int, sign: int) -> None:
    """`target += sign * source` on the bins in use."""
    a, b = target.reshape(-1), source.reshape(-1)
    for i in range(U(2 * bins)):
        a[i] += sign * b[i]
    target[MISSING, 0] += sign * source[MISSING, 0]
    target[MISSING, 1] += sign * source[MISSING, 1]
