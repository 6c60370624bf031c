"""Laying out the rows of one run on its devices: training rows, held-out rows, then padding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from taylorjax.boosting import kernels
from taylorjax.boosting.data.bins import BinnedColumn, choose_bins, stack
from taylorjax.boosting.data.category_order import ranked_columns
from taylorjax.boosting.data.dataset import Dataset
from taylorjax.inputs.cluster import Cluster

_ROW_MULTIPLE = 256
_capacities: list[int] = []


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


def bin_parts(data: Dataset, gradient: Callable, capacity: int) -> tuple[list[BinnedColumn], Any]:
    """Bins chosen on the first part alone, and all the parts' rows in them as (columns, capacity) bytes.

    `gradient()` gives the training rows' g at the start, should categories need ranking.
    """
    parts, (columns, crowded) = data.parts, choose_bins(data)
    own_bins = {}
    for feature in crowded:
        for column, bins in ranked_columns(feature, data, gradient()):
            own_bins[len(columns)] = bins
            columns.append(column)
    # With nothing to split on, one column of a single bin lets the same program run.
    columns = columns or [BinnedColumn(0, np.empty(0), np.empty(0, np.uint8), False, True)]
    chosen = kernels.for_tables(*(part.values for part in parts))
    binned = chosen.bin_rows([(part.values, part.rows) for part in parts], stack(columns), capacity)
    for index, bins in own_bins.items():
        binned[index, : len(bins)] = bins
    return columns, binned
