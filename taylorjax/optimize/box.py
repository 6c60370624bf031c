"""The finite box in which a search looks."""

from typing import Any

import jax
import numpy as np

from taylorjax.optimize.checks import is_traced
from taylorjax.optimize.inputs import Layout, read_box, read_theta


def read_finite_box(lower: Any, upper: Any) -> tuple[Layout, np.ndarray, np.ndarray]:
    """Theta's layout and flat bounds. Theta is shaped like the larger bound; the other broadcasts to it."""
    if is_traced(lower, upper):
        raise TypeError("A search's bounds cannot be traced. Under jit or vmap, use tj.sweep or tj.minimize.")
    for name, bound in (("lower", lower), ("upper", upper)):
        leaves = list(map(np.asarray, jax.tree.leaves(bound)))
        if not leaves or not all(leaf.dtype.kind in "iuf" and np.isfinite(leaf).all() for leaf in leaves):
            raise ValueError(f"A search needs finite numbers as bounds, but {name} is {bound!r}.")
    layout, point = max(
        map(read_theta, (lower, upper)), key=lambda read: (read[0].size, not read[0].is_scalar)
    )
    return layout, *read_box(layout, point, lower, upper, None)[:2]


def at_point(layout: Layout, flat: np.ndarray) -> Any:
    """Theta with NumPy numbers for its scalars, which every library takes as floats."""
    return jax.tree.map(lambda leaf: leaf[()], layout.unflatten(flat))  # type: ignore[arg-type]
