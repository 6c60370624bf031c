"""Users' tables as one float matrix, with a schema that lets later tables be read the same way."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from taylorjax.boosting.columns import (
    Column,
    Kind,
    as_categories,
    as_numbers,
    float_type,
    label_text,
    read_column,
    recode,
)

_HOLDS = {"number": "numbers", "date": "dates", "duration": "durations", "category": "categories"}


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    kind: Kind
    categories: tuple[str, ...] = ()  # a category's code in the matrix is its place here

    @functools.cached_property
    def codes(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @functools.cached_property
    def codes_by_number(self) -> dict[float, list[float]]:
        codes: dict[float, list[float]] = {}
        for code, category in enumerate(self.categories):
            with contextlib.suppress(ValueError):
                codes.setdefault(
                    _number_key(int(category) if category.isdigit() else float(category)), []
                ).append(code)
        return codes


@dataclasses.dataclass(frozen=True)
class Schema:
    features: tuple[Feature, ...]
    named: bool  # otherwise the names are x0, x1, ..., and columns match by position

    @functools.cached_property
    def numeric(self) -> bool:
        return all(feature.kind in ("number", "empty") for feature in self.features)


@dataclasses.dataclass(frozen=True)
class Table:
    """A table as it came: either a matrix of floats, or columns that are read when asked for."""

    rows: int
    names: tuple[str, ...] | None
    matrix: Any = None
    sources: Sequence[Any] = ()
    read: dict[int, Column] = dataclasses.field(default_factory=dict)

    @property
    def width(self) -> int:
        return len(self.sources) if self.matrix is None else self.matrix.shape[1]

    def column(self, index: int) -> Column:
        if index not in self.read:
            source = self.sources[index] if self.matrix is None else self.matrix[:, index]
            self.read[index] = read_column(
                source, f"X's column {self.names[index] if self.names else index!r}"
            )
        return self.read[index]


def named_columns(data: Any) -> dict[Any, Any] | None:
    """The columns of a data frame, a dict or a list of records, or None for anything else."""
    if isinstance(data, list) and data and (isinstance(data[0], Mapping) or hasattr(data[0], "_asdict")):
        records = [row if isinstance(row, Mapping) else row._asdict() for row in data]
        data = {name: [row.get(name) for row in records] for name in dict.fromkeys(itertools.chain(*records))}
    if isinstance(data, Mapping):
        return {name: as_series(column) for name, column in data.items()}
    if isinstance(data, np.ndarray):
        return {name: data[name] for name in data.dtype.names} if data.dtype.names else None
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("got a lazy frame; call its .collect() first")
    return (
        {name: frame.get_column(name) for name in frame.columns} if isinstance(frame, nw.DataFrame) else None
    )


def as_series(data: Any) -> Any:
    """A narwhals series if `data` is some library's series, and otherwise `data`."""
    return nw.from_native(data, series_only=True, pass_through=True)


def read_table(X: Any) -> Table:
    if not (type(X) is np.ndarray and X.dtype.kind == "f"):  # the common case skips these checks
        if hasattr(X, "tocsr") or hasattr(X, "todense"):
            raise TypeError(
                "X is a sparse matrix, whose absent cells could mean zero or missing; pass X.toarray()"
            )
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
    return Table(len(array), None, array.astype(float_type(array.dtype), copy=False))


def on_device(array: Any) -> bool:
    """Whether NumPy cannot see this array for free: it is traced, or on an accelerator."""
    if isinstance(array, jax.core.Tracer):
        return True
    return isinstance(array, jax.Array) and any(device.platform != "cpu" for device in array.devices())


def schema_of(table: Table) -> Schema:
    if table.width == 0:
        raise ValueError("X has no columns")
    names = table.names or tuple(f"x{index}" for index in range(table.width))
    if table.matrix is not None:
        return Schema(tuple(Feature(name, "number") for name in names), named=False)
    features = []
    for index, name in enumerate(names):
        column = table.column(index)
        features.append(Feature(name, column.kind, tuple(sorted(set(map(label_text, column.labels))))))
    return Schema(tuple(features), named=table.names is not None)


def widen(schema: Schema, table: Table) -> Schema:
    """`schema` with the categories that only `table` has. Existing codes keep their meaning."""
    if table.matrix is not None and schema.numeric:
        _positions(table, schema)
        return merge(
            [schema, Schema(tuple(Feature(f.name, "number") for f in schema.features), schema.named)]
        )
    features = []
    for feature, position in zip(schema.features, _positions(table, schema), strict=True):
        column = _as_kind(table.column(position), feature)
        features.append(Feature(feature.name, column.kind, tuple(map(label_text, column.labels))))
    return merge([schema, Schema(tuple(features), schema.named)], keep_codes=True)


def merge(schemas: Sequence[Schema], keep_codes: bool = False) -> Schema:
    """One schema for tables with the same columns, in the first one's order."""
    first, by_name = schemas[0], [{f.name: f for f in schema.features} for schema in schemas]
    if any(other.keys() != by_name[0].keys() for other in by_name):
        raise ValueError(f"X's columns differ between processes: {[list(other) for other in by_name]}")
    features = []
    for feature in first.features:
        versions = [other[feature.name] for other in by_name]
        kinds: set[Kind] = {version.kind for version in versions if version.kind != "empty"}
        if len(kinds) > 1:
            raise ValueError(f"X's column {feature.name!r} is of several kinds: {sorted(kinds)}")
        kept = feature.categories if keep_codes else ()
        others = sorted(set().union(*(version.categories for version in versions)).difference(kept))
        features.append(Feature(feature.name, kinds.pop() if kinds else "empty", (*kept, *others)))
    return Schema(tuple(features), first.named)


def matrix_of(table: Table, schema: Schema) -> Any:
    """The table's values in the schema's order, with NaN for missing cells and unknown categories."""
    positions = _positions(table, schema)
    if table.matrix is not None and (schema.numeric or on_device(table.matrix)):
        return table.matrix
    columns = [_conformed(table, position, f) for position, f in zip(positions, schema.features, strict=True)]
    return np.stack(columns).T


def _conformed(table: Table, position: int, feature: Feature) -> np.ndarray:
    if feature.kind == "empty":
        return np.full(table.rows, np.nan, np.float32)
    column = _as_kind(table.column(position), feature)
    if column.kind != "category":
        return column.values
    codes = [_code(label, feature) for label in column.labels]
    return recode(column.values, codes).astype(np.float32 if len(feature.categories) < 1 << 24 else float)


def _code(label: Any, feature: Feature) -> float:
    """A number also matches the category that spells it another way, as when a CSV file turns "01" into 1."""
    text = label_text(label)
    if text in feature.codes or not isinstance(label, int | float):
        return feature.codes.get(text, np.nan)
    codes = feature.codes_by_number.get(_number_key(label), [np.nan])
    if len(codes) > 1 or not feature.codes_by_number:
        held = [feature.categories[int(code)] for code in codes] if len(codes) > 1 else feature.categories[:2]
        raise ValueError(
            f"X's column {feature.name!r} held labels such as {held}, but now holds the number {text}"
        )
    return codes[0]


def _number_key(number: float) -> float:
    return (
        number if float(number).is_integer() else float(f"{number:.6g}")
    )  # a fraction may have been a float32


def _as_kind(column: Column, feature: Feature) -> Column:
    if "empty" in (column.kind, feature.kind):
        return column
    if feature.kind != "category":
        column = as_numbers(column)
    elif column.kind == "number":
        column = as_categories(column)
    if column.kind != feature.kind:
        raise ValueError(
            f"X's column {feature.name!r} held {_HOLDS[feature.kind]} in training, but now holds {_HOLDS[column.kind]}"
        )
    return column


def _positions(table: Table, schema: Schema) -> Sequence[int]:
    """Where each of the schema's features is in the table."""
    if not (schema.named and table.names):
        if table.width != len(schema.features):
            raise ValueError(
                f"X has {table.width} columns, but the forest has {len(schema.features)} features"
            )
        return range(table.width)
    place = {name: index for index, name in enumerate(table.names)}
    if absent := [feature.name for feature in schema.features if feature.name not in place]:
        raise ValueError(f"X lacks the columns {absent}, which the forest was trained on")
    return [place[feature.name] for feature in schema.features]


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
