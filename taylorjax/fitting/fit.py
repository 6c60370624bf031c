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
from taylorjax.inputs.arguments import Traced, as_tuple, check_indices
from taylorjax.inputs.cluster import Cluster, choose_cluster
from taylorjax.inputs.constraints import Constraint
from taylorjax.inputs.copies import private_copy
from taylorjax.inputs.groups import numbered_alike, read_groups
from taylorjax.inputs.options import check_count
from taylorjax.inputs.rows import check_present, read_observations
from taylorjax.inputs.tables.row_order import check_same_order
from taylorjax.inputs.tables.targets import read_weights
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.methods.protocol import Method
from taylorjax.optimize.rows import Rows, of_all_rows, of_one_row
from taylorjax.program.tracing import is_traced, is_tracer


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
    cluster = choose_cluster(devices)

    def read_loss(layout: Layout, theta: Array) -> Loss:
        with cluster.failing_together():
            given = {
                "weights": _named(data, weights, "weights"),
                "clusters": _named(data, clusters, "clusters"),
            }
            parts = dict(enumerate(data)) if isinstance(data, tuple) else data
            check_same_order({"data": parts, **given, "args": dict(enumerate(as_tuple(args)))})
            read = read_observations(loss, layout, data, args)
            columns = tuple(read.columns.values())
            factors, valid = _read_weights(given["weights"], len(columns[0]))
            counted = None if factors is None or is_tracer(factors) else np.asarray(factors > 0)
            check_present(read, counted)
            labels = _read_clusters(given["clusters"], len(columns[0]))
        groups, count = (
            numbered_alike(*labels, cluster) if isinstance(labels, tuple) else (labels, len(columns[0]))
        )
        if isinstance(labels, tuple) and count == 1:
            raise ValueError("clusters has one label, which says nothing of how clusters differ.")
        columns, factors, groups = _placed(
            _without_uncounted(columns, counted), factors, groups, cluster, devices is None
        )
        whole, shards = of_all_rows(read.loss, columns, factors), len(cluster.devices)
        named = read.args | ({} if shards > 1 else dict(zip(read.columns, columns, strict=True)))
        traced = Traced(whole, named, valid & check_indices(whole, theta))
        return Loss(
            traced,
            Rows(of_one_row(read.loss), columns, factors, groups, 0 if groups is None else count, shards),
        )

    return solve(loss, theta0, read_loss, basis, options)


def _named(data: object, option: object, name: str) -> object:
    if not isinstance(option, str):
        return option
    try:
        return data[option]  # type: ignore[index]
    except Exception as error:  # each library has its own
        raise ValueError(f"{name}={option!r}, but the data has no such column.") from error


def _read_weights(weights: object, rows: int) -> tuple[Array | np.ndarray | None, Array | bool]:
    """The weights, and whether they are in range."""
    if weights is None:
        return None, True
    if not is_traced(weights):
        if not (known := read_weights(weights, rows)).any():
            raise ValueError("weights are all zero, so there is nothing to fit.")
        return known, True
    if (traced := jnp.asarray(weights, float)).shape != (rows,):
        raise ValueError(
            f"weights must hold one number for each of {rows:,} rows, not have shape {traced.shape}."
        )
    return traced, jnp.all(traced >= 0) & jnp.any(traced > 0)


def _read_clusters(clusters: object, rows: int) -> tuple[np.ndarray, list[str]] | Array | None:
    """Codes with their labels; or, if they are traced, codes alone."""
    if not is_traced(clusters):
        return None if clusters is None else read_groups(clusters, rows, "clusters", "the data")
    if (traced := jnp.asarray(clusters)).shape != (rows,):
        raise ValueError(
            f"clusters must hold one label for each of {rows:,} rows, not have shape {traced.shape}."
        )
    return jnp.unique(traced, size=rows, return_inverse=True)[1]


def _without_uncounted(columns: tuple, counted: np.ndarray | None) -> tuple:
    """A row of no weight may hold anything, so it takes the cells of one that counts. The shapes stay compiled."""
    if counted is None or counted.all():
        return columns
    places = np.where(counted, np.arange(len(counted)), np.argmax(counted))
    return tuple(column[places] for column in columns)


def _placed(columns: tuple, weights: object, groups: object, cluster: Cluster, anywhere: bool) -> tuple:
    """All three on their devices. Each device gets as many rows, the last of them copies with no weight."""
    if anywhere and cluster.processes == 1:
        return jax.tree.map(
            lambda x: x if isinstance(x, Array) else private_copy(x), (columns, weights, groups)
        )
    rows, each = len(columns[0]), cluster.local_devices
    spare = -(-max(cluster.exchange(rows)) // each) * each - rows

    def placed(array: Array, mode: str = "edge") -> Array:
        widths = [(0, spare), *[(0, 0)] * (array.ndim - 1)]
        return cluster.by_rows((jnp if is_tracer(array) else np).pad(array, widths, mode))  # type: ignore[call-overload]

    weights = placed(np.ones(rows) if weights is None else weights, "constant")  # type: ignore[arg-type]
    return jax.tree.map(placed, columns), weights, jax.tree.map(placed, groups)
