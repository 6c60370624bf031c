"""From what the user holds (pytrees, lists, frames) to one flat vector and back."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.optimize.checks import is_traced
from taylorjax.tracing import Frozen, freeze


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf of theta lies in the flat vector."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*self.dtypes)

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size,), self.dtype)

    @property
    def is_scalar(self) -> bool:
        return self.shapes == ((),) and jax.tree_util.treedef_is_leaf(self.structure)

    def flatten(self, tree: Any) -> Any:
        xp = jnp if is_traced(tree) else np
        return xp.concatenate([xp.asarray(leaf, self.dtype).ravel() for leaf in jax.tree.leaves(tree)])

    def unflatten(self, flat: Array) -> Any:
        """Theta from the last axis of `flat`; other axes are kept in front."""
        leaves, start = [], 0
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            stop = start + math.prod(shape)
            leaves.append(flat[..., start:stop].reshape(flat.shape[:-1] + shape).astype(dtype))
            start = stop
        return self.structure.unflatten(leaves)

    def names(self) -> list[str]:
        """A name for each entry of the flat vector, such as `beta[2]`."""
        paths = jax.tree.leaves_with_path(self.structure.unflatten(range(len(self.shapes))))
        names = []
        for (path, _), shape in zip(paths, self.shapes, strict=True):
            stem = jax.tree_util.keystr(path, simple=True, separator=".")
            if not stem or stem[0].isdigit():
                stem = "theta" + jax.tree_util.keystr(path)
            names += [stem + (str(list(index)) if index else "") for index in np.ndindex(shape)]
        return names


def _is_number_list(value: Any) -> bool:
    def holds_numbers(item: Any) -> bool:
        scalar = isinstance(item, numbers.Number | np.bool_) or (isinstance(item, Array) and item.ndim == 0)
        return scalar or _is_number_list(item)

    return isinstance(value, list) and bool(value) and all(map(holds_numbers, value))


def _as_array(value: Any) -> Any:
    """A JAX or NumPy array. Missing values in object arrays, masked arrays and frames become NaN."""
    if isinstance(value, Array):
        return value
    if is_traced(value):
        return jnp.asarray(value)
    if np.ma.isMaskedArray(value):
        return np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype == object and hasattr(value, "isna"):
        array = np.where(value.isna(), np.nan, array)
    if array.dtype == object and all(isinstance(item, numbers.Number | None) for item in array.flat):
        return array.astype(float)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_theta(theta0: Any) -> tuple[Layout, Any]:
    """The layout of theta and its flat start. Lists of numbers become arrays, and integers floats."""
    leaves, structure = jax.tree.flatten(theta0, is_leaf=_is_number_list)
    arrays, dtypes = list(map(_as_array, leaves)), []
    for leaf, array in zip(leaves, arrays, strict=True):
        if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
            raise TypeError(f"theta0 is {array.dtype}, too coarse to optimise in. Use float32 or float64.")
        if array.dtype.kind not in "biuf":
            raise TypeError(f"theta0 must hold real numbers, but it holds {leaf!r}.")
        dtypes.append(jax.dtypes.canonicalize_dtype(np.float32 if array.dtype == np.float32 else np.float64))
    layout = Layout(structure, tuple(array.shape for array in arrays), tuple(dtypes))
    if layout.size == 0:
        raise ValueError("theta0 is empty: there is nothing to minimise over.")
    flat = layout.flatten(arrays)
    if not is_traced(flat) and not np.isfinite(flat).all():
        first = np.flatnonzero(~np.isfinite(flat))[0]
        raise ValueError(f"theta0 must be finite, but {layout.names()[first]} is {flat[first]}.")
    return layout, flat


def read_box(layout: Layout, theta0: Any, lower: Any, upper: Any, fixed: Any) -> tuple[Any, Any, Any]:
    """Flat bounds, which coincide for a fixed parameter, and whether they make sense."""
    if lower is None and upper is None and fixed is None:
        return None, None, True
    low, high = _spread("lower", lower, layout, -np.inf), _spread("upper", upper, layout, np.inf)
    held = _spread("fixed", fixed, layout, False)
    faults = {
        "lower must not exceed upper, and neither may be NaN, but not so for {}.": ~(low <= high),
        "The bounds leave no finite value for {}.": (low == np.inf) | (high == -np.inf),
        "{} is fixed at a value outside its bounds.": (held == 1) & ((theta0 < low) | (theta0 > high)),
    }
    valid = True
    for message, fault in faults.items():
        if not is_traced(fault) and fault.any():
            raise ValueError(message.format(layout.names()[np.argmax(fault)]))
        valid &= ~fault.any()
    xp = jnp if is_traced(theta0, low, high, held) else np
    return xp.where(held == 1, theta0, low), xp.where(held == 1, theta0, high), valid


def _holds_booleans(option: Any) -> bool:
    return all(_as_array(leaf).dtype == bool for leaf in jax.tree.leaves(option))


def in_order_of(theta0: Any, option: Any) -> Any:
    """A labelled series of bounds or flags, in the order of a labelled theta0."""
    if not all(hasattr(series, "reindex") and series.ndim == 1 for series in (theta0, option)):
        return option
    if set(option.index) != set(theta0.index):
        raise ValueError(f"Bounds and fixed must have theta0's labels, but one has {list(option.index)}.")
    return option.reindex(theta0.index)


def _spread(name: str, option: Any, layout: Layout, default: float) -> Any:
    """An option that is shaped like theta, or like a part of it, as a flat vector."""

    def spread(option: Any, part: Any) -> list[Any]:
        if isinstance(part, jax.ShapeDtypeStruct):
            if isinstance(option, list | tuple):
                option = jax.tree.map(
                    lambda x: default if x is None else x, option, is_leaf=lambda x: x is None
                )
            array = _as_array(default if option is None else option)
            if (
                name == "fixed"
                and option is not None
                and array.dtype.kind in "iuf"
                and not _holds_booleans(option)
            ):
                raise TypeError("it must hold booleans, not values or positions; set the values in theta0")
            if array.dtype.kind not in "biuf":
                raise TypeError(f"it holds {option!r} where theta0 has an array")
            return [(jnp if is_traced(array) else np).broadcast_to(array, part.shape)]
        structure: Any
        parts, structure = jax.tree.flatten(part, is_leaf=lambda child: child is not part)
        if isinstance(option, Mapping) and isinstance(part, dict):
            if unknown := set(option) - set(part):
                raise ValueError(f"theta0 has no {', '.join(map(repr, unknown))}")
            options = [option.get(key) for key in structure.node_data()[1]]
        elif isinstance(option, list | tuple) and isinstance(part, list | tuple):
            options = [item for item, child in zip(option, part, strict=True)]
        elif option is None or np.isscalar(option) or getattr(option, "ndim", None) == 0:
            options = [option] * len(parts)
        else:
            options = structure.flatten_up_to(option)
        pairs = zip(options, parts, strict=True)
        return [leaf for item, child in pairs if child is not None for leaf in spread(item, child)]

    template = layout.structure.unflatten([jax.ShapeDtypeStruct(s, layout.dtype) for s in layout.shapes])
    try:
        return layout.flatten(spread(option, template))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be shaped like theta0 or broadcast to it: {error}") from error


@dataclasses.dataclass(frozen=True)
class _Columns:
    """A data frame whose columns, by key or by attribute, are JAX arrays."""

    _frame: Any

    def __getitem__(self, key: Any) -> Any:
        return _read_data(self._frame[key])

    def __getattr__(self, name: str) -> Any:
        return _read_data(getattr(self._frame, name))

    def __len__(self) -> int:
        return len(self._frame)


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "__array__")


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that JAX can use in place on a CPU. This is several times faster than letting JAX copy."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, offset=-memory.ctypes.data % 64)
    copy[...] = array
    return copy


def _sharded_automatically(array: Array) -> Array:
    """The same shards on a mesh of automatic axes: outside `jax.set_mesh`, explicit ones defeat `jax.grad`."""
    if is_traced(array) or not jax.sharding.get_abstract_mesh().empty:
        return array
    sharding = array.sharding
    if not (isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes):
        return array
    mesh = jax.sharding.Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    with jax.ensure_compile_time_eval():
        return jax.device_put(array, jax.NamedSharding(mesh, sharding.spec))


def _read_data(value: Any) -> Any:
    """Array-like data as a JAX array, anything else as it is."""
    if isinstance(value, Array):
        return _sharded_automatically(value)
    if not (_is_number_list(value) or hasattr(value, "__array__")):
        return value
    array = _as_array(value)
    if isinstance(array, Array):
        return array
    if array.dtype.kind in "iu":  # narrow and unsigned integers wrap around in y * y or -y
        fits = jax.config.jax_enable_x64 or np.all(array.astype(np.int32) == array)  # type: ignore[attr-defined]
        array = array.astype(int if fits else float, copy=False)
    if array.dtype.kind not in "bifc":
        return value
    with jax.ensure_compile_time_eval():
        return jax.device_put(_aligned(array) if array.nbytes > 2**22 else array)


def freeze_with_args(
    fn: Callable[..., Any], layout: Layout, args: Any, tidy: Callable[[Any], Array]
) -> Frozen:
    """theta ↦ tidy(fn(theta, *args)) on flat theta. A frame in `args` is a matrix, or else named columns."""
    args = args if isinstance(args, tuple) else (args,)
    leaves, structure = jax.tree.flatten(args, is_leaf=_is_number_list)
    data = list(map(_read_data, leaves))
    sizes = [item.size for item in data if isinstance(item, Array) and item.ndim]
    if sizes and not any(sizes):
        raise ValueError("The data in args is empty.")

    def attempt(data: list[Any]) -> Frozen:
        def flat(theta: Array) -> Array:
            return tidy(fn(layout.unflatten(theta), *jax.tree.unflatten(structure, data)))

        flat.__name__ = getattr(fn, "__name__", "the function").replace("<lambda>", "the function")
        return freeze(flat, layout.example)

    try:
        frozen = attempt(data)
    except (TypeError, AttributeError, IndexError):
        if not any(map(_is_frame, leaves)):
            raise
        pairs = zip(leaves, data, strict=True)
        return attempt([_Columns(leaf) if _is_frame(leaf) else item for leaf, item in pairs])
    for leaf in leaves:
        if _is_frame(leaf) and leaf.shape[1] == 1 < len(leaf) and _broadcasts_to_square(frozen, len(leaf)):
            raise ValueError(
                f"A frame of one column in args met a vector and broadcast to {len(leaf)} × {len(leaf)}. Pass the "
                "column as a series, or as an array if that is meant."
            )
    return frozen


def _broadcasts_to_square(frozen: Frozen, rows: int) -> bool:
    shapes = ({getattr(atom.aval, "shape", ()) for atom in eqn.invars} for eqn in frozen.program.jaxpr.eqns)
    return any({(rows, 1), (1, rows)} <= operands for operands in shapes)
