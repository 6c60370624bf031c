"""From the solver's flat outcome to a result that is shaped like theta."""

from typing import NamedTuple

from jax import Array

from taylorjax.fitting.covariance import Basis, Details, estimate_covariance, standard_errors
from taylorjax.fitting.result import Result
from taylorjax.fitting.trace import in_listed_order, shaped_like_theta
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.driver import Task
from taylorjax.optimize.judging import Outcome
from taylorjax.optimize.verdict.status import status_of


class Errors(NamedTuple):
    """In the order of flat theta."""

    covariance: Array
    standard: Array
    details: Details


def errors_of(task: Task, outcome: Outcome, basis: Basis, hessian: Array | None = None) -> Errors:
    matrix, details = estimate_covariance(task.problem, outcome, basis, hessian)
    return Errors(matrix, standard_errors(matrix.diagonal()), details)


def present(task: Task, outcome: Outcome, errors: Errors | None, layout: Layout, basis: Basis) -> Result:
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
