"""Constraints as the user writes them, and as flat functions with flat limits."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from taylorjax.inputs.arguments import check_labels, freeze_any_value
from taylorjax.inputs.arrays import is_series
from taylorjax.inputs.bounds import spread
from taylorjax.inputs.theta import Layout
from taylorjax.program.freezing import Frozen
from taylorjax.program.tracing import is_traced


@dataclasses.dataclass(frozen=True, eq=False)
class Constraint:
    """lower ≤ fn(theta) ≤ upper, entry by entry. Equal limits make an equality.

    `fn` returns a number, an array, or a pytree of them. The limits are shaped like that or broadcast to it.

    Example:
        >>> sums_to_one = Constraint(jnp.sum, lower=1, upper=1)
    """

    fn: Callable
    lower: object = None
    upper: object = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"A Constraint needs a function of theta, not {type(self.fn).__name__}.")


class Read(NamedTuple):
    function: Frozen  # from flat theta to a flat vector
    lower: Array
    upper: Array
    layout: Layout  # of what the user's function returns
    valid: ArrayLike  # false if a traced limit or index is out of range


def read_constraints(constraints: object, layout: Layout, theta: ArrayLike) -> dict[str, Read]:
    """Each constraint by the name that messages give it."""
    listed = (
        [] if constraints is None else constraints if isinstance(constraints, list | tuple) else [constraints]
    )
    found = {}
    for place, each in enumerate(listed):
        if not isinstance(each, Constraint):
            raise TypeError(f"constraints[{place}] must be tj.Constraint(fn, lower, upper), not {each!r}.")
        own = getattr(each.fn, "__name__", "<lambda>")
        name = f"constraints[{place}]" + ("" if own == "<lambda>" else f" ({own})")
        found[name] = _read(name, each, layout, theta)
    return found


def _read(name: str, constraint: Constraint, layout: Layout, theta: ArrayLike) -> Read:
    if constraint.lower is None and constraint.upper is None:
        raise ValueError(f"{name} has no limit. Give it lower, upper, or both alike for an equality.")
    for limit in filter(is_series, jax.tree.leaves((constraint.lower, constraint.upper))):
        check_labels(f"the limit of {name}", limit.index, layout)
    (function, _, valid), own = freeze_any_value(name, constraint.fn, layout, theta)
    if not own.size:
        raise ValueError(f"{name} returns nothing to constrain.")
    lower, upper = (
        spread(f"The {side} limit of {name}", limit, own, default, "its value").astype(layout.dtype)
        for side, limit, default in (
            ("lower", constraint.lower, -np.inf),
            ("upper", constraint.upper, np.inf),
        )
    )
    wrong = ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)
    if not is_traced(wrong) and wrong.any():
        entry = np.argmax(wrong)
        raise ValueError(
            f"The limits of {name} leave it no value{f' at entry {entry}' * (own.size > 1)}: "
            f"lower is {lower[entry]} and upper is {upper[entry]}."
        )
    return Read(function, lower, upper, own, valid & ~wrong.any())
