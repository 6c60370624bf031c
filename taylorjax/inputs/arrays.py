"""Arrays from whatever holds the user's numbers."""

import contextlib
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.inputs.copies import private_copy
from taylorjax.program.tracing import is_traced


def is_number_list(value: object) -> bool:
    def holds_numbers(item: object) -> bool:
        scalar = isinstance(item, numbers.Number | np.bool_) or (isinstance(item, Array) and item.ndim == 0)
        return scalar or is_number_list(item)

    return isinstance(value, list) and bool(value) and all(map(holds_numbers, value))


def as_array(value: Any) -> Any:
    """A JAX or NumPy array. Missing values in object arrays, masked arrays and frames become NaN."""
    if isinstance(value, Array):
        return value
    if is_traced(value):
        return jnp.asarray(value)
    if np.ma.isMaskedArray(value):
        return np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype == object:
        with contextlib.suppress(TypeError, ValueError):  # it need not be numbers
            return as_floats(value, "it")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def as_floats(value: Any, name: str) -> np.ndarray:
    """Cells of any type as floats, read as a table's are. The error names the column and the cell that is no number."""
    # A script that passes plain arrays need not import these.
    from taylorjax.inputs.tables import columns, table, text

    named = table.named_columns(value)
    sources = (
        {f"{name}[{key!r}]": x for key, x in named.items()} if named else {name: np.asanyarray(value).ravel()}
    )
    read = {title: text.as_meant(columns.read_column(x, title), title) for title, x in sources.items()}
    for title, column in read.items():
        if column.kind not in ("number", "empty"):
            held = f"labels such as {column.labels[0]!r}" if column.labels else f"{column.kind}s"
            raise TypeError(f"{title} holds {held}, not numbers")
    return np.stack([column.values for column in read.values()], axis=-1, dtype=float).reshape(
        np.shape(value)
    )


def as_data(value: object) -> Any:
    """Numbers in any container as an array, and anything else as None."""
    if isinstance(value, Array):
        return _sharded_automatically(value)
    if not (is_number_list(value) or hasattr(value, "__array__")):
        return None
    array = as_array(value)
    return array if isinstance(array, Array) or array.dtype.kind in "biufc" else None


def on_default_device(array: Array | np.ndarray) -> Array:
    """A JAX array with known values, also inside a trace."""
    if isinstance(array, Array):
        return array
    if array.dtype.kind in "iu":  # narrow and unsigned integers wrap around in y * y or -y
        fits = np.all(array.astype(jax.dtypes.canonicalize_dtype(int)) == array)
        array = array.astype(int if fits else float, copy=False)
    return private_copy(array)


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


def is_series(value: object) -> bool:
    return hasattr(value, "reindex") and getattr(value, "ndim", None) == 1
