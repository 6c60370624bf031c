"""The certificate's first part. It settles the common case: a Hessian that is clearly definite, and steady."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from taylorjax.optimize.linalg.dense import (
    cholesky,
    clearly_definite,
    diagonal,
    dot,
    ratio,
    restrict,
    scrambled,
)
from taylorjax.optimize.linalg.krylov import FIRST_ROUNDS, SWEEPS, conjugate_gradients, equilibrate
from taylorjax.optimize.problem import Point, Problem, only, only_block
from taylorjax.optimize.verdict import tolerance
from taylorjax.optimize.verdict.tolerance import STEADY

# Up to this size the Hessian is formed, whatever the method. Beyond, it costs more than solving with its products.
MAX_INSPECTED_DENSELY = 200
# The Newton step is only compared with the tolerance, so three digits of it are plenty.
_STEP_ACCURACY = 1e-3
# A random right side has a share of about 1/√n in every eigenvector. A solve to this part of that has to meet any
# curvature that is not positive.
_PROBE_ACCURACY = 0.03
_MAX_PRODUCTS = 5000


class Curvature(NamedTuple):
    """What the true Hessian says about the free parameters."""

    gradient: Array  # from the same pass: a method's may have rounded to the other side of a hinge
    diagonal: Array  # |Hᵢᵢ|
    drag: Array
    newton: Array  # not finite if there is no such step
    weakest: Array | None  # the direction of least curvature, where there is no matrix to find it in
    hessian: Array | None


class Glance(NamedTuple):
    proven: Array  # a minimum, to within tol
    refuted: Array  # clearly not one yet
    excess: Array  # the Newton step over what tol allows
    curvature: Curvature


def glance(problem: Problem, point: Point, tol: Array, dense: bool) -> Glance:
    """Take the Newton step that remains, and check the Hessian against the gradient that far away."""
    if dense:
        point = problem.expand_twice(point.theta)._replace(loss=point.loss)
    theta, free, g = point.theta, problem.free(point), problem.slope(point)
    curvature, definite, product, undo = (_from_matrix if dense else _from_products)(problem, point, tol)
    sizes = tolerance.sizes(theta, curvature.drag, tol, problem.eps)
    remaining = tolerance.share(curvature.newton, sizes)

    # Any nearer than √eps, and the change in the gradient would be mostly rounding.
    reach = jnp.clip(jnp.nan_to_num(remaining), problem.eps**0.5, tol)
    # The way is the Newton step's, but every parameter moves.
    way = jnp.nan_to_num(curvature.newton / remaining, posinf=0, neginf=0)
    way = jnp.copysign(
        jnp.maximum(jnp.abs(way), sizes / 2), jnp.where(way == 0, scrambled(g.size, 3, g.dtype), way)
    )
    nearby = problem.clip(theta + only(free, reach * way))
    change = problem.expand(nearby).gradient - point.gradient
    surprise = only(free, change - product(nearby - theta))
    bend = tolerance.share(undo(surprise), sizes) / reach
    over_step = jnp.where(remaining > 0, bend * remaining / reach, 0)

    proven = (
        definite
        & (remaining <= tol)
        & (bend <= STEADY)
        & tolerance.polished(over_step, -dot(g, curvature.newton), point.loss, tol, problem.eps)
    )
    if free is not None:  # the bounds must also hold with a margin
        proven &= ~jnp.any(problem.pressed(point) & (jnp.abs(point.gradient) < 2 * jnp.abs(change)))
    pull = curvature.diagonal * curvature.drag
    gainful = ratio(g * g, curvature.diagonal, jnp.inf) > tolerance.doubtful(point.loss, problem.eps)
    steep = gainful & (jnp.abs(g) > tol * pull / STEADY) & (jnp.abs(surprise) <= STEADY * reach * pull)
    # Noise is too rough to look this steady by chance.
    short = definite & (remaining > tol) & (over_step <= STEADY**2)
    return Glance(proven, ~proven & (short | jnp.any(steep)), remaining / tol, curvature)


def solve_by_products(
    problem: Problem, point: Point, scale: Array, target: Array, rtol: float = _STEP_ACCURACY
) -> tuple[Array, Array]:
    """H⁻¹ target, and whether that was found. If the curvature is not positive on the way, that direction."""
    product = problem.hessian_product(point.theta, problem.free(point))
    limit = min(SWEEPS * scale.size, _MAX_PRODUCTS)
    k = conjugate_gradients(lambda v: product(v / scale) / scale, target / scale, rtol, limit)
    return jnp.where(k.cut_short, k.direction, k.solution) / scale, k.solved


def _from_matrix(problem: Problem, point: Point, tol: Array) -> tuple[Curvature, Array, Callable, Callable]:
    free, whole = problem.free(point), point.hessian
    h, factor = only_block(free, whole), cholesky(restrict(whole, free))
    newton = -factor.solve(problem.slope(point))
    drag = problem.coarsened(tolerance.drag(point.theta, h))
    curvature = Curvature(point.gradient, jnp.abs(diagonal(h)), drag, newton, None, whole)
    return curvature, clearly_definite(factor, problem.eps), lambda v: dot(h, v), factor.solve


def _from_products(problem: Problem, point: Point, tol: Array) -> tuple[Curvature, Array, Callable, Callable]:
    theta, free, g = point.theta, problem.free(point), problem.slope(point)
    product, noise = problem.hessian_product(theta, free), only(free, scrambled(g.size, 2, g.dtype))
    scale = equilibrate(product, jnp.ones_like(g), 0, FIRST_ROUNDS)
    drag = only(free, jnp.abs(theta) + jnp.abs(product(theta * jnp.sign(noise))) / scale**2)
    newton, solved = solve_by_products(problem, point, scale, -g)
    accurate = tolerance.share(newton, tolerance.sizes(theta, drag, tol, problem.eps)) <= tol
    # The solution for a random right side leans towards the weakest directions. Far from a minimum it is skipped.
    target = jnp.where(accurate | ~solved, noise * scale, 0)
    weakest, definite = solve_by_products(problem, point, scale, target, _PROBE_ACCURACY / g.size**0.5)
    newton = jnp.where(solved, newton, jnp.inf)
    curvature = Curvature(point.gradient, only(free, scale**2), drag, newton, weakest, None)
    return curvature, solved & definite, product, lambda v: v / scale**2
