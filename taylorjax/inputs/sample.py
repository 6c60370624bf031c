"""The observations of a fit with their weights and clusters, checked and on their devices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.inputs.cluster import Cluster, choose_cluster
from taylorjax.inputs.copies import private_copy
from taylorjax.inputs.groups import numbered_alike, read_groups
from taylorjax.inputs.rows import check_present, read_observations
from taylorjax.inputs.tables.row_order import check_same_order
from taylorjax.inputs.tables.targets import read_weights
from taylorjax.inputs.theta import Layout
from taylorjax.program.freezing import Frozen
from taylorjax.program.tracing import is_traced, is_tracer


class Sample(NamedTuple):
    loss: Frozen  # of one cell from each column, and of flat theta
    columns: tuple[Array, ...]
    weights: Array | None
    groups: Array | None
    group_count: int  # at most
    shards: int
    named: dict[str, Array]  # what a message about a bad start may look into
    valid: Array | bool  # false if traced weights are out of range


def read_sample(
    loss: Callable,
    layout: Layout,
    data: object,
    args: object,
    weights: object,
    clusters: object,
    devices: int | Sequence[jax.Device] | None,
) -> Sample:
    cluster = choose_cluster(devices)
    with cluster.failing_together():
        weights, clusters = _named(data, weights, "weights"), _named(data, clusters, "clusters")
        check_same_order({"data": data, "weights": weights, "clusters": clusters, "args": args})
        read = read_observations(loss, layout, data, args)
        columns = tuple(read.columns.values())
        factors, valid = _read_weights(weights, rows := len(columns[0]))
        counted = None if factors is None or is_tracer(factors) else np.asarray(factors > 0)
        check_present(read, counted)
        labels = _read_clusters(clusters, rows)
    groups, count = numbered_alike(*labels, cluster) if isinstance(labels, tuple) else (labels, rows)
    if groups is not None and count == 1:
        raise ValueError("clusters has one label, which says nothing of how clusters differ.")
    columns, *others = _placed(
        _without_uncounted(columns, counted), factors, groups, cluster, devices is None
    )
    named = read.args | (dict(zip(read.columns, columns, strict=True)) if cluster.processes == 1 else {})
    count = 0 if groups is None else count
    return Sample(read.loss, columns, others[0], others[1], count, len(cluster.devices), named, valid)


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
