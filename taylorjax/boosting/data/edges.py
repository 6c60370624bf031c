"""The edges between a numeric feature's bins."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from taylorjax.boosting import kernels
from taylorjax.boosting.tree.layout import MISSING

if TYPE_CHECKING:
    from scipy.sparse import csc_array

MAX_EDGES = MISSING - 1
_BLOCK_CELLS = 1 << 16  # of a sparse table, whose temporaries then stay in cache
# So many of the gaps that are wider than the middle nine tenths of the values get an edge, however rare the far side.
_WIDE_GAPS, _OUTER = 8, 0.05
_FARTHEST = float(np.finfo(np.float32).max) / 2  # an edge beside an infinity stays within float32


def quantile_edges(sample: np.ndarray, weight: np.ndarray | None, low: float, high: float) -> np.ndarray:
    """Edges between distinct values that give bins of about equal weight. `low` and `high` are the extremes."""
    if weight is None:
        ordered = np.sort(sample)
        running = np.arange(1.0, len(sample) + 1)
    else:
        order = np.argsort(sample)
        ordered, running = sample[order], np.cumsum(weight[order])
    ordered = ordered[: np.searchsorted(ordered, np.nan)]
    last = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], len(ordered) > 0))
    distinct, running = ordered[last].astype(float), running[last]
    if len(distinct) <= MAX_EDGES + 1:
        # The sample may have missed a rare value, such as the 1 of a flag.
        extended = np.unique(np.append(distinct, [low, high] if low <= high else []))
        distinct = extended if len(extended) <= MAX_EDGES + 1 else distinct
        return _edges_between(distinct[:-1], distinct[1:], exact=True)
    mass, (below_gaps, above_gaps) = np.diff(running, prepend=0.0), _wide_gaps(distinct, low, high)
    # A value with more than a bin's weight still fills only one bin, which leaves more for the rest.
    for _ in range(8):
        if mass.max() <= (cap := running[-1] / (MAX_EDGES + 1)) * 1.05:
            break
        mass = np.minimum(mass, cap)
        running = np.cumsum(mass)
    count = MAX_EDGES - len(above_gaps)
    targets = running[-1] * (np.arange(1, count + 1) / (count + 1) - 1e-9)
    above = np.searchsorted(running - mass / 2, targets).clip(1, len(distinct) - 1)
    upper, first = np.unique(np.append(distinct[above], above_gaps), return_index=True)
    return _edges_between(np.append(distinct[above - 1], below_gaps)[first], upper, exact=False)


def _wide_gaps(distinct: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """The values below and above each gap that sets a few rows far from the rest, as a code for missing does."""
    outer = int(_OUTER * len(distinct))
    # Such a gap can lie only among the outer values, or between them and extremes that the sample missed.
    values = np.concatenate([[min(low, distinct[0])], distinct[: outer + 1], distinct[-outer - 1 :]])
    values = np.append(values, max(high, distinct[-1]))
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = np.diff(values)
    wide = np.flatnonzero(gaps > gaps[outer + 1])
    wide = wide[np.argsort(-gaps[wide], kind="stable")[:_WIDE_GAPS]]
    return values[wide], values[wide + 1]


def sparse_edges(
    sample: "csc_array", weight: np.ndarray, low: np.ndarray, high: np.ndarray
) -> list[np.ndarray]:
    """What `quantile_edges` gives for each column."""
    step = max(1, _BLOCK_CELLS * sample.shape[1] // max(sample.nnz, 1))
    blocks = [slice(first, first + step) for first in range(0, sample.shape[1], step)]

    def edges_of(start: int, stop: int) -> list[np.ndarray]:
        return [x for b in blocks[start:stop] for x in _block_edges(sample[:, b], weight, low[b], high[b])]

    return list(itertools.chain(*kernels.in_threads(edges_of, len(blocks), 10 * _BLOCK_CELLS)))


def _block_edges(
    sample: "csc_array", weight: np.ndarray, low: np.ndarray, high: np.ndarray
) -> list[np.ndarray]:
    """Columns with a bin for every value are done all at once."""
    (rows, width), ends = sample.shape, sample.indptr
    stored, every = np.diff(ends), np.arange(width)
    with_zeros, filled = every[stored < rows], every[low <= high]
    values = np.concatenate([sample.data, np.zeros(len(with_zeros)), low[filled], high[filled]])
    column = np.concatenate([np.repeat(every, stored), with_zeros, filled, filled])
    distinct, codes = np.unique(values[~np.isnan(values)], return_inverse=True)
    pairs = np.sort(column[~np.isnan(values)] * len(distinct) + codes)
    column, codes = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], max(len(distinct), 1))
    counts = np.bincount(column, minlength=width)
    few = counts <= MAX_EDGES + 1
    below = np.flatnonzero((column[:-1] == column[1:]) & few[column[1:]])
    between = _edges_between(distinct[codes[below]], distinct[codes[below + 1]], exact=True)
    bounds = np.searchsorted(column[below], np.arange(width + 1)).tolist()
    edges, total = [between[start:stop] for start, stop in itertools.pairwise(bounds)], weight.sum()
    for index in every[~few]:
        own = slice(ends[index], ends[index + 1])
        x, mass = sample.data[own], weight[sample.indices[own]]
        if stored[index] < rows:
            x, mass = np.append(x, 0), np.append(mass, max(total - mass.sum(), 0))
        edges[index] = quantile_edges(x, mass, low[index], high[index])
    return edges


def _edges_between(below: np.ndarray, above: np.ndarray, exact: bool) -> np.ndarray:
    """An edge above each `below` and at most `above`, near the midpoint.

    Wherever it is harmless, the edge is the least float64 that rounds to some float32. A program that rounds
    its input to float32, such as XGBoost, then puts every value in the same bin.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        middle = np.nan_to_num(below) / 2 + np.nan_to_num(above) / 2
        middle = np.where(np.isinf(below) | np.isinf(above), middle.clip(-_FARTHEST, _FARTHEST), middle)
        edges = middle = np.where((below < middle) & (middle <= above), middle, above)
        nearest, upper = _rounding_boundary(np.stack([middle, above]))
        if not exact and len(edges) > 1:
            gaps = np.diff(middle)
            room = np.minimum(np.append(gaps[0], gaps), np.append(gaps, gaps[-1]))
            edges = np.where(np.abs(nearest - middle) < 0.01 * room, nearest, edges)
        for candidate in (upper, nearest):
            between = (below < candidate) & (candidate <= above) & np.isfinite(candidate)
            edges = np.where(between, candidate, edges)
    return edges


def _rounding_boundary(x: np.ndarray) -> np.ndarray:
    rounded = x.astype(np.float32)
    halfway = (rounded.astype(float) + np.nextafter(rounded, np.float32(-np.inf))) / 2
    return np.where(halfway.astype(np.float32) == rounded, halfway, np.nextafter(halfway, np.inf))
