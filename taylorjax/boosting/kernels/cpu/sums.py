"""Float sums over rows. Chunks are fixed and added in order, so the thread count cannot change a result."""

import numpy as np
from numba.extending import register_jitable
from numpy import ndarray

from taylorjax.boosting.kernels.cpu.compiling import OPTIONS, Turn, inner, scalar, share

CHUNK = 8192


@inner
def totals(turn: Turn, reads: tuple[ndarray, ...], out: ndarray, parts: ndarray) -> None:
    loss, g, h, weight, sample = reads
    if turn.stage == 1:
        _add_chunks(parts, out)
        return
    for unit in share(len(parts) * len(g), turn):
        chunk, output = divmod(unit, len(g))
        rows = slice(chunk * CHUNK, (chunk + 1) * CHUNK)
        into = parts[chunk, output]
        _chunk_totals(loss[rows], g[output][rows], h[output][rows], weight[rows], sample[rows], into)


@register_jitable(fastmath={"reassoc"}, **OPTIONS)
def _chunk_totals(
    loss: ndarray, g: ndarray, h: ndarray, weight: ndarray, sample: ndarray, out: ndarray
) -> None:
    a = b = c = d = e = f = 0.0
    for i in range(len(loss)):
        row = scalar.row_totals(loss[i], g[i], h[i], weight[i], sample[i])
        a, b, c, d, e, f = a + row[0], b + row[1], c + row[2], d + row[3], e + row[4], f + row[5]
    out[0], out[1], out[2], out[3], out[4], out[5] = a, b, c, d, e, f


@inner
def leaf_sums(turn: Turn, reads: tuple[ndarray, ...], out: ndarray, parts: ndarray) -> None:
    leaf, g, new, old, sample = reads
    if turn.stage == 1:
        _add_chunks(parts, out)
        return
    for unit in share(len(parts) * len(g), turn):
        chunk, output = divmod(unit, len(g))
        sums, node, slope = parts[chunk, output].reshape(-1), leaf[output], g[output]
        sums[:] = 0
        for i in range(np.uint64(chunk * CHUNK), np.uint64(min((chunk + 1) * CHUNK, len(sample)))):
            at = np.uint64(2) * node[i]
            first = sums[at] + scalar.sampled(slope[i], sample[i])
            second = sums[at + np.uint64(1)] + scalar.sampled(new[i] - old[i], sample[i])
            sums[at], sums[at + np.uint64(1)] = first, second


@inner
def _add_chunks(parts: ndarray, out: ndarray) -> None:
    total = out.reshape(-1)
    total[:] = 0
    for chunk in range(len(parts)):
        part = parts[chunk].reshape(-1)
        for i in range(len(total)):
            total[i] += part[i]
