"""Run a task: whole under a JAX transformation, else plainly, for a result that keeps its loss and data."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from taylorjax.fitting.compiled import plainly, solver_for
from taylorjax.fitting.covariance import Basis
from taylorjax.fitting.presenting import Errors, present
from taylorjax.fitting.profile import Profile
from taylorjax.fitting.result import Origin, Result
from taylorjax.inputs.copies import private_copy
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.driver import Task
from taylorjax.optimize.judging import Outcome
from taylorjax.optimize.methods.newton import Newton
from taylorjax.optimize.problem import MAX_DENSE, Problem
from taylorjax.optimize.verdict.status import Status, status_of
from taylorjax.optimize.verdict.tolerance import default_tolerance
from taylorjax.program.freshness import tracing_in
from taylorjax.program.tracing import is_transformed, stopped

# An array of more entries is copied to the device once, and not for each burst.
_SMALL_ARRAY = 1000


def run(task: Task, layout: Layout, rows: int, basis: Basis, covariance: bool) -> Result:
    if is_transformed(task):
        # A call from inside a function that is being traced afresh needs no solver of its own.
        with tracing_in(None):
            solver = solver_for(task, rows)
            known = None if is_transformed() else solver.eager(jax.tree.map(stopped, task))
            return solver.whole(task, known, layout, basis, covariance)

    task = jax.tree.map(_kept, task)
    outcome, hessian = plainly(solver_for(task, rows), task, rows)
    hessian = hessian if covariance else None  # or a result would keep it
    steps = int(outcome.steps)
    outcome = outcome._replace(trace=jax.tree.map(lambda column: column[: steps + 1], outcome.trace))

    @functools.cache
    def errors() -> Errors:
        solver = solver_for(task, rows)  # anew, since a result must not keep compiled code alive
        with usual_promotion(), jax.core.eval_context():  # the first to ask may be inside a user's jit
            return jax.device_get(solver.errors(task, outcome._replace(trace=None), basis, hessian))

    def presented(covariance: bool = True) -> Result:
        result = jax.device_put(present(task, outcome, errors() if covariance else None, layout, basis))
        shaped = {name: getattr(result, name) for name in ("theta", "gradient", "standard_errors")}
        shaped = {name: layout.as_given(tree) for name, tree in shaped.items() if tree is not None}
        status = Status(status_of(int(outcome.ending)))
        return dataclasses.replace(result, steps=steps, status=status, **shaped)

    def with_errors() -> Result:
        check_dense(layout)
        return presented()

    origin = Origin(with_errors, lambda: _profile(task.problem, layout, outcome, errors()))
    return presented(covariance)._with(_kept=origin)


def check_dense(layout: Layout) -> None:
    if layout.size > MAX_DENSE:
        raise ValueError(
            f"covariance=True is limited to {MAX_DENSE:,} parameters, not {layout.size:,}. Pass covariance=False."
        )


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """For our own arithmetic. The loss is traced by then, under the user's own settings."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def _kept(leaf: Array | np.ndarray) -> Array | np.ndarray:
    """As it is now, whatever the user does to the original later."""
    if isinstance(leaf, Array) or not np.ndim(leaf):
        return leaf
    return private_copy(np.asarray(leaf)) if np.size(leaf) > _SMALL_ARRAY else np.array(leaf)


def _profile(problem: Problem, layout: Layout, outcome: Outcome, errors: Errors) -> Profile:
    """Its solves are by the default method, whichever found the minimum."""
    if problem.lower is None:
        problem = dataclasses.replace(problem, lower=outcome.theta - np.inf, upper=outcome.theta + np.inf)
    newton, tol = Newton(), np.asarray(default_tolerance(problem.eps), layout.dtype)
    method = newton.prepare(problem, layout)[0]
    opening, most = getattr(method, "opening", None), np.int32(newton.default_steps)
    task = Task(problem, method, opening, outcome.theta, tol, most, np.True_)  # type: ignore[arg-type]
    solver = solver_for(task, 0)

    def solve(start: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Outcome:
        held = dataclasses.replace(problem, lower=lower, upper=upper)  # type: ignore[arg-type]
        with usual_promotion():
            return plainly(solver, task._replace(problem=held, theta0=start), 0)[0]  # type: ignore[arg-type]

    def noise(theta: np.ndarray, stride: np.ndarray) -> float:
        with usual_promotion():
            return solver.noise(problem, theta, stride)

    lower, upper, covariance, dispersion = map(
        np.array, (problem.lower, problem.upper, errors.covariance, errors.details.dispersion)
    )
    return Profile(solve, noise, problem.eps, lower, upper, outcome, covariance, dispersion, layout.names())
