"""The method of multipliers: minimise the augmented Lagrangian, update its rows, and repeat until the gaps close."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from taylorjax.optimize import driver
from taylorjax.optimize.constrained import duals
from taylorjax.optimize.constrained.duals import Duals
from taylorjax.optimize.constrained.standing import (
    Rounds,
    Standing,
    finished,
    has_run_away,
    is_broken,
    is_uphill,
    standing,
)
from taylorjax.optimize.control import choose, like, when
from taylorjax.optimize.driver import KINKED, UNPOSED, State, Task
from taylorjax.optimize.methods.protocol import GOING, NEAR, SLOW, STUCK
from taylorjax.optimize.problem import only
from taylorjax.optimize.verdict import kink
from taylorjax.optimize.verdict.status import Ending
from taylorjax.program.guards import moved_a_little

# Rows start this many times as stiff as the loss: enough to guide the steps, too little to make a narrow valley.
_FIRST_STIFFNESS = 100.0
# A run that ends infeasible, or uphill, starts once more, with rows so much stiffer that they come before the loss.
_SECOND_TRY = 1e4
# They stiffen by this factor after each round, unless it has shrunk the gaps to the second.
_STIFFER, _FAST = 10.0, 1e-3
# A round that leaves this share of the gaps may have stopped at a saddle, so the certificate has a look.
_STAGNANT = 0.5
# So it does after so many steps of one round. Until then, slow steps are taken for steps from kink to kink.
_PATIENCE = 50
# Rounded kinks can open a valley that the true loss lacks, so after this many steps they are narrowed anyway.
_LONGEST_ROUND = 150
# Beyond this power of eps, a stiffness leaves the loss no say in the steps.
_STIFFEST = -0.8
# Each round gains or stiffens by a factor, so only a run that goes round in circles takes so many.
_MOST_ROUNDS = 60
# A parameter's typical size follows it down by at most this factor a round, as it may only be passing through zero.
_FADING = 0.25


def has_kinks(task: Task) -> bool:
    return getattr(task.method, "constrains", False) and duals.kink_rows(task.problem) > 0


def begin(task: Task, state: State) -> Rounds:
    problem, theta = task.problem, state.point.theta
    zeros = jnp.zeros(duals.constraint_rows(problem) + duals.kink_rows(problem), theta.dtype)
    size = jnp.maximum(jnp.abs(theta), jnp.where(task.theta0 == 0, 1, jnp.abs(task.theta0)))
    blank, no, count, loss = (
        Duals(zeros, zeros, zeros + 1),
        jnp.bool_(False),
        jnp.int32(0),
        jnp.zeros_like(state.point.loss),
    )
    return Rounds(
        duals=blank,
        stiffness=jnp.array(_FIRST_STIFFNESS, theta.dtype),
        smoothing=no,
        excess=jnp.array(jnp.inf, theta.dtype),
        size=size,
        extent=size,
        anchor=theta,
        began=count,
        number=count,
        origin=(theta, blank),
        first_loss=loss,
        loss_extent=loss,
        repeated=no,
        over=state.code >= 0,
    )


def posed(task: Task, rounds: Rounds) -> Task:
    reference = rounds.size * (rounds.number > 0)
    return task._replace(problem=duals.posed(task.problem, rounds.duals, reference), shown=task.problem)


def may_be_kinked(code: Array | int) -> Array | bool:
    return (code == SLOW) | (code == STUCK)


def look_for_kink(task: Task, state: State) -> State:
    return state._replace(code=jnp.where(kink.is_in_the_way(task.problem, state.point), KINKED, state.code))


def revise_if_begun(task: Task, rounds: Rounds, state: State) -> tuple[Rounds, State]:
    """`revise`, unless there is no constraint and no kink has been met."""
    if task.problem.constraints:
        return revise(task, rounds, state)
    begun = rounds.smoothing | (state.code == KINKED)
    return when(
        begun, lambda both: revise(task, *both), (rounds._replace(over=~begun & (state.code >= 0)), state)
    )


def revise(task: Task, rounds: Rounds, state: State) -> tuple[Rounds, State]:
    """After the steps have stopped: start a new round, end the run, or leave the state to the certificate."""
    now, code, ended = standing(task, rounds, state), state.code, state.code >= 0
    spent = (rounds.stiffness > task.problem.eps**_STIFFEST) | (rounds.number >= _MOST_ROUNDS)
    in_time = (code != Ending.BAD_START) & (state.steps < task.max_steps)
    able = in_time & ~now.closed
    stopped = ((code == NEAR) | (code == STUCK)) & (now.excess < _STAGNANT * rounds.excess)
    stopped |= rounds.smoothing & (state.steps - rounds.began > _LONGEST_ROUND)
    strayed = (able & spent & is_broken(task, now)) | (in_time & is_uphill(task, rounds, now))
    again = ended & strayed & ~rounds.repeated
    renews = (code == UNPOSED) | (code == KINKED) | (able & ~spent & (stopped | ended)) | again

    reported = choose(ended, state.multipliers, duals.by_constraint(task.problem, now.multiplier))
    state = like(state, state._replace(multipliers=reported))
    both = when(renews, lambda both: like(both, _renewed(task, *both, now, again)), (rounds, state))
    return when(ended & ~renews, lambda both: like(both, finished(task, *both, now)), both)


def _renewed(task: Task, rounds: Rounds, state: State, now: Standing, again: Array) -> tuple[Rounds, State]:
    first, kinks = (state.code == UNPOSED) | (state.code == KINKED), duals.is_kink(task.problem, now.allowed)
    fast = (now.excess <= 1) | ((now.excess <= _FAST * rounds.excess) & (rounds.excess < jnp.inf))
    stiffness = jnp.where(first, _FIRST_STIFFNESS, rounds.stiffness * jnp.where(fast, 1, _STIFFER))
    size = jnp.maximum(jnp.abs(now.theta), jnp.where(first, rounds.extent, _FADING * rounds.size))
    smoothing = rounds.smoothing | (state.code == KINKED)
    width = duals.natural_widths(task.problem, now.theta, now.rows, size) / stiffness
    # Where the gaps stay, the loss may have gone flat, and the rows must stiffen all the same.
    width = jnp.where(first | (now.excess < _STAGNANT * rounds.excess), width, rounds.duals.width / _STIFFER)
    multiplier = jnp.where(first & ~kinks, rounds.duals.multiplier, now.multiplier)
    own = Duals(
        multiplier, only(smoothing | ~kinks, width), duals.signs_at(task.problem, rounds.duals, now.theta)
    )
    # The start is only a guess, so it may leave a point such as the tip of a norm.
    theta = jnp.where(first & now.rows.singular, task.problem.clip(moved_a_little(now.theta)), now.theta)
    onwards = rounds._replace(
        duals=own,
        stiffness=stiffness,
        smoothing=smoothing,
        excess=jnp.where(first, jnp.inf, now.excess),
        size=size,
        extent=jnp.maximum(rounds.extent, size),
        anchor=theta,
        origin=choose(first, (theta, own), rounds.origin),
        first_loss=jnp.where(first, now.loss, rounds.first_loss),
        loss_extent=jnp.fmax(rounds.loss_extent, jnp.abs(now.loss)),
    )

    def stiffened(theta: Array, earlier: Duals, stiffness: ArrayLike, factor: float) -> Rounds:
        stiffer = earlier._replace(width=earlier.width / factor)
        return rounds._replace(
            duals=stiffer, stiffness=jnp.multiply(stiffness, factor), excess=jnp.array(jnp.inf), anchor=theta
        )

    # A loss that falls faster than the rows rise has run away. With stiffer ones it has a basin where it began.
    back = stiffened(rounds.anchor, rounds.duals, rounds.stiffness, _STIFFER)
    # Soft rows may have let theta stray to where no step leads back.
    anew = stiffened(*rounds.origin, _FIRST_STIFFNESS, _SECOND_TRY)._replace(
        repeated=again, size=rounds.extent
    )
    new = choose(again, anew, choose(has_run_away(state), back, onwards))
    fresh = driver.take_over(task, state)
    assert fresh.watch is not None
    # The step to the anchor is no drift.
    watch = fresh.watch._replace(extent=new.extent, wait=jnp.int32(_PATIENCE), drift=jnp.int32(-1))
    return (
        new._replace(began=state.steps, number=jnp.where(again, 1, rounds.number + 1)),
        fresh._replace(proposal=new.anchor, code=jnp.int32(GOING), watch=watch),
    )
