"""Laying out the rows of one run on its devices: training rows, held-out rows, then padding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from taylorjax.boosting.binning import BinnedColumn, category_codes, choose_bins, stack
from taylorjax.boosting.cluster import Cluster
from taylorjax.boosting.kernels import portable_tables
from taylorjax.boosting.kernels.cpu import binning as cpu_binning
from taylorjax.boosting.ranking import ranked_columns
from taylorjax.boosting.tables import Schema

_ROW_MULTIPLE = 256
_capacities: list[int] = []


class Part(NamedTuple):
    """Some rows of a table. `values`, `y` and `weight` are the whole table's."""

    values: Any
    y: Any
    weight: np.ndarray
    rows: np.ndarray
    first_id: int  # the number, among all processes' rows, of the table's first

    @property
    def ids(self) -> np.ndarray:
        return self.rows + self.first_id if self.first_id else self.rows

    def take(self, array: Any) -> Any:
        return array if len(self.rows) == len(array) else array[self.rows]


def capacity_for(rows: int, cluster: Cluster) -> int:
    """How many rows this process pads to. Reusing a nearby size means that similar data compiles nothing."""
    needed = -(-max(cluster.exchange(rows)) // cluster.local_devices)
    known = cluster.exchange(_capacities)[0]
    capacity = next((size for size in known if needed <= size <= 1.2 * needed + 1024), None)
    if capacity is None:
        spare = min(needed // 16, 30_000 + needed // 200) + 64
        capacity = -(-(needed + spare) // _ROW_MULTIPLE) * _ROW_MULTIPLE
        _capacities.append(capacity)
    return capacity * cluster.local_devices


def padded(arrays: list[np.ndarray], capacity: int, fill: Any) -> np.ndarray:
    """The arrays one after another, then `fill` up to `capacity` rows."""
    out, end = cpu_binning.aligned_zeros((capacity, *arrays[0].shape[1:]), arrays[0].dtype), 0
    for array in arrays:
        out[end : end + len(array)] = array
        end += len(array)
    out[end:] = fill
    return out


def bin_parts(
    parts: list[Part], schema: Schema, gradient: Any, capacity: int, cluster: Cluster
) -> tuple[list[BinnedColumn], Any]:
    """Bins chosen on the first part alone, and all the parts' rows in them as (columns, capacity) bytes.

    `gradient()` gives the training rows' g at the start, should categories need ranking.
    """
    train = parts[0]
    ids, weight = train.ids, train.take(train.weight)
    columns, crowded = choose_bins(train.values, train.rows, ids, weight, schema, cluster)
    own_bins = {}
    for feature in crowded:
        count = len(schema.features[feature].categories)
        codes = category_codes(train.values[train.rows, feature], count)
        for column, bins in ranked_columns(feature, codes, count, gradient(), weight, ids, cluster):
            own_bins[len(columns)] = bins
            columns.append(column)
    # With nothing to split on, one column of a single bin lets the same program run.
    columns = columns or [BinnedColumn(0, np.empty(0), np.empty(0, np.uint8), False, True)]
    binning = stack(columns)[0]
    if any(isinstance(part.values, jax.Array) for part in parts):
        blocks = [part.take(portable_tables.bin_values(part.values, binning)) for part in parts]
        blocks.append(jnp.zeros((capacity - sum(map(len, blocks)), len(columns)), jnp.uint8))
        return columns, jnp.concatenate(blocks).T
    binned, start = cpu_binning.aligned_zeros((len(columns), capacity), np.uint8), 0
    for part in parts:
        cpu_binning.bin_rows(part.values, part.rows, binning, binned, start)
        start += len(part.rows)
    for index, bins in own_bins.items():
        binned[index, : len(bins)] = bins
    return columns, binned
