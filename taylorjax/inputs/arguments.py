"""The user's function with its `args`, as a function of flat theta, and checks of what it returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.inputs.arrays import as_array, is_number_list, padded
from taylorjax.inputs.theta import Layout
from taylorjax.program.contents import broadcasts_to_square
from taylorjax.program.freezing import Frozen, freeze
from taylorjax.program.tracing import is_traced


def freeze_with_args(fn: Callable, layout: Layout, args: Any, tidy: Callable) -> Frozen:
    """theta ↦ tidy(fn(theta, *args)) on flat theta. A frame in `args` is a matrix, or else named columns."""
    args = args if isinstance(args, tuple) else (args,)
    leaves, structure = jax.tree.flatten(args, is_leaf=is_number_list)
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
        if _is_frame(leaf) and leaf.shape[1] == 1 < len(leaf) and broadcasts_to_square(frozen, len(leaf)):
            raise ValueError(
                f"A frame of one column in args met a vector and broadcast to {len(leaf)} × {len(leaf)}. Pass the "
                "column as a series, or as an array if that is meant."
            )
    return frozen


def one_number(value: object) -> Array:
    array = _real("loss", value)
    if array.size != 1:
        raise ValueError(
            f"loss must return a scalar, but it returned shape {array.shape}. "
            "Add the terms up with jnp.sum, or pass residuals to tj.least_squares."
        )
    return array.reshape(())


def one_vector(value: object) -> Array:
    parts = [_real("residuals", leaf).ravel() for leaf in jax.tree.leaves(value)]
    if sum(part.size for part in parts) == 0:
        raise ValueError("residuals returned nothing to fit. Is the data empty?")
    return jnp.concatenate(parts)


def _real(name: str, value: object) -> Array:
    if not isinstance(value, Array | np.ndarray | np.generic | float | int):
        raise TypeError(f"{name} must return real numbers, but it returned {type(value).__name__}.")
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 4:
        raise TypeError(f"{name} must return float32 or float64 values, but it returned {array.dtype}.")
    return jnp.asarray(array, array.dtype)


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


def _is_frame(value: object) -> bool:
    return hasattr(value, "columns") and hasattr(value, "__array__")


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
    if not (is_number_list(value) or hasattr(value, "__array__")):
        return value
    array = as_array(value)
    if isinstance(array, Array):
        return array
    if array.dtype.kind in "iu":  # narrow and unsigned integers wrap around in y * y or -y
        fits = jax.config.jax_enable_x64 or np.all(array.astype(np.int32) == array)  # type: ignore[attr-defined]
        array = array.astype(int if fits else float, copy=False)
    if array.dtype.kind not in "bifc":
        return value
    with jax.ensure_compile_time_eval():
        return jax.device_put(padded([array], len(array)) if array.nbytes > 2**22 else array)
