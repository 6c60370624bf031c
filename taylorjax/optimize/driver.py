"""The one loop that every method runs in: expand the loss, step, and check the step against the real loss."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.control import choose, like, when
from taylorjax.optimize.methods.protocol import Proposal, Stepper
from taylorjax.optimize.problem import Point, Problem
from taylorjax.optimize.recording import Recording, blank_trace, record
from taylorjax.optimize.verdict.inspection import Findings, inspect
from taylorjax.optimize.verdict.status import DRIFTING, RUNNING, SETTLED, STUCK, Status
from taylorjax.optimize.verdict.stopping import Course, has_run_away
from taylorjax.optimize.verdict.watch import DRIFT_STEPS, HOPELESS_STEPS, IDLE_STEPS, SLOW_STEPS, Watch


class Task(NamedTuple):
    problem: Problem
    method: Stepper
    theta0: Array
    tol: Array
    max_steps: Array
    valid: Array  # false if a traced option is out of range


class State(NamedTuple):
    point: Point
    proposal: Proposal
    fresh: Array  # the proposal is the start or a point found by inspection, and is taken without review
    memory: Any
    course: Course
    watch: Watch
    best: Point | None  # kept only for methods that can go uphill
    status: Array
    trace: Recording | None


class Outcome(NamedTuple):
    theta: Array
    loss: Array
    gradient: Array
    steps: Array
    status: Array
    trace: Recording | None


def solve(task: Task, rows: int) -> Outcome:
    """The whole run as one computation. `rows` is the length of the trace, or 0 for none."""
    return finish(task, conclude(task, begin(task, rows)))


def conclude(task: Task, state: State) -> State:
    """Step and inspect in turn until the run has its final status."""

    def run_and_judge(state: State) -> State:
        state = advance(task, state, None)
        return when(state.status < RUNNING, lambda state: judge(task, state), state)

    return lax.while_loop(lambda state: state.status <= RUNNING, run_and_judge, state)


def begin(task: Task, rows: int) -> State:
    """The state before anything is evaluated. The start is the first proposal, so the loss compiles once."""
    problem, method, theta = task.problem, task.method, task.problem.clip(task.theta0)
    memory, zero, count = method.init(problem, theta), jnp.zeros((), theta.dtype), jnp.int32(0)
    nan = jnp.full((), jnp.nan, problem.function.output.dtype)
    hessian = jnp.zeros((theta.size, theta.size), theta.dtype) if method.uses_hessian else None
    point = Point(theta, nan, jnp.full_like(theta, jnp.nan), hessian)
    return State(
        point=point,
        proposal=Proposal(theta, zero + jnp.nan, count + RUNNING, jnp.bool_(False), jnp.bool_(False)),
        fresh=jnp.bool_(True),
        memory=memory,
        course=Course(task.tol, nan, jnp.abs(theta), jnp.zeros_like(theta), count - 1),
        watch=Watch.blank(point),
        best=None if method.safeguarded else point._replace(hessian=None),
        status=count + RUNNING,
        trace=blank_trace(point, rows) if rows else None,
    )


def advance(task: Task, state: State, trials: Array | None) -> State:
    """Step until the run ends or needs inspection, or for at most so many trials."""
    if trials is None:
        return lax.while_loop(lambda s: s.status == RUNNING, lambda s: _try_step(task, s), state)
    return lax.while_loop(
        lambda c: (c[0].status == RUNNING) & (c[1] > 0),
        lambda c: (_try_step(task, c[0]), c[1] - 1),
        (state, trials),
    )[0]


def _try_step(task: Task, state: State) -> State:
    problem, method, old, course = task.problem, task.method, state.point, state.course
    starting = course.steps < 0

    trial = method.evaluate(problem, state.memory, old, state.proposal.theta, state.fresh)
    usable = problem.usable(trial)
    accepted, memory = method.review(problem, state.memory, old, trial, course, state.fresh)
    accepted = ((accepted | state.fresh) & usable) | starting
    point = choose(accepted, trial, old)

    # A refused trial is no step, except that a run told never to stop must be able to stand still.
    moved = jnp.any(point.theta != old.theta) if method.safeguarded else accepted
    stepped = moved | state.fresh | ((task.tol == 0) & (state.proposal.signal != RUNNING))
    epsilon = point.theta - old.theta
    watch = choose(stepped, state.watch.after(problem, point, epsilon, course, state.fresh), state.watch)
    course = Course(
        task.tol,
        jnp.where(starting, trial.loss, course.first_loss),
        jnp.maximum(course.extent, jnp.abs(point.theta)),
        jnp.where(moved, epsilon, course.last_step),
        course.steps + stepped,
    )
    proposal, memory = method.step(problem, memory, point, course)

    status = _signal(task, proposal, watch, course, stepped)
    runaway = has_run_away(point, task.theta0, course)
    if method.safeguarded:
        # Far off, minus infinity is more likely an underflow inside the loss. Right beside, it is a pole.
        beside = jnp.all(jnp.abs(trial.theta - old.theta) <= problem.eps**0.5 * course.extent)
        runaway |= (trial.loss == -jnp.inf) & beside
    else:
        runaway |= ~usable
    status = jnp.where(runaway, Status.DIVERGED, status)
    status = jnp.where(state.fresh & ~usable & ~runaway, Status.STALLED, status)
    status = jnp.where(starting & ~(usable & task.valid), Status.BAD_START, status)

    best, trace = state.best, state.trace
    if best is not None:
        best = choose(starting | (point.loss <= best.loss), point._replace(hessian=None), best)
    if trace is not None:
        # As in the note's tables, a first-order method shows its step size in row 0 too.
        nu = jnp.where(starting & (not method.uses_hessian), proposal.nu, state.proposal.nu)
        trace = record(trace, course.steps, stepped, point, nu, epsilon, old.loss - point.loss)
    return like(state, State(point, proposal, False, memory, course, watch, best, status, trace))  # type: ignore[arg-type]


def _signal(task: Task, proposal: Proposal, watch: Watch, course: Course, stepped: Array) -> Array:
    """Carry on, stop, or have the point inspected? The method has the first word."""
    method, look = task.method, watch.idle == IDLE_STEPS
    if not method.knows_accuracy:
        look |= watch.least <= watch.threshold
    own = jnp.where(stepped & look, SETTLED, RUNNING)
    if method.safeguarded:
        drifting = (watch.drift > 0) & (watch.drift % DRIFT_STEPS == 0)
        if method.uses_hessian:
            drifting |= (course.steps + 1) % SLOW_STEPS == 0
        own = jnp.where(watch.idle >= HOPELESS_STEPS, STUCK, jnp.where(stepped & drifting, DRIFTING, own))
    out_of_steps = course.steps >= task.max_steps
    own = jnp.where(out_of_steps, SETTLED, own)
    signal = jnp.where((proposal.signal == RUNNING) | (own == STUCK), own, proposal.signal)
    return jnp.where((task.tol == 0) & ~out_of_steps, RUNNING, signal)


def judge(task: Task, state: State) -> State:
    """Inspect a point where the steps have slowed: end the run, carry on, or move to a lower point."""
    problem, method, course, watch = task.problem, task.method, state.course, state.watch
    idle = (watch.idle >= IDLE_STEPS) if method.safeguarded else watch.at_rest(problem, state.point)
    stuck = (state.proposal.signal == STUCK) | idle
    point = state.point
    if method.uses_hessian and problem.approximates_hessian(point.theta):
        point = when(~state.proposal.exact, problem.with_hessian, point)
    found = inspect(problem, point, course, jnp.where(stuck, STUCK, state.status), method.safeguarded)

    jump = found.descends & method.safeguarded
    carry_on = jnp.where(course.steps >= task.max_steps, Status.MAX_STEPS, RUNNING)
    status = jnp.where(jump, carry_on, _verdict(task, state, found, carry_on))
    # Come back when the gradient has shrunk by as much as the Newton step has to.
    threshold = watch.least * jnp.clip(jnp.nan_to_num(0.5 / found.excess), 1e-4, 0.5)
    new = state._replace(
        proposal=state.proposal._replace(theta=jnp.where(jump, found.lowest, state.proposal.theta)),
        fresh=jump,
        watch=watch._replace(threshold=threshold),
        status=status,
    )
    return like(state, new)


def _verdict(task: Task, state: State, found: Findings, carry_on: Array) -> Array:
    watch, theta = state.watch, state.point.theta
    if task.method.safeguarded:
        gives_up = watch.idle >= HOPELESS_STEPS
    else:
        gives_up = (watch.idle >= IDLE_STEPS) & jnp.all(state.proposal.theta == theta)
    # A plateau is a minimum if the loss came to rest on it, and not if it only faded below rounding error.
    faded = found.levels_off & ~found.descends & (watch.drifted | ~state.proposal.landed)
    lost = found.unresolved & (jnp.max(jnp.abs(theta)) > 1e3 * jnp.max(jnp.abs(task.theta0)))
    verdicts = (  # the first that applies
        (found.stationary & lost, Status.DIVERGED),
        (found.stationary & (found.descends | found.concave), Status.NOT_A_MINIMUM),
        (faded & (state.course.steps > 0), Status.DIVERGED),
        (found.stationary & ~faded, Status.CONVERGED),
        (faded | gives_up | (state.proposal.signal == STUCK), Status.STALLED),
    )
    return jnp.select([applies for applies, _ in verdicts], [int(status) for _, status in verdicts], carry_on)


def finish(task: Task, state: State) -> Outcome:
    point = state.point._replace(hessian=None)
    if state.best is not None:
        point = choose((state.status == Status.CONVERGED) | (task.tol == 0), point, state.best)
    return Outcome(point.theta, point.loss, point.gradient, state.course.steps, state.status, state.trace)
