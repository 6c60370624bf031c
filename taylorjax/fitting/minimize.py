"""`minimize`, `least_squares` and `root`: check the arguments and hand them to the driver."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from taylorjax.fitting import bad_start
from taylorjax.fitting.result import Result
from taylorjax.fitting.running import run
from taylorjax.fitting.trace import MAX_TRACE_ENTRIES
from taylorjax.inputs.arguments import freeze_with_args, one_number, one_vector
from taylorjax.inputs.bounds import in_order_of, read_box
from taylorjax.inputs.constraints import Constraint, read_constraints
from taylorjax.inputs.options import check_count, check_flag, check_traceable
from taylorjax.inputs.theta import read_theta
from taylorjax.optimize.driver import Task
from taylorjax.optimize.methods.custom import frozen_method
from taylorjax.optimize.methods.first_order import GradientDescent, Optax
from taylorjax.optimize.methods.lbfgs import LBFGS
from taylorjax.optimize.methods.newton import Newton
from taylorjax.optimize.methods.newton_cg import NewtonCG
from taylorjax.optimize.methods.protocol import Method
from taylorjax.optimize.problem import MAX_DENSE, Limited, Problem
from taylorjax.optimize.verdict.root import evened
from taylorjax.optimize.verdict.status import Status
from taylorjax.optimize.verdict.tolerance import default_tolerance
from taylorjax.program.derivatives import differentiable
from taylorjax.program.tracing import is_traced

_BuiltIn = GradientDescent | Newton | NewtonCG | LBFGS | Optax
_DEFAULT_STEPS = 10_000
_NEWTON = Newton()


def minimize(
    loss: Callable,
    theta0: object,
    args: object = (),
    method: _BuiltIn | Method = _NEWTON,
    lower: object = None,
    upper: object = None,
    fixed: object = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    trace: bool = False,
    covariance: bool = False,
    constraints: Constraint | Sequence[Constraint] | None = None,
) -> Result:
    """Find a local minimum of `loss(theta, *args)`, a scalar function written in JAX.

    Works under `jit`, `vmap` and `grad`. A run that fails says so in `result.status`; it does not raise.

    Args:
        loss: the function to minimise.
        theta0: the start: a number, an array or any pytree of them.
        args: further arguments of the loss, such as data.
        method: `Newton`, `GradientDescent`, `NewtonCG`, `LBFGS`, `Optax`, or your own `Method`.
        lower, upper: bounds, shaped like theta or broadcast to it. The loss is never evaluated outside them.
        fixed: booleans shaped like theta: which parameters stay at their start.
        tol: the relative accuracy wanted in theta: 1e-8 by default, 1.2e-5 in float32. With 0, exactly
            `max_steps` steps are taken and the last point is returned.
        max_steps: 5,000 by default for the Newton methods and 10,000 for the others.
        trace: whether to record every step in `result.trace`.
        covariance: whether to compute the inverse Hessian and standard errors. They are right for a negative
            log-likelihood that is a sum over observations, not a mean.
        constraints: a `Constraint` or a list of them. The start need not meet them, and nor do the steps.

    Example:
        >>> result = minimize(lambda theta: 2 - 3 * theta + 4 * theta**2 + 2 * theta**3, 1.0)
        >>> round(float(result.theta), 6), result.success
        (0.305159, True)
    """
    box, options = (lower, upper, fixed), (tol, max_steps, trace, covariance)
    return _fit(one_number, loss, theta0, args, method, box, options, constraints)


def least_squares(
    residuals: Callable,
    theta0: object,
    args: object = (),
    method: _BuiltIn | Method = _NEWTON,
    lower: object = None,
    upper: object = None,
    fixed: object = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    trace: bool = False,
    covariance: bool = False,
    constraints: Constraint | Sequence[Constraint] | None = None,
) -> Result:
    """Minimise half the sum of squares of `residuals(theta, *args)`, an array or a pytree of arrays.

    The options are those of `minimize`. `Newton()` is Levenberg-Marquardt here, finishing with the true
    Hessian; `Newton(damping=0)` is Gauss-Newton. The covariance is s²(JᵀJ)⁻¹.
    """
    box, options = (lower, upper, fixed), (tol, max_steps, trace, covariance)
    return _fit(one_vector, residuals, theta0, args, method, box, options, constraints)


def root(
    fn: Callable,
    theta0: object,
    args: object = (),
    method: _BuiltIn | Method = _NEWTON,
    lower: object = None,
    upper: object = None,
    fixed: object = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    trace: bool = False,
) -> Result:
    """Find a theta at which every entry of `fn(theta, *args)` is zero.

    The options and the steps are those of `least_squares`, but a minimum that is no root is `INFEASIBLE`.

    Example:
        >>> result = root(lambda x: x**3 - 2, 1.0)
        >>> round(float(result.theta), 6), result.success
        (1.259921, True)
    """
    return _fit(
        one_vector, fn, theta0, args, method, (lower, upper, fixed), (tol, max_steps, trace, False), root=True
    )


def _fit(
    tidy: Callable,
    fn: Callable,
    theta0: object,
    args: object,
    method: _BuiltIn | Method,
    box: tuple,
    options: tuple,
    constraints: object = None,
    root: bool = False,
) -> Result:
    tol, max_steps = options[:2]
    trace, covariance = map(check_flag, ("trace", "covariance"), options[2:])
    if not callable(fn):
        raise TypeError(f"The first argument must be a function of theta, not {type(fn).__name__}.")
    if isinstance(method, type) or not isinstance(method, _BuiltIn | Method):
        raise TypeError(
            "method must be tj.Newton(), tj.GradientDescent(step_size), tj.NewtonCG(), tj.LBFGS(), "
            f"tj.Optax(optimizer) or an object with an init and a step, not {method!r}."
        )
    layout, theta = read_theta(theta0)
    lower, upper, box_valid = read_box(layout, theta, *(in_order_of(theta0, option) for option in box))
    if covariance and layout.size > MAX_DENSE:
        raise ValueError(f"covariance=True is limited to {MAX_DENSE:,} parameters, not {layout.size:,}.")

    max_steps = getattr(method, "default_steps", _DEFAULT_STEPS) if max_steps is None else max_steps
    if not is_traced(max_steps):
        max_steps = np.int32(check_count("max_steps", max_steps, 0))
    elif trace:
        raise TypeError("With trace=True, max_steps sets the length of the trace, so it cannot be traced.")
    rows = int(max_steps) + 1 if trace else 0
    if rows * layout.size > MAX_TRACE_ENTRIES:
        raise ValueError(
            f"A trace of {rows:,} rows by {layout.size:,} parameters is over the limit of "
            f"{MAX_TRACE_ENTRIES:,} entries. Lower max_steps."
        )

    xp = jnp if is_traced(theta, lower, upper) else np
    inside = theta if lower is None else xp.clip(theta, lower, upper)
    function, data, in_range = freeze_with_args(fn, layout, args, tidy, inside)
    read = read_constraints(constraints, layout, inside)
    limited = tuple(Limited(differentiable(c.function), c.lower, c.upper, c.layout) for c in read.values())
    dtypes = (
        *layout.dtypes,
        function.output.dtype,
        *(dtype for each in limited for dtype in each.layout.dtypes),
    )
    eps = max(float(np.finfo(dtype).eps) for dtype in dtypes)
    problem = Problem(differentiable(function), lower, upper, eps, limited)
    if root:
        with _usual_promotion():
            problem = evened(problem, inside)
    tol = default_tolerance(eps) if tol is None else tol
    tol, tol_valid = check_traceable(
        "tol", tol, layout.dtype, **{"above" if read else "at_least": 0}, at_most=0.1
    )
    if isinstance(method, _BuiltIn):
        ready, method_valid = method.prepare(problem, layout)
    else:
        ready, method_valid = frozen_method(method, problem, layout.example), True
    if read and not getattr(ready, "constrains", False):
        raise ValueError(f"method={method!r} cannot honour {next(iter(read))}. Use the default, tj.Newton().")
    valid = box_valid & tol_valid & method_valid & in_range
    for each in read.values():
        valid &= each.valid
    task = Task(problem, ready, getattr(ready, "opening", None), inside, tol, max_steps, valid)
    with _usual_promotion():
        result = run(task, layout, rows, covariance)
        if result.status is not Status.BAD_START:
            return result
        if cause := bad_start.of_constraints(dict(zip(read, limited, strict=True)), inside, layout):
            return result._because(cause)
        if (nearby := bad_start.beside(problem, inside)) is not None:
            return run(task._replace(theta0=jnp.asarray(nearby)), layout, rows, covariance)
        return result._because(bad_start.cause(problem, inside, layout, fn, data))


@contextlib.contextmanager
def _usual_promotion() -> Iterator[None]:
    """For our own arithmetic. The loss is traced by then, under the user's own settings."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
