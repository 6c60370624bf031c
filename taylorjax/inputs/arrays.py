"""Arrays from whatever holds the user's numbers."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from taylorjax.program.tracing import is_traced

ALIGNMENT = 64  # bytes; JAX's CPU device adopts memory that starts at a multiple of this without a copy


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
    if array.dtype == object and hasattr(value, "isna"):
        array = np.where(value.isna(), np.nan, array)
    if array.dtype == object and all(isinstance(item, numbers.Number | None) for item in array.flat):
        return array.astype(float)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    room = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, offset=-room.ctypes.data % ALIGNMENT)


def padded(arrays: Sequence[np.ndarray], rows: int, fill: ArrayLike = 0) -> np.ndarray:
    """The arrays one after another in aligned memory, then `fill` up to so many rows."""
    out, end = aligned_zeros((rows, *arrays[0].shape[1:]), arrays[0].dtype), sum(map(len, arrays))
    np.concatenate(arrays, out=out[:end])
    out[end:] = fill
    return out
