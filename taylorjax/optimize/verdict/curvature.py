"""What the true Hessian says about a point: the step that remains, and the directions worth a closer look."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.linalg.dense import diagonal, dot, ratio, restrict, scrambled
from taylorjax.optimize.linalg.krylov import conjugate_gradients, equilibrate
from taylorjax.optimize.problem import Point, Problem, only
from taylorjax.optimize.verdict.stopping import Course, Stiffness, dense_stiffness

# Above this size, methods that have no Hessian of their own are inspected without forming one.
MAX_INSPECTED_DENSELY = 200
_WEAKEST_DIRECTIONS = 8
_MIXTURES = 4
_MAX_PRODUCTS = 5000


class Curvature(NamedTuple):
    stiffness: Stiffness
    newton: Array  # leaves out flat directions; infinite if it could not be found
    directions: Array  # one a row, the weakest first
    bends: Array  # the curvature along each
    concave: Array  # some curvature is negative beyond doubt
    idle_part: Array  # the part of theta along which there is next to no curvature
    singular: Array  # `newton` leaves something out
    hidden_gain: Array  # what a Newton step among the weak directions promises


def analyse(problem: Problem, point: Point, course: Course, refine: bool) -> Curvature:
    """`refine` adds the Newton step among directions too weak for the Hessian matrix to resolve."""
    if point.hessian is None and point.theta.size > MAX_INSPECTED_DENSELY:
        return _from_products(problem, point, course)
    point = problem.with_hessian(point) if point.hessian is None else point
    return _from_matrix(problem, point, course, refine)


def _from_matrix(problem: Problem, point: Point, course: Course, refine: bool) -> Curvature:
    free, g, size = problem.free(point), problem.slope(point), point.theta.size
    stiffness = dense_stiffness(point, free)
    # Scaled to a unit diagonal, the eigenvalues do not depend on the parameters' units.
    fallback = jnp.sqrt(jnp.max(jnp.abs(restrict(point.hessian, free)), axis=1))
    scale = jnp.where(stiffness.diagonal > 0, jnp.sqrt(stiffness.diagonal), fallback)
    scale = jnp.where(scale > 0, scale, ratio(1, course.extent, 1))
    h = restrict(point.hessian / scale / scale[:, None], free)
    finite = jnp.all(jnp.isfinite(h))
    values, vectors = jnp.linalg.eigh(jnp.where(finite, h, 0)) if size > 1 else (h[0], jnp.ones_like(h))
    largest = jnp.max(jnp.abs(values))
    flat = jnp.abs(values) <= 16 * problem.eps * largest
    newton = -dot(vectors, jnp.where(flat, 0, dot(vectors.T, g / scale) / jnp.abs(values))) / scale

    # Coordinates in the eigenvectors. Mixtures catch descent that no single flat direction shows, as in xyz;
    # theta's own direction is the one along which separable classes run off.
    weak = values <= problem.eps**0.5 * largest
    mixtures = scrambled(_MIXTURES * size, 1, g.dtype).reshape(_MIXTURES, size)
    outwards, *onwards = (
        dot(vectors.T, only(free, v) * scale) for v in (point.theta, course.last_step, newton)
    )
    singles = jnp.eye(min(size, _WEAKEST_DIRECTIONS), size, dtype=g.dtype)
    if size > _WEAKEST_DIRECTIONS:  # each direction costs evaluations, so among many only weak ones are tried
        singles = jnp.where(weak | (jnp.arange(size) == 0), singles, 0)
    rows = jnp.concatenate(
        [singles, jnp.where(weak, jnp.vstack([outwards, mixtures]), 0), jnp.stack([outwards, *onwards])]
    )
    directions = only(free, jnp.dot(rows, vectors.T, precision="highest") / scale)
    bends, concave = dot(rows**2, values), values[0] < -(problem.eps**0.4) * largest
    idle_part, bend = directions[len(singles)], jnp.zeros((), g.dtype)
    if refine and size > 1:
        basis = only(free, vectors.T[: len(singles)] / scale)
        step, bend = _newton_among(problem, point, jnp.where(weak[: len(singles), None], basis, 0))
        directions, bends = jnp.vstack([directions, step]), jnp.append(bends, bend)
    newton = jnp.where(finite, newton, jnp.inf)
    return Curvature(stiffness, newton, directions, bends, concave, idle_part, jnp.any(flat), bend / 2)


def _newton_among(problem: Problem, point: Point, basis: Array) -> tuple[Array, Array]:
    """The Newton step within the span of the rows, and the curvature along it.

    Products with the weak directions themselves keep the digits that the matrix's large entries swamp.
    """
    product = problem.hessian_product(point.theta, problem.free(point))
    images = jax.vmap(product)(basis) if problem.function.program.modes.are_usual else lax.map(product, basis)
    h = jnp.dot(basis, images.T, precision="highest")
    unit = ratio(1, jnp.sqrt(jnp.abs(diagonal(h))))
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(h * unit * unit[:, None]))
    slopes = dot(vectors.T, unit * dot(basis, problem.slope(point)))
    parts = jnp.where(jnp.abs(values) > problem.eps**0.75, -slopes / jnp.abs(values), 0)
    return dot(basis.T, unit * dot(vectors, parts)), dot(parts**2, jnp.abs(values))


def _from_products(problem: Problem, point: Point, course: Course) -> Curvature:
    free, g, theta = problem.free(point), problem.slope(point), point.theta
    product = problem.hessian_product(theta, free)
    scale = equilibrate(product, jnp.ones_like(g), 0, 4)
    limit = min(4 * g.size, _MAX_PRODUCTS)

    def solve(job: tuple[Array, Array]) -> tuple[Array, ...]:
        k = conjugate_gradients(lambda v: product(v / scale) / scale, *job, limit)
        return k.solution / scale, k.direction / scale, k.cut_short, k.solved

    # A random right side has a share of about 1/√n in every eigenvector, so a solve to well below that has to
    # meet any curvature that is not positive; and its solution leans towards the weakest directions.
    targets = jnp.stack([-g / scale, only(free, scrambled(g.size, 2, g.dtype))])
    rtols = jnp.array([1e-3, 0.03 / g.size**0.5], g.dtype)
    solutions, last, cut_short, solved = lax.map(solve, (targets, rtols))
    newton = jnp.where(solved[0] | cut_short[0], solutions[0], jnp.inf)

    weakest = jnp.where(cut_short[1], last[1], solutions[1])
    directions = only(free, jnp.stack([weakest, course.last_step, theta, theta * jnp.sign(targets[1])]))
    images = lax.map(product, directions)
    bends = jnp.sum(directions * images, axis=1)
    stiffness = Stiffness(only(free, scale**2), only(free, scale**2 * jnp.abs(theta) + jnp.abs(images[3])))
    concave = bends[0] < -(problem.eps**0.4) * dot(weakest * scale, weakest * scale)
    idle = bends[2] <= problem.eps**0.5 * dot(stiffness.diagonal * theta, theta)
    idle_part, zero = jnp.where(idle, directions[2], 0), jnp.zeros((), g.dtype)
    return Curvature(stiffness, newton, directions[:3], bends[:3], concave, idle_part, jnp.bool_(False), zero)
