"""The solver's compiled parts, and a run of them in bursts, so that Ctrl-C works."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from taylorjax.fitting.covariance import Basis
from taylorjax.fitting.presenting import errors_of, present
from taylorjax.fitting.result import Result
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
from taylorjax.optimize.verdict.noise import loss_noise
from taylorjax.optimize.verdict.status import Ending
from taylorjax.program.contents import uses, widest
from taylorjax.program.freezing import Frozen
from taylorjax.program.freshness import tracing_in
from taylorjax.progress import Pacer

_BURST_SECONDS = 0.2
_LONGEST_BURST = 2**24  # trials
# Compiled solvers are megabytes each, so only those used last are kept.
_KEPT_SOLVERS = 64
# With arrays this small, the parts that run only briefly take under a millisecond even unoptimised, and compile in
# three quarters of the time.
_TINY = 256


class Solver(NamedTuple):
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
    noise: Callable


def solver_for(task: Task, rows: int) -> Solver:
    return _solver(*_kind(task), rows)


def plainly(solver: Solver, task: Task, rows: int) -> tuple[Outcome, Array | None]:
    """The outcome, and the loss's Hessian there if it has been formed. Each part is compiled only when needed."""
    with tracing_in(None):
        state, hessian = _in_bursts(solver, task, rows)
        outcome = judging.finish(state)
        outcome = solver.check_root(task, outcome) if task.problem.root is not None else outcome
        return jax.device_get(outcome), hessian


def _in_bursts(solver: Solver, task: Task, rows: int) -> tuple[State, Array | None]:
    """`judging.solve`, with the host deciding what comes next."""
    state = solver.begin(task) if task.opening is None else driver.begin(task, rows)
    # Hosts that share the data have to make the same calls, so they cannot go by their clocks.
    alone = jax.process_count() == 1 or all(
        getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(task)
    )
    pacer, posed, now = Pacer(_BURST_SECONDS, _LONGEST_BURST, 1 if alone else _LONGEST_BURST), task, None
    while (code := int(state.code)) < 0 or not (now is None or now.over):
        if code == GOING:
            began = time.perf_counter()
            state = (solver.opening if state.watch is None else solver.advance)(
                posed, state, np.int32(pacer.steps)
            )
            state.code.block_until_ready()
            if alone:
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
            glance, look_closely = _certificate(*_kind(posed.problem), judging.is_dense(task))
            point, tol, thorough = solver.question(posed, state)
            found, curvature, doubt = glance(posed.problem, point, tol, thorough)
            state = solver.act(
                posed, state, look_closely(posed.problem, point, curvature, tol) if doubt else found
            )
            if now is None and int(state.code) == Ending.MINIMUM:
                return state, curvature.hessian
    return state, None


@functools.lru_cache(maxsize=_KEPT_SOLVERS)
def _solver(structure: Any, types: tuple, rows: int) -> Solver:
    """Jitted functions of their own for each kind of task: JAX frees what it compiled when they go."""

    def whole(task: Task, known: Outcome | None, layout: Layout, basis: Basis, covariance: bool) -> Result:
        outcome = differentiable_solve(task, known, rows)
        return present(task, outcome, errors_of(task, outcome, basis) if covariance else None, layout, basis)

    briefly = _brief_jit(structure.unflatten(types).problem.function)
    return Solver(
        whole=jax.jit(whole, static_argnums=(2, 3, 4)),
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
        errors=jax.jit(lambda *given: errors_of(*given), static_argnums=2),
        noise=briefly(lambda *given: loss_noise(*given)),
    )


@functools.lru_cache(maxsize=_KEPT_SOLVERS)
def _certificate(structure: Any, types: tuple, dense: bool) -> tuple[Callable, Callable]:
    """Its two parts, which all methods share."""
    briefly = _brief_jit(structure.unflatten(types).function)
    return briefly(functools.partial(first_part, dense=dense)), briefly(lambda *inputs: inspect(*inputs))


def _kind(tree: object) -> tuple[Any, tuple]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(jax.typeof, leaves))


def _brief_jit(function: Frozen) -> Callable:
    tiny = (
        jax.default_backend() == "cpu"
        and widest(function) * function.arguments[0].size <= _TINY
        and not uses(function, "scan", "while")
    )
    return functools.partial(
        jax.jit, compiler_options={"xla_backend_optimization_level": 0} if tiny else None
    )
