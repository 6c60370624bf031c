"""The row kernels in threaded Numba, called from inside the compiled round loop."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Fresh

from taylorjax.boosting.kernels.cpu import binning, ffi, histograms, splits, sums
from taylorjax.boosting.kernels.cpu import rows as row_kernels
from taylorjax.boosting.kernels.cpu.rows import Bins, Rows
from taylorjax.boosting.layout import BINS, Coding, Columns, Growth, Rules, Totals

# A table this small stays in cache, so passing over its rows once for each word costs little.
CACHED_WORDS = 200_000
MIN_BLOCK, MAX_BLOCK = 1 << 10, 1 << 15


@dataclasses.dataclass(frozen=True)
class CpuKernels:
    """See `kernels.Kernels`."""

    threads: int
    unrolled: bool = False
    row_axes: Bins = Bins(columns=1, words=0)  # noqa: RUF009

    @property
    def tasks(self) -> int:
        """Several for each thread, so that one that wakes late or draws a large node holds up little."""
        return 4 * self.threads if self.threads > 1 else 1

    def _call(self, kernel: Any, stages: tuple[int, ...], reads: Any, writes: Any) -> Any:
        return ffi.call(kernel, stages, self.threads, reads, writes)

    def _sum(self, kernel: Any, reads: Any, shape: tuple[int, ...]) -> Any:
        chunks = -(-len(reads[-1]) // sums.CHUNK)
        writes = Fresh(shape, jnp.float64), Fresh((chunks, *shape), jnp.float64)
        return self._call(kernel, (min(self.tasks, chunks * shape[0]), 1), reads, writes)[0]

    def arrange(self, columns: Any) -> Bins:
        columns = np.asarray(columns)
        return Bins(columns, binning.as_words(columns))

    def totals(self, loss: Any, g: Any, h: Any, weight: Any, sample: Any) -> Any:
        return self._sum(sums.totals, (loss, g, h, weight, sample), (len(g), len(Totals._fields)))

    def leaf_sums(self, leaf: Any, g: Any, new: Any, old: Any, sample: Any, nodes: int, size: Any) -> Any:
        return self._sum(sums.leaf_sums, (leaf, g, new, old, sample), (len(g), nodes, 2))

    def new_store(self, bins: Bins, depth: int) -> Any:
        return jnp.empty((1 << (depth - 1), len(bins.columns), BINS, 2), jnp.int64)

    def start(self, g: Any, h: Any, sample: Any, coding: Coding, depth: int) -> tuple[Rows, Any]:
        count = len(g)
        blocks = max(-(-count // MAX_BLOCK), min(self.tasks, count // MIN_BLOCK))
        rows = Rows(
            coded=Fresh((count, 2), jnp.int64),
            order=Fresh((blocks, -(-count // blocks)), jnp.uint16),
            spans=Fresh((blocks, 2, 1 << (depth - 1), 2), jnp.int32),
        )
        writes = rows, Fresh((blocks, 2), jnp.int64)
        rows, block_sums = self._call(row_kernels.start, (self.tasks,), (g, h, sample, coding), writes)
        return rows, block_sums.sum(0)

    def partition(self, rows: Rows, bins: Bins, tree: Growth, level: Any) -> Rows:
        reads = bins.columns, tree.column, tree.moves, jnp.int64(level)
        return Rows(rows.coded, *self._call(row_kernels.partition, (self.tasks,), reads, rows[1:]))

    def histograms(
        self, store: Any, rows: Rows, bins: Bins, columns: Columns, tree: Growth, rules: Rules, level: Any
    ) -> Any:
        in_cache = np.bool_(bins.words.size < CACHED_WORDS)
        reads = bins.words, rows, columns.bin_count, tree, rules, jnp.int64(level), in_cache
        tasks = self.threads if in_cache else min(self.tasks, 2 * self.threads)
        width = min(store.shape[1], histograms.LINE * histograms.GROUP)
        spill = histograms.Spill(Fresh((tasks, width, BINS, 2), jnp.int64), Fresh((tasks, 2), jnp.int64))
        return self._call(histograms.histograms, (tasks, self.threads), reads, (store, spill))[0]

    def split(
        self, store: Any, columns: Columns, tree: Growth, rules: Rules, level: Any
    ) -> tuple[Any, Growth]:
        writes = store, tree, Fresh(store.shape[:2], jnp.float64)
        return self._call(
            splits.split, (self.tasks, self.threads), (columns, rules, jnp.int64(level)), writes
        )[:2]

    def leaves(self, rows: Rows, bins: Bins, tree: Growth, depth: int) -> Any:
        reads = bins.columns, tree.column, tree.moves, rows.order, rows.spans
        return self._call(row_kernels.leaves, (self.tasks,), reads, (Fresh((len(rows.coded),), jnp.uint16),))[
            0
        ]

    def add_leaves(self, F: Any, value: Any, leaf: Any) -> Any:
        return self._call(
            row_kernels.add_leaves, (self.tasks,), (F, value, leaf), (Fresh(F.shape, F.dtype),)
        )[0]
