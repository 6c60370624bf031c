"""The choice of a cut, written once. JAX runs these on arrays, and Numba compiles them for scalars.

Each column's bins are put in order: by number, or by `rank` for categories, where equal ranks keep their order.
A cut puts the bins up to some place on the left. Candidates are listed by column, then with the missing rows on the
right before the left, then by place, and the first that `is_best` wins. Kernels only sort, add up and look.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from taylorjax.boosting.tree import formulas
from taylorjax.boosting.tree.layout import MISSING, NO_SPLIT, Growth, Rules, Search

# Gains this close are a tie, so that rounding cannot choose the tree.
TIE = 1 - 1e-9


class Node(NamedTuple):
    G: Array
    H: Array
    W: Array
    lam: Array
    lower: Array
    upper: Array
    weight_bits: Array
    min_leaf: Array


class Cut(NamedTuple):
    place: Array
    missing_left: Array
    moves_left: Array  # whether the left side takes the new node number
    unordered: Array
    has_missing: Array  # whether the column had any in training


def node_at(index: Array, tree: Growth, rules: Rules) -> Node:
    G, H, W = formulas.decode(tree.sums[index, 0], tree.sums[index, 1], rules.weight_bits)
    lam = formulas.penalty(H, W, rules)
    return Node(G, H, W, lam, tree.lower[index], tree.upper[index], rules.weight_bits, rules.min_leaf)


def may_split(index: Array, level: int, tree: Growth, rules: Rules) -> Array:
    """A node gets one chance, at the level after it was made or last split, if it is heavy enough for two leaves."""
    W = formulas.decode(tree.sums[index, 0], tree.sums[index, 1], rules.weight_bits)[2]
    return ((level == 0) | (tree.column[index | ((1 << level) >> 1)] != NO_SPLIT)) & (2 * rules.min_leaf <= W)


def may_use(index: Array, column: Array, start: Array, tree: Growth, search: Search) -> Array:
    """Whether the column is in the node's sample, which begins at `start`, and may interact with those above it."""
    rules = search.rules
    # A feature in no set interacts only with itself, and is then the root's.
    joins = (search.level == 0) | (rules.feature[column] == rules.feature[tree.column[1]])
    for word in range(rules.sets.shape[1]):
        joins = joins | ((tree.sets[index, word] & rules.sets[column, word]) != 0)
    return joins & formulas.in_window(column, start, rules)


def rank(first: Array, second: Array, node: Node) -> Array:
    """What a category with these sums is sorted by. One that has no rows here comes last."""
    G, H, W = formulas.decode(first, second, node.weight_bits)
    return jnp.where(W > 0, formulas.category_rank(G, H, node.G, node.H, node.lam), jnp.inf)


def contrast(first: Array, second: Array, node: Node) -> Array:
    """Of the cut whose left side has these sums."""
    GL, HL, WL = formulas.decode(first, second, node.weight_bits)
    return formulas.contrast(GL, HL, WL, node.G, node.H, node.W, node.lam, node.min_leaf)


def is_monotone(sign: Array, first: Array, second: Array, node: Node) -> Array:
    GL, HL, _ = formulas.decode(first, second, node.weight_bits)
    return formulas.respects(sign, GL, HL, node.G, node.H, node.lam, node.lower, node.upper)


def is_best(candidate: Array, top: Array) -> Array:
    return candidate >= top * TIE


def gain(top: Array, node: Node, rules: Rules) -> Array:
    """Of the best cut, or zero if the node is to stay a leaf."""
    found = formulas.gain(top, node.G, node.H, node.lam)
    return jnp.where(found > formulas.rounding_gain(node.G, node.H, node.W, rules), found, 0.0)


def moves_left(first: Array, second: Array, node: Node) -> Array:
    """The lighter side moves."""
    return 2 * formulas.decode(first, second, node.weight_bits)[2] < node.W


def moved(left: Array, total: Array, cut: Cut) -> Array:
    """The sum of the side that moves."""
    return jnp.where(cut.moves_left, left, total - left)


def bin_moves(number: Array, place: Array, has_rows: Array, cut: Cut) -> Array:
    """Whether a bin, at this place in the order, moves. What training never put here follows the heavier side."""
    apart = (number == MISSING) & ~cut.unordered  # among categories, missing is one more
    on_left = jnp.where(apart, cut.missing_left, place <= cut.place)
    return (on_left == cut.moves_left) & jnp.where(cut.unordered, has_rows, cut.has_missing | ~apart)
