"""The row kernels in threaded Numba, called from inside the compiled round loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from taylorjax.boosting.kernels.cpu import binning, ffi, histograms, splits, sums, walking
from taylorjax.boosting.kernels.cpu import rows as row_kernels
from taylorjax.boosting.kernels.cpu.rows import Bins, Sorted
from taylorjax.boosting.tree.layout import BINS, Coding, Growth, Search, Totals

# A table this small stays in cache, so passing over its rows once for each word costs little.
CACHED_WORDS = 200_000
MIN_BLOCK, MAX_BLOCK = 1 << 10, 1 << 15


@dataclasses.dataclass(frozen=True)
class CpuKernels:
    """See `tree.protocol.Kernels`."""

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

    extremes = staticmethod(binning.extremes)
    bin_rows = staticmethod(binning.bin_rows)
    scorer = staticmethod(walking.scorer)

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
        return Bins(columns, binning.as_words(columns))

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

    def partition(self, rows: Sorted, bins: Bins, tree: Growth, level: Any) -> Sorted:
        reads = bins.columns, tree, jnp.int64(level)
        return Sorted(rows.coded, *self._call(row_kernels.partition, (self.tasks,), reads, rows[1:]))

    def histograms(self, store: Array, rows: Sorted, bins: Bins, tree: Growth, search: Search) -> Array:
        in_cache = np.bool_(bins.words.size < CACHED_WORDS)
        reads = bins.words, rows, tree, search._replace(level=jnp.int64(search.level)), in_cache
        tasks = self.threads if in_cache else min(self.tasks, 2 * self.threads)
        width = min(store.shape[1], histograms.LINE * histograms.GROUP)
        spill = histograms.Spill(
            _fresh(tasks, width, BINS, 2, dtype=jnp.int64), _fresh(tasks, 2, dtype=jnp.int64)
        )
        return self._call(histograms.histograms, (tasks, self.threads), reads, (store, spill))[0]

    def split(self, store: Array, tree: Growth, search: Search) -> tuple[Array, Growth]:
        writes = store, tree, _fresh(*store.shape[:2])
        reads = (search._replace(level=jnp.int64(search.level)),)
        return self._call(splits.split, (self.tasks, self.threads), reads, writes)[:2]

    def leaves(self, rows: Sorted, bins: Bins, tree: Growth, depth: int) -> Array:
        reads = bins.columns, tree, rows.order, rows.spans
        writes = (_fresh(len(rows.coded), dtype=jnp.uint16),)
        return self._call(row_kernels.leaves, (self.tasks,), reads, writes)[0]

    def add_leaves(self, F: Array, value: Array, leaf: Array) -> Array:
        return self._call(row_kernels.add_leaves, (self.tasks,), (F, value, leaf), (_fresh(*F.shape),))[0]


def _fresh(*shape: int, dtype: DTypeLike = jnp.float64) -> Any:
    """An array that a kernel is to fill."""
    return jax.ShapeDtypeStruct(shape, dtype)
