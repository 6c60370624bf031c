"""Bounds and fixed parameters, as two flat vectors."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from taylorjax.inputs.arrays import as_array, is_series
from taylorjax.inputs.theta import Layout, read_theta
from taylorjax.program.tracing import is_traced


def read_box(layout: Layout, theta0: Any, lower: Any, upper: Any, fixed: Any) -> tuple[Any, Any, Any]:
    """Flat bounds, which coincide for a fixed parameter, and whether they make sense."""
    if lower is None and upper is None and fixed is None:
        return None, None, True
    low, high = spread("lower", lower, layout, -np.inf), spread("upper", upper, layout, np.inf)
    held = spread("fixed", fixed, layout, False)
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


def read_finite_box(lower: Any, upper: Any) -> tuple[Layout, np.ndarray, np.ndarray]:
    """Theta's layout and flat bounds. Theta is shaped like the larger bound; the other broadcasts to it."""
    if is_traced(lower, upper):
        raise TypeError("A search's bounds cannot be traced. Under jit or vmap, use tj.sweep or tj.minimize.")
    for name, bound in (("lower", lower), ("upper", upper)):
        leaves = list(map(np.asarray, jax.tree.leaves(bound)))
        if not leaves or not all(leaf.dtype.kind in "iuf" and np.isfinite(leaf).all() for leaf in leaves):
            raise ValueError(f"A search needs finite numbers as bounds, but {name} is {bound!r}.")
    layout, point = max(map(read_theta, (lower, upper)), key=lambda x: (x[0].size, not x[0].is_scalar))
    return layout, *read_box(layout, point, lower, upper, None)[:2]


def in_order_of(theta0: Any, option: Any) -> Any:
    """Bounds or flags with their labels matched to those of each series in theta0. A dict may leave labels out."""
    if isinstance(theta0, Mapping) and isinstance(option, Mapping):
        return {key: in_order_of(theta0.get(key), part) for key, part in option.items()}
    if isinstance(theta0, Mapping) and is_series(option):
        return dict(option.items())
    if not is_series(theta0) or not (is_series(option) or isinstance(option, Mapping)):
        return option
    if not set(option.keys()) <= set(theta0.index) or (is_series(option) and len(option) < len(theta0)):
        raise ValueError(f"Bounds and fixed must have theta0's labels, but one has {list(option.keys())}.")
    return [option.get(label) for label in theta0.index]


def _holds_booleans(option: object) -> bool:
    return all(as_array(leaf).dtype == bool for leaf in jax.tree.leaves(option))


def spread(name: str, option: Any, layout: Layout, default: float, whole: str = "theta0") -> Any:
    """An option that is shaped like the `whole`, or like a part of it, as a flat vector."""

    def over(option: Any, part: Any) -> list[Any]:
        if isinstance(part, jax.ShapeDtypeStruct):
            filled = jax.tree.map(lambda x: default if x is None else x, option, is_leaf=lambda x: x is None)
            array = as_array(filled)
            if name == "fixed" and array.dtype.kind in "iuf" and not _holds_booleans(option):
                raise TypeError("it must hold booleans, not values or positions; set the values in theta0")
            if array.dtype.kind not in "biuf":
                raise TypeError(f"it holds {option!r} where {whole} has an array")
            return [(jnp if is_traced(array) else np).broadcast_to(array, part.shape)]
        structure: Any
        parts, structure = jax.tree.flatten(part, is_leaf=lambda child: child is not part)
        if isinstance(option, Mapping) and isinstance(part, dict):
            if unknown := set(option) - set(part):
                raise ValueError(f"{whole} has no {', '.join(map(repr, unknown))}")
            options = [option.get(key) for key in structure.node_data()[1]]
        elif isinstance(option, list | tuple) and isinstance(part, list | tuple):
            options = [item for item, child in zip(option, part, strict=True)]
        elif option is None or np.isscalar(option) or getattr(option, "ndim", None) == 0:
            options = [option] * len(parts)
        else:
            options = structure.flatten_up_to(option)
        pairs = zip(options, parts, strict=True)
        return [leaf for item, child in pairs if child is not None for leaf in over(item, child)]

    template = layout.structure.unflatten([jax.ShapeDtypeStruct(s, layout.dtype) for s in layout.shapes])
    try:
        return layout.flatten(over(option, template))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be shaped like {whole} or broadcast to it: {error}") from error
