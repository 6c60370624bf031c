"""Where the rounds stand when their steps have stopped, and what the run returns if they end there."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from taylorjax.optimize.constrained import duals
from taylorjax.optimize.constrained.duals import Duals, Rows
from taylorjax.optimize.control import first_that_applies
from taylorjax.optimize.driver import State, Task
from taylorjax.optimize.linalg.dense import ROUNDINGS
from taylorjax.optimize.methods.protocol import NEAR
from taylorjax.optimize.verdict import tolerance
from taylorjax.optimize.verdict.status import Ending
from taylorjax.optimize.verdict.walk import huge

# Gaps close to this share of tol, since several rows that nearly coincide move theta by more than their gaps.
_MARGIN = 0.01


class Rounds(NamedTuple):
    duals: Duals
    stiffness: Array
    smoothing: Array  # a kink has been met, so the kinks have widths
    excess: Array  # the largest gap over what is allowed, at the end of the last round
    size: Array  # of each parameter, lately
    extent: Array  # the largest that it has been
    anchor: Array  # where this round began
    began: Array  # and at which step
    number: Array
    origin: tuple[Array, Duals]  # how the first round began
    first_loss: Array
    loss_extent: Array  # the largest size that the loss has had
    repeated: Array  # this is the second try
    over: Array  # the state's code is the run's ending, and not only this round's


class Standing(NamedTuple):
    """The rows where the steps of a round have stopped."""

    theta: Array
    rows: Rows
    multiplier: Array  # that their gaps call for
    allowed: Array  # the gap that counts as none
    excess: Array
    closed: Array  # all the gaps at the state's own point do
    loss: Array  # the true one, there
    unseen: Array  # a change in it that counts as none


def standing(task: Task, rounds: Rounds, state: State) -> Standing:
    problem, here, roundings = task.problem, state.point.theta, ROUNDINGS * task.problem.eps
    # Newton's last step is too short to matter to theta, but stiff rows magnify it in their multipliers.
    short = (state.code == Ending.MINIMUM) & (tolerance.share(state.proposal - here, rounds.size) <= task.tol)
    theta = jnp.where((state.code == NEAR) | short, state.proposal, here)
    rows = duals.rows_at(problem, rounds.duals, theta)
    multiplier, gap = duals.updated(problem, rounds.duals, rows.value)
    gap_here = duals.updated(problem, rounds.duals, duals.values_at(problem, rounds.duals, here))[1]
    terms, value = rows.moved_by(theta), jnp.nan_to_num(jnp.abs(rows.value))
    allowed = _MARGIN * task.tol * terms + roundings * (rows.moved_by(rounds.extent) + value)

    # Digits of theta are not enough where it is far from zero, as a date is. The gaps must not show in the loss either.
    loss = problem.loss(here)
    unseen = task.tol * jnp.abs(loss) + roundings * rounds.loss_extent
    hidden = (jnp.abs(state.point.loss - loss) <= unseen) | (
        tolerance.share(gap_here, roundings * (terms + value)) <= 1
    )
    closed = hidden & (tolerance.share(gap_here, allowed) <= 1)
    return Standing(theta, rows, multiplier, allowed, tolerance.share(gap, allowed), closed, loss, unseen)


def finished(task: Task, rounds: Rounds, state: State, now: Standing) -> tuple[Rounds, State]:
    problem, code, rows, here = task.problem, state.code, now.rows, state.point.theta
    lower, upper = duals.limits(problem, rows.value)
    tight = (rounds.duals.width > 0) & (
        jnp.minimum(*jnp.abs(rows.value - jnp.stack([lower, upper]))) <= now.allowed
    )
    # Where a row says no more than that some parameters are zero, as the lasso's do, they are.
    zeroes = tight & (rows.moved_by(here) <= now.allowed)
    vanished = jnp.abs(here) <= 2 * ROUNDINGS * problem.eps * rounds.extent
    theta = problem.clip(
        jnp.where(now.closed & vanished & jnp.any(zeroes & (rows.slopes != 0), axis=1), 0, here)
    )
    on_kink = jnp.any(tight & duals.is_kink(problem, tight) & jnp.any(rows.slopes != 0, axis=0))
    uphill = is_uphill(task, rounds, now)
    endings = (
        (uphill, jnp.where(state.steps >= task.max_steps, Ending.UNFINISHED, Ending.STUCK)),
        (now.closed & (code == Ending.MINIMUM) & on_kink, Ending.KINK),
        (now.closed | (code == Ending.BAD_START), code),
        (state.steps >= task.max_steps, Ending.UNFINISHED),
        (is_broken(task, now) & ~has_run_away(state), Ending.INFEASIBLE),
    )
    ending = first_that_applies(endings, Ending.STUCK)
    theta = jnp.where(has_run_away(state) & ~now.closed, rounds.anchor, theta)
    theta = jnp.where(uphill, rounds.origin[0], theta)
    state = state._replace(
        point=problem.expand(theta),
        code=ending,
        heading=jnp.where(ending == code, state.heading, 0),
        multipliers=tuple(jnp.where(now.closed, each, jnp.nan) for each in state.multipliers),
        violation=problem.violation(theta) if problem.constraints else None,
    )
    return rounds._replace(over=jnp.bool_(True)), state


def is_uphill(task: Task, rounds: Rounds, now: Standing) -> Array:
    """Whether rounding the kinks off has led to a worse place than where the first was met."""
    allowed = rounds.first_loss + tolerance.doubtful(rounds.first_loss, task.problem.eps) + now.unseen
    return ~(now.loss <= allowed) & (not task.problem.constraints)


def has_run_away(state: State) -> Array:
    return (state.code == Ending.UNBOUNDED) | (state.point.loss < -huge(state.point.loss.dtype))


def is_broken(task: Task, now: Standing) -> Array:
    """Whether a constraint is missed by half of the digits that are asked for, which is more than a stall."""
    lower, upper = duals.limits(task.problem, value := now.rows.value)
    missed = jnp.maximum(lower - value, value - upper) * task.tol**0.5 > now.allowed
    return jnp.any(missed & ~duals.is_kink(task.problem, missed))
