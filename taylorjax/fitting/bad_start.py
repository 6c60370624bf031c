"""A start at which the loss or a derivative is not finite: whether a point beside it will do, and if not, why."""

import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.inputs.arrays import as_data
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.problem import Limited, Point, Problem, only_block
from taylorjax.program.derivatives import jacobian
from taylorjax.program.freezing import remembered
from taylorjax.program.freshness import reach
from taylorjax.program.guards import MOVE, moved_a_little

# Where the gradient is continuous, it changes across the nearer distance by less than this share of the further.
_CONTINUOUS = 0.1


def beside(problem: Problem, theta: np.ndarray) -> np.ndarray | None:
    """A point next to theta, if the gradient has a limit there that autodiff misses, as in norm(theta) ** 2 at 0."""
    if not np.isfinite(_expand(problem, theta).loss):
        return None
    far = np.asarray(moved_a_little(theta)) - theta
    near = problem.eps**MOVE * far
    if problem.lower is not None and problem.upper is not None:
        room = (problem.lower <= theta + far) & (theta + far <= problem.upper)
        near, far = np.where(room, near, -near), np.where(room, far, -far)
        walled = (theta - near < problem.lower) | (theta - near > problem.upper)
    else:
        walled = np.False_
    points = [
        np.asarray(problem.clip(theta + step)) for step in (near, np.where(walled, near / 2, -near), far)
    ]
    first, second, third = (np.asarray(problem.slope(_expand(problem, point))) * far for point in points)
    with np.errstate(invalid="ignore"):
        jump, drift = np.abs(first - second), np.abs(third - first)
        allowed = _CONTINUOUS * np.minimum(drift, np.abs(third)) + problem.eps**MOVE * np.abs(first)
        return points[0] if (jump <= allowed).all() else None


def describe(loss: np.ndarray, gradient: np.ndarray, layout: Layout) -> str:
    """The cause, as far as the loss and its gradient show it."""
    if np.isnan(loss):
        return "Bad start: the loss is NaN at theta0. Start inside its domain, and check the data for NaN."
    if np.isinf(loss):
        return f"Bad start: the loss is infinite ({loss}) at theta0. Start where it is finite, or rescale it."
    for place in np.flatnonzero(~np.isfinite(gradient))[:1]:
        return _no_derivative("derivative", layout.names()[place], gradient[place])
    return (
        "Bad start: the loss and its gradient are finite at theta0, so a second derivative is not, or else a traced "
        "option, bound or index is out of range. The same call outside jit and vmap says which."
    )


def cause(problem: Problem, theta: np.ndarray, layout: Layout, fn: Callable, data: dict[str, Array]) -> str:
    """The cause, with a look at the Hessian, at the data in `args` and at the data that `fn` closes over."""
    point = _expand(problem, theta)
    loss, gradient = np.asarray(point.loss), np.asarray(problem.slope(point))
    if np.isfinite(loss) and np.isfinite(gradient).all():
        h = np.asarray(only_block(problem.free(point), jax.jit(Problem.with_hessian)(problem, point).hessian))
        place = np.argmax(2 * ~np.isfinite(h.diagonal()) + ~np.isfinite(h).all(1))
        return _no_derivative("second derivative", layout.names()[place], h[place].sum())
    own = reach(fn) if isinstance(fn, types.FunctionType) else getattr(fn, "__dict__", {})
    arrays = {
        name: np.asarray(x) for name, value in (own | data).items() if (x := _numbers(value)) is not None
    }
    # An infinity is often meant, so it is blamed only if there is no NaN.
    for test, what in (np.isnan, "NaN or missing"), (np.isinf, "infinite"):
        for name in sorted(arrays, key=lambda name: name not in data):
            for index in np.argwhere(test(arrays[name]))[:1]:
                where = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False))
                found = f"{name} is {what}{where and ' at '}{where}"
                if what == "infinite" or np.isinf(loss):
                    return f"{describe(loss, gradient, layout)} Note that {found}."
                spoilt = "loss" if np.isnan(loss) else "gradient"
                return f"Bad start: {found}, and the {spoilt} is NaN. Drop or fill such rows."
    return describe(loss, gradient, layout)


def of_constraints(named: dict[str, Limited], theta: np.ndarray, layout: Layout) -> str | None:
    """The cause, if it lies in a constraint."""
    for name, each in named.items():
        value, slopes = map(np.asarray, jax.jit(jacobian)(each.function, theta))
        for entry in np.flatnonzero(~np.isfinite(value))[:1]:
            return (
                f"Bad start: {name} is {value[entry]} at theta0. Start inside its domain, and check its data."
            )
        for place in np.flatnonzero(~np.isfinite(slopes).all(1))[:1]:
            return (
                f"Bad start: {name} has no derivative with respect to {layout.names()[place]} at theta0, as sqrt and "
                "norm have none at 0. Start a little away from there."
            )
    return None


def _no_derivative(which: str, name: str, value: float) -> str:
    return (
        f"Bad start: the loss is finite at theta0, but its {which} with respect to {name} is {value}, as that of "
        f"sqrt or norm is at 0. Start {name} a little away from there. If the loss runs a solver, tighten its "
        "tolerance."
    )


def _numbers(value: object) -> Any:
    array = as_data(value)
    return array if array is not None and jnp.issubdtype(array.dtype, jnp.inexact) else None


def _expand(problem: Problem, theta: Array | np.ndarray) -> Point:
    return remembered("gradient", problem.function, lambda: jax.jit(lambda p, x: p.expand(x)))(problem, theta)
