"""Compile a task and run it: whole under a JAX transformation, else in bursts so that Ctrl-C works."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from taylorjax.optimize import driver
from taylorjax.optimize.checks import is_traced
from taylorjax.optimize.covariance import estimate_covariance, standard_errors
from taylorjax.optimize.driver import Outcome, Task
from taylorjax.optimize.implicit import differentiable_solve
from taylorjax.optimize.inputs import Layout
from taylorjax.optimize.result import Result
from taylorjax.optimize.status import RUNNING, Status
from taylorjax.optimize.trace import shaped_like_theta

_BURST_SECONDS = 0.2
# Compiled solvers are megabytes each, so only those used last are kept.
_KEPT_SOLVERS = 64


class _Solver(NamedTuple):
    blank: Any
    whole: Callable[..., Any]
    advance: Callable[..., Any]
    judge: Callable[..., Any]
    report: Callable[..., Any]


def run(task: Task, layout: Layout, rows: int, covariance: bool) -> Result:
    leaves, structure = jax.tree.flatten(task)
    solver = _solver(structure, tuple(map(jax.typeof, leaves)), layout, rows, covariance)
    if is_traced(leaves, jax.lax.optimization_barrier(np.int32(0))):  # the second is traced inside jit
        return solver.whole(task)

    task = jax.tree.map(lambda leaf: jax.device_put(leaf) if np.size(leaf) > 1000 else leaf, task)
    state, trials, status = solver.blank(task), 1, RUNNING
    while status < 0:
        began = time.perf_counter()
        state = (
            solver.advance(task, state, np.int32(trials)) if status == RUNNING else solver.judge(task, state)
        )
        status = int(state.status)
        trials = int(np.clip(trials * _BURST_SECONDS / (time.perf_counter() - began), 1, 30 * trials + 30))
        trials = min(trials, 2**24)
    result = solver.report(task, state)
    steps, trace = int(result.steps), result.trace
    if trace is not None:
        trace = jax.tree.map(lambda column: jax.device_put(np.asarray(column)[: steps + 1]), trace)
    return dataclasses.replace(result, steps=steps, status=Status(status), trace=trace)


@functools.lru_cache(maxsize=_KEPT_SOLVERS)
def _solver(structure: Any, types: Any, layout: Layout, rows: int, covariance: bool) -> _Solver:
    """Jitted functions of their own for each kind of task: JAX frees what it compiled when they go."""

    def present(task: Task, outcome: Outcome) -> Result:
        matrix = errors = caveat = freedom = None
        if covariance:
            converged = outcome.status == Status.CONVERGED
            matrix, caveat, freedom = estimate_covariance(task.problem, outcome.theta, converged)
            errors = layout.unflatten(standard_errors(matrix))
            matrix = matrix[0, 0] if layout.is_scalar else matrix
        theta, gradient = layout.unflatten(outcome.theta), layout.unflatten(outcome.gradient)
        trace = None if outcome.trace is None else shaped_like_theta(outcome.trace, layout)
        return Result(
            theta,
            outcome.loss,
            gradient,
            outcome.steps,
            outcome.status,
            trace,
            matrix,
            errors,
            freedom,
            caveat,
            layout,
        )

    return _Solver(
        blank=jax.jit(lambda task: driver.begin(task, rows)),
        whole=jax.jit(lambda task: present(task, differentiable_solve(task, rows))),
        advance=jax.jit(lambda task, state, trials: driver.advance(task, state, trials)),
        judge=jax.jit(lambda task, state: driver.judge(task, state)),
        report=jax.jit(lambda task, state: present(task, driver.finish(task, state))),
    )
