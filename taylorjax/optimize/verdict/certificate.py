"""Whether a point is a minimum: a function of the loss, the point and the tolerance, and of nothing else.

It has two parts, so that a plain call compiles the second, `inspection.inspect`, only if the first leaves a doubt.
"""

import jax.numpy as jnp
from jax import Array

from taylorjax.optimize.control import when
from taylorjax.optimize.problem import Point, Problem
from taylorjax.optimize.verdict.glance import Curvature, glance
from taylorjax.optimize.verdict.inspection import Findings, inspect


def certify(problem: Problem, point: Point, tol: Array, thorough: Array, dense: bool) -> Findings:
    """`thorough` asks for a search for a better point, even where this one is clearly no minimum.

    `dense` says that the method forms Hessians, so that there is room for one of any size.
    """
    found, curvature, doubt = first_part(problem, point, tol, thorough, dense)
    return when(doubt, lambda _: inspect(problem, point, curvature, tol), found)


def first_part(
    problem: Problem, point: Point, tol: Array, thorough: Array, dense: bool
) -> tuple[Findings, Curvature, Array]:
    seen = glance(problem, point, tol, dense)
    no, nowhere = jnp.bool_(False), jnp.zeros(point.theta.shape, jnp.int8)
    found = Findings(seen.proven, no, no, no, nowhere, point.theta, seen.excess, seen.curvature.newton)
    return found, seen.curvature, ~seen.proven & (~seen.refuted | thorough)
