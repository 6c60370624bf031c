"""Compile a task and run it: whole under a JAX transformation, else in bursts so that Ctrl-C works."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from taylorjax.fitting.covariance import Basis, Details, estimate_covariance, standard_errors
from taylorjax.fitting.profile import Profile
from taylorjax.fitting.result import Origin, Result
from taylorjax.fitting.trace import in_listed_order, shaped_like_theta
from taylorjax.inputs.copies import private_copy
from taylorjax.inputs.theta import Layout
from taylorjax.optimize import driver, judging
from taylorjax.optimize.constrained import rounds
from taylorjax.optimize.driver import KINKED, UNPOSED, State, Task
from taylorjax.optimize.implicit import differentiable_solve
from taylorjax.optimize.judging import Outcome
from taylorjax.optimize.lanes import eager_solver
from taylorjax.optimize.methods.newton import Newton
from taylorjax.optimize.methods.protocol import GOING
from taylorjax.optimize.problem import MAX_DENSE, Problem
from taylorjax.optimize.verdict.certificate import first_part
from taylorjax.optimize.verdict.inspection import inspect
from taylorjax.optimize.verdict.noise import loss_noise
from taylorjax.optimize.verdict.status import Status, status_of
from taylorjax.optimize.verdict.tolerance import default_tolerance
from taylorjax.program.contents import uses, widest
from taylorjax.program.freezing import Frozen
from taylorjax.program.freshness import tracing_in
from taylorjax.program.tracing import is_transformed, stopped
from taylorjax.progress import Pacer

_BURST_SECONDS = 0.2
_LONGEST_BURST = 2**24  # trials
# Compiled solvers are megabytes each, so only those used last are kept.
_KEPT_SOLVERS = 64
# An array of more entries is copied to the device once, and not for each burst.
_SMALL_ARRAY = 1000
# With arrays this small, the parts that run only briefly take under a millisecond even unoptimised, and compile in
# three quarters of the time.
_TINY = 256


class _Errors(NamedTuple):
    """In the order of flat theta."""

    covariance: Array
    standard: Array
    details: Details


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
    noise: Callable


def run(task: Task, layout: Layout, rows: int, basis: Basis, covariance: bool) -> Result:
    if is_transformed(task):
        # A call from inside a function that is being traced afresh needs no solver of its own.
        with tracing_in(None):
            solver = _solver(*_kind(task), rows)
            known = None if is_transformed() else solver.eager(jax.tree.map(stopped, task))
            return solver.whole(task, known, layout, basis, covariance)

    task = jax.tree.map(_kept, task)
    solver = _solver(*_kind(task), rows)
    outcome = _plainly(solver, task, rows)
    steps = int(outcome.steps)
    outcome = outcome._replace(trace=jax.tree.map(lambda column: column[: steps + 1], outcome.trace))

    @functools.cache
    def errors() -> _Errors:
        with usual_promotion(), jax.core.eval_context():  # the first to ask may be inside a user's jit
            return jax.device_get(solver.errors(task, outcome._replace(trace=None), basis))

    def presented(covariance: bool = True) -> Result:
        result = jax.device_put(_present(task, outcome, errors() if covariance else None, layout, basis))
        shaped = {name: getattr(result, name) for name in ("theta", "gradient", "standard_errors")}
        shaped = {name: layout.as_given(tree) for name, tree in shaped.items() if tree is not None}
        return dataclasses.replace(
            result, steps=steps, status=Status(status_of(int(outcome.ending))), **shaped
        )  # type: ignore[arg-type]

    def with_errors() -> Result:
        check_dense(layout)
        return presented()

    origin = Origin(with_errors, lambda: _profile(task.problem, layout, outcome, errors()))
    return presented(covariance)._with(_kept=origin)


def check_dense(layout: Layout) -> None:
    if layout.size > MAX_DENSE:
        raise ValueError(f"The covariance is limited to {MAX_DENSE:,} parameters, not {layout.size:,}.")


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


def _profile(problem: Problem, layout: Layout, outcome: Outcome, errors: _Errors) -> Profile:
    """Its solves are by the default method, whichever found the minimum."""
    if problem.lower is None:
        problem = dataclasses.replace(problem, lower=outcome.theta - np.inf, upper=outcome.theta + np.inf)
    newton, tol = Newton(), np.asarray(default_tolerance(problem.eps), layout.dtype)
    method = newton.prepare(problem, layout)[0]
    opening, most = getattr(method, "opening", None), np.int32(newton.default_steps)
    task = Task(problem, method, opening, outcome.theta, tol, most, np.True_)  # type: ignore[arg-type]
    solver = _solver(*_kind(task), 0)

    def solve(start: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Outcome:
        held = dataclasses.replace(problem, lower=lower, upper=upper)  # type: ignore[arg-type]
        with usual_promotion():
            return _plainly(solver, task._replace(problem=held, theta0=start), 0)  # type: ignore[arg-type]

    def noise(theta: np.ndarray, stride: np.ndarray) -> float:
        with usual_promotion():
            return solver.noise(problem, theta, stride)

    lower, upper, covariance, dispersion = map(
        np.array, (problem.lower, problem.upper, errors.covariance, errors.details.dispersion)
    )
    return Profile(solve, noise, problem.eps, lower, upper, outcome, covariance, dispersion, layout.names())


def _plainly(solver: _Solver, task: Task, rows: int) -> Outcome:
    """Each part is compiled only if this run comes to need it."""
    with tracing_in(None):
        outcome = judging.finish(_in_bursts(solver, task, rows))
        return jax.device_get(solver.check_root(task, outcome) if task.problem.root is not None else outcome)


def _in_bursts(solver: _Solver, task: Task, rows: int) -> State:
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
    return state


@functools.lru_cache(maxsize=_KEPT_SOLVERS)
def _solver(structure: Any, types: tuple, rows: int) -> _Solver:
    """Jitted functions of their own for each kind of task: JAX frees what it compiled when they go."""

    def errors(task: Task, outcome: Outcome, basis: Basis) -> _Errors:
        matrix, details = estimate_covariance(task.problem, outcome, basis)
        return _Errors(matrix, standard_errors(matrix.diagonal()), details)

    def whole(task: Task, known: Outcome | None, layout: Layout, basis: Basis, covariance: bool) -> Result:
        outcome = differentiable_solve(task, known, rows)
        return _present(task, outcome, errors(task, outcome, basis) if covariance else None, layout, basis)

    briefly = _brief_jit(structure.unflatten(types).problem.function)
    return _Solver(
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
        errors=jax.jit(errors, static_argnums=2),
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


def _present(task: Task, outcome: Outcome, errors: _Errors | None, layout: Layout, basis: Basis) -> Result:
    matrix = None
    if errors is not None:
        matrix = errors.covariance[0, 0] if layout.is_scalar else in_listed_order(errors.covariance, layout)
    # The user's multiplier is the loss's derivative by the limit.
    pairs = zip(task.problem.constraints, outcome.multipliers, strict=True)
    return Result(
        theta=layout.unflatten(outcome.theta),
        loss=outcome.loss,
        gradient=layout.unflatten(outcome.gradient),
        steps=outcome.steps,
        status=status_of(outcome.ending),
        trace=None if outcome.trace is None else shaped_like_theta(outcome.trace, layout),
        covariance=matrix,
        standard_errors=None if errors is None else layout.unflatten(errors.standard),
        degrees_of_freedom=None if errors is None else errors.details.freedom,
        multipliers=tuple(each.layout.unflatten(0 - multiplier) for each, multiplier in pairs),
        _violation=outcome.violation,
        _details=None if errors is None else errors.details,
        _ending=outcome.ending,
        _heading=outcome.heading,
        exact_hessian=all(each.program.modes.second != "differences" for each in task.problem.functions),
        _layout=layout,
        _basis=basis,
    )
