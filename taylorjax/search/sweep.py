"""Run one traceable function on every combination of some settings."""

import math
from collections.abc import Callable, Iterable, Mapping, Sized
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from taylorjax.inputs.devices import read_devices
from taylorjax.inputs.whole_numbers import Convert, exact_floats, preferring_floats
from taylorjax.optimize.lanes import lanes_at_once
from taylorjax.program.contents import widest
from taylorjax.program.freezing import Frozen, freeze
from taylorjax.program.tracing import is_tracer, is_transformed
from taylorjax.search.chunks import in_chunks
from taylorjax.search.sweep_results import Sweep

MAX_LANES = 2**31 - 1
MAX_RESULT_BYTES = 8 << 30
_USE_A_LOOP = "For anything else, such as tj.boost, use a Python loop or scikit-learn's GridSearchCV."


def sweep(run: Callable, /, *, devices: Any = None, **grids: Any) -> Sweep:
    """Call `run(**settings)` on the product of the grids, under `vmap`, in chunks and on all cores.

    Args:
        run: a function that JAX can trace. It returns arrays, or any pytree of them such as a `Result`.
        devices: JAX devices, or how many, to share the lanes among.
        **grids: for each argument of `run`, its values: numbers, or arrays or pytrees of one shape.
            Whole numbers reach `run` as floats, unless it needs integers.

    Example:
        >>> sweep(lambda a, b: (a - b) ** 2, a=[1, 2, 3], b=[2, 5]).results
        array([[ 1., 16.],
               [ 0.,  9.],
               [ 1.,  4.]])
    """
    if not callable(run):
        raise TypeError(f"The first argument must be the function to run, not {type(run).__name__}.")
    if getattr(run, "__module__", None) == "taylorjax.boosting.boost":
        raise TypeError(f"sweep is for functions that JAX can trace. {_USE_A_LOOP}")
    if not grids:
        raise TypeError("sweep needs a grid, as in tj.sweep(run, nu=[0.01, 0.1]).")
    devices = [None] if devices is None else read_devices(devices, jax.local_devices())
    grids = {name: _sized(name, grid) for name, grid in grids.items()}
    shape = tuple(map(len, grids.values()))
    if (lanes := math.prod(shape)) > MAX_LANES:
        raise ValueError(f"This sweep of shape {shape} has {lanes:,} lanes; the limit is {MAX_LANES:,}.")
    values = [_read_grid(name, grid) for name, grid in grids.items()]
    function, passed = _traced(run, tuple(grids), values)
    size = lanes * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(function.output))
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"The results of these {lanes:,} lanes would take {size / 2**30:,.0f} GiB; the limit is "
            f"{MAX_RESULT_BYTES >> 30} GiB. Return less from run: a trace is often most of it."
        )

    def settings(indices: Any, xp: ModuleType = np) -> list:
        places = xp.unravel_index(indices, shape)
        return [jax.tree.map(lambda x, i=i: x[i], grid) for grid, i in zip(passed, places, strict=True)]

    if is_transformed(function, values):
        batch = min(lanes, lanes_at_once(widest(function), jax.default_backend() == "cpu"))
        values, passed = jax.tree.map(jnp.asarray, (values, passed))
        results = jax.lax.map(lambda i: function(settings(i, jnp)), jnp.arange(lanes), batch_size=batch)
    else:
        results = jax.tree.map(lambda leaf: np.empty((lanes, *leaf.shape), leaf.dtype), function.output)
        for part, chunk in in_chunks(function, settings, lanes, devices, "sweep"):
            for target, source in zip(jax.tree.leaves(results), jax.tree.leaves(chunk), strict=True):
                target[part] = source
    return Sweep(jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results), tuple(values), tuple(grids))


def _traced(run: Callable, names: tuple[str, ...], values: list) -> tuple[Frozen, list]:
    """The function of one lane, and the grids in the form that it takes."""

    def lane(settings: list) -> Any:
        result = run(**dict(zip(names, settings, strict=True)))
        if not jax.tree.leaves(result):
            raise TypeError(f"run must return its results, but it returned {result!r}.")
        if type(result).__name__ == "Forest":
            raise TypeError(f"run returned a forest. {_USE_A_LOOP}")
        return result

    def attempt(convert: Convert) -> tuple[Frozen, list]:
        def as_passed(path: tuple, grid: Any) -> Any:
            floats = exact_floats(grid) if jnp.issubdtype(grid.dtype, jnp.integer) else None
            return grid if floats is None else convert(path, floats, lambda: grid)

        passed = jax.tree.map_with_path(as_passed, values)
        example = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], jax.typeof(leaf).dtype), passed
        )
        return freeze(lane, example, source=run), passed

    try:
        return preferring_floats(attempt)
    except TypeError as error:
        error.add_note(f"sweep passes {', '.join(names)} as traced values. {_USE_A_LOOP}")
        raise


def _sized(name: str, grid: object) -> Sized:
    """A range is not listed, since it may be past the limit."""
    if isinstance(grid, str | Mapping) or not isinstance(grid, Iterable) or getattr(grid, "ndim", 1) == 0:
        raise TypeError(f"{name} must be a list or array of the values to try, not {grid!r}.")
    return grid if isinstance(grid, Sized) else list(grid)


def _read_grid(name: str, grid: Any) -> Any:
    """A grid as one pytree whose leaves have a leading axis of its values."""
    grid = np.arange(grid.start, grid.stop, grid.step) if isinstance(grid, range) else grid
    items = grid if hasattr(grid, "shape") else list(grid)
    if len(items) == 0:
        raise ValueError(f"{name} has no values to try.")
    if not isinstance(items, list) or np.isscalar(items[0]):
        return _as_array(name, items)

    def is_vector(item: object) -> bool:
        return isinstance(item, list) and all(np.isscalar(x) or is_vector(x) for x in item)

    if not jax.tree.leaves(items):
        raise TypeError(f"The values of {name} must be numbers or arrays, not {items[0]!r}. {_USE_A_LOOP}")
    try:
        return jax.tree.map(lambda *leaves: _as_array(name, list(leaves)), *items, is_leaf=is_vector)
    except ValueError as error:
        raise ValueError(f"The values of {name} must share one structure and shape: {error}") from error


def _as_array(name: str, values: Any) -> Any:
    first = values[0] if isinstance(values, list) else values
    is_key = isinstance(first, jax.Array) and jnp.issubdtype(first.dtype, jax.dtypes.prng_key)
    if is_key or is_tracer(first):
        return jnp.stack(values) if isinstance(values, list) else values
    try:
        array = np.array(values)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except ValueError as error:
        raise ValueError(f"The values of {name} must have one shape.") from error
    if array.dtype.kind not in "biufc":
        raise TypeError(f"The values of {name} must be numbers, not {array.flat[0]!r}. {_USE_A_LOOP}")
    if array.dtype.kind in "iu" and (array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) != array).any():
        raise ValueError(f"The values of {name} do not fit in the 32 bits that JAX_ENABLE_X64=0 allows.")
    return array
