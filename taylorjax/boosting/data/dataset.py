"""The data of a fit: read, checked, and agreed among the processes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from taylorjax.boosting.data.schema import Schema, matrix_of, merge, schema_of, widen
from taylorjax.inputs.cluster import Cluster
from taylorjax.inputs.tables.table import Table, is_sparse, on_host, read_table
from taylorjax.inputs.tables.targets import read_target, read_weights


class Part(NamedTuple):
    """Some rows of a table. `values`, `y` and `weight` are the whole table's."""

    values: Any
    y: Any
    weight: np.ndarray
    rows: np.ndarray
    first_id: int  # the number, among all processes' rows, of the table's first
    keys: np.ndarray | None = (
        None  # rows of the table that belong together share one; None if all are independent
    )

    @property
    def ids(self) -> np.ndarray:
        return self.rows + self.first_id if self.first_id else self.rows

    @property
    def units(self) -> np.ndarray:
        """What folds and samples are drawn by."""
        return self.ids if self.keys is None else self.take(self.keys)

    def total_weight(self, cluster: Cluster) -> float:
        return cluster.total(self.take(self.weight).sum())

    def only(self, chosen: np.ndarray) -> "Part":
        return self._replace(rows=self.rows[chosen])

    def take(self, array: Any) -> Any:
        return array if len(self.rows) == array.shape[0] else array[self.rows]


class Dataset(NamedTuple):
    parts: list[Part]  # the training rows, then any given for validation
    schema: Schema
    rows: int  # of X, on all processes
    counted: int  # those whose weight is not zero
    cluster: Cluster
    # Whether a weight of 3 is evidence of three rows. Otherwise it is one row that matters three times as much.
    weights_count: bool = True
    tallied: bool = False  # each row stands for so many, which folds divide


class Given(NamedTuple):
    """X, y and the weights of this process, each read on its own."""

    table: Table
    y: Any
    weight: np.ndarray


def read_given(X: Any, y: Any, weights: Any = None, prefix: str = "") -> Given:
    table = read_table(X)
    target = read_target(y, table.rows, f"{prefix}y")
    return Given(table, target, read_weights(weights, table.rows, f"{prefix}weights"))


def agree(given: list[Given], earlier: Schema | None, cluster: Cluster) -> Dataset:
    """One schema, one numbering of the rows and one scale of the weights for all the processes."""
    with cluster.failing_together():
        schema = widen(earlier, given[0].table) if earlier else schema_of(given[0].table)
    mine = [(len(w), np.count_nonzero(w), w.sum()) for *_, w in given]
    matrix = given[0].table.matrix
    gaps = bool(np.isnan(matrix.data).any()) if is_sparse(matrix) else None
    schemas, sizes, forms = zip(*cluster.exchange((schema, mine, gaps)), strict=True)
    schema, totals = merge(schemas, keep_codes=earlier is not None), np.sum(sizes, axis=0)
    if None not in forms and schema.numeric:
        had_gaps = any(forms) or (earlier is not None and earlier.absent != "zero")
        schema = dataclasses.replace(schema, absent="zero or missing" if had_gaps else "zero")
    first_id, parts = sum(size[0][0] for size in sizes[: cluster.rank]), []
    with cluster.failing_together():
        for name, (table, y, w), total in zip(("X", "the validation data"), given, totals, strict=False):
            w = w if (factor := _weight_factor(name, *total)) == 1 else w * factor
            parts.append(Part(_matrix(table, schema, cluster), y, w, np.flatnonzero(w), first_id))
    return Dataset(parts, schema, int(totals[0, 0]), int(totals[0, 1]), cluster)


def _weight_factor(name: str, rows: float, counted: float, total: float) -> float:
    """What brings a mean weight below 1 up to that."""
    if not counted:
        raise ValueError(f"{name} has only weights of zero" if rows else f"{name} is empty: it has no rows")
    if not np.isfinite(total):
        raise ValueError(f"the weights of {name} overflow when summed")
    return max(1.0, counted / total)


def _matrix(table: Table, schema: Schema, cluster: Cluster) -> Any:
    """The values: sparse if the training rows are, or left on the accelerator that trains on them, or contiguous."""
    values = matrix_of(table, schema)
    if schema.absent:
        from scipy import sparse

        return sparse.csr_array(on_host(values))
    if isinstance(values, jax.Array) and schema.numeric and cluster.devices[0] in values.devices():
        return values
    values = on_host(values, dense=True)
    return values if values.flags.f_contiguous else np.ascontiguousarray(values)
