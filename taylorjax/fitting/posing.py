"""What all the ways to fit share: checking the options, posing the task, and explaining a bad start."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from taylorjax.fitting import bad_start
from taylorjax.fitting.covariance import Basis
from taylorjax.fitting.result import Result
from taylorjax.fitting.running import check_dense, run, usual_promotion
from taylorjax.fitting.trace import MAX_TRACE_ENTRIES
from taylorjax.inputs.arguments import Traced
from taylorjax.inputs.bounds import in_order_of, read_box
from taylorjax.inputs.constraints import read_constraints
from taylorjax.inputs.options import check_count, check_flag, check_traceable
from taylorjax.inputs.theta import Layout, read_theta
from taylorjax.optimize.driver import Task
from taylorjax.optimize.methods.custom import frozen_method
from taylorjax.optimize.methods.first_order import GradientDescent, Optax, Rule
from taylorjax.optimize.methods.lbfgs import LBFGS
from taylorjax.optimize.methods.minibatches import Minibatches
from taylorjax.optimize.methods.newton import Newton
from taylorjax.optimize.methods.newton_cg import NewtonCG
from taylorjax.optimize.methods.protocol import Method
from taylorjax.optimize.problem import Limited, Problem
from taylorjax.optimize.rows import Rows
from taylorjax.optimize.verdict.root import evened
from taylorjax.optimize.verdict.status import Status
from taylorjax.optimize.verdict.tolerance import default_tolerance
from taylorjax.program.derivatives import differentiable
from taylorjax.program.tracing import is_traced

BuiltIn = GradientDescent | Newton | NewtonCG | LBFGS | Optax
NEWTON = Newton()
_DEFAULT_STEPS = 10_000


class Options(NamedTuple):
    """As the user gave them."""

    method: BuiltIn | Method
    lower: object
    upper: object
    fixed: object
    tol: ArrayLike | None
    max_steps: ArrayLike | None
    trace: bool
    covariance: bool = False
    constraints: object = None
    batches: tuple[Array, int] | None = None  # the seed and the size, both checked


class Loss(NamedTuple):
    traced: Traced
    rows: Rows | None = None


def solve(
    fn: Callable,
    theta0: object,
    read_loss: Callable[[Layout, Array], Loss],
    basis: Basis,
    options: Options,
    root: bool = False,
) -> Result:
    """`read_loss` traces the user's `fn`, given theta's layout and a flat start in the box."""
    trace, covariance = check_flag("trace", options.trace), check_flag("covariance", options.covariance)
    _check_kinds(fn, options)
    layout, theta = read_theta(theta0)
    box = (in_order_of(theta0, option) for option in (options.lower, options.upper, options.fixed))
    lower, upper, valid = read_box(layout, theta, *box)
    if covariance:
        check_dense(layout)
    max_steps, trace_rows = _read_steps(options, trace, layout)

    xp = jnp if is_traced(theta, lower, upper) else np
    inside = theta if lower is None else xp.clip(theta, lower, upper)
    (function, data, in_range), rows = read_loss(layout, inside)
    read = read_constraints(options.constraints, layout, inside)
    limited = tuple(Limited(differentiable(c.function), c.lower, c.upper, c.layout) for c in read.values())
    dtypes = (
        *layout.dtypes,
        function.output.dtype,
        *(dtype for each in limited for dtype in each.layout.dtypes),
    )
    eps = max(float(np.finfo(dtype).eps) for dtype in dtypes)
    in_blocks = rows is not None and rows.are_many
    problem = Problem(differentiable(function), lower, upper, eps, limited, rows=rows, in_blocks=in_blocks)
    if root:
        with usual_promotion():
            problem = evened(problem, inside)
    tol = default_tolerance(eps) if options.tol is None else options.tol
    tol, tol_valid = check_traceable(
        "tol", tol, layout.dtype, **{"above" if read else "at_least": 0}, at_most=0.1
    )
    method, method_valid = _prepared(options, problem, layout)
    if read and not getattr(method, "constrains", False):
        raise ValueError(
            f"method={options.method!r} cannot honour {next(iter(read))}. Use the default, tj.Newton()."
        )
    for each in tol_valid, method_valid, in_range, *(each.valid for each in read.values()):
        valid &= each
    task = Task(problem, method, getattr(method, "opening", None), inside, tol, max_steps, valid)
    with usual_promotion():
        result = run(task, layout, trace_rows, basis, covariance)
        if result.status is not Status.BAD_START:
            return result
        if cause := bad_start.of_constraints(dict(zip(read, limited, strict=True)), inside, layout):
            return result._with(_cause=cause)
        if (nearby := bad_start.beside(problem, inside)) is not None:
            return run(task._replace(theta0=jnp.asarray(nearby)), layout, trace_rows, basis, covariance)
        return result._with(_cause=bad_start.cause(problem, inside, layout, fn, data))


def _check_kinds(fn: Callable, options: Options) -> None:
    if not callable(fn):
        raise TypeError(f"The first argument must be a function of theta, not {type(fn).__name__}.")
    if isinstance(method := options.method, type) or not isinstance(method, BuiltIn | Method):
        raise TypeError(
            "method must be tj.Newton(), tj.GradientDescent(step_size), tj.NewtonCG(), tj.LBFGS(), "
            f"tj.Optax(optimizer) or an object with an init and a step, not {method!r}."
        )
    if options.batches is not None and not isinstance(method, GradientDescent | Optax):
        raise ValueError(
            f"batch_size is for tj.GradientDescent and tj.Optax, not {method!r}. Other methods need no option for "
            "large data."
        )


def _read_steps(options: Options, trace: bool, layout: Layout) -> tuple[Array, int]:
    """The most steps, and the rows of the trace."""
    stepper = options.method if options.batches is None else Minibatches
    most = (
        getattr(stepper, "default_steps", _DEFAULT_STEPS) if options.max_steps is None else options.max_steps
    )
    if not is_traced(most):
        most = np.int32(check_count("max_steps", most, 0))
    elif trace:
        raise TypeError("With trace=True, max_steps sets the length of the trace, so it cannot be traced.")
    rows = int(most) + 1 if trace else 0  # type: ignore[arg-type]
    if rows * layout.size > MAX_TRACE_ENTRIES:
        raise ValueError(
            f"A trace of {rows:,} rows by {layout.size:,} parameters is over the limit of "
            f"{MAX_TRACE_ENTRIES:,} entries. Lower max_steps."
        )
    return most, rows  # type: ignore[return-value]


def _prepared(options: Options, problem: Problem, layout: Layout) -> tuple[Method, ArrayLike]:
    if not isinstance(options.method, BuiltIn):
        return frozen_method(options.method, problem, layout.example), True
    method, valid = options.method.prepare(problem, layout)
    if options.batches is not None and isinstance(method, Rule):
        return Minibatches(method, *options.batches), valid
    return method, valid
