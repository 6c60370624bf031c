"""What a sweep returns."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from taylorjax.extras import require
from taylorjax.fitting.result import Result
from taylorjax.optimize.verdict.status import Status
from taylorjax.program.tracing import is_traced

# Losses that agree to this many rounding errors are the same minimum.
TIE_ROUNDINGS = 64
# An array with more entries than this for each lane is left out of `to_frame`.
MAX_FRAME_ENTRIES = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class Lane:
    """One run of a sweep. `lane.nu` and `lane["nu"]` look in the settings, then in the result."""

    index: tuple[int, ...]
    settings: dict[str, Any]
    result: Any

    def __getitem__(self, name: str) -> Any:
        if name in self.settings:
            return self.settings[name]
        if (value := _field(self.result, name)) is None:
            raise KeyError(name)
        return value

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name] if not name.startswith("_") else object.__getattribute__(self, name)
        except KeyError:
            raise AttributeError(f"Neither the settings nor the result have {name!r}.") from None

    def __repr__(self) -> str:
        return f"Lane({''.join(f'{k}={v}, ' for k, v in self.settings.items())}result={self.result})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """`results` is what `run` returns, with one leading axis for each grid, in the order given."""

    results: Any
    _values: tuple[Any, ...]
    _names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @property
    def grids(self) -> dict[str, Any]:
        return dict(zip(self._names, self._values, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(jax.tree.leaves(grid)[0]) for grid in self._values)

    @property
    def best(self) -> Lane:
        """The lane of least loss among those that succeeded; among equal losses, that of fewest steps.

        `run` must return a `Result`, a number, or a dict or named tuple with a `loss` or a `Result` in it.
        """
        loss = self.field("loss")
        if loss is None or np.shape(loss) != self.shape:
            raise TypeError("best needs run to return a Result, a number, or a dict with a number as 'loss'.")
        loss, success, steps = np.asarray(loss), self.field("success"), self.field("steps")
        usable = np.isfinite(loss) & (True if success is None else np.asarray(success, bool))
        if not usable.any():
            raise ValueError(f"No lane succeeded, so none is best: {self!r}. See .to_frame().")
        least = loss[usable].min()
        if steps is None or loss.dtype.kind != "f":
            return self.lane(np.argmax(usable & (loss == least)))
        tied = usable & (loss <= least + TIE_ROUNDINGS * np.finfo(loss.dtype).eps * abs(least))
        return self.lane(np.argmin(np.where(tied, steps, np.inf)))

    def lane(self, flat_index: int | np.integer) -> Lane:
        """The run in this row of `to_frame()`."""
        index = tuple(map(int, np.unravel_index(flat_index, self.shape)))
        settings = {
            name: jax.tree.map(lambda leaf, i=i: leaf[i], grid)
            for (name, grid), i in zip(self.grids.items(), index, strict=True)
        }
        return Lane(index, settings, jax.tree.map(lambda leaf: np.asarray(leaf[index]), self.results))

    def field(self, name: str) -> Any:
        """The part of the results with this name, or None. Results that are one array are their own loss."""
        return _field(self.results, name)

    def to_frame(self) -> Any:
        """A pandas frame with a row for each lane: its settings, then each number in its result."""
        pandas, lanes = require("pandas", "pandas"), int(np.prod(self.shape))
        table: dict[str, Any] = {}
        for (name, grid), place in zip(self.grids.items(), np.indices(self.shape), strict=True):
            columns = _columns(name, grid, 1) or {name: np.arange(len(jax.tree.leaves(grid)[0]))}
            table |= {label: column[place.ravel()] for label, column in columns.items()}
        results = jax.tree.map(_reported, self.results, is_leaf=lambda x: isinstance(x, Result))
        for label, column in _columns("", results, len(self.shape)).items():
            label = f"result.{label}" if label in table else label or "result"
            table[label] = column.reshape(lanes)
        if _fits(self.results):
            for label in (label for label in table if label.split(".")[-1] == "status"):
                table[label] = pandas.Categorical.from_codes(table[label], [status.name for status in Status])
        return pandas.DataFrame(table)

    def __repr__(self) -> str:
        sizes = " × ".join(f"{size:,} {name}" for name, size in zip(self._names, self.shape, strict=True))
        if is_traced(self) or len(fits := _fits(self.results)) != 1:
            return f"Sweep({sizes})"
        codes, counts = np.unique(fits[0].status, return_counts=True)
        tally = ", ".join(f"{count:,} {Status(code)}" for code, count in zip(codes, counts, strict=True))
        return f"Sweep({sizes}: {tally})"


def _fits(results: object) -> list[Result]:
    return [x for x in jax.tree.leaves(results, lambda x: isinstance(x, Result)) if isinstance(x, Result)]


def _field(results: Any, name: str) -> Any:
    if isinstance(results, np.ndarray | jax.Array):
        return results if name == "loss" else None
    own = results.get(name) if isinstance(results, Mapping) else getattr(results, name, None)
    if own is None and len(fits := _fits(results)) == 1:
        return getattr(fits[0], name, None)
    return own


def _reported(part: object) -> object:
    """What a table shows of a `Result`."""
    if not isinstance(part, Result):
        return part
    names = ["theta", "standard_errors", "loss", "steps", "status", "success"]
    names += ["multipliers", "violation"] if part.multipliers else []
    return collections.OrderedDict((name, getattr(part, name)) for name in names)


def _columns(stem: str, tree: Any, axes: int) -> dict[str, np.ndarray]:
    """A named column for each number in a pytree whose leaves have so many leading axes."""
    columns = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = ".".join(filter(None, [stem, jax.tree_util.keystr(path, simple=True, separator=".")]))
        shape = leaf.shape[axes:]
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) or np.prod(shape) > MAX_FRAME_ENTRIES:
            continue
        for index in np.ndindex(shape):
            columns[f"{name or 'result'}{list(index)}" if index else name] = np.asarray(leaf)[(..., *index)]
    return columns
