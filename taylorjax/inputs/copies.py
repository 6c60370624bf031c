"""Copies of the user's arrays that JAX can adopt, and that the user's later changes cannot reach."""

import math
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from taylorjax.inputs.devices import core_count

ALIGNMENT = 64  # bytes; JAX's CPU device adopts memory that starts at a multiple of this without a copy
_LARGE_BYTES = 2**22  # from this size, a copy of our own into such memory is several times faster than JAX's
_SHARED_BYTES = 2**16  # smaller arrays take no more room than the result that holds them
_GLIMPSES = 64  # entries that tell most different arrays apart, before all are compared
_living: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    room = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, offset=-room.ctypes.data % ALIGNMENT)


def padded(arrays: Sequence[np.ndarray], rows: int, fill: ArrayLike = 0) -> np.ndarray:
    """The arrays one after another in aligned memory, then `fill` up to so many rows."""
    out, end = aligned_zeros((rows, *arrays[0].shape[1:]), arrays[0].dtype), sum(map(len, arrays))
    np.concatenate(arrays, out=out[:end])
    out[end:] = fill
    return out


def private_copy(array: np.ndarray) -> Array:
    """On the default device. Results keep their data, so those that were given the same share one copy."""
    with jax.ensure_compile_time_eval():
        if array.nbytes < _SHARED_BYTES:
            return jax.device_put(array.copy())
        glimpse = array.flat[:: max(1, array.size // _GLIMPSES)].tobytes()
        dtype, device = jax.dtypes.canonicalize_dtype(array.dtype), jax.config.jax_default_device  # type: ignore[attr-defined]
        key = array.shape, dtype, glimpse, device
        if (known := _living.get(key)) is None or not _is_same(np.asarray(known), array):
            known = _living[key] = jax.device_put(_aligned_copy(array, dtype))
        return known


def _parts(array: np.ndarray) -> list[slice]:
    rows = max(1, len(array) * _LARGE_BYTES // array.nbytes)
    return [slice(start, start + rows) for start in range(0, len(array), rows)]


def _is_same(copy: np.ndarray, array: np.ndarray) -> bool:
    pairs = ((copy[part], np.ascontiguousarray(array[part], copy.dtype)) for part in _parts(array))
    return all(np.array_equal(a.reshape(-1).view(np.uint8), b.reshape(-1).view(np.uint8)) for a, b in pairs)


def _aligned_copy(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    if array.nbytes <= _LARGE_BYTES:
        return array.astype(dtype, order="C")
    copy = aligned_zeros(array.shape, dtype)
    # Most of the time goes to the first touch of each page, which threads share out.
    with ThreadPoolExecutor(core_count()) as pool:
        list(pool.map(lambda part: np.copyto(copy[part], array[part]), _parts(array)))
    return copy
