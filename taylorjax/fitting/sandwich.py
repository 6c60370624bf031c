"""The middle of the sandwich: how the gradients of rows, or of clusters, scatter."""

import jax.numpy as jnp
from jax import Array

from taylorjax.optimize.rows import Rows
from taylorjax.program.derivatives import value_and_grad


def scatter(rows: Rows, theta: Array, parameters: Array) -> Array:
    """A whole weight counts copies of its row. If any is a fraction, all are sampling weights instead."""
    are_counts = jnp.all(rows.weights_or_ones % 1 == 0)

    def gradients(block: Rows) -> tuple[Array, Array]:
        each = block.each(lambda loss: value_and_grad(block.function, loss, theta)[1])
        return each, block.weights_or_ones.astype(theta.dtype)

    def of_rows(block: Rows) -> Array:
        each, weights = gradients(block)
        return jnp.dot(each.T * jnp.where(are_counts, weights, weights**2), each, precision="highest")

    def add_to_clusters(totals: tuple[Array, Array], block: Rows) -> tuple[Array, Array]:
        each, weights = gradients(block)
        copies = jnp.where(are_counts, weights, weights > 0)
        return totals[0].at[block.groups].add(each * weights[:, None]), totals[1].at[block.groups].add(copies)

    if rows.groups is None:
        return rows.summed(of_rows, theta.size)
    zeros = jnp.zeros((rows.group_count, theta.size), theta.dtype)
    sums, sizes = rows.fold(add_to_clusters, (zeros, zeros[:, 0]), theta.size)
    clusters, count = jnp.sum(sizes > 0, dtype=theta.dtype), jnp.sum(sizes)
    # The small-sample factor of statsmodels and Stata. One cluster says nothing of how clusters differ.
    factor = jnp.where(clusters > 1, clusters / (clusters - 1) * (count - 1) / (count - parameters), jnp.nan)
    return factor * jnp.dot(sums.T, sums, precision="highest")
