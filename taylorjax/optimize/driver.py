"""The one loop that every method runs in: expand the loss, step, and check the step against the real loss."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize.control import choose, like, when
from taylorjax.optimize.inspection import inspect
from taylorjax.optimize.linalg import ratio
from taylorjax.optimize.method import Proposal, Stepper
from taylorjax.optimize.problem import Point, Problem
from taylorjax.optimize.status import DRIFTING, RUNNING, SETTLED, STUCK, Status
from taylorjax.optimize.stopping import Course
from taylorjax.optimize.trace import Trace, blank_trace, record

# So many steps in a row that head outwards undiminished, or that achieve nothing, call for an inspection.
DRIFT_STEPS = 24
IDLE_STEPS = 32


class Task(NamedTuple):
    problem: Problem
    method: Stepper
    theta0: Array
    tol: Array
    max_steps: Array
    valid: Array  # false if a traced option is out of range


class Watch(NamedTuple):
    """Signs that a run has finished or gone wrong."""

    threshold: Array  # a gradient this small calls for an inspection
    least: Array  # the smallest gradient so far
    idle: Array
    drift: Array


class State(NamedTuple):
    point: Point
    proposal: Proposal
    fresh: Array  # the proposal is the start or a point found by inspection, and is taken without review
    memory: Any
    course: Course
    watch: Watch
    best: Point | None  # kept only for methods that can go uphill
    status: Array
    trace: Trace | None


class Outcome(NamedTuple):
    theta: Array
    loss: Array
    gradient: Array
    steps: Array
    status: Array
    trace: Trace | None


def solve(task: Task, rows: int) -> Outcome:
    """The whole run as one computation. `rows` is the length of the trace, or 0 for none."""

    def run_and_judge(state: State) -> State:
        state = advance(task, state, None)
        return when(state.status < RUNNING, lambda state: judge(task, state), state)

    return finish(
        task, lax.while_loop(lambda state: state.status == RUNNING, run_and_judge, begin(task, rows))
    )


def begin(task: Task, rows: int) -> State:
    """The state before anything is evaluated. The start is the first proposal, so the loss compiles once."""
    problem, method, theta = task.problem, task.method, task.problem.clip(task.theta0)
    memory, zero, count = method.init(problem, theta), jnp.zeros((), theta.dtype), jnp.int32(0)
    nan = jnp.full((), jnp.nan, problem.function.output.dtype)
    hessian = jnp.zeros((theta.size, theta.size), theta.dtype) if method.uses_hessian else None
    point = Point(theta, nan, jnp.full_like(theta, jnp.nan), hessian)
    return State(
        point=point,
        proposal=Proposal(theta, zero + jnp.nan, count + RUNNING, jnp.bool_(False)),
        fresh=jnp.bool_(True),
        memory=memory,
        course=Course(task.tol, nan, jnp.abs(theta), jnp.zeros_like(theta), count - 1),
        watch=Watch(zero, zero + jnp.inf, count, count),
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
    starting, exhaustive = course.steps < 0, task.tol == 0

    trial = method.evaluate(problem, state.memory, old, state.proposal.theta, state.fresh)
    usable = problem.usable(trial)
    accepted, memory = method.review(problem, state.memory, old, trial, course, state.fresh)
    accepted = ((accepted | state.fresh) & usable) | starting
    point = choose(accepted, trial, old)

    # A refused trial is no step, except that a run told never to stop must be able to stand still.
    moved = jnp.any(point.theta != old.theta) if method.safeguarded else accepted
    stepped = moved | starting | (exhaustive & (state.proposal.signal != RUNNING))
    epsilon = point.theta - old.theta
    watch = choose(stepped, _watch(task, state, point, epsilon), state.watch)
    course = Course(
        task.tol,
        jnp.where(starting, trial.loss, course.first_loss),
        jnp.maximum(course.extent, jnp.abs(point.theta)),
        jnp.where(moved, epsilon, course.last_step),
        course.steps + stepped,
    )
    proposal, memory = method.step(problem, memory, point, course)

    status = proposal.signal
    if not method.knows_accuracy:
        status = jnp.where((status == RUNNING) & stepped & (watch.least <= watch.threshold), SETTLED, status)
    status = jnp.where((status == RUNNING) & stepped & (watch.idle == IDLE_STEPS), STUCK, status)
    if method.safeguarded:
        due = stepped & (watch.drift > 0) & (watch.drift % DRIFT_STEPS == 0)
        status = jnp.where((status == RUNNING) & due, DRIFTING, status)
    status = jnp.where(exhaustive, RUNNING, status)
    last = jnp.where(proposal.signal == RUNNING, SETTLED, proposal.signal)
    status = jnp.where((status == RUNNING) & (course.steps >= task.max_steps), last, status)

    huge = float(jnp.finfo(epsilon.dtype).max) ** 0.45
    runaway = jnp.any((jnp.abs(point.theta) > huge) & (jnp.abs(point.theta) > 1e6 * jnp.abs(task.theta0)))
    runaway |= (trial.loss == -jnp.inf) if method.safeguarded else ~usable
    status = jnp.where(runaway, Status.DIVERGED, status)
    status = jnp.where(state.fresh & ~usable & ~runaway, Status.STALLED, status)
    status = jnp.where(starting & ~(usable & task.valid), Status.BAD_START, status)

    best, trace = state.best, state.trace
    if best is not None:
        best = choose(starting | (point.loss <= best.loss), point._replace(hessian=None), best)
    if trace is not None:
        trace = record(trace, course.steps, stepped, point, state.proposal.nu, epsilon, old.loss - point.loss)
    return like(state, State(point, proposal, False, memory, course, watch, best, status, trace))  # type: ignore[arg-type]


def _watch(task: Task, state: State, point: Point, epsilon: Array) -> Watch:
    watch, course = state.watch, state.course
    steepest = jnp.max(jnp.abs(task.problem.slope(point)))
    unchanged = jnp.abs(point.loss - state.point.loss) <= 8 * task.problem.eps * jnp.abs(point.loss)
    drift = watch.drift
    if task.method.safeguarded:
        # The parameter that moves most for its size keeps moving away from zero, by no less each time.
        share = ratio(jnp.abs(epsilon), jnp.abs(point.theta))
        outwards = (epsilon * point.theta > 0) & (jnp.abs(epsilon) >= 0.9 * jnp.abs(course.last_step))
        drift = jnp.where(jnp.any(outwards & (share >= 0.5 * jnp.max(share))), drift + 1, 0)
    return Watch(
        threshold=jnp.where(course.steps < 0, task.tol * steepest, watch.threshold),
        least=jnp.where(state.fresh, steepest, jnp.minimum(watch.least, steepest)),
        idle=jnp.where(unchanged & (steepest >= watch.least), watch.idle + 1, 0),
        drift=drift,
    )


def judge(task: Task, state: State) -> State:
    """Inspect a point where the steps have slowed: end the run, carry on, or move to a lower point."""
    problem, method, course, watch = task.problem, task.method, state.course, state.watch
    out_of_steps = course.steps >= task.max_steps
    stuck = (state.status == STUCK) | (watch.idle >= IDLE_STEPS)
    found = inspect(problem, state.point, course, stuck, state.status == DRIFTING)

    # A plateau is a minimum if the loss came to rest on it, and not if it only faded below rounding error.
    faded = found.levels_off & ~state.proposal.landed
    no_optimum = jnp.where(course.steps > 0, Status.DIVERGED, Status.STALLED)
    verdict = jnp.where(faded, no_optimum, Status.CONVERGED)
    verdict = jnp.where(found.descends | found.concave, Status.NOT_A_MINIMUM, verdict)

    gives_up = state.proposal.signal == STUCK
    if not method.safeguarded:
        gives_up |= stuck & jnp.all(state.proposal.theta == state.point.theta)
    unfinished = jnp.where(out_of_steps, Status.MAX_STEPS, RUNNING)
    stopped = jnp.where(faded & ~found.descends, no_optimum, Status.STALLED)
    unfinished = jnp.where(gives_up | (faded & ~found.descends), stopped, unfinished)
    status = jnp.where(found.stationary, verdict, unfinished)

    jump = found.descends & method.safeguarded
    status = jnp.where(jump, jnp.where(out_of_steps, Status.MAX_STEPS, RUNNING), status)
    # Come back when the gradient has shrunk by as much as the Newton step has to.
    threshold = watch.least * jnp.clip(jnp.nan_to_num(0.5 / found.excess), 1e-4, 0.5)
    new = state._replace(
        proposal=state.proposal._replace(theta=jnp.where(jump, found.lowest, state.proposal.theta)),
        fresh=jump,
        watch=watch._replace(threshold=jnp.where(jump, 0, threshold)),
        status=status,
    )
    return like(state, new)


def finish(task: Task, state: State) -> Outcome:
    point = state.point._replace(hessian=None)
    if state.best is not None:
        point = choose((state.status == Status.CONVERGED) | (task.tol == 0), point, state.best)
    return Outcome(point.theta, point.loss, point.gradient, state.course.steps, state.status, state.trace)
