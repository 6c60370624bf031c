"""Coordinates in which the Hessian is diagonal, and the directions in which a point may hide a descent."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.control import when
from taylorjax.optimize.linalg.dense import diagonal, dot, identity, ratio, restrict, scrambled
from taylorjax.optimize.problem import Point, Problem, only, only_block
from taylorjax.optimize.verdict.glance import Curvature, solve_by_products

# Each direction costs a walk, so only so many of each kind are tried, the weakest first.
DIRECTIONS = 8
# Mixtures of the weak directions catch a descent that no single one shows, as in xyz.
_MIXTURES = 4
# An eigenvalue below this power of eps, as a share of the largest, has lost most of its digits.
_WEAK = 0.6
# One below minus this power is negative beyond doubt: a step of √eps off a curved valley's floor does not explain it.
_NEGATIVE = 0.4
# The least curvature within a cone is NP-hard to find. So many starts descend towards it for so many steps.
_CONE_STARTS, _CONE_STEPS = 16, 200


class Frame(NamedTuple):
    split: Callable[[Array], Array]  # a gradient's slope along each coordinate
    join: Callable[[Array], Array]  # the step that cancels such slopes
    bends: Array  # the size of the curvature along each coordinate
    weak: Array  # it is too small to trust
    directions: Array  # one a row
    concave: Array


def frame(problem: Problem, point: Point, curvature: Curvature) -> Frame:
    return (_from_products if curvature.hessian is None else _from_matrix)(problem, point, curvature)


def _from_matrix(problem: Problem, point: Point, curvature: Curvature) -> Frame:
    theta, free = point.theta, problem.free(point)
    assert curvature.hessian is not None
    h = restrict(curvature.hessian, free)
    scale = _scale(h, theta)
    values, vectors = _eigen(h / scale / scale[:, None])
    largest = jnp.max(jnp.abs(values))
    weak, basis = jnp.abs(values) <= problem.eps**_WEAK * largest, only(free, vectors / scale)

    def refine(found: tuple[Array, Array]) -> tuple[Array, Array]:
        # Products with the weak directions themselves keep the digits that the matrix's large entries swamp.
        places = jnp.argsort(~weak)[:DIRECTIONS]
        rows, chosen = basis[places], weak[places]
        images = lax.map(problem.hessian_product(theta, free), rows)
        # The strong directions among them get a curvature that keeps them last and apart.
        apart = jnp.where(identity(len(places)), 2 * largest, 0)
        inner = jnp.where(chosen & chosen[:, None], jnp.dot(rows, images.T, precision="highest"), apart)
        bends, turn = _eigen(inner)
        rows = jnp.where(chosen[:, None], jnp.dot(turn, rows, precision="highest"), rows)
        return values.at[places].set(jnp.where(chosen, bends, values[places])), basis.at[places].set(rows)

    values, basis = when(jnp.any(weak), refine, (values, basis)) if theta.size > 1 else (values, basis)
    # A direction with no curvature at all gets the least that rounding could have left.
    bends = jnp.maximum(jnp.abs(values), problem.eps**2 * jnp.maximum(largest, 1))
    mixtures = scrambled(_MIXTURES * theta.size, 1, theta.dtype).reshape(_MIXTURES, -1)
    # Separable classes run off along the weak part of theta itself.
    shares = jnp.where(weak, jnp.vstack([dot(basis, theta * scale**2), mixtures]), 0)
    directions = jnp.vstack([basis[:DIRECTIONS], jnp.dot(shares, basis, precision="highest")])
    concave = values[0] < -(problem.eps**_NEGATIVE) * largest
    return Frame(
        lambda g: dot(basis, only(free, g)),
        lambda parts: -dot(basis.T, parts / bends),
        bends,
        weak,
        directions,
        concave,
    )


def _from_products(problem: Problem, point: Point, curvature: Curvature) -> Frame:
    free, weakest, h = problem.free(point), curvature.weakest, curvature.diagonal
    assert weakest is not None
    scale = jnp.sqrt(jnp.where(h > 0, h, 1))

    def join(g: Array) -> Array:
        step, solved = solve_by_products(problem, point, scale, -g)
        return jnp.where(solved, step, -g / scale**2 / problem.eps)

    bend = dot(weakest, problem.hessian_product(point.theta, free)(weakest))
    concave = bend < -(problem.eps**_NEGATIVE) * dot(weakest * h, weakest)
    return Frame(lambda g: only(free, g), join, scale**2, jnp.zeros(h.shape, bool), weakest[None], concave)


def within_cone(problem: Problem, point: Point, hessian: Array, loose: Array) -> tuple[Array, Array]:
    """The direction of least curvature in the box, among the `loose` parameters; and whether it is concave."""
    theta, h = point.theta, jnp.nan_to_num(only_block(loose, hessian), posinf=0, neginf=0)
    scale = _scale(h, theta)
    h = h / scale / scale[:, None]
    bound = jnp.max(jnp.sum(jnp.abs(h), axis=1))  # no eigenvalue is larger
    assert problem.lower is not None and problem.upper is not None
    low = jnp.where(loose & (theta > problem.lower), -jnp.inf, 0)
    high = jnp.where(loose & (theta < problem.upper), jnp.inf, 0)

    def descend(_: int, rows: Array) -> Array:
        rows = jnp.clip(rows - ratio(jnp.dot(rows, h, precision="highest"), 2 * bound), low, high)
        return ratio(rows, jnp.linalg.norm(rows, axis=1, keepdims=True)).astype(theta.dtype)

    starts = scrambled(_CONE_STARTS * theta.size, 5, theta.dtype).reshape(_CONE_STARTS, -1)
    cornered = jnp.any(loose & ((low == 0) | (high == 0)))
    rows = lax.fori_loop(0, jnp.where(cornered, _CONE_STEPS, 0), descend, starts * cornered)
    bends = jnp.sum(jnp.dot(rows, h, precision="highest") * rows, axis=1)
    return rows[jnp.argmin(bends)] / scale, jnp.min(bends) < -(problem.eps**_NEGATIVE) * bound


def _scale(h: Array, theta: Array) -> Array:
    """Divided by this on both sides, the matrix does not depend on the parameters' units."""
    size = jnp.where(theta == 0, 1, jnp.abs(theta))
    own, coupled = jnp.sqrt(jnp.abs(diagonal(h))), jnp.sqrt(jnp.max(jnp.abs(h) * size, axis=1) / size)
    return jnp.select([own > 0, coupled > 0], [own, coupled], 1 / size)


def _eigen(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues in rising order, and the eigenvectors as rows."""
    matrix = jnp.nan_to_num(matrix, posinf=0, neginf=0)
    values, vectors = jnp.linalg.eigh(matrix) if len(matrix) > 1 else (matrix[0], jnp.ones_like(matrix))
    return values, vectors.T
