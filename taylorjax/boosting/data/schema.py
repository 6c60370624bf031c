"""The features of a forest, which let later tables be read as its training table was."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from taylorjax.inputs.columns import Column, Kind, as_categories, as_numbers, label_text, recode
from taylorjax.inputs.tables import Table, on_device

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
                number = int(category) if category.isdigit() else float(category)
                codes.setdefault(_number_key(number), []).append(code)
        return codes


@dataclasses.dataclass(frozen=True)
class Schema:
    features: tuple[Feature, ...]
    named: bool  # otherwise the names are x0, x1, ..., and columns match by position

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @functools.cached_property
    def numeric(self) -> bool:
        return all(feature.kind in ("number", "empty") for feature in self.features)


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
        return Schema(tuple(Feature(name, "number") for name in schema.names), schema.named)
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


def _code(label: object, feature: Feature) -> float:
    """A number also matches the category that spells it another way, as when a CSV file turns "01" into 1."""
    text = label_text(label)
    if text in feature.codes or not isinstance(label, int | float):
        return feature.codes.get(text, np.nan)
    codes = feature.codes_by_number.get(_number_key(label), [np.nan])
    if len(codes) > 1 or not feature.codes_by_number:
        held = [feature.categories[int(code)] for code in codes] if len(codes) > 1 else feature.categories[:2]
        raise ValueError(f"X's column {feature.name!r} held labels such as {held}, not the number {text}")
    return codes[0]


def _number_key(number: float) -> float:
    return number if float(number).is_integer() else float(f"{number:.6g}")  # it may have been a float32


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
            raise ValueError(f"X has {table.width} columns, but the forest has {len(schema.features)}")
        return range(table.width)
    place = {name: index for index, name in enumerate(table.names)}
    if absent := [feature.name for feature in schema.features if feature.name not in place]:
        raise ValueError(f"X lacks the columns {absent}, which the forest was trained on")
    return [place[feature.name] for feature in schema.features]
