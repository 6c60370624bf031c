"""Asking for the certificate, and what its answer means for a run: an ending, a better point, or more steps."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from taylorjax.optimize import driver
from taylorjax.optimize.constrained import rounds
from taylorjax.optimize.constrained.standing import Rounds
from taylorjax.optimize.control import choose, first_that_applies, like, when
from taylorjax.optimize.driver import ESCAPED, OUT_OF_STEPS, State, Task, descends
from taylorjax.optimize.linalg.dense import ROUNDINGS
from taylorjax.optimize.methods.protocol import GOING, NEAR, SLOW, STUCK
from taylorjax.optimize.problem import Point
from taylorjax.optimize.recording import Recording
from taylorjax.optimize.verdict import tolerance
from taylorjax.optimize.verdict.certificate import certify
from taylorjax.optimize.verdict.glance import MAX_INSPECTED_DENSELY, glance
from taylorjax.optimize.verdict.inspection import Findings
from taylorjax.optimize.verdict.root import is_root
from taylorjax.optimize.verdict.status import Ending
from taylorjax.optimize.watch import Watch

# A parameter that has shrunk to this share of its size may be on its way to zero. The loss there decides.
_SHRUNK = 0.01


class Outcome(NamedTuple):
    theta: Array
    loss: Array
    gradient: Array
    steps: Array
    ending: Array
    heading: Array
    trace: Recording | None
    multipliers: tuple[Array, ...]
    violation: Array | None


def solve(task: Task, rows: int) -> Outcome:
    """The whole run as one computation."""
    state = driver.begin(task, rows)
    return conclude(task, state if task.opening is None else driver.advance(task, state))


def open_alone(task: Task, rows: int) -> State:
    """The run as far as the opening takes it. That of least squares proves nothing itself, so it gets a glance."""
    state = driver.advance(task, driver.begin(task, rows))._replace(memory=None)
    if not task.problem.least_squares:
        return state
    proven = glance(task.problem, state.point, _tolerance(task), dense=True).proven
    return state._replace(
        code=jnp.where(proven & (state.code == NEAR), jnp.int32(Ending.MINIMUM), state.code)
    )


def conclude(task: Task, state: State) -> Outcome:
    """Step and judge in turn until the run has ended. An opening must be over."""

    def judged(task: Task, state: State) -> State:
        def judge(state: State) -> State:
            return act(task, state, certify(task.problem, *question(task, state), is_dense(task)))

        return when(state.code < GOING, judge, state)

    def turn(state: State) -> State:
        return judged(task, driver.advance(task, state))

    def turn_of_round(carry: tuple[Rounds, State]) -> tuple[Rounds, State]:
        now, state = carry
        posed = rounds.posed(task, now)
        state = driver.advance(posed, state)
        if rounds.has_kinks(task):
            doubt = ~now.smoothing & rounds.may_be_kinked(state.code)
            state = when(doubt, lambda state: rounds.look_for_kink(posed, state), state)
        now, state = rounds.revise_if_begun(task, now, state)
        return now, judged(posed, state)

    state = driver.take_over(task, state) if state.watch is None else state
    if task.problem.constraints or rounds.has_kinks(task):
        return finish(
            lax.while_loop(lambda c: ~c[0].over, turn_of_round, (rounds.begin(task, state), state))[1]
        )
    return finish(lax.while_loop(lambda state: state.code < 0, turn, state))


def finish(state: State) -> Outcome:
    return Outcome(
        *state.point[:3],
        state.steps,
        state.code,
        state.heading,
        state.trace,
        state.multipliers,
        state.violation,
    )


def with_root_checked(task: Task, outcome: Outcome) -> Outcome:
    """The verdict of least squares, turned into one on the equations."""
    found, violation = is_root(task.problem, outcome.theta, _tolerance(task))
    least = (outcome.ending == Ending.MINIMUM) | (outcome.ending == Ending.KINK)
    endings = (found & (least | (outcome.ending == Ending.STUCK)), Ending.ROOT), (least, Ending.NO_ROOT)
    return outcome._replace(ending=first_that_applies(endings, outcome.ending), violation=violation)


def question(task: Task, state: State) -> tuple[Point, Array, Array]:
    """What the certificate is asked: the point, the tolerance, and whether the method wants help."""
    wants_help = descends(task.method) & ((state.code == SLOW) | (state.code == STUCK))
    return _judged(task, state), _tolerance(task), wants_help


def is_dense(task: Task) -> bool:
    return task.theta0.size <= MAX_INSPECTED_DENSELY or getattr(task.method, "dense", False)


def _tolerance(task: Task) -> Array:
    return jnp.where(task.tol > 0, task.tol, tolerance.default_tolerance(task.problem.eps))


def _judged(task: Task, state: State) -> Point:
    """The verdict is on the point that the result will hold, which after a failure is the best one."""
    if state.best is None:
        return state.point
    return choose((state.code != NEAR) & (state.code != STUCK) & (task.tol > 0), state.best, state.point)


def act(task: Task, state: State, found: Findings) -> State:
    problem, point, watch, checked = task.problem, _judged(task, state), state.watch, descends(task.method)
    assert watch is not None
    better = found.better if checked else point.theta
    zeroed, loss = _towards_zero(task, point, watch, found.step)
    level = jnp.isfinite(loss) & (loss <= point.loss + ROUNDINGS * problem.eps * jnp.abs(point.loss))
    better = jnp.where(level, zeroed, better)
    jumps = jnp.any(better != point.theta)

    unfinished = Ending.UNFINISHED if checked else jnp.where(watch.cycling, Ending.CYCLING, Ending.CRAWLING)
    endings = (
        (found.minimum, Ending.MINIMUM),
        (jnp.any(found.heading != 0), Ending.LIMIT),
        ((found.bottomless | (loss == -jnp.inf)) & checked, Ending.UNBOUNDED),
        (found.saddle & (not checked), Ending.SADDLE),
        (found.plateau, Ending.PLATEAU),
        (state.code == ESCAPED, Ending.BLOWN_UP),
        (state.code == OUT_OF_STEPS, unfinished),
        ((state.code == STUCK) & ~jumps, Ending.STUCK if checked else Ending.FROZEN),
    )
    code = first_that_applies(endings, GOING)
    if state.best is not None:
        point = choose((code == Ending.SADDLE) & (task.tol > 0), state.best, point)
    new = state._replace(
        point=point,
        proposal=jnp.where(jumps, better, state.proposal),
        nu=None if state.nu is None else jnp.where(jumps, jnp.nan, state.nu),
        fresh=state.fresh | jumps,
        code=code,
        heading=found.heading,
        watch=watch.put_off(found.excess, jumps),
    )
    return like(state, new)


def _towards_zero(task: Task, point: Point, watch: Watch, step: Array) -> tuple[Array, Array]:
    """No number of digits brings a parameter to zero, so those that head there are tried there."""
    theta, sets = point.theta, [watch.vanishing(point.theta, step, task.tol)]
    if descends(task.method):
        # Along a curved valley the steps are short, and some parameters shrink far more slowly.
        sets.append(
            (jnp.abs(theta) <= _SHRUNK * watch.extent) & ((step * theta < 0) | (point.gradient * theta > 0))
        )
    candidates = task.problem.clip(jnp.where(jnp.stack(sets), 0, theta))
    none = jnp.full_like(point.loss, jnp.inf)
    losses = lax.map(lambda x: when(jnp.any(x != theta), lambda _: task.problem.loss(x), none), candidates)
    return candidates[jnp.nanargmin(losses)], jnp.nanmin(losses)
