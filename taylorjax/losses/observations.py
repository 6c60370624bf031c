"""What the built-in losses expect of y."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

MAX_GRADE = 31  # each grade doubles the gain, so greater numbers are counts or amounts


def _require(holds: np.ndarray, values: np.ndarray, wanted: str) -> None:
    if not np.all(holds):
        place = tuple(np.argwhere(~holds)[0])
        raise ValueError(f"this loss needs {wanted}, but row {place[0]} has {values[place]:g}")


def target(y: Any) -> Any:
    """The observed value: y itself, or its one column besides `exposure`."""
    if not isinstance(y, Mapping):
        return y
    names = [name for name in y if name != "exposure"]
    if len(names) != 1:
        raise ValueError(
            f"this loss needs y to be one column, and any other to be named exactly 'exposure'; got {list(y)}"
        )
    return y[names[0]]


def log_mean(y: Any, F: ArrayLike) -> Any:
    return F + jnp.log(y["exposure"]) if isinstance(y, Mapping) and "exposure" in y else F


def _single(y: Any) -> Any:
    if isinstance(y, Mapping) and len(y) > 1:
        raise ValueError(
            f"this loss needs y to be one column, but it has {list(y)}; pass several targets as a 2-D array"
        )
    return next(iter(y.values())) if isinstance(y, Mapping) else y


def check_probabilities(y: Any) -> None:
    y = _single(y)
    _require((y >= 0) & (y <= 1), y, "y between 0 and 1")


def check_amounts(y: Any) -> None:
    _require(target(y) >= 0, target(y), "y that is not negative")
    if isinstance(y, Mapping) and "exposure" in y:
        _require(y["exposure"] > 0, y["exposure"], "a positive exposure")


def check_positive(y: Any) -> None:
    _require(target(y) > 0, target(y), "positive y")
    check_amounts(y)


def check_classes(y: Any) -> None:
    y = _single(y)
    _require((y >= 0) & ((y == np.round(y)) | (y.ndim > 1)), y, "classes numbered from 0")


def count_classes(y: Any) -> int:
    y = _single(y)
    return y.shape[1] if y.ndim > 1 else max(int(y.max(initial=0)) + 1, 2)


def check_numbering(codes: np.ndarray) -> None:
    """These distinct classes are labels, and not places among the outputs, if most places would stay empty."""
    if len(codes) and codes.max() + 1 > 2 * max(len(codes), 1):
        listed = ", ".join(f"{code:g}" for code in codes[:5]) + ", ..." * (len(codes) > 5)
        raise ValueError(
            f"y has {len(codes)} classes with the codes {listed}, but a class is its place among the outputs. Number "
            "them from 0, as np.unique(y, return_inverse=True)[1] does, or use BoostingClassifier. If the other "
            f"classes are only absent, pass outputs={codes.max() + 1:g}"
        )


def check_grades(y: Any) -> None:
    y = _single(y)
    _require((y >= 0) & (y <= MAX_GRADE), y, f"grades of relevance from 0 to {MAX_GRADE}")


def check_survival(y: Any) -> None:
    if not (isinstance(y, Mapping) and {"time", "event"} <= y.keys()):
        raise ValueError("this loss needs y to be a dict or frame with the columns 'time' and 'event'")
    _require((y["event"] == 0) | (y["event"] == 1), y["event"], "an event of 0 (censored) or 1")


def check_positive_times(y: Any) -> None:
    check_survival(y)
    _require(y["time"] > 0, y["time"], "positive times")


def width(y: Any) -> int:
    y = _single(y)
    return y.shape[1] if y.ndim > 1 else 1
