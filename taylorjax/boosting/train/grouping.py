"""Laying out groups of any sizes for a loss by group: each is padded to the next of a few widths."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from taylorjax.boosting.train.criterion import Criterion, trace_loss
from taylorjax.boosting.train.group_objective import Bucket, GroupObjective
from taylorjax.inputs.cluster import AXIS, Cluster
from taylorjax.inputs.copies import padded
from taylorjax.inputs.tables.targets import rows_of
from taylorjax.program.derivatives import value_and_grad
from taylorjax.program.freezing import Frozen

NEEDS_GROUPS = "this loss is by group, so it needs groups=, with a label for each row"
# The exact h costs a pass over the group for each of its rows.
MAX_GROUP_ROWS = 50_000
# Each width compiles the loss again, so one is added only where padding would waste this share of all the work.
_WASTED = 0.2
# A group of at most so many rows shows whether the loss heeds `present`, and rounding stays below this share.
_CHECKED_ROWS, _ROUNDING = 8, 1e-4


def group_objective(
    criterion: Criterion, y: Any, keys: np.ndarray, known: np.ndarray, cluster: Cluster, capacity: int
) -> GroupObjective:
    """Rows with one key are a group. There is room for groups of the `known` sizes too, so that folds compile once."""
    order, sizes = np.argsort(keys, kind="stable"), np.unique(keys, return_counts=True)[1]
    starts, widths = np.cumsum(sizes) - sizes, _widths(cluster.gather(known)[0], criterion.loss.diagonal)
    needed = [np.bincount(np.searchsorted(widths, each), minlength=len(widths)) for each in (sizes, known)]
    counts = (
        np.max(cluster.exchange(needed), axis=(0, 1)) - 1
    ) // cluster.local_devices + 1  # on each device
    firsts = np.cumsum([0, *(counts * widths)])
    places, buckets = np.zeros(capacity, np.int32), []
    for number, (width, count) in enumerate(zip(widths, counts, strict=True)):
        own, room = np.flatnonzero(np.searchsorted(widths, sizes) == number), count * cluster.local_devices
        present = np.arange(width) < sizes[own, None]
        rows = order[starts[own, None] + np.arange(width) * present]
        device, line = np.divmod(cluster.rank * room + np.arange(len(own)), count)
        at = (device * firsts[-1] + firsts[number] + line * width)[:, None] + np.arange(width)
        places[rows[present]] = at[present]
        filled = jax.tree.map(lambda x, fill, r=rows, n=room: padded([x[r]], n, fill), y, criterion.example)
        scores = padded([(rows + cluster.rank * capacity).astype(np.int32)], room)
        buckets.append(
            jax.tree.map(cluster.by_rows, Bucket._make([filled, padded([present], room, True), scores]))
        )
    losses = cluster.everywhere(tuple(_traced(criterion, int(width)) for width in widths))
    axis = AXIS if cluster.mesh else None
    return GroupObjective(
        losses, tuple(buckets), cluster.by_rows(places), None, criterion.loss.diagonal, axis
    )


def check_padding(criterion: Criterion, y: Any, keys: np.ndarray) -> None:
    """A loss that ignored `present` would learn from copies of each group's first row."""
    if not len(keys):
        return
    _, places, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    # A group whose y varies is likelier to have a loss at all.
    varies = np.any([(x != x[0]).reshape(len(x), -1).any(1) for x in jax.tree.leaves(y)], axis=0)
    own = np.flatnonzero(places == places[np.argmax(varies * sizes[places])])
    own = own[np.argsort(~varies[own], kind="stable")]
    own = np.append(own[:-1][: _CHECKED_ROWS - 1], own[-1])
    loss, present = _traced(criterion, 2 * _CHECKED_ROWS), np.arange(2 * _CHECKED_ROWS) < len(own)
    rows, score = np.where(present, np.resize(own, len(present)), own[0]), loss.arguments[1]
    F = np.random.default_rng(0).uniform(0.25, 0.75, score.shape).astype(score.dtype)
    F[~present] = F[0]
    g = np.abs(_gradient(loss, (rows_of(y, rows), present), F))
    if g[~present].max() > _ROUNDING * g.max():
        raise ValueError(
            "the loss depends on the padding of a group; leave out the rows where `present` is False"
        )


@jax.jit
def _gradient(loss: Frozen, group: tuple, F: Array) -> Array:
    return value_and_grad(loss, functools.partial(loss, group), F)[1]


def _traced(criterion: Criterion, width: int) -> Frozen:
    y = jax.tree.map(lambda x: np.asarray(x)[None], criterion.example)
    with jax.enable_x64(criterion.users_x64):
        return trace_loss(criterion.loss, y, criterion.outputs, width)[0]


def _widths(sizes: np.ndarray, diagonal: bool) -> np.ndarray:
    if not diagonal and sizes.max() > MAX_GROUP_ROWS:
        raise ValueError(
            f"a group has {sizes.max():,} rows; the limit for a loss by group is {MAX_GROUP_ROWS:,}"
        )
    sizes = np.sort(sizes)[::-1]
    # Passes times rows, or times pairs of rows. The greater power guards against the worse case.
    work, widths, first = sizes.astype(float) ** (1 if diagonal else 3), [], 0
    while first < len(sizes):
        widths.append(sizes[first])
        first += int(np.searchsorted(np.cumsum(work[first] - work[first:]), _WASTED * work.sum(), "right"))
        first = first if first == len(sizes) else int(np.searchsorted(-sizes, -sizes[first]))
    return np.array(widths[::-1])
