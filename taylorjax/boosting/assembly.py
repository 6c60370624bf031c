"""A finished run as a forest, joined to the one that it continued."""

from typing import Any

import jax
import numpy as np

from taylorjax.boosting.binning import BinnedColumn, stack, unstack
from taylorjax.boosting.forest import Forest
from taylorjax.boosting.layout import NO_SPLIT, SET_BYTES, Trees
from taylorjax.boosting.training import Run


def assemble(run: Run, rounds: int, held_out: np.ndarray | None) -> Forest:
    job, earlier = run.job, jax.device_get(run.job.earlier)
    history = {"train": np.array(run.losses[: rounds + 1])[:, 0] / run.weights[0]}
    if held_out is not None:
        history["validation"] = held_out
    pieces = [(Trees(*map(np.concatenate, zip(*run.trees, strict=True))), run.columns)] if run.trees else []
    if earlier is not None:
        pieces.insert(0, (earlier.trees, unstack(earlier.binning)))
        unknown = np.full(earlier.rounds, np.nan)
        history = {
            name: np.append(earlier.history.get(name, unknown)[: earlier.rounds], curve)
            for name, curve in history.items()
        }
        rounds += earlier.rounds
    trees, columns = _join(pieces, rounds * job.outputs)
    return Forest(run.start, run.mixing, stack(columns)[0], trees, history, job.schema, job.loss.link)


def _join(pieces: list[tuple[Trees, list[BinnedColumn]]], count: int) -> tuple[Trees, list[BinnedColumn]]:
    """The first `count` trees on one list of columns, without the columns and levels that none of them uses."""
    last_splits = [np.flatnonzero((piece.column != NO_SPLIT).any(0)).max(initial=1) for piece, _ in pieces]
    shape = count, 1 << int(max(last_splits, default=1)).bit_length()
    joined = Trees(
        np.full(shape, NO_SPLIT, np.int32), np.zeros((*shape, SET_BYTES), np.uint8), *np.zeros((3, *shape))
    )
    places: dict[Any, int] = {}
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
