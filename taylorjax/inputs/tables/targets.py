"""Reading y and the weights."""

from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from taylorjax.inputs.tables.columns import as_numbers, as_series, read_column
from taylorjax.inputs.tables.table import is_sparse, named_columns
from taylorjax.inputs.tables.text import as_meant


def read_target(y: object, rows: int | None, name: str = "y") -> Any:
    """`y` as a float array with a leading axis of rows, or as a dict of such arrays."""
    columns = named_columns(y)
    if columns is None:
        return _read_numbers(y, rows, name)
    if not columns:
        raise ValueError(f"{name} has no columns")
    target = {}
    for key, column in columns.items():
        target[key] = _read_numbers(column, rows, f"{name}[{key!r}]")
        rows = len(target[key])
    return target


def read_weights(weights: object, rows: int, name: str = "weights") -> np.ndarray:
    if weights is None:
        return np.broadcast_to(1.0, rows)
    values = read_target(weights, rows, name)
    if isinstance(values, dict) and len(values) == 1:
        (values,) = values.values()
    if isinstance(values, dict) or values.ndim != 1:
        raise ValueError(f"{name} must hold one number for each row")
    if (bad := np.flatnonzero((values < 0) | np.isinf(values))).size:
        raise ValueError(f"{name} must be finite and not negative, but row {bad[0]} is {values[bad[0]]}")
    return values


def _read_numbers(data: Any, rows: int | None, name: str) -> np.ndarray:
    if data is None:
        raise ValueError(f"{name} is None; the loss needs a value for each row")
    data = data.toarray() if is_sparse(data) else as_series(data)
    if not isinstance(data, nw.Series):
        data = np.asanyarray(data)
    shape = data.shape
    if not shape:
        raise ValueError(f"{name} must hold a value for each row, but is the single value {data}")
    if rows is not None and shape[0] != rows:
        raise ValueError(f"{name} has {shape[0]} rows, but {rows} were expected from the other data")
    column = as_numbers(read_column(data if len(shape) == 1 else data.reshape(-1), name))
    if column.kind == "category":
        as_meant(column, name)  # raises if a stray cell made text of numbers
        raise TypeError(
            f"{name} must hold numbers, but holds labels such as {column.labels[0]!r}. Number the classes from 0, "
            "or use taylorjax.estimators.BoostingClassifier"
        )
    if column.kind in ("date", "duration"):
        raise TypeError(
            f"{name} must hold numbers, not {column.kind}s; convert them to a unit of your choice"
        )
    values = column.values.astype(float, copy=False).reshape(shape[:1] if shape[1:] == (1,) else shape)
    if np.isnan(values).any():
        raise ValueError(
            f"{name} is NaN or missing at row {np.argwhere(np.isnan(values))[0, 0]}; drop or fill such rows"
        )
    return values


def rows_of(y: Any, rows: int | slice | np.ndarray) -> Any:
    return jax.tree.map(lambda column: column[rows], y)
