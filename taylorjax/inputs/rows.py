"""Data with a row for each observation, and the loss of one such row."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array

from taylorjax.inputs.arguments import check_labels, freeze_unchecked, real
from taylorjax.inputs.arrays import as_data, as_floats, is_number_list
from taylorjax.inputs.frames import is_frame
from taylorjax.inputs.tables.table import named_columns
from taylorjax.inputs.theta import Layout
from taylorjax.inputs.whole_numbers import Convert, exact_floats
from taylorjax.program.contents import tested_for_nan, used_arguments
from taylorjax.program.freezing import Frozen, remembered
from taylorjax.program.tracing import is_tracer


@jax.tree_util.register_pytree_with_keys_class
class Row(Mapping):
    """One row of a frame or of a dict: `row["x"]`, `row.x`, or `row[["x", "z"]]` for a vector."""

    def __init__(self, cells: dict) -> None:
        self._cells = cells

    def __getitem__(self, key: Hashable | list) -> Array:
        if isinstance(key, list) or hasattr(key, "get_indexer"):
            return jnp.stack([self[each] for each in key])  # type: ignore[union-attr]
        if key not in self._cells:
            raise _NoColumn(key)
        return self._cells[key]

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_") or name not in self._cells:
            raise _NoAttribute(name)
        return self._cells[name]

    def __iter__(self) -> Iterator:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def tree_flatten_with_keys(self) -> tuple[list, tuple]:
        return [(jax.tree_util.DictKey(key), cell) for key, cell in self._cells.items()], tuple(self._cells)

    @classmethod
    def tree_unflatten(cls, keys: tuple, cells: list) -> "Row":
        return cls(dict(zip(keys, cells, strict=True)))


class _NoColumn(KeyError):
    pass


class _NoAttribute(AttributeError):
    pass


class Observations(NamedTuple):
    loss: Frozen  # of a tuple of cells, one from each column, and of flat theta
    columns: dict[str, Array | np.ndarray]  # those that it reads, by the name that messages give them
    may_be_missing: set[str]  # those in which it looks for NaN
    labels: dict[str, list]  # of the entries in a row of each column that was a frame
    args: dict[str, Array]


def read_observations(loss: Callable, layout: Layout, data: object, args: object) -> Observations:
    """Columns of text and dates are left out, until the loss asks for one."""
    wanted: set[Hashable] = set()
    while True:
        left_out: set[Hashable] = set()
        paths, structure = jax.tree.flatten_with_path(
            _as_rows(data, wanted, left_out), is_leaf=is_number_list
        )
        given = {"data" + jax.tree_util.keystr(path): value for path, value in paths}
        columns = {name: _column(name, value, layout) for name, value in given.items()}
        _check_lengths(columns)
        try:
            function, known = freeze_unchecked(
                loss, layout, args, _one_loss, functools.partial(_example, structure, columns, layout)
            )
            break
        except (_NoColumn, _NoAttribute) as error:
            if error.args[0] not in left_out - wanted:
                raise ValueError(
                    f"The loss asks for {error.args[0]!r}, but the data has only {', '.join(given)}."
                ) from error
            wanted.add(error.args[0])

    used, tested = remembered(
        "columns", function, lambda: (used_arguments(function), tested_for_nan(function))
    )
    (*cells, theta), names = jax.tree.leaves(function.arguments), list(columns)
    if not (kept := {names[place]: cell for place, cell in enumerate(cells) if used[place]}):
        raise ValueError(
            "The loss does not use its row. It is called as loss(theta, row), for one row at a time."
        )
    return Observations(
        function.inside(_Padding(tuple(used[:-1])), None, tuple(kept.values()), theta),
        {name: columns[name].astype(cell.dtype, copy=False) for name, cell in kept.items()},
        {name for name, flag in zip(names, tested, strict=False) if flag},
        {name: list(value.columns) for name, value in given.items() if is_frame(value)},  # type: ignore[attr-defined]
        known,
    )


def check_present(read: Observations, counted: np.ndarray | None) -> None:
    """A comparison would take a missing value for a false one, so it is refused even if the loss stays finite."""
    for name, column in read.columns.items():
        if is_tracer(column) or name in read.may_be_missing or column.dtype.kind not in "fc":
            continue
        with jax.ensure_compile_time_eval():
            if not np.isnan(column.min()):
                continue
        places = np.argwhere(np.isnan(np.asarray(column)))
        for row, *entry in (places if counted is None else places[counted[places[:, 0]]])[:1].tolist():
            where = (
                f", column {read.labels[name][entry[0]] if name in read.labels else entry[0]!r}"
                if entry
                else ""
            )
            raise ValueError(
                f"{name} is NaN or missing at row {row}{where}. Drop or fill such rows, or test for them in the "
                "loss with jnp.isnan."
            )


@dataclasses.dataclass(frozen=True)
class _Padding:
    """Calls the loss with zeros for the cells that it does not use."""

    used: tuple[bool, ...]

    def __call__(self, loss: Frozen, _: None, cells: tuple, theta: Array) -> Array:
        (examples, structure), given = jax.tree.flatten(loss.arguments[0]), iter(cells)
        full = [
            next(given) if used else jnp.zeros_like(x) for x, used in zip(examples, self.used, strict=True)
        ]
        return loss(jax.tree.unflatten(structure, full), theta)


def _as_rows(data: object, wanted: set, left_out: set, inside: bool = False) -> object:
    """The data with a `Row` of columns for each dict, and for a frame that is the whole of it."""
    if isinstance(data, tuple) or (isinstance(data, list) and data and hasattr(data[0], "__array__")):
        parts = [_as_rows(part, wanted, left_out, inside=True) for part in data]
        return getattr(data, "_make", tuple)(parts)
    columns = dict(data) if isinstance(data, Mapping) else None if inside else named_columns(data)
    if columns is None:
        return data if is_number_list(data) or not isinstance(data, list) else np.asarray(data)
    kept = {key: column for key, column in columns.items() if key in wanted or not _holds_labels(column)}
    left_out.update(columns.keys() - kept.keys())
    return Row({key: _as_rows(column, wanted, left_out, inside=True) for key, column in kept.items()})


def _holds_labels(column: object) -> bool:
    if isinstance(series := nw.from_native(column, series_only=True, pass_through=True), nw.Series):
        return not (series.dtype.is_numeric() or series.dtype == nw.Boolean)
    if isinstance(column, list):
        return any(isinstance(cell, str) for cell in column)
    return isinstance(column, np.ndarray) and column.dtype.kind not in "biufc"


def _column(name: str, value: object, layout: Layout) -> Array | np.ndarray:
    if is_frame(value):
        check_labels(name, value.columns, layout)  # type: ignore[attr-defined]
    if not isinstance(value, list) and getattr(value, "shape", ()) == ():
        raise ValueError(
            f"{name} must hold a value for each row, but it is {value!r}. Pass constants in args."
        )
    return as_floats(value, name) if (array := as_data(value)) is None else array


def _check_lengths(columns: dict[str, Array | np.ndarray]) -> None:
    lengths = {len(column): name for name, column in columns.items()}
    if len(lengths) > 1:
        told = ", ".join(f"{name} has {length:,}" for length, name in lengths.items())
        raise ValueError(f"The data's parts must have the same number of rows, but {told}.")
    if not any(lengths):
        raise ValueError("The data has no rows of numbers.")


def _example(structure: jax.tree_util.PyTreeDef, columns: dict, layout: Layout, convert: Convert) -> object:
    def cell(name: str, column: Array | np.ndarray) -> jax.ShapeDtypeStruct:
        def of(dtype: object) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(column.shape[1:], jax.dtypes.canonicalize_dtype(dtype))  # type: ignore[arg-type]

        if column.dtype.kind not in "iu":
            return of(column.dtype)
        with jax.ensure_compile_time_eval():
            ends = column if is_tracer(column) else np.array([column.min(initial=0), column.max(initial=0)])
        floats = exact_floats(ends, layout.dtype)
        return of(int) if floats is None else convert(name, of(floats.dtype), lambda: of(int))

    return structure.unflatten([cell(name, column) for name, column in columns.items()])


def _one_loss(value: object) -> Array:
    if (array := real("loss", value)).size != 1:
        raise ValueError(
            f"loss must return one number for its one row, but it returned shape {array.shape}. If it reads a whole "
            "column from outside, put that column in the data. If a row has several terms, add them up."
        )
    return array.reshape(())
