"""`fit`: minimise the sum of a loss over the rows of the data."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from taylorjax.fitting.covariance import Basis
from taylorjax.fitting.posing import NEWTON, BuiltIn, Loss, Options, solve
from taylorjax.fitting.result import Result
from taylorjax.inputs.arguments import Traced, check_indices
from taylorjax.inputs.constraints import Constraint
from taylorjax.inputs.options import check_count
from taylorjax.inputs.sample import read_sample
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.methods.protocol import Method
from taylorjax.optimize.rows import Rows, of_all_rows, of_one_row
from taylorjax.program.tracing import is_tracer


def fit(
    loss: Callable,
    theta0: object,
    data: object,
    weights: object = None,
    clusters: object = None,
    covariance: bool | str = True,
    batch_size: int | None = None,
    seed: ArrayLike = 0,
    *,
    args: object = (),
    method: BuiltIn | Method = NEWTON,
    lower: object = None,
    upper: object = None,
    fixed: object = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    trace: bool = False,
    constraints: Constraint | Sequence[Constraint] | None = None,
    devices: int | Sequence[jax.Device] | None = None,
) -> Result:
    """Minimise the sum of `loss(theta, row, *args)` over the rows of the data.

    The options that are not listed here are those of `minimize`.

    Args:
        loss: the loss of one observation, such as its negative log-likelihood.
        data: an array, a frame, or a dict or tuple of arrays, all with one row for each observation.
        weights: a factor for each row's loss, or the name of a column of them.
        clusters: a label for each row, or the name of a column of them. Rows with one label may be correlated.
        covariance: True for the inverse Hessian, "sandwich" for robust errors, or False to leave it until needed.
        batch_size: with `GradientDescent` or `Optax`, the rows in each update. A step is then a pass over the data.
        seed: for the order of the batches.
        devices: those that share the rows. With several hosts, each passes its own rows.

    Example:
        >>> result = fit(lambda mean, x: (x - mean) ** 2 / 2, 0, [1, 2, 3, 6])
        >>> float(result.theta), float(result.standard_errors)
        (3.0, 0.5)
    """
    if isinstance(covariance, str) and covariance != "sandwich":
        raise ValueError(f'covariance must be True, False or "sandwich", not {covariance!r}.')
    basis = Basis.SANDWICH if isinstance(covariance, str) or clusters is not None else Basis.LIKELIHOOD
    batches = None
    if batch_size is not None:
        seed = seed if is_tracer(seed) else np.uint32(check_count("seed", seed, 0))
        batches = jnp.asarray(seed).astype(np.uint32), check_count("batch_size", batch_size, 1)
    wanted = isinstance(covariance, str) or covariance
    options = Options(method, lower, upper, fixed, tol, max_steps, trace, wanted, constraints, batches)  # type: ignore[arg-type]

    def read_loss(layout: Layout, theta: Array) -> Loss:
        read = read_sample(loss, layout, data, args, weights, clusters, devices)
        rows = Rows(
            of_one_row(read.loss), read.columns, read.weights, read.groups, read.group_count, read.shards
        )
        whole = of_all_rows(read.loss, read.columns, read.weights)
        return Loss(Traced(whole, read.named, read.valid & check_indices(whole, theta)), rows)

    return solve(loss, theta0, read_loss, basis, options)
