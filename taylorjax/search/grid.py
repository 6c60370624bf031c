"""The note's first option: evaluate the loss on a grid, and keep the least."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from taylorjax.inputs.arguments import freeze_with_args, one_number
from taylorjax.inputs.bounds import read_finite_box
from taylorjax.inputs.options import check_count
from taylorjax.inputs.theta import Layout
from taylorjax.program.freezing import Frozen, freeze
from taylorjax.program.tracing import is_transformed
from taylorjax.search.chunks import in_chunks

MAX_POINTS = 2**31 - 1
# A larger grid's losses are not kept, but computed again if they are asked for.
KEPT_LOSSES = 2**22
MAX_LISTED_ENTRIES = 2**28


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GridSearch:
    """The best point of a grid, and the grid itself: `axes` has the values of each scalar parameter."""

    theta: Any
    loss: float
    axes: tuple[np.ndarray, ...]
    _layout: Layout
    _source: np.ndarray | Frozen  # the losses, or the function from a point's number to its loss

    @property
    def evaluations(self) -> int:
        return math.prod(map(len, self.axes))

    @functools.cached_property
    def thetas(self) -> Any:
        """Every point tried, along a leading axis. The last parameter changes fastest."""
        _check_listable(self.evaluations * len(self.axes))
        grids = np.meshgrid(*self.axes, indexing="ij", copy=False)
        return self._layout.at_point(np.stack(grids, axis=-1).reshape(-1, len(self.axes)))

    @functools.cached_property
    def losses(self) -> np.ndarray:
        """The loss at each of `thetas`."""
        if isinstance(self._source, np.ndarray):
            return self._source
        _check_listable(self.evaluations)
        return np.concatenate([losses for _, losses in _losses(self._source, self.evaluations)])

    def __repr__(self) -> str:
        theta = jax.tree.map(lambda leaf: leaf.tolist(), self.theta)
        return f"GridSearch(theta={theta}, loss={self.loss:.10g}, {self.evaluations:,} points)"


def grid_search(loss: Callable, lower: Any, upper: Any, points: Any = 101, args: object = ()) -> GridSearch:
    """Minimise `loss(theta, *args)`, written in JAX, over an even grid that includes the bounds.

    Points where the loss is not finite are passed over.

    Args:
        lower, upper: finite bounds. They give theta its shape: a number, an array or any pytree.
        points: for each axis: one number, or one for each scalar parameter.
    """
    layout, low, high = read_finite_box(lower, upper)
    counts = np.array([n for leaf in jax.tree.leaves(points) for n in np.ravel(leaf)])
    if len(counts) not in (1, layout.size):
        raise ValueError(f"points must be one number, or one for each of the {layout.size} parameters.")
    counts = np.broadcast_to(counts, layout.size)
    shape = [check_count("points", n, 2) if a < b else 1 for n, a, b in zip(counts, low, high, strict=True)]
    if (total := math.prod(shape)) > MAX_POINTS:
        size = f"{total:,}" if total < 10**21 else f"about 1e{math.log10(total):.0f}"
        raise ValueError(
            f"This grid on {layout.size} parameters has {size} points; the limit is {MAX_POINTS:,}. "
            "Lower points, or use tj.surrogate_search or tj.minimize."
        )
    axes = tuple(np.linspace(a, b, n, dtype=layout.dtype) for a, b, n in zip(low, high, shape, strict=True))
    function = freeze_with_args(loss, layout, args, one_number, high).function
    if is_transformed(function):
        raise TypeError("grid_search cannot run under jit, vmap or grad; tj.sweep can.")

    def point(index: Any, xp: ModuleType) -> Any:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return xp.stack([xp.asarray(x)[index // s % len(x)] for x, s in zip(axes, strides, strict=True)])

    loss_at = freeze(lambda index: function(point(index, jnp)), jax.ShapeDtypeStruct((), np.uint32))
    best, least, kept = 0, np.inf, []
    for part, losses in _losses(loss_at, total):
        kept += [losses] if total <= KEPT_LOSSES else []
        index = int(np.argmin(np.where(np.isfinite(losses), losses, np.inf)))
        if -np.inf < losses[index] < least:
            best, least = part.start + index, float(losses[index])
    if least == np.inf:
        raise ValueError(f"The loss is not finite at any of the grid's {total:,} points.")
    theta = layout.at_point(point(best, np))
    return GridSearch(theta, least, axes, layout, np.concatenate(kept) if kept else loss_at.detached())


def _losses(loss_at: Frozen, total: int) -> Iterator[tuple[slice, np.ndarray]]:
    return in_chunks(loss_at, lambda indices: indices.astype(np.uint32), total, [None], "grid search")


def _check_listable(entries: int) -> None:
    if entries > MAX_LISTED_ENTRIES:
        raise ValueError(f"Listing this grid takes {entries:,} numbers; the limit is {MAX_LISTED_ENTRIES:,}.")
