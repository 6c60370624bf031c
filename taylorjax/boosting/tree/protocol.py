"""What boosting asks of the row kernels, which `boosting.kernels` has for each platform."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from jax import Array

from taylorjax.boosting.tree.layout import Binning, Coding, Growth, Search, Trees

# The start plus so many trees, as (outputs, rows), for a matrix of features. Tree t adds to output t % outputs.
type Scorer = Callable[[Any, int], Any]


class Kernels(Protocol):
    """Binning, growing and scoring. `bins`, `rows` and `store` are each implementation's own business."""

    @property
    def unrolled(self) -> bool:
        """Whether levels must be Python integers, because shapes depend on them."""

    @property
    def row_axes(self) -> Any:
        """The axis of rows in each array of `bins`."""

    @property
    def takes_one_core(self) -> bool:
        """Whether several fits had better run side by side."""

    def extremes(self, values: Any, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each feature's least and greatest value in these rows, and whether any is missing."""

    def bin_rows(self, parts: Sequence[tuple[Any, np.ndarray]], binning: Binning, capacity: int) -> Any:
        """The bins of `values[rows]` for each part in turn, then zeros, as (columns, capacity) bytes."""

    def scorer(self, binning: Binning, trees: Trees, start: Any) -> Scorer:
        """Finished trees, made ready for prediction."""

    def suited_to(self, columns: Any, rows: int) -> "Kernels":
        """The variant that is quickest at counting the first `rows` rows of these bins."""

    def arrange(self, columns: Any) -> Any:
        """`bins`, from a (columns, rows) array of bytes."""

    def totals(self, loss: Array, g: Array, h: Array, weight: Array, sample: Array) -> Array:
        """The sums of `formulas.row_totals` for g and h of shape (outputs, rows), as (outputs, 6)."""

    def leaf_sums(
        self, leaf: Array, g: Array, losses: tuple, sample: Array, size: Array, nodes: int
    ) -> Array:
        """The sums of g and of `losses[0] - losses[1]` in each leaf, as (outputs, nodes, 2).

        `size` is the usual magnitude of each of the two sums, as (outputs, 2). A leaf with a row vastly
        beyond it may come back as NaN.
        """

    def new_store(self, bins: Any, depth: int) -> Array:
        """Room for histograms, by node."""

    def start(self, g: Array, h: Array, sample: Array, coding: Coding, depth: int) -> tuple[Any, Array]:
        """All rows encoded and placed in the root, and their sum."""

    def partition(self, rows: Any, bins: Any, tree: Growth, level: Any) -> Any:
        """Move the rows through the splits of the level above this one."""

    def histograms(self, store: Array, rows: Any, bins: Any, tree: Growth, search: Search) -> Array:
        """Store the histograms of the nodes that are new at this level."""

    def split(self, store: Array, tree: Growth, search: Search) -> tuple[Array, Growth]:
        """Get the other nodes' histograms by subtraction, and make each node's best split."""

    def leaves(self, rows: Any, bins: Any, tree: Growth, depth: int) -> Array:
        """The node that each row ends in."""

    def add_leaves(self, F: Array, value: Array, leaf: Array) -> Array:
        """`F + value[leaf]` for each output."""
