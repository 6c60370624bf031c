"""A user's table, whatever holds it."""

import dataclasses
import itertools
import sys
from collections.abc import Mapping
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array

from taylorjax.inputs.tables.columns import Column, as_series, float_type, read_column
from taylorjax.program.tracing import is_tracer


@dataclasses.dataclass(frozen=True)
class Table:
    """A table as it came: either a matrix of floats, or columns that are read when asked for."""

    rows: int
    names: tuple[str, ...] | None
    matrix: Any = None
    sources: Any = ()
    read: dict[int, Column] = dataclasses.field(default_factory=dict)

    @property
    def width(self) -> int:
        return len(self.sources) if self.matrix is None else self.matrix.shape[1]

    def column(self, index: int) -> Column:
        if index not in self.read:
            source = self.sources[index] if len(self.sources) else on_host(self.matrix[:, index], dense=True)
            self.read[index] = read_column(source, self.title(index))
        return self.read[index]

    def title(self, index: int) -> str:
        return f"X's column {self.names[index] if self.names else index!r}"


def named_columns(data: Any) -> dict[Any, Any] | None:
    """The columns of a data frame, a dict or a list of records, or None for anything else."""
    if is_sparse(data):  # one of scipy's formats is a dict
        return None
    if isinstance(data, list) and data and (isinstance(data[0], Mapping) or hasattr(data[0], "_asdict")):
        records = [row if isinstance(row, Mapping) else row._asdict() for row in data]
        data = {name: [row.get(name) for row in records] for name in dict.fromkeys(itertools.chain(*records))}
    if isinstance(data, Mapping):
        return {name: as_series(column) for name, column in data.items()}
    if isinstance(data, np.ndarray):
        return {name: data[name] for name in data.dtype.names} if data.dtype.names else None
    if type(data).__name__ == "RecordBatch":
        data = sys.modules["pyarrow"].table(data)
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("got a lazy frame; call its .collect() first")
    return frame.to_dict() if isinstance(frame, nw.DataFrame) else None


def read_table(X: Any) -> Table:
    if not (type(X) is np.ndarray and X.dtype.kind == "f"):  # the common case skips these checks
        if is_sparse(X):
            return _from_sparse(X)
        if hasattr(X, "todense"):
            raise TypeError(f"X is a sparse {type(X).__name__}; only scipy's sparse matrices can be read")
        if (columns := named_columns(X)) is not None:
            return _from_columns(list(columns.values()), tuple(map(str, columns)))
        if isinstance(series := as_series(X), nw.Series):
            return _from_columns([series], None)
    array = X if isinstance(X, jax.Array) and on_device(X) else _as_array(X)
    if array.ndim not in (1, 2):
        raise ValueError(f"X must be a table of rows and columns, but has shape {array.shape}")
    array = array[:, None] if array.ndim == 1 else array
    if array.dtype.kind in "OUSTMmc" or np.ma.isMaskedArray(array):
        return _from_columns([_parsed(column) for column in array.T], None)
    whole = array.T if array.dtype.kind in "iu" and not on_device(array) else ()
    return Table(len(array), None, array.astype(float_type(array.dtype), copy=False), whole)


def on_device(array: object) -> bool:
    """Whether NumPy cannot see this array for free: it is traced, or on an accelerator."""
    return is_tracer(array) or (isinstance(array, Array) and next(iter(array.devices())).platform != "cpu")


def is_sparse(X: object) -> bool:
    return hasattr(X, "tocsr")  # importing scipy.sparse would slow every script's start


def on_host(values: Any, dense: bool = False) -> Any:
    """A matrix of features as NumPy holds it, or as scipy does if it is sparse and may stay so."""
    return np.asarray(values) if not is_sparse(values) else values.toarray() if dense else values


def _from_sparse(X: Any) -> Table:
    from scipy import sparse

    if X.ndim > 2 or X.dtype.kind not in "biuf":
        raise ValueError(
            f"a sparse X must be a table of real numbers, but has shape {X.shape} and type {X.dtype}"
        )
    matrix = sparse.csr_array(X if X.ndim == 2 else X.reshape(-1, 1), copy=True)
    matrix.check_format()  # the kernels index with these arrays, and check no bounds
    matrix.sum_duplicates()
    return Table(matrix.shape[0], None, matrix.astype(float_type(matrix.dtype), copy=False))


def _from_columns(sources: list[Any], names: tuple[str, ...] | None) -> Table:
    lengths = sorted(set(map(len, sources)))
    if len(lengths) > 1:
        raise ValueError(f"X's columns differ in length: {lengths}")
    if names and len(set(names)) < len(names):
        raise ValueError(f"X's column names must differ as text, but are {list(names)}")
    return Table(lengths[0] if lengths else 0, names, sources=sources)


def _as_array(X: Any) -> np.ndarray:
    try:
        array = X if np.ma.isMaskedArray(X) else np.asarray(X)
    except ValueError as error:
        raise ValueError("X's rows differ in length") from error
    # NumPy would turn the numbers in a list of mixed rows into text.
    return np.array(X, dtype=object) if isinstance(X, list | tuple) and array.dtype.kind in "US" else array


def _parsed(column: Any) -> np.ndarray:
    """One text column makes a whole NumPy array text, so its other columns may be numbers in disguise."""
    try:
        return column.astype(float) if column.dtype.kind in "US" else column
    except ValueError:
        return column


def table_of_one_row(X: Any, features: int) -> Any:
    """X as a table if it is a single row, and otherwise None."""
    if isinstance(X, np.ndarray | jax.Array):
        # With one feature a vector is a column, unless `vmap` has just taken it from a matrix.
        is_row = X.shape == (features,) and (features > 1 or is_tracer(X))
        return X[None] if is_row and not X.dtype.names else None
    if is_sparse(X):
        return X.reshape(1, -1) if X.shape == (features,) and features > 1 else None
    if isinstance(X, list | tuple):
        is_row = len(X) == features > 1 and np.ndim(X[0]) == 0 and not isinstance(X[0], Mapping)
        return [X] if is_row else None
    is_labelled_row = features > 1 and getattr(X, "ndim", None) == 1 and hasattr(X, "items")  # frame.iloc[0]
    if is_labelled_row or (isinstance(X, Mapping) and X and np.ndim(next(iter(X.values()))) == 0):
        return {name: [cell] for name, cell in X.items()}
    return None
