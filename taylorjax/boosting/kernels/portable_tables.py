"""Binning a table and walking finished trees in plain JAX: for accelerators, and under `jit` and `vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from taylorjax.boosting.kernels.portable import descend
from taylorjax.boosting.layout import MISSING, Binning, Trees


@jax.jit
def bin_values(values: Any, binning: Binning) -> Any:
    """The bins of a (rows, features) array, as (rows, columns)."""
    x = values[:, binning.feature]
    column, below = jnp.arange(x.shape[1]), jnp.zeros(x.shape, jnp.int32)
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        below += step * (binning.edges[column, below + (step - 1)] <= x)
    bins = jnp.where(jnp.isnan(x), MISSING, below)
    if len(binning.lookup):
        levels = jnp.diff(binning.offsets)
        looked_up = binning.lookup.at[binning.offsets[:-1] + x.astype(jnp.int32)].get(mode="clip")
        bins = jnp.where(levels > 0, jnp.where((x >= 0) & (x < levels), looked_up, MISSING), bins)
    return bins.astype(jnp.uint8)


@jax.jit
def scores(values: Any, binning: Binning, trees: Trees, start: Any) -> Any:
    """`start` plus the trees, as (outputs, rows); tree t belongs to output t % outputs."""
    bins = bin_values(values, binning)
    depth = trees.column.shape[1].bit_length() - 1 if bins.shape[1] else 0

    def leaf_values(tree: Trees) -> Any:
        node = jnp.zeros(len(values), jnp.uint16)
        for level in range(depth):
            node = descend(node, bins, tree, level)
        return tree.value[node]

    def add_round(total: Any, trees_of_round: Trees) -> tuple[Any, None]:
        return total + jax.vmap(leaf_values)(trees_of_round), None

    rounds = jax.tree.map(lambda a: a.reshape(len(a) // len(start), len(start), *a.shape[1:]), trees)
    return lax.scan(add_round, jnp.broadcast_to(start[:, None], (len(start), len(values))), rounds)[0]


@jax.jit
def extremes(values: Any, rows: Any) -> tuple[Any, Any, Any]:
    """Each feature's least and greatest value in these rows, and whether any is missing."""
    x = values[rows]
    return jnp.nanmin(x, 0, initial=jnp.inf), jnp.nanmax(x, 0, initial=-jnp.inf), jnp.isnan(x).any(0)
