"""Binning a table and walking finished trees in plain JAX: for accelerators, and under `jit` and `vmap`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from taylorjax.boosting.tree.layout import MISSING, Binning, Growth, Trees
from taylorjax.boosting.tree.protocol import Scorer


@jax.jit
def bin_values(values: Array, binning: Binning) -> Array:
    """The bins of a (rows, features) array, as (rows, columns)."""
    x = values[:, binning.feature]
    column, below = jnp.arange(x.shape[1]), jnp.zeros(x.shape, jnp.int32)
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        below += step * (binning.edges[column, below + (step - 1)] <= x)
    bins = jnp.where(jnp.isnan(x), MISSING, below)
    if len(binning.lookup):
        levels = jnp.diff(binning.offsets)
        looked_up = jnp.take(binning.lookup, binning.offsets[:-1] + x.astype(jnp.int32), mode="clip")
        bins = jnp.where(levels > 0, jnp.where((x >= 0) & (x < levels), looked_up, MISSING), bins)
    return bins.astype(jnp.uint8)


@jax.jit
def scores(values: Array, binning: Binning, trees: Trees, start: Array) -> Array:
    """`start` plus the trees, as (outputs, rows); tree t belongs to output t % outputs."""
    bins = bin_values(values, binning)
    depth = trees.column.shape[1].bit_length() - 1 if bins.shape[1] else 0

    def leaf_values(tree: Trees) -> Array:
        node = jnp.zeros(len(values), jnp.uint16)
        for level in range(depth):
            node = descend(node, bins, tree, level)
        return tree.value[node]

    def add_round(total: Array, trees_of_round: Trees) -> tuple[Array, None]:
        return total + jax.vmap(leaf_values)(trees_of_round), None

    rounds = jax.tree.map(lambda a: a.reshape(len(a) // len(start), len(start), *a.shape[1:]), trees)
    return lax.scan(add_round, jnp.broadcast_to(start[:, None], (len(start), len(values))), rounds)[0]


def scorer(binning: Binning, trees: Trees, start: Array) -> Scorer:
    def score(values: Array, count: int) -> Array:
        # Views, because JAX remembers in which float mode it first saw each NumPy array.
        views = jax.tree.map(lambda a: a[:], (binning, Trees(*(array[:count] for array in trees)), start))
        return scores(values, *views)

    return score


def bin_rows(parts: Sequence[tuple[Array, np.ndarray]], binning: Binning, capacity: int) -> Array:
    blocks = [bin_values(values, binning) for values, _ in parts]
    blocks = [b if len(rows) == len(b) else b[rows] for b, (_, rows) in zip(blocks, parts, strict=True)]
    padding = jnp.zeros((capacity - sum(map(len, blocks)), len(binning.feature)), jnp.uint8)
    return jnp.concatenate([*blocks, padding]).T


@jax.jit
def extremes(values: Array, rows: Array) -> tuple[Array, Array, Array]:
    x = values[rows]
    return jnp.nanmin(x, 0, initial=jnp.inf), jnp.nanmax(x, 0, initial=-jnp.inf), jnp.isnan(x).any(0)


def descend(node: Array, bins: Array, tree: Growth | Trees, level: int) -> Array:
    """Each row's node after the splits of one level."""
    split = node.astype(jnp.int32) + (1 << level)
    # A split that does not exist moves no bin, so any column will do for it.
    column = jnp.maximum(tree.column[split], 0)
    value = jnp.take_along_axis(bins, column[:, None], axis=1, mode="promise_in_bounds")[:, 0]
    moves = (tree.moves[split, value >> 3] >> (value & 7)) & 1
    return node + (moves.astype(node.dtype) << level)
