"""Compile a task and run it: whole under a JAX transformation, else in bursts so that Ctrl-C works."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from taylorjax.fitting.covariance import estimate_covariance, standard_errors
from taylorjax.fitting.result import Result
from taylorjax.fitting.trace import shaped_like_theta
from taylorjax.inputs.theta import Layout
from taylorjax.optimize import driver, judging
from taylorjax.optimize.constrained import rounds
from taylorjax.optimize.driver import KINKED, UNPOSED, State, Task
from taylorjax.optimize.implicit import differentiable_solve
from taylorjax.optimize.judging import Outcome
from taylorjax.optimize.lanes import eager_solver
from taylorjax.optimize.methods.protocol import GOING
from taylorjax.optimize.verdict.certificate import first_part
from taylorjax.optimize.verdict.inspection import inspect
from taylorjax.optimize.verdict.status import Status, status_of
from taylorjax.program.contents import uses, widest
from taylorjax.program.freezing import Frozen
from taylorjax.program.freshness import tracing_in
from taylorjax.program.tracing import is_transformed, stopped
from taylorjax.progress import Pacer

_BURST_SECONDS = 0.2
# Compiled solvers are megabytes each, so only those used last are kept.
_KEPT_SOLVERS = 64
# An array of more entries is copied to the device once, and not for each burst.
_SMALL_ARRAY = 1000
# With arrays this small, the parts that run only briefly take under a millisecond even unoptimised, and compile in
# three quarters of the time.
_TINY = 256

_Errors = tuple[Array, Any, Array, Array]  # the covariance, standard errors, degrees of freedom and `Caveat`


class _Solver(NamedTuple):
    whole: Callable
    eager: Callable
    begin: Callable
    take_over: Callable
    opening: Callable
    advance: Callable
    question: Callable
    act: Callable
    look_for_kink: Callable
    first_round: Callable
    revise: Callable
    check_root: Callable
    errors: Callable


def run(task: Task, layout: Layout, rows: int, covariance: bool) -> Result:
    # Labels need no solver of their own. Nor does a call from inside a function that is being traced afresh.
    with tracing_in(None):
        result = _run(task, dataclasses.replace(layout, labels=()), rows, covariance)
    trace = None if result.trace is None else dataclasses.replace(result.trace, _layout=layout)
    return dataclasses.replace(result, trace=trace, _layout=layout)


def _run(task: Task, layout: Layout, rows: int, covariance: bool) -> Result:
    solver = _solver(*_kind(task), layout, rows, covariance)
    if is_transformed(task):
        return solver.whole(task, None if is_transformed() else solver.eager(jax.tree.map(stopped, task)))

    # Each part is compiled only if this run comes to need it.
    task = jax.tree.map(lambda leaf: jax.device_put(leaf) if np.size(leaf) > _SMALL_ARRAY else leaf, task)
    outcome = judging.finish(_in_bursts(solver, task, rows, layout))
    outcome = jax.device_get(solver.check_root(task, outcome) if task.problem.root is not None else outcome)
    steps = int(outcome.steps)
    outcome = outcome._replace(trace=jax.tree.map(lambda column: column[: steps + 1], outcome.trace))
    errors = solver.errors(task, outcome._replace(trace=None)) if covariance else None
    result = jax.device_put(_present(task, outcome, errors, layout))
    return dataclasses.replace(result, steps=steps, status=Status(status_of(int(outcome.ending))))


def _in_bursts(solver: _Solver, task: Task, rows: int, layout: Layout) -> State:
    """`judging.solve`, with the host deciding what comes next."""
    state = solver.begin(task) if task.opening is None else driver.begin(task, rows)
    pacer, posed, now = Pacer(_BURST_SECONDS, most=2**24), task, None
    while (code := int(state.code)) < 0 or not (now is None or now.over):
        if code == GOING:
            began = time.perf_counter()
            state = (solver.opening if state.watch is None else solver.advance)(
                posed, state, np.int32(pacer.steps)
            )
            state.code.block_until_ready()
            pacer.note(pacer.steps, time.perf_counter() - began)
            continue
        if state.watch is None:
            state = solver.take_over(task, state._replace(memory=None))
            continue
        if rounds.may_be_kinked(code) and (now is None or not now.smoothing) and rounds.has_kinks(task):
            state = solver.look_for_kink(posed, state)
        if now is not None or int(state.code) in (UNPOSED, KINKED):
            now, state = solver.revise(task, now or solver.first_round(task, state), state)
            posed = rounds.posed(task, jax.device_get(now))
        if int(state.code) < GOING:
            glance, look_closely = _certificate(*_kind(posed.problem), layout.example, judging.is_dense(task))
            point, tol, thorough = solver.question(posed, state)
            found, curvature, doubt = glance(posed.problem, point, tol, thorough)
            state = solver.act(
                posed, state, look_closely(posed.problem, point, curvature, tol) if doubt else found
            )
    return state


@functools.lru_cache(maxsize=_KEPT_SOLVERS)
def _solver(structure: Any, types: Any, layout: Layout, rows: int, covariance: bool) -> _Solver:
    """Jitted functions of their own for each kind of task: JAX frees what it compiled when they go."""

    def errors(task: Task, outcome: Outcome) -> _Errors:
        matrix, caveat, freedom = estimate_covariance(task.problem, outcome)
        shaped = layout.unflatten(standard_errors(matrix))
        return matrix[0, 0] if layout.is_scalar else matrix, shaped, freedom, caveat

    def whole(task: Task, known: Outcome | None) -> Result:
        outcome = differentiable_solve(task, known, rows)
        return _present(task, outcome, errors(task, outcome) if covariance else None, layout)

    briefly = _brief_jit(structure.unflatten(types).problem.function, layout.size)
    return _Solver(
        whole=jax.jit(whole),
        eager=eager_solver(rows),
        begin=jax.jit(lambda task: driver.begin(task, rows)),
        take_over=briefly(lambda task, state: driver.take_over(task, state)),
        opening=briefly(lambda task, state, trials: driver.advance(task, state, trials)),
        advance=jax.jit(lambda task, state, trials: driver.advance(task, state, trials)),
        question=briefly(lambda task, state: judging.question(task, state)),
        act=briefly(lambda task, state, found: judging.act(task, state, found)),
        look_for_kink=briefly(lambda task, state: rounds.look_for_kink(task, state)),
        first_round=briefly(lambda task, state: rounds.begin(task, state)),
        revise=briefly(lambda task, now, state: rounds.revise(task, now, state)),
        check_root=briefly(lambda task, outcome: judging.with_root_checked(task, outcome)),
        errors=jax.jit(errors),
    )


@functools.lru_cache(maxsize=_KEPT_SOLVERS)
def _certificate(
    structure: Any, types: Any, theta: jax.ShapeDtypeStruct, dense: bool
) -> tuple[Callable, Callable]:
    """Its two parts, which all methods share."""
    briefly = _brief_jit(structure.unflatten(types).function, theta.size)
    return briefly(functools.partial(first_part, dense=dense)), briefly(lambda *inputs: inspect(*inputs))


def _kind(tree: object) -> tuple[Any, tuple]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(jax.typeof, leaves))


def _brief_jit(function: Frozen, size: int) -> Callable:
    tiny = (
        jax.default_backend() == "cpu"
        and widest(function) * size <= _TINY
        and not uses(function, "scan", "while")
    )
    return functools.partial(
        jax.jit, compiler_options={"xla_backend_optimization_level": 0} if tiny else None
    )


def _present(task: Task, outcome: Outcome, errors: _Errors | None, layout: Layout) -> Result:
    theta, gradient = layout.unflatten(outcome.theta), layout.unflatten(outcome.gradient)
    trace = None if outcome.trace is None else shaped_like_theta(outcome.trace, layout)
    functions = task.problem.function, *(each.function for each in task.problem.constraints)
    exact = all(function.program.modes.second != "differences" for function in functions)
    matrix, errors_of_theta, freedom, caveat = errors or (None,) * 4
    run = theta, outcome.loss, gradient, outcome.steps, status_of(outcome.ending), trace
    # The user's multiplier is the loss's derivative by the limit.
    pairs = zip(task.problem.constraints, outcome.multipliers, strict=True)
    multipliers = tuple(each.layout.unflatten(0 - multiplier) for each, multiplier in pairs)
    return Result(
        *run,
        matrix,
        errors_of_theta,
        freedom,
        multipliers,
        outcome.violation,
        caveat,
        outcome.ending,
        outcome.heading,
        exact,
        layout,
    )
