"""What boosting asks of the row kernels, which `boosting.kernels` has for each platform."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from taylorjax.boosting.tree.layout import Binning, Coding, Growth, Search, Trees

# The start plus so many trees, as (outputs, rows), for a matrix of features. Tree t adds to output t % outputs.
type Scorer = Callable[[Any, int], Any]


class Growing(NamedTuple):
    """What passes from level to level. `store` and `rows` are each grower's own business, as `bins` are."""

    store: Any
    rows: Any
    tree: Growth


class Grower(Protocol):
    """One way to keep a run's binned rows, and to find splits in them."""

    @property
    def unrolled(self) -> bool:
        """Whether levels must be Python integers, because shapes depend on them."""

    @property
    def row_axes(self) -> Any:
        """The axis of rows in each array of `bins`."""

    def arrange(self, columns: Any) -> Any:
        """`bins`, from what `kernels.for_growing` gave."""

    def new_store(self, bins: Any, depth: int) -> Array:
        """Working memory, which every tree reuses."""

    def start(self, g: Array, h: Array, sample: Array, coding: Coding, depth: int) -> tuple[Any, Array]:
        """All rows encoded and placed in the root, and their sum."""

    def deepen(self, now: Growing, bins: Any, search: Search, shared: Callable[[Array], Array]) -> Growing:
        """Move the rows through the level above, and make each node's best split at this one.

        `shared(store)` sums the histograms of the level's new nodes over the devices.
        """

    def leaves(self, rows: Any, bins: Any, tree: Growth, depth: int) -> Array:
        """The node that each row ends in."""


class Kernels(Protocol):
    """Binning, scoring, and sums over the rows."""

    @property
    def takes_one_core(self) -> bool:
        """Whether several fits had better run side by side."""

    def extremes(self, values: Any, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each feature's least and greatest value in these rows, and whether any is missing."""

    def bin_rows(self, parts: Sequence[tuple[Any, np.ndarray]], binning: Binning, capacity: int) -> Any:
        """The bins of `values[rows]` for each part in turn, then zeros, as (columns, capacity) bytes.

        Sparse values give only their stored cells.
        """

    def scorer(self, binning: Binning, trees: Trees, start: Any) -> Scorer:
        """Finished trees, made ready for prediction."""

    def suited_to(self, columns: Any, rows: int) -> Grower:
        """What is quickest at counting the first `rows` rows of these bytes into histograms."""

    def totals(self, loss: Array, g: Array, h: Array, weight: Array, sample: Array) -> Array:
        """The sums of `formulas.row_totals` for g and h of shape (outputs, rows), as (outputs, 6)."""

    def leaf_sums(
        self, leaf: Array, g: Array, losses: tuple, sample: Array, size: Array, nodes: int
    ) -> Array:
        """The sums of g and of `losses[0] - losses[1]` in each leaf, as (outputs, nodes, 2).

        `size` is the usual magnitude of each of the two sums, as (outputs, 2). A leaf with a row vastly
        beyond it may come back as NaN.
        """

    def add_leaves(self, F: Array, value: Array, leaf: Array) -> Array:
        """`F + value[leaf]` for each output."""
