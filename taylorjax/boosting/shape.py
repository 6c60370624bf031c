"""What a forest's shape is held to: `monotone` and `interactions`, read against the columns of X."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from taylorjax.boosting.data.schema import Schema
from taylorjax.inputs.arrays import is_series

MAX_SETS = 1024  # each 64 of them are a word that every node tests for every column


class Shape(NamedTuple):
    signs: np.ndarray  # (outputs, features) of -1, 0 and 1
    sets: np.ndarray  # (features, words): as bits, the sets of interacting features that hold each one

    @property
    def is_monotone(self) -> bool:
        return bool(self.signs.any())

    @property
    def limits_interactions(self) -> bool:
        return not np.bitwise_and.reduce(self.sets).any()

    def of(self, outputs: np.ndarray) -> "Shape":
        return self._replace(signs=self.signs[outputs])


def read_shape(monotone: Any, interactions: Any, schema: Schema, outputs: int) -> Shape:
    return Shape(_signs(monotone, schema, outputs), _sets(interactions, schema))


def _position(key: object, schema: Schema, option: str) -> int:
    if str(key) in schema.places:
        return schema.places[str(key)]
    if isinstance(key, numbers.Integral) and 0 <= int(key) < len(schema.features):
        return int(key)
    raise ValueError(f"{option} names the column {key!r}, which X does not have")


def _signs(monotone: Any, schema: Schema, outputs: int) -> np.ndarray:
    count = len(schema.features)
    signs = np.zeros((outputs, count), np.int64)
    if monotone is None:
        return signs
    if is_series(monotone):
        monotone = dict(monotone.items())
    if not isinstance(monotone, Mapping):
        if not hasattr(monotone, "__len__") or isinstance(monotone, str) or len(monotone) != count:
            raise ValueError(f"monotone must be a dict by column or {count} signs, not {monotone!r}")
        monotone = dict(zip(schema.names, monotone, strict=True))
    for key, sign in monotone.items():
        index = _position(key, schema, "monotone")
        if np.shape(sign) not in ((), (outputs,)) or not np.isin(sign, (-1, 0, 1)).all():
            raise ValueError(f"monotone[{key!r}] must be -1, 0 or 1, for all or each output, not {sign!r}")
        if np.any(sign) and schema.features[index].kind == "category" and not schema.features[index].ordered:
            raise ValueError(
                f"monotone cannot constrain {key!r}: its categories have no order; make them an ordered categorical"
            )
        signs[:, index] = sign
    return signs


def _sets(interactions: Any, schema: Schema) -> np.ndarray:
    def is_list(value: object) -> bool:
        return isinstance(value, Iterable) and not isinstance(value, str | Mapping)

    if interactions is None:
        return np.ones((len(schema.features), 1), np.int64)
    if not (is_list(interactions) and all(map(is_list, interactions := list(interactions)))):
        raise ValueError(
            f"interactions must be lists of columns, such as [['a', 'b'], ['c']], not {interactions!r}"
        )
    # A feature may always interact with itself, so a set of one says nothing.
    sets = [
        s
        for s in ({_position(key, schema, "interactions") for key in each} for each in interactions)
        if len(s) > 1
    ]
    if len(sets) > MAX_SETS:
        raise ValueError(f"interactions has {len(sets):,} sets of several columns; the limit is {MAX_SETS:,}")
    bits = np.zeros((len(schema.features), max(1, -(-len(sets) // 64))), np.uint64)
    for number, members in enumerate(sets):
        bits[list(members), number // 64] |= np.uint64(1 << number % 64)
    return bits.view(np.int64)
