"""Checks of single options."""

import functools
import numbers
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from taylorjax.program.tracing import is_tracer

_IN_RANGE = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}
MAX_COUNT = 2**31 - 2  # counters are int32, and go one past their limit


def check_number(name: str, value: Any, **limits: float) -> float:
    """The option as a finite float within the limits: `above`, `at_least`, `below` and `at_most`."""
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be one number. To try several, use a loop, jax.vmap or tj.sweep.")
    if not isinstance(np.asarray(value)[()], numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not _in_range(value, limits):
        wanted = " and ".join(f"{word.replace('_', ' ')} {limit:,}" for word, limit in limits.items())
        raise ValueError(f"{name} must be {wanted}, and finite, not {value}.")
    return float(value)


def check_count(name: str, value: Any, at_least: int, at_most: int = MAX_COUNT) -> int:
    """The option as a Python integer."""
    if not check_number(name, value, at_least=at_least, at_most=at_most).is_integer():
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    return int(value)


def check_traceable(name: str, value: Any, dtype: DTypeLike, **limits: float) -> tuple[Any, Any]:
    """An option that may be traced, and whether it is in range. A known value out of range raises at once."""
    if is_tracer(value) and value.ndim == 0:
        return jnp.asarray(value, dtype), _in_range(value, limits)
    return np.asarray(check_number(name, value, **limits), dtype), np.True_


def _in_range(value: Any, limits: dict[str, float]) -> Any:
    tests = (_IN_RANGE[word](value, limit) for word, limit in limits.items())
    return functools.reduce(operator.and_, tests, abs(value) < np.inf)


def check_flag(name: str, value: object) -> bool:
    if not (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)
