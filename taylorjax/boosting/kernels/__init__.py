"""Moving and adding rows, in plain JAX (`portable`) and in Numba (`cpu`). Nothing here knows of losses."""

from typing import Any, Protocol

from taylorjax.boosting.layout import Coding, Columns, Growth, Rules


class Kernels(Protocol):
    """The kernels that grow a tree. `bins`, `rows` and `store` are each implementation's own business."""

    @property
    def unrolled(self) -> bool:
        """Whether levels must be Python integers, because shapes depend on them."""

    @property
    def row_axes(self) -> Any:
        """The axis of rows in each array of `bins`."""

    def arrange(self, columns: Any) -> Any:
        """`bins`, from a (columns, rows) array of bytes."""

    def totals(self, loss: Any, g: Any, h: Any, weight: Any, sample: Any) -> Any:
        """The sums of `formulas.row_totals` for g and h of shape (outputs, rows), as (outputs, 6)."""

    def leaf_sums(self, leaf: Any, g: Any, new: Any, old: Any, sample: Any, nodes: int, size: Any) -> Any:
        """The sums of g and of `new - old` in each leaf, as (outputs, nodes, 2).

        `size` is the usual magnitude of each of the two sums, as (outputs, 2). A leaf with a row vastly
        beyond it may come back as NaN.
        """

    def new_store(self, bins: Any, depth: int) -> Any:
        """Room for histograms, by node."""

    def start(self, g: Any, h: Any, sample: Any, coding: Coding, depth: int) -> tuple[Any, Any]:
        """All rows encoded and placed in the root, and their sum."""

    def partition(self, rows: Any, bins: Any, tree: Growth, level: Any) -> Any:
        """Move the rows through the splits of the level above this one."""

    def histograms(
        self, store: Any, rows: Any, bins: Any, columns: Columns, tree: Growth, rules: Rules, level: Any
    ) -> Any:
        """Store the histograms of the nodes that are new at this level."""

    def split(
        self, store: Any, columns: Columns, tree: Growth, rules: Rules, level: Any
    ) -> tuple[Any, Growth]:
        """Get the other nodes' histograms by subtraction, and make each node's best split."""

    def leaves(self, rows: Any, bins: Any, tree: Growth, depth: int) -> Any:
        """The node that each row ends in."""

    def add_leaves(self, F: Any, value: Any, leaf: Any) -> Any:
        """`F + value[leaf]` for each output."""
