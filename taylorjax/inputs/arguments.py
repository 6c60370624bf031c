"""The user's function with its `args`, as a function of flat theta, and checks of what it returns."""

import contextlib
import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from taylorjax.inputs.arrays import as_data, as_floats, is_number_list, is_series, on_default_device
from taylorjax.inputs.frames import Frame, is_frame
from taylorjax.inputs.tables.row_order import check_same_order
from taylorjax.inputs.theta import Layout
from taylorjax.inputs.whole_numbers import Convert, exact_floats, preferring_floats
from taylorjax.program import indexing
from taylorjax.program.contents import broadcasts_to_square
from taylorjax.program.freezing import Frozen, freeze, remembered
from taylorjax.program.freshness import new_state, tracing_in
from taylorjax.program.tracing import is_traced, is_tracer, stopped


class Traced(NamedTuple):
    function: Frozen  # of flat theta
    data: dict[str, Array]  # the numbers in `args` that it was given, by name
    in_range: ArrayLike  # false if an index is past the end, which under a transformation cannot raise


def freeze_with_args(fn: Callable, layout: Layout, args: object, tidy: Callable, theta: ArrayLike) -> Traced:
    """theta ↦ tidy(fn(theta, *args)), checked at one flat theta."""
    function, data = freeze_unchecked(fn, layout, args, tidy)
    return Traced(function, data, check_indices(function, theta))


def freeze_unchecked(
    fn: Callable, layout: Layout, args: object, tidy: Callable, row: Callable[[Convert], object] | None = None
) -> tuple[Frozen, dict[str, Array]]:
    """With `row`, which gives an example of one, it is (row, theta) ↦ tidy(fn(theta, row, *args))."""
    paths, structure = jax.tree.flatten_with_path(
        args if isinstance(args, tuple) else (args,), is_leaf=is_number_list
    )
    names = _names(fn, [path for path, _ in paths], skipped=1 if row is None else 2)
    given = dict(zip(names, [leaf for _, leaf in paths], strict=True))
    check_same_order(given)
    for name, series in given.items():
        if is_series(series):
            check_labels(name, series.index, layout)

    others: dict[str, object] = {}  # arrays of text or dates, which the function may use in plain Python

    def attempt(convert: Convert) -> tuple[Frozen, dict[str, Array]]:
        data: dict[str, Array] = {}

        def read(name: str, value: Any) -> Array | None:
            if (array := as_data(value)) is None:
                others.update({name: value} if hasattr(value, "__array__") else {})
                return None
            if is_frame(value):
                check_labels(name, value.columns, layout)
            if (
                jnp.issubdtype(array.dtype, jnp.integer)
                and (floats := exact_floats(array, layout.dtype)) is not None
            ):
                array = convert(name, floats, functools.partial(lambda x: x, array))
            data[name] = on_default_device(array)
            return data[name]

        def passed(name: str, value: object) -> object:
            if is_frame(value):
                return Frame(value, name, read)
            return value if (array := read(name, value)) is None else array

        leaves = list(itertools.starmap(passed, given.items()))
        sizes = [math.prod(x.shape) for x in leaves if isinstance(x, Array | Frame) and x.shape]
        if sizes and not any(sizes) and row is None:
            raise ValueError("The data in args is empty.")

        def flat(*inputs: Array) -> Array:
            return tidy(
                fn(layout.unflatten(inputs[-1]), *inputs[:-1], *jax.tree.unflatten(structure, leaves))
            )

        examples = () if row is None else (row(convert),)
        function = freeze(flat, *examples, layout.example, source=fn, data=list(given.values()))
        _check_broadcasting(flat, function, data)
        return function, data

    try:
        return preferring_floats(attempt)
    except (TypeError, ValueError) as error:
        for name, value in others.items():
            try:
                as_floats(value, name)
            except ValueError as stray:
                raise stray from error
            except TypeError as note:
                error.add_note(str(note))
        raise


def check_indices(function: Frozen, theta: ArrayLike) -> Array | bool:
    """Raise if an index is past the end. Where that is not known yet, whether all are in range."""
    if not indexing.may_overrun(function):
        return True
    with jax.ensure_compile_time_eval() if not is_traced(function, theta) else contextlib.nullcontext():
        overruns = _overruns(*jax.tree.map(stopped, (function, theta)))
    if not is_tracer(overruns) and overruns:
        raise IndexError(indexing.ADVICE)
    return ~overruns if is_tracer(overruns) else True


def _overruns(function: Frozen, theta: Array) -> Array:
    return remembered("check of indices", function, lambda: jax.jit(lambda f, x: indexing.overruns(f, x)))(
        function, theta
    )


def _names(fn: Callable, paths: list[tuple], skipped: int) -> list[str]:
    """What the function calls each leaf of `args`."""
    code = getattr(fn, "__code__", None)
    own = code.co_varnames[skipped + inspect.ismethod(fn) : code.co_argcount] if code else ()
    stems = [own[path[0].idx] if path[0].idx < len(own) else f"args[{path[0].idx}]" for path in paths]
    return [stem + jax.tree_util.keystr(path[1:]) for stem, path in zip(stems, paths, strict=True)]


def check_labels(name: str, own: Sequence, layout: Layout) -> None:
    """pandas would match a frame's columns, or a series, to theta's labels. An array matches them by position."""
    for labels in layout.labels:
        if labels and len(labels) == len(own) and set(labels) == set(own) and list(labels) != list(own):
            raise ValueError(f"{name} has theta0's labels in another order. Pass {name}[theta0.index].")


def _check_broadcasting(flat: Callable, function: Frozen, data: dict[str, Array]) -> None:
    columns = {name: array for name, array in data.items() if array.shape[1:] == (1,) and len(array) > 1}
    places = tuple(
        i for i, x in enumerate(function.constants) if any(x is column for column in columns.values())
    )
    if not places or not remembered(
        ("square", places), function, lambda: broadcasts_to_square(function, places)
    ):
        return
    # A row that is written as v[None, :] is meant. JAX can tell of the others, whose rank it has to raise.
    with (
        warnings.catch_warnings(record=True) as told,
        jax.numpy_rank_promotion("warn"),
        tracing_in(new_state()),
    ):
        warnings.simplefilter("always")
        jax.eval_shape(lambda *inputs: flat(*inputs), *function.arguments)
    for name, (rows, _) in ((name, column.shape) for name, column in columns.items()):
        if any(f"({rows}, 1)" in str(each.message) and f"({rows},)" in str(each.message) for each in told):
            raise ValueError(
                f"{name} has the shape ({rows}, 1), so it met a vector and broadcast to {rows} × {rows}. Pass it as "
                "a vector or a series. If a matrix is meant, write the vector as v[None, :]."
            )


def one_number(value: object) -> Array:
    array = real("loss", value)
    if array.size != 1:
        raise ValueError(
            f"loss must return a scalar, but it returned shape {array.shape}. "
            "Add the terms up with jnp.sum, or pass residuals to tj.least_squares."
        )
    return array.reshape(())


def one_vector(value: object) -> Array:
    """Residuals in any pytree. A complex one counts as its real and its imaginary part."""
    split = [(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in jax.tree.leaves(value)]
    parts = [real("residuals", leaf).ravel() for leaf in jax.tree.leaves(split)]
    if sum(part.size for part in parts) == 0:
        raise ValueError("residuals returned nothing to fit. Is the data empty?")
    return jnp.concatenate(parts)


def freeze_any_value(name: str, fn: Callable, layout: Layout, theta: ArrayLike) -> tuple[Traced, Layout]:
    """A function of theta that returns any pytree, as one that returns a flat vector; and that pytree's layout."""
    shapes: list[Layout] = []

    def flat(value: object) -> Array:
        leaves, structure = jax.tree.flatten(value, is_leaf=_is_row_of_numbers)
        arrays = [real(name, jnp.asarray(x) if isinstance(x, list | tuple) else x) for x in leaves]
        shapes.append(Layout(structure, tuple(x.shape for x in arrays), tuple(x.dtype for x in arrays)))
        return jnp.concatenate(
            [jnp.zeros(0, layout.dtype), *(x.ravel().astype(layout.dtype) for x in arrays)]
        )

    try:
        return freeze_with_args(fn, layout, (), flat, theta), shapes[-1]
    except Exception as error:
        error.add_note(f"This is from {name}, which is called with theta alone.")
        raise


def _is_row_of_numbers(value: object) -> bool:
    return is_number_list(list(value) if type(value) is tuple else value)


def real(name: str, value: object) -> Array:
    if not isinstance(value, Array | np.ndarray | np.generic | float | int):
        raise TypeError(f"{name} must return real numbers, but it returned {type(value).__name__}.")
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 4:
        raise TypeError(f"{name} must return float32 or float64 values, but it returned {array.dtype}.")
    return jnp.asarray(array, array.dtype)
