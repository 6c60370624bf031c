"""A finished run as a forest, joined to the one that it continued."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from taylorjax.boosting.data.bins import BinnedColumn, stack, unstack
from taylorjax.boosting.data.schema import Schema
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.tree.layout import NO_SPLIT, SET_BYTES, Trees


class Draft(NamedTuple):
    """A forest in the making."""

    start: np.ndarray
    mixing: np.ndarray
    columns: list[BinnedColumn]
    trees: list[Trees]  # of each chunk of rounds


def assemble(
    draft: Draft, history: dict[str, np.ndarray], earlier: Forest | None, schema: Schema, link: str | None
) -> Forest:
    """The forest of as many new rounds as `history["train"]` covers."""
    rounds, earlier = len(history["train"]) - 1, jax.device_get(earlier)
    grown = list(map(np.concatenate, zip(*draft.trees, strict=True)))
    pieces = [(Trees(*grown), draft.columns)] if grown else []
    if earlier is not None:
        pieces.insert(0, (earlier.trees, unstack(earlier.binning)))
        unknown = np.full(earlier.rounds, np.nan)
        history = {
            name: np.append(earlier.history.get(name, unknown)[: earlier.rounds], curve)
            for name, curve in history.items()
        }
        rounds += earlier.rounds
    trees, columns = _join(pieces, rounds * len(draft.start))
    return Forest(draft.start, draft.mixing, stack(columns)[0], trees, history, schema, link)


def _join(pieces: list[tuple[Trees, list[BinnedColumn]]], count: int) -> tuple[Trees, list[BinnedColumn]]:
    """The first `count` trees on one list of columns, without the columns and levels that none of them uses."""
    last_splits = [np.flatnonzero((piece.column != NO_SPLIT).any(0)).max(initial=1) for piece, _ in pieces]
    shape = count, 1 << int(max(last_splits, default=1)).bit_length()
    joined = Trees(
        np.full(shape, NO_SPLIT, np.int32), np.zeros((*shape, SET_BYTES), np.uint8), *np.zeros((3, *shape))
    )
    places: dict[Hashable, int] = {}
    kept: list[BinnedColumn] = []
    first = 0
    for piece, columns in pieces:
        piece = Trees(*(array[: count - first, : shape[1]] for array in piece))
        idle = ~piece.value.any(axis=1, keepdims=True)  # rested or rejected, so its splits explain nothing
        piece = _without_splits(piece, idle)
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
            target[first : first + len(source), : source.shape[1]] = source
        first += len(piece.column)
    return joined, kept


def _without_splits(trees: Trees, idle: np.ndarray) -> Trees:
    at_root = np.eye(1, trees.rows.shape[1]) * trees.rows.sum(axis=1, keepdims=True)
    return trees._replace(
        column=np.where(idle, NO_SPLIT, trees.column),
        moves=trees.moves * ~idle[..., None],
        gain=trees.gain * ~idle,
        rows=np.where(idle, at_root, trees.rows),
    )
