"""`minimize`, `least_squares` and `root`."""

from collections.abc import Callable, Sequence

from jax import Array
from jax.typing import ArrayLike

from taylorjax.fitting.covariance import Basis
from taylorjax.fitting.posing import NEWTON, BuiltIn, Loss, Options, solve
from taylorjax.fitting.result import Result
from taylorjax.inputs.arguments import freeze_with_args, one_number, one_vector
from taylorjax.inputs.constraints import Constraint
from taylorjax.inputs.sigma import standardising
from taylorjax.inputs.tables.row_order import check_same_order
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.methods.protocol import Method


def minimize(
    loss: Callable,
    theta0: object,
    args: object = (),
    method: BuiltIn | Method = NEWTON,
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
    options = Options(method, lower, upper, fixed, tol, max_steps, trace, covariance, constraints)
    return solve(loss, theta0, _reader(loss, args, one_number), Basis.LIKELIHOOD, options)


def least_squares(
    residuals: Callable,
    theta0: object,
    args: object = (),
    method: BuiltIn | Method = NEWTON,
    lower: object = None,
    upper: object = None,
    fixed: object = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    trace: bool = False,
    covariance: bool = False,
    constraints: Constraint | Sequence[Constraint] | None = None,
    sigma: object = None,
) -> Result:
    """Minimise half the sum of squares of `residuals(theta, *args)`, an array or a pytree of arrays.

    The options are those of `minimize`. `Newton()` is Levenberg-Marquardt here, finishing with the true
    Hessian; `Newton(damping=0)` is Gauss-Newton. The covariance is s²(JᵀJ)⁻¹.

    `sigma` gives the residuals' known standard errors, shaped like them or broadcast, or their covariance matrix.
    The loss is then χ²/2, and the covariance is not rescaled by s².
    """
    options = Options(method, lower, upper, fixed, tol, max_steps, trace, covariance, constraints)
    if sigma is None:
        return solve(residuals, theta0, _reader(residuals, args, one_vector), Basis.RESIDUALS, options)
    check_same_order({"args": args, "sigma": sigma})
    return solve(residuals, theta0, _reader(residuals, args, standardising(sigma)), Basis.SIGMA, options)


def root(
    fn: Callable,
    theta0: object,
    args: object = (),
    method: BuiltIn | Method = NEWTON,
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
    options = Options(method, lower, upper, fixed, tol, max_steps, trace)
    return solve(fn, theta0, _reader(fn, args, one_vector), Basis.RESIDUALS, options, root=True)


def _reader(fn: Callable, args: object, tidy: Callable) -> Callable[[Layout, Array], Loss]:
    return lambda layout, theta: Loss(freeze_with_args(fn, layout, args, tidy, theta))
