"""The method of multipliers: minimise the augmented Lagrangian, update its rows, and repeat until the gaps close."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from taylorjax.optimize import driver
from taylorjax.optimize.constrained import duals as rows_of
from taylorjax.optimize.constrained.duals import Duals, Rows
from taylorjax.optimize.control import choose, like, when
from taylorjax.optimize.driver import KINKED, OUT_OF_STEPS, UNPOSED, State, Task
from taylorjax.optimize.linalg.dense import ROUNDINGS, dot, ratio
from taylorjax.optimize.methods.protocol import GOING, NEAR, SLOW, STUCK
from taylorjax.optimize.problem import Problem
from taylorjax.optimize.verdict import kink
from taylorjax.optimize.verdict.status import Ending

# Rows start this many times as stiff as the loss: enough to guide the steps, too little to make a narrow valley.
_FIRST_STIFFNESS = 10.0
# They stiffen by this factor after each round, unless it has shrunk the gaps to the second.
_STIFFER, _FAST = 10.0, 1e-3
# A round that leaves this share of the gaps may have stopped at a saddle, so the certificate has a look.
_STAGNANT = 0.5
# So it does after so many steps of one round. Until then, slow steps are taken for steps from kink to kink.
_PATIENCE = 50
# Beyond this power of eps, a stiffness leaves the loss no say in the steps.
_STIFFEST = -0.8
# Each round gains or stiffens by a factor, so only a run that goes round in circles takes so many.
_MOST_ROUNDS = 60
# Gaps close to this share of tol, since several rows that nearly coincide move theta by more than their gaps.
_MARGIN = 0.01
# A parameter's typical size follows it down by at most this factor a round, as it may only be passing through zero.
_FADING = 0.25


class Rounds(NamedTuple):
    duals: Duals
    stiffness: Array
    smoothing: Array  # a kink has been met, so the kinks have widths
    excess: Array  # the largest gap over what is allowed, at the end of the last round
    size: Array  # of each parameter, lately
    extent: Array  # the largest that it has been
    anchor: Array  # where this round began
    began: Array  # and at which step
    count: Array
    over: Array  # the state's code is the run's ending, and not only this round's


def has_kinks(task: Task) -> bool:
    return getattr(task.method, "constrains", False) and rows_of.kink_rows(task.problem) > 0


def begin(task: Task, state: State) -> Rounds:
    problem, theta = task.problem, state.point.theta
    zeros = jnp.zeros(rows_of.constraint_rows(problem) + rows_of.kink_rows(problem), theta.dtype)
    size, no, count = jnp.where(theta == 0, 1, jnp.abs(theta)), jnp.bool_(False), jnp.int32(0)
    stiffness, excess = (jnp.array(value, theta.dtype) for value in (_FIRST_STIFFNESS, jnp.inf))
    return Rounds(
        Duals(zeros, zeros), stiffness, no, excess, size, size, theta, count, count, state.code >= 0
    )


def posed(task: Task, rounds: Rounds) -> Task:
    return task._replace(problem=rows_of.posed(task.problem, rounds.duals), shown=task.problem)


def may_be_kinked(code: Array | int) -> Array | bool:
    return (code == SLOW) | (code == STUCK)


def look_for_kink(task: Task, state: State) -> State:
    return state._replace(code=jnp.where(kink.is_in_the_way(task.problem, state.point), KINKED, state.code))


def revise(task: Task, rounds: Rounds, state: State) -> tuple[Rounds, State]:
    """After the steps have stopped: start a new round, end the run, or leave the state to the certificate."""
    problem, code, here, eps = task.problem, state.code, state.point.theta, task.problem.eps
    # Newton's last step is too short to matter to theta, but stiff rows magnify it in their multipliers.
    theta = jnp.where(code == NEAR, state.proposal, here)
    rows = rows_of.rows_at(problem, rounds.duals, theta)
    multiplier, gap = rows_of.updated(problem, rounds.duals, rows.value)
    accuracy = jnp.maximum(_MARGIN * task.tol, ROUNDINGS * eps)
    terms, rounding = _terms(rows, theta), ROUNDINGS * eps * _terms(rows, rounds.extent)
    allowed = accuracy * terms + rounding + ROUNDINGS * eps * jnp.nan_to_num(jnp.abs(rows.value))
    excess = _excess(gap, allowed)
    gap_here = rows_of.updated(problem, rounds.duals, rows_of.values_at(problem, rounds.duals, here))[1]
    closed = _excess(gap_here, allowed) <= 1

    first, ended = (code == UNPOSED) | (code == KINKED), code >= 0
    spent = (rounds.stiffness > eps**_STIFFEST) | (rounds.count >= _MOST_ROUNDS)
    final = (code == Ending.BAD_START) | (code == OUT_OF_STEPS) | (state.steps >= task.max_steps)
    wanted = ~(closed | spent | final)
    stopped = ((code == NEAR) | (code == STUCK)) & (excess <= _STAGNANT * rounds.excess)
    waits = wanted & (code == SLOW) & (state.steps - rounds.began < _PATIENCE)
    renews = first | (wanted & (stopped | ended))

    def renew(both: tuple[Rounds, State]) -> tuple[Rounds, State]:
        # A loss that falls faster than the rows rise has run away. With stiffer ones it has a basin where it began.
        lost = code == Ending.UNBOUNDED
        there = jnp.where(lost, rounds.anchor, theta)
        stiffer = jnp.where(
            (excess <= 1) | ((excess <= _FAST * rounds.excess) & (rounds.excess < jnp.inf)), 1, _STIFFER
        )
        stiffness = jnp.where(first, _FIRST_STIFFNESS, rounds.stiffness * jnp.where(lost, _STIFFER, stiffer))
        size, smoothing = (
            jnp.maximum(jnp.abs(there), _FADING * rounds.size),
            rounds.smoothing | (code == KINKED),
        )
        size = jnp.where(first | lost, rounds.size, size)
        width = rows_of.natural_widths(problem, there, rows, size) / stiffness
        kinks = rows_of.is_kink(problem, width)
        keeps = lost | (first & ~kinks)
        width = jnp.where(lost, rounds.duals.width / _STIFFER, jnp.where(kinks & ~smoothing, 0, width))
        new = Rounds(
            Duals(jnp.where(keeps, rounds.duals.multiplier, multiplier), width),
            stiffness,
            smoothing,
            jnp.where(first | lost, jnp.inf, excess),
            size,
            jnp.maximum(rounds.extent, size),
            there,
            state.steps,
            rounds.count + 1,
            rounds.over,
        )
        fresh = driver.take_over(task, state)
        assert fresh.watch is not None
        watch = fresh.watch._replace(extent=new.extent)
        return like(both, (new, fresh._replace(proposal=there, code=jnp.int32(GOING), watch=watch)))

    def end(both: tuple[Rounds, State]) -> tuple[Rounds, State]:
        kinks = rows_of.is_kink(problem, gap)
        # Where a row says no more than that some parameters are zero, as the lasso's do, they are.
        holds = (jnp.abs(gap) > 0) & (terms <= rounding)
        zeroed = problem.clip(jnp.where(closed & jnp.any(holds & (rows.slopes != 0), axis=1), 0, here))
        on_kink = jnp.any(
            kinks
            & (rounds.duals.width > 0)
            & (jnp.abs(rows.value) <= allowed)
            & (_terms(rows, rounds.extent) > 0)
        )
        broken = jnp.any(~kinks & (_violations(problem, rows.value) * accuracy**0.5 > allowed))
        failure = jnp.where(broken, Ending.INFEASIBLE, Ending.STUCK)
        failure = jnp.where(final & (code != Ending.BAD_START), Ending.UNFINISHED, failure)
        ending = jnp.where(closed | (code == Ending.BAD_START) | (code == Ending.UNBOUNDED), code, failure)
        ending = jnp.where((ending == Ending.MINIMUM) & on_kink, Ending.KINK, ending)
        heading = jnp.where(ending == code, state.heading, 0)
        new = state._replace(point=problem.expand(zeroed), code=ending, heading=heading)
        if problem.constraints:
            new = new._replace(violation=problem.violation(zeroed))
        return like(both, (rounds._replace(over=jnp.bool_(True)), new))

    assert state.watch is not None
    reported = choose(ended, state.multipliers, rows_of.by_constraint(problem, multiplier))
    rested = state._replace(code=jnp.int32(GOING), watch=state.watch.put_off(excess, jnp.bool_(False)))
    state = like(state, choose(waits, rested, state)._replace(multipliers=reported))
    return when(ended & ~renews, end, when(renews, renew, (rounds, state)))


def _terms(rows: Rows, size: Array) -> Array:
    """How far each row moves when the parameters do so by these sizes."""
    return dot(jnp.abs(rows.slopes.T), jnp.abs(size))


def _excess(gap: Array, allowed: Array) -> Array:
    return jnp.max(jnp.where(gap == 0, 0, ratio(jnp.abs(gap), allowed, jnp.inf)))


def _violations(problem: Problem, value: Array) -> Array:
    lower, upper = rows_of.limits(problem, value)
    return jnp.maximum(lower - value, value - upper)
