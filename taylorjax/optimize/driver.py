"""The one loop that every method runs in. A run is a `State`, and its `code` says what has to happen to it next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from taylorjax.optimize.control import choose, like
from taylorjax.optimize.methods.protocol import GOING, HANDED_ON, STUCK, Course, Method, Step
from taylorjax.optimize.problem import Point, Problem
from taylorjax.optimize.recording import Recording, blank_trace, record
from taylorjax.optimize.verdict.status import Ending
from taylorjax.optimize.verdict.walk import huge
from taylorjax.optimize.watch import Watch
from taylorjax.program.derivatives import off_zero

# Beside the methods' signals, two more reasons to ask for the certificate. A code from 0 up is an `Ending`.
OUT_OF_STEPS, ESCAPED = -5, -6
# Reasons for a first round of the method of multipliers: there are constraints, or a kink is in the way.
UNPOSED, KINKED = -8, -9
# A run has not run away unless it has gone this many times further than its start, which may be huge itself.
_BEYOND_START = 1e6


class Task(NamedTuple):
    problem: Problem
    method: Method
    opening: Method | None  # runs first, unwatched, until its first signal
    theta0: Array  # in the box
    tol: Array
    max_steps: Array
    valid: Array  # false if a traced option is out of range
    shown: Problem | None = None  # the one whose loss a trace shows, if the steps are on a stand-in


class State(NamedTuple):
    point: Point  # with no Hessian
    proposal: Array
    nu: Array | None  # of the proposal, if there is a trace
    fresh: Array  # the proposal is not the method's own
    steps: Array  # -1 until the start is expanded
    code: Array
    heading: Array  # the sign of each parameter that runs off
    trace: Recording | None
    memory: Any = None
    watch: Watch | None = None  # None during the opening
    best: Point | None = None  # kept only for methods that can go uphill
    multipliers: tuple[Array, ...] = ()  # of each constraint
    violation: Array | None = None


def descends(method: Method) -> bool:
    return getattr(method, "descends", False)


def begin(task: Task, rows: int) -> State:
    """The state before anything is evaluated. The start is the first proposal, so that the loss compiles once.

    `rows` is the length of the trace, or 0 for none. An opening's state is NumPy's, and needs no compiling.
    """
    problem, theta = task.problem, task.theta0
    full: Any = np.full
    loss, gradient = full((), np.nan, problem.function.output.dtype), full(theta.shape, np.nan, theta.dtype)
    nu = full((), np.nan, theta.dtype) if rows else None
    steps, code, heading = full((), -1, np.int32), full((), GOING, np.int32), full(theta.shape, 0, np.int8)
    memory = None if task.opening is None else task.opening.init(problem, theta)
    state = State(Point(theta, loss, gradient), theta, nu, full((), True), steps, code, heading, None, memory)
    state = take_over(task, state) if task.opening is None else state
    if problem.constraints:
        multipliers = tuple(jnp.zeros_like(each.lower) for each in problem.constraints)
        state = state._replace(
            code=jnp.int32(UNPOSED), multipliers=multipliers, violation=jnp.zeros((), theta.dtype)
        )
    if rows:
        state = state._replace(trace=blank_trace(jax.eval_shape(_step, task, state).point, rows))
    return state


def take_over(task: Task, state: State) -> State:
    """The state in which the method goes on from where the opening stopped."""
    point, problem = state.point, task.problem
    watch = Watch.blank(point)._replace(extent=jnp.abs(task.theta0))
    memory, best = task.method.init(problem, point.theta), None if descends(task.method) else point
    return state._replace(
        proposal=point.theta,
        fresh=jnp.bool_(True),
        code=jnp.where(state.code == HANDED_ON, GOING, state.code),
        memory=memory,
        watch=watch,
        best=best,
    )


def advance(task: Task, state: State, trials: Array | None = None) -> State:
    """Step until the run ends or needs the certificate, or for at most so many trials."""
    if trials is None:
        return lax.while_loop(lambda s: s.code == GOING, lambda s: try_once(task, s), state)
    return lax.while_loop(
        lambda c: (c[0].code == GOING) & (c[1] > 0),
        lambda c: (try_once(task, c[0]), c[1] - 1),
        (state, trials),
    )[0]


def _course(task: Task, state: State) -> Course:
    return Course(state.proposal, state.point, state.fresh, state.steps + 1, task.tol)


def _step(task: Task, state: State) -> Step:
    method = task.method if task.opening is None or state.watch is not None else task.opening
    return method.step(task.problem, state.memory, _course(task, state))


def try_once(task: Task, state: State) -> State:
    old, starting, step = state.point, state.steps < 0, _step(task, state)
    step = step._replace(proposal=task.problem.clip(step.proposal))
    if state.watch is None:
        stepped = starting | jnp.any(step.point.theta != old.theta)
        # A run told never to stop goes on with the method itself.
        goes_on = (task.tol == 0) & (step.signal != GOING) & (step.signal != Ending.BAD_START)
        code = jnp.where(goes_on, HANDED_ON, step.signal)
        new = state._replace(
            point=step.point._replace(hessian=None),
            proposal=step.proposal,
            fresh=jnp.bool_(False),
            code=code,
            memory=step.memory,
        )
    else:
        new, stepped = _watched(task, state, state.watch, step)
    steps = state.steps + stepped
    code = jnp.where((steps >= task.max_steps) & (new.code < 0), OUT_OF_STEPS, new.code)
    new = new._replace(steps=steps, code=jnp.where(task.valid, code, Ending.BAD_START))
    if state.trace is not None:
        # As in the note's tables, a first-order method shows its step size in row 0 too.
        nu = jnp.where(starting & (step.point.hessian is None), step.nu, state.nu)  # type: ignore[arg-type]
        point = new.point._replace(hessian=step.point.hessian)
        if task.shown is not None:
            point, old = task.shown.expand_twice(point.theta), old._replace(loss=task.shown.loss(old.theta))
            old = old._replace(loss=jnp.where(starting, jnp.nan, old.loss))
        trace = record(state.trace, steps, stepped, point, nu, point.theta - old.theta, old.loss - point.loss)
        new = new._replace(trace=trace, nu=step.nu)  # type: ignore[arg-type]
    return like(state, new)


def _watched(task: Task, state: State, watch: Watch, step: Step) -> tuple[State, Array]:
    """The state after a method's answer, and whether that counts as a step."""
    problem, old, starting, checked = task.problem, state.point, state.steps < 0, descends(task.method)
    usable = problem.usable(step.point)
    point = choose(usable | starting, step.point._replace(hessian=None), old)
    # A refused trial is no step, except that a run told never to stop must be able to stand still.
    resting = (task.tol == 0) & (step.signal == STUCK)
    stepped = starting | (jnp.any(point.theta != old.theta) | resting if checked else usable)
    watch = choose(stepped | (state.fresh & usable), watch.after(problem, _course(task, state), step), watch)
    code = jnp.where(task.tol == 0, GOING, watch.signal(step, state.fresh, checked))

    size, limit = jnp.abs(point.theta), huge(point.theta.dtype)
    far = size > _BEYOND_START * jnp.abs(task.theta0)
    escaped = jnp.any(far & ((size > limit) | (point.loss < -limit)))
    heading = jnp.where(escaped & checked & far & (size > _BEYOND_START), jnp.sign(point.theta), 0)
    code = jnp.where(escaped, Ending.UNBOUNDED if checked else ESCAPED, code)
    # At a zero that the driver chose, the loss may have no derivative. The point beside it does.
    beside = problem.clip(off_zero(state.proposal))
    retry = state.fresh & ~(usable | starting) & jnp.any(beside != state.proposal)
    failure = jnp.where(
        starting, Ending.BAD_START, jnp.where(retry, GOING, Ending.STUCK if checked else ESCAPED)
    )
    new = state._replace(
        point=point,
        proposal=jnp.where(retry, beside, step.proposal),
        fresh=retry,
        code=jnp.where(usable | escaped, code, failure),
        heading=heading,
        memory=choose(retry, state.memory, step.memory),
        watch=watch,
    )
    if state.best is not None:
        new = new._replace(best=choose(starting | (point.loss <= state.best.loss), point, state.best))
    return new, stepped | retry  # it counts, or a run could go back to the same zero for ever
