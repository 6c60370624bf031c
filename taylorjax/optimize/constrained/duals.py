"""The augmented Lagrangian: a smooth loss within the box that stands in for constraints and kinks.

Each entry of a constraint, and each kink, is a row with a multiplier λ and a width μ. The smooth loss is never above
the true one at feasible points, and equals it where every row's gap is zero. So if such a point is a minimum of the
smooth loss, which the certificate can tell, it is one of the true problem.
"""

import dataclasses
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.optimize.linalg.dense import diagonal, dot, ratio
from taylorjax.optimize.problem import Problem, constraint_gap, only
from taylorjax.program import derivatives
from taylorjax.program.freezing import Frozen
from taylorjax.program.kinks import smoothing
from taylorjax.program.kinks.smoothing import Smoothed

# The multiplier of a kink that theta is exactly on. With a half, a symmetric ridge could pass for a minimum.
_UNDECIDED = (5**0.5 - 1) / 2


class Duals(NamedTuple):
    """The constraints' rows come first, then the kinks of the loss and of each constraint."""

    multiplier: Array
    width: Array  # a kink's is 0 while it is left as it is
    sign: Array  # of a kink


class Rows(NamedTuple):
    """The rows near a point."""

    value: Array  # a constraint's, or a kink's switch
    slopes: Array  # one column for each row, with zeros for those that are not finite
    singular: Array  # some of a constraint's are not

    def moved_by(self, sizes: Array) -> Array:
        """How far each row may move when the parameters do so by these sizes."""
        return dot(jnp.abs(self.slopes.T), jnp.abs(sizes))


def constraint_rows(problem: Problem) -> int:
    return sum(each.lower.size for each in problem.constraints)


def kink_rows(problem: Problem) -> int:
    return sum(map(smoothing.count, problem.functions))


def posed(problem: Problem, duals: Duals, reference: Array) -> Problem:
    """The problem whose loss is the augmented Lagrangian."""
    function, *others = _smoothed(problem, duals)[0]
    constraints = (
        dataclasses.replace(each, function=other, multiplier=multiplier, width=width)
        for each, other, multiplier, width in zip(
            problem.constraints, others, *(by_constraint(problem, row) for row in duals[:2]), strict=True
        )
    )
    in_blocks = problem.in_blocks and function is problem.function  # blocks know nothing of rounded kinks
    return dataclasses.replace(
        problem, function=function, constraints=tuple(constraints), reference=reference, in_blocks=in_blocks
    )


def by_constraint(problem: Problem, rows: Array) -> tuple[Array, ...]:
    """Each constraint's part of a vector over the rows."""
    ends = np.cumsum([0, *(each.lower.size for each in problem.constraints)])
    return tuple(rows[start:stop] for start, stop in itertools.pairwise(ends))


def values_at(problem: Problem, duals: Duals, theta: Array) -> Array:
    return jnp.concatenate([function(theta) for function in _of_rows(problem, duals)])


def signs_at(problem: Problem, duals: Duals, theta: Array) -> Array:
    of_kinks = (each.signs(theta) for each in _smoothed(problem, duals)[1])
    return jnp.concatenate([duals.sign[: constraint_rows(problem)], *of_kinks])


def rows_at(problem: Problem, duals: Duals, theta: Array) -> Rows:
    values, parts = zip(
        *(derivatives.jacobian(each, theta) for each in _of_rows(problem, duals)), strict=True
    )
    movable = (
        None
        if problem.lower is None or problem.upper is None
        else jnp.not_equal(problem.lower, problem.upper)[:, None]
    )
    slopes = only(movable, jnp.hstack(parts))
    finite = jnp.isfinite(slopes)
    return Rows(
        jnp.concatenate(values), only(finite, slopes), ~jnp.all(finite[:, : constraint_rows(problem)])
    )


def limits(problem: Problem, like: Array) -> tuple[Array, Array]:
    """Each row's lower and upper limit. Both are 0 for a kink."""
    zeros = jnp.zeros_like(like[constraint_rows(problem) :])
    lower, upper = (
        jnp.concatenate([*(getattr(each, side) for each in problem.constraints), zeros])
        for side in ("lower", "upper")
    )
    return lower, upper


def is_kink(problem: Problem, like: Array) -> Array:
    return jnp.arange(like.size) >= constraint_rows(problem)


def updated(problem: Problem, duals: Duals, value: Array) -> tuple[Array, Array]:
    """The multipliers that these values call for, and the gaps: each multiplier's change, times its width."""
    (multiplier, width, _), kink = duals, is_kink(problem, value)
    of_kink = jnp.clip(value, -multiplier * width, (1 - multiplier) * width)
    gap = jnp.where(
        kink, jnp.nan_to_num(of_kink), constraint_gap(value, *limits(problem, value), multiplier, width)
    )
    new = jnp.where(gap == -multiplier * width, 0, multiplier + ratio(gap, width))
    new = jnp.where(kink & (gap == (1 - multiplier) * width), 1, new)
    # A kink that has no width yet gets the multiplier of the side that it is on, with which it is exact.
    return jnp.where(kink & (width == 0), jnp.where(value == 0, _UNDECIDED, value > 0), new), gap


def natural_widths(problem: Problem, theta: Array, rows: Rows, size: Array) -> Array:
    """The widths at which a row is about as stiff as the loss, whatever the units of either.

    `size` is a typical size for each parameter.
    """
    lower, upper = limits(problem, rows.value)
    away = jnp.nan_to_num(jnp.minimum(jnp.abs(rows.value - lower), jnp.abs(rows.value - upper)), posinf=0)
    moves = jnp.vstack([rows.slopes * size[:, None], away])
    unit = jnp.max(jnp.abs(moves), axis=0)
    moves, unit = ratio(moves, unit, 1) ** 2, jnp.where(unit > 0, unit, 1)
    of_kink = unit * jnp.sqrt(jnp.sum(moves, axis=0))
    if not problem.constraints:
        return of_kink
    point = problem.expand_twice(theta)
    # How much the loss changes when one parameter moves by its size.
    worth = jnp.nan_to_num(
        (jnp.abs(diagonal(point.hessian)) * size + jnp.abs(point.gradient)) * size, posinf=0
    )
    worth = jnp.maximum(jnp.append(worth, 0), typical(worth))
    return jnp.where(is_kink(problem, unit), of_kink, unit * dot(moves.T, 1 / worth) * unit)


def typical(sizes: Array) -> Array:
    """The geometric mean of the sizes that are more than the rounding of the largest; 1 if there are none."""
    counted = sizes > jnp.finfo(sizes.dtype).eps * jnp.max(sizes)
    return jnp.exp(jnp.sum(jnp.log(jnp.where(counted, sizes, 1))) / jnp.maximum(jnp.sum(counted), 1))


def _smoothed(problem: Problem, duals: Duals) -> tuple[list[Frozen], list[Smoothed]]:
    """The loss and the constraints with their kinks rounded off, and more about those that have any."""
    functions, kinked, first = problem.functions, [], constraint_rows(problem)
    for index, function in enumerate(functions):
        if size := smoothing.count(function):
            kinked.append(smoothing.smoothed(function, *(row[first : first + size] for row in duals)))
            functions[index], first = kinked[-1].value, first + size
    return functions, kinked


def _of_rows(problem: Problem, duals: Duals) -> list[Frozen]:
    functions, kinked = _smoothed(problem, duals)
    return [*functions[1:], *(each.switches for each in kinked)]
