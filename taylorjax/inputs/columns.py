"""One column of a user's table, whatever holds it, as numbers or as labelled categories."""

import datetime
import decimal
import numbers
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

Kind = Literal["number", "date", "duration", "category", "empty"]

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)


class Column(NamedTuple):
    """`values` are floats with NaN where missing: microseconds for times, indices into `labels` for categories."""

    kind: Kind
    values: np.ndarray
    labels: tuple[Hashable, ...] = ()


def read_column(data: Any, name: str) -> Column:
    """Read a narwhals series, or anything that NumPy can make one-dimensional."""
    column = _from_series(data, name) if isinstance(data, nw.Series) else _from_array(data, name)
    empty = not len(column.values) or (np.isnan(column.values[0]) and np.isnan(column.values).all())
    return Column("empty", column.values) if empty else column


def label_text(value: Any) -> str:
    """A category's identity. 3, 3.0 and "3" are one category, as are True and 1."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if _is_number(value):
        return str(int(value)) if float(value).is_integer() else repr(float(value))
    return str(value)


def as_numbers(column: Column) -> Column:
    """A column of categories that are all numbers or times, as those; any other column unchanged."""
    kinds = set(map(_kind_of, column.labels))
    if len(kinds) != 1 or "category" in kinds:
        return column
    return Column(kinds.pop(), recode(column.values, [_as_float(label) for label in column.labels]))


def as_categories(column: Column) -> Column:
    """A column of numbers as categories."""
    present = ~np.isnan(column.values)
    labels, codes = np.unique(column.values[present], return_inverse=True)
    values = np.full(len(present), np.nan)
    values[present] = codes
    return Column("category", values, tuple(labels.tolist()))


def recode(codes: np.ndarray, table: list[float]) -> np.ndarray:
    """`table[code]` for each code, and NaN for NaN."""
    return np.array([*table, np.nan])[np.fmin(codes, len(table)).astype(np.intp)]


def _from_series(series: nw.Series, name: str) -> Column:
    dtype = series.dtype
    if dtype.is_nested():
        raise TypeError(f"{name} holds {dtype}; give each number or label a column of its own")
    if dtype.is_numeric() or dtype == nw.Boolean:
        values = series.to_numpy()
        if values.dtype.kind not in "biuf":  # nullable booleans, decimals
            return _from_objects(series.to_list(), name)
        return _from_array(values, name)
    if dtype in (nw.Datetime, nw.Date):
        return Column("date", series.dt.timestamp("us").cast(nw.Float64).to_numpy())
    if dtype == nw.Duration:
        return _from_array(series.to_numpy(), name)
    if series.implementation.is_pandas() and dtype != nw.Object:
        codes, labels = series.to_native().factorize()
        column = Column("category", np.where(codes < 0, np.nan, codes), tuple(labels.tolist()))
    else:
        column = _factorized(series.to_list(), name)
    return column if dtype in (nw.Categorical, nw.Enum) else _inferred(column, name)


def _from_array(data: Any, name: str) -> Column:
    array = np.asarray(data, dtype=object if isinstance(data, list | tuple) else None)
    if array.ndim != 1:
        raise ValueError(f"{name} must hold one value for each row, but has shape {array.shape}")
    match array.dtype.kind:
        case "M" | "m":
            times = array.astype(f"{array.dtype.kind}8[us]")
            values = np.where(np.isnat(times), np.nan, times.astype(np.int64))
            column = Column("date" if array.dtype.kind == "M" else "duration", values)
        case "c":
            raise ValueError(f"Complex data not supported: {name} holds complex numbers")
        case "O" | "U" | "S" | "T":
            column = _from_objects(array.tolist(), name)
        case _:
            column = Column("number", array.astype(float_type(array.dtype), copy=False))
    if np.ma.isMaskedArray(data):
        return column._replace(values=np.where(np.ma.getmaskarray(data), np.nan, column.values))
    return column


def float_type(dtype: np.dtype) -> type:
    """The narrower float that holds this dtype's values."""
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def _from_objects(items: list[Hashable], name: str) -> Column:
    return _inferred(_factorized(items, name), name)


def _factorized(items: list[Hashable], name: str) -> Column:
    try:
        codes = dict.fromkeys(items, np.nan)
    except TypeError as error:
        raise TypeError(
            f"{name}: each cell of this argument must be a string or a real number ({error})"
        ) from None
    labels = tuple(item for item in codes if not _is_missing(item))
    codes.update((label, index) for index, label in enumerate(labels))
    return Column("category", np.fromiter(map(codes.__getitem__, items), float, len(items)), labels)


def _inferred(column: Column, name: str) -> Column:
    """Python objects are numbers or times if they all are, and categories if none is."""
    examples = {_kind_of(label): label for label in column.labels}
    if len(examples) > 1:
        first, second = list(examples.values())[:2]
        raise ValueError(
            f"{name} mixes kinds of value, such as {first!r} and {second!r}. Write missing cells as NaN or "
            "None, or make the whole column strings to use it as categories"
        )
    return as_numbers(column)


def _is_missing(item: object) -> bool:
    return item is None or type(item).__name__ == "NAType" or item != item


def _is_number(item: object) -> bool:
    return isinstance(item, numbers.Real | decimal.Decimal | np.bool_)


def _kind_of(item: object) -> Kind:
    if isinstance(item, datetime.date | np.datetime64):
        return "date"
    if isinstance(item, datetime.timedelta | datetime.time | np.timedelta64):
        return "duration"
    return "number" if _is_number(item) else "category"


def _as_float(item: Any) -> float:
    match item:
        case datetime.datetime():
            return (item.replace(tzinfo=item.tzinfo or datetime.UTC) - _EPOCH) / _MICROSECOND
        case datetime.date():
            return _as_float(datetime.datetime.combine(item, datetime.time()))
        case datetime.time():
            return _as_float(datetime.datetime.combine(_EPOCH, item))
        case datetime.timedelta():
            return item / _MICROSECOND
        case np.datetime64() | np.timedelta64():
            return float(_from_array(np.array([item]), "a time").values[0])
    return float(item)
