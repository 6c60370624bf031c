"""Growing one tree, level by level, on any kernels."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from taylorjax.boosting.tree import formulas
from taylorjax.boosting.tree.layout import NO_SPLIT, SET_BYTES, Coding, Columns, Growth, Rules, Search, Totals
from taylorjax.boosting.tree.protocol import Kernels


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that shape the compiled program. Every other option is a number that may change freely."""

    kernels: Kernels
    depth: int
    constrained: bool
    axis: str | None  # of the devices that share the rows
    damps: bool = False  # whether rounds that cannot trust Newton's step are compiled in

    def across_devices(self, value: Array) -> Array:
        return lax.psum(value, self.axis) if self.axis else value

    def totals(self, loss: Array, g: Array, h: Array, weight: Array, sample: Array) -> Totals:
        return Totals(*self.across_devices(self.kernels.totals(loss, g, h, weight, sample)).T)

    def leaf_sums(self, leaf: Array, g: Array, losses: tuple, sample: Array, size: Array) -> Array:
        return self.across_devices(self.kernels.leaf_sums(leaf, g, losses, sample, size, 1 << self.depth))


class Leaves(NamedTuple):
    """What the second-order expansion says of each node of a grown tree, in the loss's own units."""

    gradient: Array
    curvature: Array
    value: Array
    rows: Array
    lower: Array
    upper: Array


def grow(
    plan: Plan, store: Array, bins: Any, columns: Columns, rules: Rules, coding: Coding, fitted: tuple
) -> tuple[Array, Growth, Array]:
    """Fit the rows' g, h and sample weights. Return the store for reuse, the tree, and each row's leaf."""
    kernels, nodes, (g, h, sample) = plan.kernels, 1 << plan.depth, fitted
    rows, total = kernels.start(g, h, sample, coding, plan.depth)
    tree = Growth(
        column=jnp.full(nodes, NO_SPLIT, jnp.int32),
        moves=jnp.zeros((nodes, SET_BYTES), jnp.uint8),
        gain=jnp.zeros(nodes),
        sums=jnp.where(jnp.arange(nodes)[:, None] == 0, plan.across_devices(total), 0),
        lower=jnp.full(nodes, -jnp.inf),
        upper=jnp.full(nodes, jnp.inf),
    )

    def deepen(level: Any, carried: tuple[Array, Any, Growth]) -> tuple[Array, Any, Growth]:
        store, rows, tree = carried
        rows = kernels.partition(rows, bins, tree, level)
        store = kernels.histograms(store, rows, bins, tree, Search(columns, rules, level))
        if plan.axis:
            new = slice((1 << level) // 2, 1 << level)
            store = store.at[new].set(plan.across_devices(store[new]))
        store, tree = kernels.split(store, tree, Search(columns, rules, level))
        return store, rows, _narrow_bounds(tree, rules, level) if plan.constrained else tree

    carried = store, rows, tree
    if kernels.unrolled:
        for level in range(plan.depth):
            carried = deepen(level, carried)
    else:
        carried = lax.fori_loop(0, plan.depth, deepen, carried)
    store, rows, tree = carried
    return store, tree, kernels.leaves(rows, bins, tree, plan.depth)


def newton_leaves(tree: Growth, rules: Rules, coding: Coding, units: Array) -> Leaves:
    """A weight of 1 is so many `units` of W."""
    G, H, W = formulas.decode(tree.sums[:, 0], tree.sums[:, 1], rules.weight_bits)
    unit = coding.h_scale / coding.g_scale
    value = jnp.where(W > 0, _values(tree, rules), 0)
    G, H, W = G / coding.g_scale, H / coding.h_scale, W / units
    return Leaves(G, H, value * unit, W, tree.lower * unit, tree.upper * unit)


def _values(tree: Growth, rules: Rules) -> Array:
    G, H, W = formulas.decode(tree.sums[:, 0], tree.sums[:, 1], rules.weight_bits)
    return formulas.newton_value(G, H, formulas.penalty(H, W, rules), tree.lower, tree.upper)


def _narrow_bounds(tree: Growth, rules: Rules, level: Array) -> Growth:
    """After a split on a constrained column, keep its two sides apart at the midpoint of their values."""
    node, bit = jnp.arange(len(tree.column)), 1 << level
    split = node | bit
    was_split = (node < 2 * bit) & (tree.column[split] != NO_SPLIT)
    parent = jnp.where(was_split, node & ~bit, node)
    tree = tree._replace(lower=tree.lower[parent], upper=tree.upper[parent])
    value = _values(tree, rules)
    middle = (value + value[node ^ bit]) / 2
    on_left = (tree.moves[split, 0] & 1 == 1) == (node == split)  # the left side holds bin 0
    side = jnp.where(was_split, rules.monotone[tree.column[split]] * jnp.where(on_left, -1, 1), 0)
    lower, upper = jnp.where(side > 0, middle, tree.lower), jnp.where(side < 0, middle, tree.upper)
    return tree._replace(lower=lower, upper=upper)
