"""Checks of single options."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def check_number(
    name: str,
    value: Any,
    dtype: Any,
    above: float = -np.inf,
    at_least: float = -np.inf,
    at_most: float = np.inf,
) -> tuple[Any, Any]:
    """The option as an array, and whether it is in range. A known value out of range raises at once."""
    traced = isinstance(value, jax.core.Tracer)
    if not traced and np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be one number. To try several, use jax.vmap or tj.sweep.")
    number = jnp.asarray(value, dtype) if traced else np.asarray(value, dtype)
    valid = (number > above) & (number >= at_least) & (number <= at_most) & (number < np.inf)
    if not traced and not valid:
        limits = {"above": above, "at least": at_least, "at most": at_most}
        wanted = " and ".join(f"{word} {limit:g}" for word, limit in limits.items() if np.isfinite(limit))
        raise ValueError(f"{name} must be finite and {wanted}, not {value}.")
    return number, valid


def check_count(name: str, value: Any, at_least: int) -> int:
    """The option as a Python integer."""
    number = np.asarray(value)[()]
    if not isinstance(number, numbers.Real) or not float(number).is_integer():
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not at_least <= float(number) < 2**31 - 1:
        raise ValueError(f"{name} must be at least {at_least} and below 2**31 - 1, not {value}.")
    return int(float(number))
