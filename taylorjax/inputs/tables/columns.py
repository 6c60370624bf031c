"""One column of a user's table, whatever holds it, as numbers or as labelled categories."""

import datetime
import decimal
import numbers
import sys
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
    declared: bool = False  # its type says that it is categorical, whatever the labels look like
    ordered: bool = False  # and that the labels rise in this order
    whole: np.ndarray | None = None  # integers as they came, since floats lose the digits of long ids


def read_column(data: Any, name: str) -> Column:
    """Read any library's series, or anything that NumPy can make one-dimensional."""
    data = as_series(data)
    column = _from_series(data, name) if isinstance(data, nw.Series) else _from_array(data, name)
    empty = not len(column.values) or (np.isnan(column.values[0]) and np.isnan(column.values).all())
    return Column("empty", column.values) if empty else column


def as_series(data: Any) -> Any:
    """A narwhals series if `data` is some library's series or typed array, and otherwise `data`."""
    library = type(data).__module__.partition(".")[0]
    if library == "pandas" and getattr(data, "ndim", None) == 1 and not hasattr(data, "iloc"):
        data = sys.modules[library].Series(data)  # NumPy would drop the type of a Categorical or an Index
    elif library == "pyarrow" and isinstance(data, sys.modules[library].Array):
        data = sys.modules[library].chunked_array([data])
    return nw.from_native(data, series_only=True, pass_through=True)


def label_text(value: Any) -> str:
    """A category's identity. 3, 3.0 and "3" are one category, as are True and 1."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if is_number(value):
        return str(int(value)) if float(value).is_integer() else repr(float(value))
    return str(value)


def as_numbers(column: Column) -> Column:
    """A column of labels that are all numbers or times, as those; any other column unchanged."""
    kinds = set(map(_kind_of, column.labels))
    if len(kinds) != 1 or "category" in kinds:
        return column
    return Column(kinds.pop(), recode(column.values, [_as_float(label) for label in column.labels]))


def as_categories(column: Column) -> Column:
    """A column of numbers as categories."""
    present = ~np.isnan(column.values)
    exact = column.values if column.whole is None else column.whole
    labels, codes = np.unique(exact[present], return_inverse=True)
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
    if (levels := _levels(series)) is not None:
        column, place = _factorized(series.to_list(), name), {level: i for i, level in enumerate(levels)}
        return Column(
            "category", recode(column.values, [place[x] for x in column.labels]), levels, True, True
        )
    if series.implementation.is_pandas() and dtype != nw.Object:
        codes, labels = series.to_native().factorize()
        column = Column("category", np.where(codes < 0, np.nan, codes), tuple(labels.tolist()))
    else:
        column = _factorized(series.to_list(), name)
    return column._replace(declared=True) if dtype in (nw.Categorical, nw.Enum) else _unmixed(column, name)


def _levels(series: nw.Series) -> tuple[Hashable, ...] | None:
    """The labels of an ordered categorical, from the lowest up."""
    if series.dtype not in (nw.Categorical, nw.Enum) or (
        series.dtype != nw.Enum and series.implementation.is_polars()
    ):
        return None
    if not nw.is_ordered_categorical(series):
        return None
    return tuple(getattr(series.dtype, "categories", None) or series.cat.get_categories().to_list())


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
            whole = array if array.dtype.kind in "iu" else None
            column = Column("number", array.astype(float_type(array.dtype), copy=False), whole=whole)
    if np.ma.isMaskedArray(data):
        return column._replace(values=np.where(np.ma.getmaskarray(data), np.nan, column.values))
    return column


def float_type(dtype: np.dtype) -> type:
    """The narrower float that holds this dtype's values."""
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def _from_objects(items: list[Hashable], name: str) -> Column:
    return _unmixed(_factorized(items, name), name)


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


def _unmixed(column: Column, name: str) -> Column:
    """Python objects are numbers or times if they all are (see `as_numbers`), and categories if none is."""
    examples = {_kind_of(label): label for label in column.labels}
    if len(examples) > 1:
        first, second = list(examples.values())[:2]
        raise ValueError(
            f"{name} mixes kinds of value, such as {first!r} and {second!r}. Write missing cells as NaN or "
            "None, or make the whole column strings to use it as categories"
        )
    return column


def _is_missing(item: object) -> bool:
    return item is None or type(item).__name__ == "NAType" or item != item


def is_number(item: object) -> bool:
    return isinstance(item, numbers.Real | decimal.Decimal | np.bool_)


def _kind_of(item: object) -> Kind:
    if isinstance(item, datetime.date | np.datetime64) or hasattr(item, "start_time"):  # a pandas period
        return "date"
    if isinstance(item, datetime.timedelta | datetime.time | np.timedelta64):
        return "duration"
    return "number" if is_number(item) else "category"


def _as_float(item: Any) -> float:
    match getattr(item, "start_time", item):
        case datetime.datetime() as item:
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
