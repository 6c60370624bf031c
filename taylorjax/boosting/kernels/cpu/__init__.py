"""The row kernels in threaded Numba, called from inside the compiled round loop."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from taylorjax.boosting.kernels.cpu import binning as dense
from taylorjax.boosting.kernels.cpu import cells, ffi, histograms, scanning, splits, sums, walking
from taylorjax.boosting.kernels.cpu import rows as row_kernels
from taylorjax.boosting.kernels.cpu.rows import Bins, Sorted
from taylorjax.boosting.tree.layout import BINS, Binning, Coding, Growth, Search, Totals
from taylorjax.boosting.tree.protocol import Growing
from taylorjax.inputs.tables.table import is_sparse

# A table this small stays in cache, so passing over its rows once for each word costs little.
CACHED_WORDS = 200_000
MIN_BLOCK, MAX_BLOCK = 1 << 10, 1 << 15


@dataclasses.dataclass(frozen=True)
class CpuKernels:
    """See `Kernels` and `Grower` in `tree.protocol`."""

    threads: int
    unrolled: bool = False
    row_axes: Bins = Bins._make([1, 0])  # noqa: RUF009

    @property
    def tasks(self) -> int:
        """Several for each thread, so that one that wakes late or draws a large node holds up little."""
        return 4 * self.threads if self.threads > 1 else 1

    @property
    def takes_one_core(self) -> bool:
        return self.threads == 1 and not self.unrolled

    scorer = staticmethod(walking.scorer)

    def extremes(self, values: Any, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        return cells.extremes(values[rows]) if is_sparse(values) else dense.extremes(values, rows)

    def bin_rows(self, parts: Sequence[tuple[Any, np.ndarray]], binning: Binning, capacity: int) -> Any:
        if not is_sparse(parts[0][0]):
            return dense.bin_rows(parts, binning, capacity)
        from scipy import sparse

        return cells.bin_cells(sparse.vstack([values[rows] for values, rows in parts]), binning, capacity)

    def suited_to(self, columns: np.ndarray, rows: int) -> Self:
        return self

    def _call(self, kernel: Callable, stages: tuple[int, ...], reads: tuple, writes: tuple) -> Any:
        return ffi.call(kernel, stages, self.threads, reads, writes)

    def _sum(self, kernel: Callable, reads: tuple, shape: tuple[int, ...]) -> Array:
        chunks = -(-len(reads[-1]) // sums.CHUNK)
        writes = _fresh(*shape), _fresh(chunks, *shape)
        return self._call(kernel, (min(self.tasks, chunks * shape[0]), 1), (reads,), writes)[0]

    def arrange(self, columns: np.ndarray) -> Bins:
        columns = np.asarray(columns)
        return Bins(columns, dense.as_words(columns))

    def totals(self, loss: Array, g: Array, h: Array, weight: Array, sample: Array) -> Array:
        return self._sum(sums.totals, (loss, g, h, weight, sample), (len(g), len(Totals._fields)))

    def leaf_sums(
        self, leaf: Array, g: Array, losses: tuple, sample: Array, size: Array, nodes: int
    ) -> Array:
        return self._sum(sums.leaf_sums, (leaf, g, *losses, sample), (len(g), nodes, 2))

    def new_store(self, bins: Bins, depth: int) -> Array:
        return jnp.empty((1 << (depth - 1), len(bins.columns), BINS, 2), jnp.int64)

    def start(self, g: Array, h: Array, sample: Array, coding: Coding, depth: int) -> tuple[Sorted, Array]:
        count = len(g)
        blocks = max(-(-count // MAX_BLOCK), min(self.tasks, count // MIN_BLOCK))
        rows = Sorted(
            coded=_fresh(count, 2, dtype=jnp.int64),
            order=_fresh(blocks, -(-count // blocks), dtype=jnp.uint16),
            spans=_fresh(blocks, 2, 1 << (depth - 1), 2, dtype=jnp.int32),
        )
        writes = rows, _fresh(blocks, 2, dtype=jnp.int64)
        rows, block_sums = self._call(row_kernels.start, (self.tasks,), (g, h, sample, coding), writes)
        return rows, block_sums.sum(0)

    def deepen(self, now: Growing, bins: Bins, search: Search, shared: Callable) -> Growing:
        (store, rows, tree), search = now, search._replace(level=jnp.int64(search.level))
        reads = bins.columns, tree, search.level
        rows = Sorted(rows.coded, *self._call(row_kernels.partition, (self.tasks,), reads, rows[1:]))
        writes = shared(self._histograms(store, rows, bins, tree, search)), tree, _fresh(*store.shape[:2])
        store, tree, _ = self._call(splits.split, (self.tasks, self.threads), (search,), writes)
        return Growing(store, rows, tree)

    def _histograms(self, store: Array, rows: Sorted, bins: Bins, tree: Growth, search: Search) -> Array:
        in_cache = np.bool_(bins.words.size < CACHED_WORDS)
        reads = bins.words, rows, tree, search, in_cache
        tasks = self.threads if in_cache else min(self.tasks, 2 * self.threads)
        width = min(store.shape[1], histograms.LINE * histograms.GROUP)
        spill = histograms.Spill(
            _fresh(tasks, width, BINS, 2, dtype=jnp.int64), _fresh(tasks, 2, dtype=jnp.int64)
        )
        return self._call(histograms.histograms, (tasks, self.threads), reads, (store, spill))[0]

    def leaves(self, rows: Sorted, bins: Bins, tree: Growth, depth: int) -> Array:
        reads = bins.columns, tree, rows.order, rows.spans
        writes = (_fresh(len(rows.coded), dtype=jnp.uint16),)
        return self._call(row_kernels.leaves, (self.tasks,), reads, writes)[0]

    def add_leaves(self, F: Array, value: Array, leaf: Array) -> Array:
        return self._call(row_kernels.add_leaves, (self.tasks,), (F, value, leaf), (_fresh(*F.shape),))[0]


@dataclasses.dataclass(frozen=True)
class Scanner:
    """See `tree.protocol.Grower`. Here `bins` are lists of cells, on one device."""

    host: CpuKernels
    unrolled: bool = False
    row_axes: cells.Runs = cells.Runs._make([0] * 6)  # noqa: RUF009

    arrange = staticmethod(cells.as_runs)

    def new_store(self, bins: cells.Runs, depth: int) -> Any:
        best = jnp.empty((1 << (depth - 1), min(scanning.BLOCKS, len(bins.usual))))
        return scanning.Store._make([best, jnp.empty((len(bins.bin), 2), jnp.int64)])

    def start(self, g: Array, h: Array, sample: Array, coding: Coding, depth: int) -> tuple[Any, Array]:
        rows = scanning.Placed(_fresh(len(g), 2, dtype=jnp.int64), _fresh(len(g), dtype=jnp.uint16))
        writes, tasks = (rows, _fresh(self.host.tasks, 2, dtype=jnp.int64)), (self.host.tasks,)
        rows, task_sums = ffi.call(scanning.start, tasks, self.host.threads, (g, h, sample, coding), writes)
        return rows, task_sums.sum(0)

    def deepen(self, now: Growing, bins: cells.Runs, search: Search, shared: Callable) -> Growing:
        rows = now.rows._replace(node=self.leaves(now.rows, bins, now.tree, search.level))
        stages, reads = (self.host.tasks, self.host.threads), (bins, rows, search)
        tree, store = ffi.call(scanning.split, stages, self.host.threads, reads, (now.tree, now.store))
        return Growing(store, rows, tree)

    def leaves(self, rows: scanning.Placed, bins: cells.Runs, tree: Growth, depth: int) -> Array:
        return ffi.call(scanning.descend, (1,), 1, (bins, tree, jnp.int64(depth - 1)), (rows.node,))[0]


def _fresh(*shape: int, dtype: DTypeLike = jnp.float64) -> Any:
    """An array that a kernel is to fill."""
    return jax.ShapeDtypeStruct(shape, dtype)
