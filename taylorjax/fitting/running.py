"""Compile a task and run it: whole under a JAX transformation, else in bursts so that Ctrl-C works."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from taylorjax.fitting.covariance import estimate_covariance, standard_errors
from taylorjax.fitting.result import Result
from taylorjax.fitting.trace import shaped_like_theta
from taylorjax.inputs.theta import Layout
from taylorjax.optimize import driver
from taylorjax.optimize.driver import Outcome, Task
from taylorjax.optimize.implicit import differentiable_solve
from taylorjax.optimize.verdict.status import RUNNING, Status
from taylorjax.program.freshness import tracing_in
from taylorjax.program.tracing import is_transformed
from taylorjax.progress import Pacer

_BURST_SECONDS = 0.2
# Compiled solvers are megabytes each, so only those used last are kept.
_KEPT_SOLVERS = 64


class _Solver(NamedTuple):
    blank: Any
    whole: Callable
    advance: Callable
    judge: Callable
    report: Callable


def run(task: Task, layout: Layout, rows: int, covariance: bool) -> Result:
    # Labels need no solver of their own. Nor does a call from inside a function that is being traced afresh.
    with tracing_in(None):
        result = _run(task, dataclasses.replace(layout, labels=()), rows, covariance)
    trace = None if result.trace is None else dataclasses.replace(result.trace, _layout=layout)
    return dataclasses.replace(result, trace=trace, _layout=layout)


def _run(task: Task, layout: Layout, rows: int, covariance: bool) -> Result:
    leaves, structure = jax.tree.flatten(task)
    solver = _solver(structure, tuple(map(jax.typeof, leaves)), layout, rows, covariance)
    if is_transformed(leaves):
        return solver.whole(task)

    task = jax.tree.map(lambda leaf: jax.device_put(leaf) if np.size(leaf) > 1000 else leaf, task)
    state, pacer, status = solver.blank(task), Pacer(_BURST_SECONDS, most=2**24), RUNNING
    while status < 0:
        began, trials = time.perf_counter(), np.int32(pacer.steps)
        state = solver.advance(task, state, trials) if status == RUNNING else solver.judge(task, state)
        status = int(state.status)
        pacer.note(pacer.steps, time.perf_counter() - began)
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
        loss, steps, status = outcome.loss, outcome.steps, outcome.status
        exact = task.problem.function.program.modes.second != "differences"
        return Result(
            theta, loss, gradient, steps, status, trace, matrix, errors, freedom, exact, caveat, layout
        )

    return _Solver(
        blank=jax.jit(lambda task: driver.begin(task, rows)),
        whole=jax.jit(lambda task: present(task, differentiable_solve(task, rows))),
        advance=jax.jit(lambda task, state, trials: driver.advance(task, state, trials)),
        judge=jax.jit(lambda task, state: driver.judge(task, state)),
        report=jax.jit(lambda task, state: present(task, driver.finish(task, state))),
    )
