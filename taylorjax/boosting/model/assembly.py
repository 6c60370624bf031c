"""Finished runs as a forest, joined to the one that they continued."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from taylorjax.boosting import kernels
from taylorjax.boosting.data.bins import BinnedColumn, stack, unstack
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.model.nodes import live_nodes, no_trees
from taylorjax.boosting.tree.layout import NO_SPLIT, Trees
from taylorjax.inputs.tables.table import on_host


class Draft(NamedTuple):
    """What a run has added to the scores of some outputs: a constant for each, and rounds of trees."""

    outputs: np.ndarray
    constant: np.ndarray
    columns: list[BinnedColumn]
    trees: Trees

    @property
    def rounds(self) -> int:
        return len(self.trees.value) // len(self.outputs)

    def sums(self, values: Any) -> np.ndarray:
        """All that it adds, as (outputs, rows)."""
        trees, columns = _join([(self.trees, self.columns, np.arange(count := len(self.trees.value)))], count)
        return kernels.ON_HOST.scorer(stack(columns), trees, self.constant)(on_host(values), count)


def assemble(earlier: Forest, drafts: list[Draft], rounds: int, level: np.ndarray) -> Forest:
    """`earlier` with so many more rounds. The last adds `level`, and the drafts' own constants."""
    outputs, first = earlier.outputs, len(earlier.trees.value)
    pieces, level = [(earlier.trees, unstack(earlier.binning), np.arange(first))], level.copy()
    for draft in drafts:
        places = first + (outputs * np.arange(draft.rounds)[:, None] + draft.outputs).ravel()
        pieces.append((draft.trees, draft.columns, places))
        level[draft.outputs] += draft.constant
    trees, columns = _join(pieces, first + rounds * outputs)
    if rounds:
        trees.value[-outputs:] += level[:, None] * live_nodes(Trees(*(array[-outputs:] for array in trees)))
    return dataclasses.replace(earlier, binning=stack(columns), trees=trees)


def _join(
    pieces: list[tuple[Trees, list[BinnedColumn], np.ndarray]], count: int
) -> tuple[Trees, list[BinnedColumn]]:
    """So many trees, each piece's at its places, without the columns and levels that none of them uses."""
    last_splits = [np.flatnonzero((piece.column != NO_SPLIT).any(0)).max(initial=1) for piece, *_ in pieces]
    joined = no_trees(count, width := 1 << int(max(last_splits)).bit_length())
    places: dict[Hashable, int] = {}
    kept: list[BinnedColumn] = []
    for piece, columns, numbers in pieces:
        piece = Trees(*(array[:, :width] for array in piece))
        piece = _without_splits(
            piece, ~piece.value.any(axis=1, keepdims=True)
        )  # rejected, so they explain nothing
        renumbered = np.full(len(columns) + 1, NO_SPLIT, np.int32)  # NO_SPLIT indexes the last entry
        for index in np.unique(piece.column[piece.column != NO_SPLIT]):
            column = columns[index]
            # A ranked column's edges only made its lookup table.
            column = column._replace(edges=np.empty(0)) if len(column.lookup) else column
            renumbered[index] = places.setdefault(
                (column.feature, column.edges.tobytes(), column.lookup.tobytes()), len(kept)
            )
            if renumbered[index] == len(kept):
                kept.append(column)
        for target, source in zip(joined, piece._replace(column=renumbered[piece.column]), strict=True):
            target[numbers, : source.shape[1]] = source
    return joined, kept


def _without_splits(trees: Trees, idle: np.ndarray) -> Trees:
    at_root = np.eye(1, trees.rows.shape[1]) * trees.rows.sum(axis=1, keepdims=True)
    return trees._replace(
        column=np.where(idle, NO_SPLIT, trees.column),
        moves=trees.moves * ~idle[..., None],
        gain=trees.gain * ~idle,
        rows=np.where(idle, at_root, trees.rows),
    )
