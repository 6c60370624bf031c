"""A data frame as the user's function sees it: columns by name, the frame's own methods, and a matrix for algebra."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from taylorjax.inputs.arrays import as_floats, on_default_device
from taylorjax.program.tracing import is_traced, is_tracer

# Reads numbers from the frame for JAX, given a name for them; or gives None if they are not numbers.
type Reader = Callable[[str, object], Array | None]


def is_frame(value: object) -> bool:
    return hasattr(value, "columns") and hasattr(value, "__array__")


@jax.tree_util.register_pytree_node_class
class Frame:
    """What can be done by the frame's own library is left to it. With traced values, only the labels remain."""

    __array_priority__ = 2000  # above NumPy's arrays, which then leave arithmetic to this class

    def __init__(self, source: Any, name: str, read: Reader, labels: tuple = ()) -> None:
        self._source, self._name, self._read = source, name, read
        self._labels = labels or tuple(getattr(source, "column_names", None) or source.columns)

    @functools.cached_property
    def values(self) -> Array:
        matrix = self._source if self._is_traced else self._read(self._name, self._source)
        if matrix is None:
            return on_default_device(as_floats(self._source, self._name))  # raises, with the column at fault
        return matrix

    def to_numpy(self, dtype: DTypeLike | None = None) -> Array:
        return self.values if dtype is None else self.values.astype(dtype)

    def __jax_array__(self) -> Array:
        return self.values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator:
        return iter(self._labels) if self._is_traced else (self._wrap(self._name, x) for x in self._source)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple) and key not in self._labels:  # a row and a column can only be places
            return self.values[key]
        if isinstance(key, Array) or (
            self._is_traced and not (isinstance(key, Hashable) and key in self._labels)
        ):
            raise TypeError(
                f"{self._name} is a frame with no column {key}. For its rows, write .values[rows]."
            )
        if self._is_traced:
            return self.values[:, self._labels.index(key)]
        return self._wrap(f"{self._name}[{key!r}]", self._source[key])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("T", "dtype", "ndim", "dot"):
            return getattr(self.values, name)
        if name == "columns" and self._is_traced:
            return list(self._labels)
        if self._is_traced and name in self._labels:
            return self[name]
        if self._is_traced and name not in ("shape", "size"):
            raise AttributeError(
                f"{self._name} is a frame that holds traced values, so .{name} could mean the frame's or the "
                f"matrix's. For the matrix's, write .values.{name}."
            )
        found = getattr(self._source, name)
        return found if name in ("columns", "index") else self._wrap(f"{self._name}.{name}", found)

    def tree_flatten(self) -> tuple[tuple[Array], tuple]:
        return (self.values,), (self._name, self._labels)

    @classmethod
    def tree_unflatten(cls, static: tuple, matrix: tuple) -> "Frame | Array":
        is_matrix = getattr(matrix[0], "shape", ())[1:] == (
            len(static[1]),
        )  # not a row, as inside vmap or scan
        return cls(matrix[0], static[0], lambda *_: None, static[1]) if is_matrix else matrix[0]

    @property
    def _is_traced(self) -> bool:
        return not is_frame(self._source)

    def _wrap(self, name: str, value: Any) -> Any:
        if is_frame(value):
            return Frame(value, name, self._read)
        if hasattr(value, "__array__"):
            if np.ndim(value) == 0 or (array := self._read(name, value)) is None:
                return value
            if not hasattr(value, "to_frame"):
                return array
            column = np.asarray(array).view(Series)
            column._source, column._wrap = value, functools.partial(self._wrap, name)
            return column
        is_helper = (
            type(value).__module__.partition(".")[0] == type(self._source).__module__.partition(".")[0]
        )
        return _Helper(value, name, self._wrap) if callable(value) or is_helper else value

    def _combine(self, operation: Callable, *others: object) -> Any:
        if not (self._is_traced or any(map(is_traced, map(_unwrapped, others)))):
            return self._wrap(self._name, operation(self._source, *map(_unwrapped, others)))
        if any(isinstance(other, Frame) and other._labels != self._labels for other in others):
            raise ValueError(
                f"{self._name} meets a frame with other columns. Select the same ones from both."
            )
        result = operation(self.values, *(x.values if isinstance(x, Frame) else x for x in others))
        return Frame.tree_unflatten((self._name, self._labels), (result,))

    def __matmul__(self, other: Array) -> Array:
        return self.values @ other

    def __rmatmul__(self, other: Array) -> Array:
        return other @ self.values


class Series(np.ndarray):
    """A frame's column: an array to JAX, whose methods are those of its own library. So `.std()` divides by n − 1."""

    _source: Any = None
    _wrap: Any = None

    def __array_finalize__(self, parent: object) -> None:
        self._source, self._wrap = getattr(parent, "_source", None), getattr(parent, "_wrap", None)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._native()[key]
        return jnp.asarray(self)[key] if is_traced(key) else super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self.ndim != 1:
            raise AttributeError(name)
        return jnp.asarray(self).at if name == "at" else self._wrap(getattr(self._native(), name))

    def _native(self) -> Any:
        labelled = hasattr(self._source, "iloc") and len(self) == len(self._source)
        return type(self._source)(np.asarray(self), **{"index": self._source.index} if labelled else {})

    def _reduce(self, name: str, *args: object, **options: object) -> Any:
        if args or options or self.ndim != 1:  # as when NumPy's function of that name calls it
            return getattr(np.asarray(self), name)(*args, **options)
        return getattr(self._native(), name)()


@dataclasses.dataclass(frozen=True)
class _Helper:
    """A frame's method, indexer or grouping, whose results are read as the frame's are."""

    _held: Any
    _name: str
    _wrap: Callable[[str, object], object]

    def __call__(self, *args: object, **options: object) -> object:
        options = {name: _unwrapped(value) for name, value in options.items()}
        return self._wrap(f"{self._name}()", self._held(*map(_unwrapped, args), **options))

    def __getitem__(self, key: object) -> object:
        return self._wrap(f"{self._name}[{key!r}]", self._held[_unwrapped(key)])

    def __getattr__(self, name: str) -> object:
        return self._wrap(f"{self._name}.{name}", getattr(self._held, name))


def _unwrapped(value: object) -> object:
    if isinstance(value, Frame | _Helper):
        return value._source if isinstance(value, Frame) else value._held
    return np.asarray(value) if isinstance(value, Array | Series) and not is_tracer(value) else value


def _entrywise(operation: Callable) -> Callable:
    return lambda self, *others: self._combine(operation, *others)


for _name in ("add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs"):
    setattr(Frame, f"__{_name}__", _entrywise(getattr(operator, _name)))
for _name in ("sum", "mean", "std", "var", "min", "max"):
    setattr(Series, _name, functools.partialmethod(Series._reduce, _name))
for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Frame, f"__r{_name}__", _entrywise(lambda a, b, name=_name: getattr(operator, name)(b, a)))
