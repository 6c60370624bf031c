"""The features of a forest, which let later tables be read as its training table was."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.boosting.data.feature import Feature
from taylorjax.inputs.tables.columns import (
    Column,
    Kind,
    as_categories,
    as_numbers,
    is_number,
    label_text,
    recode,
)
from taylorjax.inputs.tables.table import Table, on_device
from taylorjax.inputs.tables.text import as_meant, parsed

_HOLDS = {"number": "numbers", "date": "dates", "duration": "durations", "category": "categories"}
# What a reader that takes absent cells for missing ones, as XGBoost does, would have to make of them.
Absent = Literal["zero", "zero or missing"]


@dataclasses.dataclass(frozen=True)
class Schema:
    features: tuple[Feature, ...]
    named: bool  # otherwise the names are x0, x1, ..., and columns match by position
    absent: Absent | None = None  # None unless X was sparse

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @functools.cached_property
    def places(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @functools.cached_property
    def numeric(self) -> bool:
        return all(feature.kind in ("number", "empty") for feature in self.features)


def schema_of(table: Table) -> Schema:
    if table.width == 0:
        raise ValueError("X has no columns")
    names = table.names or tuple(f"x{index}" for index in range(table.width))
    if table.matrix is not None:
        return Schema(tuple(Feature(name, "number") for name in names), named=False)
    features = (_feature(name, table, index) for index, name in enumerate(names))
    return Schema(tuple(features), named=table.names is not None)


def _feature(name: str, table: Table, index: int) -> Feature:
    column = table.read[index] = as_meant(table.column(index), table.title(index))
    texts = list(map(label_text, column.labels))
    # Labels that differ only in the spaces around them are one, under its shortest spelling.
    spellings = {
        text.strip(): text for text in sorted(texts, key=lambda text: (len(text), text), reverse=True)
    }
    kept = dict.fromkeys(texts) if column.ordered else sorted(spellings.values())
    return Feature(name, column.kind, tuple(kept), column.ordered)


def widen(schema: Schema, table: Table) -> Schema:
    """`schema` with the categories that only `table` has. Existing codes keep their meaning."""
    if schema.named and (new := [name for name in table.names or () if name not in schema.names]):
        raise ValueError(f"X has the columns {new}, which the start forest lacks. Drop them, or start afresh")
    if table.matrix is not None and schema.numeric:
        _positions(table, schema)
        return Schema(tuple(Feature(name, "number") for name in schema.names), schema.named)
    features = []
    for feature, position in zip(schema.features, _positions(table, schema), strict=True):
        if feature.kind == "empty":
            features.append(_feature(feature.name, table, position))
            continue
        labels = _as_kind(table.column(position), feature).labels
        # Numbers may be new labels of a column that had only text.
        unseen = [x for x in labels if (is_number(x) and not feature.numbers) or np.isnan(feature.code(x))]
        features.append(
            Feature(feature.name, feature.kind, tuple(map(label_text, unseen))) if unseen else feature
        )
    return merge([schema, Schema(tuple(features), schema.named)], keep_codes=True)


def merge(schemas: Sequence[Schema], keep_codes: bool = False) -> Schema:
    """One schema for tables with the same columns, in the first one's order."""
    if len(schemas) == 1:
        return schemas[0]
    first, by_name = schemas[0], [{f.name: f for f in schema.features} for schema in schemas]
    if any(other.keys() != by_name[0].keys() for other in by_name):
        raise ValueError(f"X's columns differ between processes: {[list(other) for other in by_name]}")
    features = []
    for feature in first.features:
        versions = [other[feature.name] for other in by_name]
        kinds: set[Kind] = {version.kind for version in versions if version.kind != "empty"}
        if len(kinds) > 1:
            raise ValueError(f"X's column {feature.name!r} is of several kinds: {sorted(kinds)}")
        filled = {version for version in versions if version.kind != "empty"}
        if len(filled) == 1:  # an order holds only while nothing is added to it
            features.append(filled.pop())
            continue
        kept = feature.categories if keep_codes else ()
        others = sorted(set().union(*(version.categories for version in versions)).difference(kept))
        features.append(Feature(feature.name, kinds.pop() if kinds else "empty", (*kept, *others)))
    return Schema(tuple(features), first.named)


def matrix_of(table: Table, schema: Schema) -> Any:
    """The table's values in the schema's order, with NaN for missing cells and unknown categories."""
    positions = _positions(table, schema)
    if table.matrix is not None and schema.numeric:
        return table.matrix
    if on_device(table.matrix):
        pairs = zip(table.matrix.T, schema.features, strict=True)
        return jnp.stack(
            [_coded_in_jax(x, feature) if feature.numbers else x for x, feature in pairs], axis=1
        )
    columns = [_conformed(table, position, f) for position, f in zip(positions, schema.features, strict=True)]
    return np.stack(columns).T


def _conformed(table: Table, position: int, feature: Feature) -> np.ndarray:
    if feature.kind == "empty":
        return np.full(table.rows, np.nan, np.float32)
    column = _as_kind(table.column(position), feature)
    if column.kind != "category":
        return column.values
    codes = list(map(feature.code, column.labels))
    return recode(column.values, codes).astype(np.float32 if len(feature.categories) < 1 << 24 else float)


def _coded_in_jax(x: Array, feature: Feature) -> Array:
    """Numbers are labels, as they are on the host."""
    codes, numbers = np.array(sorted(feature.numbers.items(), key=lambda pair: pair[1]), object).T
    labels = numbers.astype(x.dtype)
    for clash in np.flatnonzero(labels[1:] == labels[:-1])[:1]:
        held = [feature.categories[code] for code in codes[clash : clash + 2]]
        raise ValueError(f"an array of {x.dtype} cannot tell the labels {held} of {feature.name!r} apart")
    place = jnp.searchsorted(labels, x).clip(max=len(labels) - 1)
    return jnp.where(jnp.asarray(labels)[place] == x, jnp.asarray(codes.astype(x.dtype))[place], jnp.nan)


def _as_kind(column: Column, feature: Feature) -> Column:
    if "empty" in (column.kind, feature.kind):
        return column
    if feature.kind != "category":
        column = as_numbers(column)
        if column.kind == "category" and feature.kind in ("number", "date"):
            column = parsed(
                column, feature.kind, f"X's column {feature.name!r} held {_HOLDS[feature.kind]}, but now"
            )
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
