"""Growing one tree, level by level, on any kernels."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from taylorjax.boosting.tree import formulas
from taylorjax.boosting.tree.layout import NO_SPLIT, SET_BYTES, Coding, Columns, Growth, Rules, Search, Totals
from taylorjax.boosting.tree.protocol import Grower, Growing, Kernels


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that shape the compiled program. Every other option is a number that may change freely."""

    kernels: Kernels
    depth: int
    constrained: bool  # by `monotone`
    interacts: bool  # only within some sets of features
    axis: str | None  # of the devices that share the rows
    damps: bool = False  # whether rounds that cannot trust Newton's step are compiled in
    grower: Grower | None = None  # chosen once the rows are binned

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
    grower, nodes, (g, h, sample) = plan.grower, 1 << plan.depth, fitted
    assert grower is not None
    rows, total = grower.start(g, h, sample, coding, plan.depth)
    tree = Growth(
        column=jnp.full(nodes, NO_SPLIT, jnp.int32),
        moves=jnp.zeros((nodes, SET_BYTES), jnp.uint8),
        gain=jnp.zeros(nodes),
        sums=jnp.where(jnp.arange(nodes)[:, None] == 0, plan.across_devices(total), 0),
        lower=jnp.full(nodes, -jnp.inf),
        upper=jnp.full(nodes, jnp.inf),
        sets=jnp.full((nodes, rules.sets.shape[1]), -1, jnp.int64),
    )

    def deepen(level: Any, now: Growing) -> Growing:
        def shared(store: Array) -> Array:
            new = slice((1 << level) // 2, 1 << level)
            return store.at[new].set(plan.across_devices(store[new])) if plan.axis else store

        now = grower.deepen(now, bins, Search(columns, rules, level), shared)
        tree = _narrow_bounds(now.tree, rules, level) if plan.constrained else now.tree
        return now._replace(tree=_narrow_sets(tree, rules, level) if plan.interacts else tree)

    now = Growing(store, rows, tree)
    if grower.unrolled:
        for level in range(plan.depth):
            now = deepen(level, now)
    else:
        now = lax.fori_loop(0, plan.depth, deepen, now)
    return now.store, now.tree, grower.leaves(now.rows, bins, now.tree, plan.depth)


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


def _lineage(tree: Growth, level: Array) -> tuple[Array, Array, Array]:
    """For each node: this level's split of its pair, whether that was made, and the node that it then came from."""
    node, bit = jnp.arange(len(tree.column)), 1 << level
    was_split = (node < 2 * bit) & (tree.column[node | bit] != NO_SPLIT)
    return node | bit, was_split, jnp.where(was_split, node & ~bit, node)


def _narrow_sets(tree: Growth, rules: Rules, level: Array) -> Growth:
    split, was_split, parent = _lineage(tree, level)
    return tree._replace(
        sets=tree.sets[parent] & jnp.where(was_split[:, None], rules.sets[tree.column[split]], -1)
    )


def _narrow_bounds(tree: Growth, rules: Rules, level: Array) -> Growth:
    """After a split on a constrained column, keep its two sides apart at the midpoint of their values."""
    node, bit, (split, was_split, parent) = jnp.arange(len(tree.column)), 1 << level, _lineage(tree, level)
    tree = tree._replace(lower=tree.lower[parent], upper=tree.upper[parent])
    value = _values(tree, rules)
    middle = (value + value[node ^ bit]) / 2
    on_left = (tree.moves[split, 0] & 1 == 1) == (node == split)  # the left side holds bin 0
    side = jnp.where(was_split, rules.monotone[tree.column[split]] * jnp.where(on_left, -1, 1), 0)
    lower, upper = jnp.where(side > 0, middle, tree.lower), jnp.where(side < 0, middle, tree.upper)
    return tree._replace(lower=lower, upper=upper)
