"""Integrating random effects out, by the second-order expansion at their mode."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from taylorjax.fitting.running import usual_promotion
from taylorjax.inputs.arguments import freeze_with_args, one_number
from taylorjax.inputs.theta import read_theta
from taylorjax.optimize import driver
from taylorjax.optimize.linalg.dense import cholesky
from taylorjax.optimize.methods.lean_newton import LeanNewton
from taylorjax.optimize.methods.protocol import GOING, SLOW
from taylorjax.optimize.problem import MAX_DENSE, Problem
from taylorjax.optimize.verdict.tolerance import default_tolerance
from taylorjax.program.derivatives import differentiable
from taylorjax.program.freezing import remembered

# From far up an exponential, each step gains a factor of e, and a double holds no more of those than this.
_MOST_TRIALS = 710


def laplace(joint: Callable, u0: object, args: object = ()) -> Array:
    """−log ∫ exp(−joint(u, *args)) du, with `joint` replaced by its second-order expansion at its minimum.

    It is exact where `joint` is quadratic in u, and NaN if no minimum with positive curvature is found from `u0`.
    It can be differentiated with respect to `args` and to what `joint` closes over, and works under `jit` and `vmap`.

    Example:
        >>> round(float(jnp.exp(-laplace(lambda u: u**2 / 2, 1.0)) ** 2 / jnp.pi), 9)
        2.0
    """
    if not callable(joint):
        raise TypeError(f"The first argument must be a function of u, not {type(joint).__name__}.")
    layout, start = read_theta(u0, "u0")
    if layout.size > MAX_DENSE:
        raise ValueError(
            f"u0 has {layout.size:,} entries, and the limit is {MAX_DENSE:,}. Integrate each group on its own, by "
            "tj.fit or jax.vmap."
        )
    function, _, in_range = freeze_with_args(joint, layout, args, one_number, start)
    eps = max(float(np.finfo(dtype).eps) for dtype in (*layout.dtypes, function.output.dtype))
    problem = Problem(differentiable(function), None, None, eps)
    with usual_promotion():
        compiled = remembered("Laplace", problem.function, lambda: jax.jit(lambda *given: _integral(*given)))
        return compiled(problem, start, in_range)


def _integral(problem: Problem, start: Array, valid: Array) -> Array:
    def solve_linear(product: Callable, target: Array) -> Array:
        return cholesky(jax.jacfwd(product)(target)).solve(target)

    mode, earlier = lax.custom_root(
        lambda u: problem.expand(u).gradient,
        start,
        lambda _, u: _mode(problem, u),
        solve_linear,
        has_aux=True,
    )
    point = problem.expand_twice(mode)
    factor = cholesky(point.hessian)
    volume = factor.log_determinant()
    # A log density has no units. So the last step may move neither of its two parts by more than a plain number.
    settled = jnp.maximum(factor.energy(point.gradient), (volume - earlier) ** 2) <= problem.eps**0.5
    value = point.loss + (volume - mode.size * math.log(2 * math.pi)) / 2
    return value * jnp.where(factor.definite & settled & valid, 1, jnp.nan).astype(value.dtype)


def _mode(problem: Problem, start: Array) -> tuple[Array, Array]:
    """The mode, and the log determinant one Newton step before it.

    The lean steps alone find it, since this is compiled into each derivative of an outer fit. Nothing takes over from
    them, so they go on where they would give up.
    """
    lean, tol = (
        LeanNewton(jnp.ones((), start.dtype)),
        jnp.asarray(default_tolerance(problem.eps), start.dtype),
    )
    task = driver.Task(problem, lean, lean, start, tol, jnp.int32(_MOST_TRIALS), jnp.bool_(True))

    def is_going(state: driver.State) -> Array:
        gains = (state.code == SLOW) & (jnp.abs(state.memory.promised) > problem.eps)
        return ((state.code == GOING) | gains) & (state.memory.trials < _MOST_TRIALS)

    end = lax.while_loop(is_going, lambda state: driver.try_once(task, state), driver.begin(task, 0))
    factor = cholesky(end.memory.hessian)
    return end.point.theta - factor.solve(end.point.gradient), factor.log_determinant()
