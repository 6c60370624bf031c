"""The start value: the constant score that minimises the loss.

`minimize` needs a smooth loss and a compilation of its own. This search follows slopes on the host, so it also
finds medians and quantiles, and it reuses the evaluation that boosting compiles anyway.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from taylorjax.boosting.train.state import is_flat
from taylorjax.boosting.tree.layout import Totals

MAX_SWEEPS = 40
# An output is on a plateau once its rows keep only this share of their gradient.
PLATEAU = 0.01
# Outputs are decorrelated when the scaled mean Hessian has an eigenvalue between these. Below the range, the
# loss ignores a direction, as softmax does, and the outputs are best left as they are.
COUPLED = (1e-9, 0.25)


class _Point(NamedTuple):
    F: np.ndarray
    totals: Totals

    @property
    def loss(self) -> float:
        finite = np.isfinite(self.totals.loss[0]) and np.isfinite(self.totals.slope).all()
        return float(self.totals.loss[0]) if finite else np.inf


def find_start(
    totals_at: Callable[..., Totals],
    hessian_at: Callable,
    outputs: int,
    landmarks: Callable,
) -> np.ndarray:
    """`landmarks` gives typical values of y, to try where the loss is not a plain bowl around zero."""

    def at(F: np.ndarray) -> _Point:
        return _Point(F, totals_at(F))

    def descend(origin: _Point) -> _Point:
        point = _descend(at, hessian_at, origin, np.ones(outputs, bool))
        if outputs == 1:
            return point
        F = point.F.copy()
        for output in np.flatnonzero(~_is_stationary(point)):
            F[output] = _before_plateau(at, F, int(output))
        return point if (F == point.F).all() else _descend(at, hessian_at, at(F), F == point.F)

    point = at(np.zeros(outputs))
    with np.errstate(all="ignore"):
        if point.loss < np.inf and not _is_irregular(point):
            point = descend(point)
        if point.loss == np.inf or _is_irregular(point) or not _is_stationary(point).all():
            patterns = [np.ones(outputs), np.eye(outputs)[0]][: min(outputs, 2)]
            others = [at(value * pattern) for value in landmarks() for pattern in patterns]
            best = min([*others, point], key=lambda candidate: candidate.loss)
            # Among equal minima, the first one is the same at every scale of the loss and of y.
            point = next(p for p in [*others, point] if p.loss <= best.loss + 1e-12 * abs(best.loss))
            if point.loss < np.inf:
                point = descend(point)
    return point.F


def _is_stationary(point: _Point) -> np.ndarray:
    totals = point.totals
    return (np.abs(totals.gradient) <= 0.05 * totals.slope) & (totals.slope + totals.curvature > 0)


def _before_plateau(at: Callable[..., _Point], F: np.ndarray, output: int) -> float:
    """The last value, on the way from near zero to `F[output]`, at which this output still has a gradient.

    A shape parameter's best constant may be infinite, and no tree could bring it back from there.
    """
    values, steepest = F[output] * 0.5 ** np.arange(10, -1, -1), 0.0
    for last, value in zip([0.0, *values], values, strict=False):
        slope = at(np.where(np.arange(len(F)) == output, value, F)).totals.slope[output]
        steepest = float(np.fmax(steepest, slope))
        if slope < PLATEAU * steepest:
            return float(last)
    return float(F[output])


def choose_mixing(hessian: np.ndarray) -> np.ndarray:
    """Directions for the trees along which the mean Hessian is diagonal, if the outputs' own are far from that."""
    if not (np.isfinite(hessian).all() and (np.diag(hessian) > 0).all()):
        return np.eye(len(hessian))
    scale = np.sqrt(np.diag(hessian))
    if not COUPLED[0] < np.linalg.eigvalsh(hessian / np.outer(scale, scale))[0] < COUPLED[1]:
        return np.eye(len(hessian))
    inverse = np.tril(np.linalg.inv(np.linalg.cholesky(hessian)))
    return inverse / np.diag(inverse)[:, None]


def typical_step(totals: Totals) -> np.ndarray:
    """A first guess at each output's scale: the step along which its slope would use up the whole loss."""
    with np.errstate(all="ignore"):
        step = np.abs(totals.loss) / totals.slope
    return np.where(np.isfinite(step) & (step > 0), step, 1.0)


def _is_irregular(point: _Point) -> bool:
    return bool((is_flat(point.totals) | (point.totals.curvature == 0)).any())


def _descend(at: Callable[..., _Point], hessian_at: Callable, point: _Point, free: np.ndarray) -> _Point:
    for _ in range(MAX_SWEEPS):
        if (np.abs(point.totals.gradient) <= 1e-13 * point.totals.slope)[free].all():
            break
        before = point
        joint = len(point.F) > 1 and free.all() and not _is_irregular(point)
        if joint and (step := _newton_step(hessian_at(point.F), point.totals.gradient)) is not None:
            point = _line_search(at, point, step)
        else:
            for output in np.flatnonzero(free):
                totals, unit = point.totals, np.eye(len(free))[output]
                newton = abs(totals.gradient[output]) / totals.curvature[output]
                size = newton if 0 < newton < np.inf else typical_step(totals)[output]
                point = _line_search(at, point, -np.sign(totals.gradient[output]) * size * unit)
        faded = len(free) > 1 and not joint and before.loss - point.loss <= 1e-7 * abs(point.loss)
        if faded or np.allclose(point.F, before.F, rtol=1e-15, atol=0):
            break
    return point


def _newton_step(hessian: np.ndarray, gradient: Array) -> np.ndarray | None:
    scale = np.sqrt(np.diag(hessian))
    scaled = hessian / np.outer(scale, scale)
    if not np.isfinite(scaled).all() or np.linalg.eigvalsh(scaled)[0] < -1e-6:
        return None
    inverse = np.linalg.pinv(scaled, rcond=1e-10 if len(scale) == 2 else 1e-7, hermitian=True)
    return -inverse @ (gradient / scale) / scale


def _line_search(at: Callable[..., _Point], origin: _Point, step: np.ndarray) -> _Point:
    """A point along `step` where the slope has all but vanished, or else the last one before it turns."""
    first_slope = origin.totals.gradient @ step
    best, low, high, trial, stride = origin, 0.0, np.inf, 1.0, 2.0
    while first_slope < 0 and high > low * (1 + 1e-13) and high > 1e-30:
        F = origin.F + trial * step
        if high < np.inf and np.array_equal(F, best.F):
            break
        point = at(F)
        if point.totals.loss[0] == -np.inf or not np.abs(F).max() < 1e300:
            raise ValueError(
                "the loss falls without limit as F moves, so it has no minimum; check its sign, "
                "and that it takes (y, F)"
            )
        slope = point.totals.gradient @ step
        no_worse = point.loss <= origin.loss + 1e-12 * abs(origin.loss)
        if no_worse and abs(slope) <= -0.1 * first_slope:
            return point
        if no_worse and slope < 0:
            best, low = point, trial
        else:
            high = trial
        trial = low * stride if high == np.inf else np.sqrt(low) * np.sqrt(high) if low else high / stride
        stride = min(stride**2, 1e10)
    return best
