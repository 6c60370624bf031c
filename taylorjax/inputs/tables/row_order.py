"""Rows pair up by position, which is ambiguous if pandas labels the same rows in two orders."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any


def check_same_order(named: Mapping[str, object]) -> None:
    """Check all the pandas objects among these values, and in their dicts and tuples, against each other."""
    firsts: list[tuple[str, Any]] = []
    for name, index in itertools.chain(*itertools.starmap(_indexes, named.items())):
        if any(index is first or index.equals(first) for _, first in firsts):
            continue
        for other, first in firsts:
            if is_reordered(index, first):
                raise ValueError(
                    f"{name} has {other}'s index in another order. Pass {name}.loc[{other}.index] to pair rows by "
                    f"label, or {name}.set_axis({other}.index) to pair them by position"
                )
        firsts.append((name, index))


def is_reordered(first: Any, second: Any) -> bool:
    """Whether two pandas indexes hold the same labels in different orders."""
    if len(first) != len(second) or first.nlevels != second.nlevels or first.equals(second):
        return False
    return bool(first.isin(second).all() and second.isin(first).all()) and list(first) != list(second)


def _indexes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(getattr(value, "index", None), "get_indexer"):
        yield name, value.index
    elif isinstance(value, Mapping | tuple) or (
        isinstance(value, list) and value and hasattr(value[0], "shape")
    ):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _indexes(f"{name}[{key!r}]", item)
