"""The constant that minimises the loss: a forest's start, and the shift that sets its level.

This search follows slopes on the host, and reuses the evaluation that boosting compiles anyway. `minimize`, or the
leaves' own search on a tree of one leaf, would each add a compilation to every first fit.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from taylorjax.boosting.train.objective import FEW_OUTPUTS
from taylorjax.boosting.train.state import is_flat
from taylorjax.boosting.train.surface import Surface
from taylorjax.boosting.tree.layout import Totals

# Newton's steps need a dozen sweeps. Along a kinked valley more would gain next to nothing.
MAX_SWEEPS = 40
# An output is on a plateau once its rows keep only this share of their gradient.
PLATEAU = 0.01
# Sums over the rows that agree to this share are equal but for rounding.
ROUNDING = 1e-12
# A gradient is known to so many units in its last place, which in float32 is the coarser limit.
NOISE = 8
# Rows that pull both ways to within this share are at a minimum, even if it is a kink.
BALANCED = 0.05
# A line search ends where this share of the slope is left, and sweeps end when they gain this share of the loss.
_LEVELLED, _FADED = 0.1, 1e-7
# Steps that leave this share of the gradient reach rounding in half of `MAX_SWEEPS`.
_CONTRACTED = 0.2
# Eigenvalues of the scaled Hessian within this of zero are directions that the loss ignores.
IGNORED = 1e-9
# One below minus this is negative, and not float32's rounding.
_CONCAVE = 1e-6
# A slope is fading if this much further along the way it has fallen at half the rate that leads to a plateau.
_LOOK_AHEAD = 1 / 8
# A plateau's edge is looked for in so many halvings of the way, which is finer than a tree's first step.
_HALVINGS = 10
# So many narrow a bracket of any width to `_FADED`.
_BISECTIONS = 40
# A bracket widens by strides that square each time, up to this, and is given up below the second share of a step.
_LONGEST_STRIDE, _SHORTEST_SHARE = 1e10, 1e-30
# A kink or a smooth minimum is found to this share, a little inside `ROUNDING`, so that equal sums stay equal.
_EXACT = ROUNDING / 10
# Beyond this a score is about to overflow.
_HUGE = 1e300


class Unbounded(ValueError):
    """The loss has no lower limit."""


class Constant(NamedTuple):
    F: np.ndarray
    totals: Totals

    @property
    def loss(self) -> float:
        finite = np.isfinite(self.totals.loss[0]) and np.isfinite(self.totals.slope).all()
        return float(self.totals.loss[0]) if finite else np.inf

    @property
    def is_irregular(self) -> bool:
        return bool((is_flat(self.totals) | (self.totals.curvature == 0)).any())

    def is_balanced(self, share: float) -> np.ndarray:
        totals = self.totals
        return (np.abs(totals.gradient) <= share * totals.slope) & (totals.slope + totals.curvature > 0)


@np.errstate(all="ignore")
def best_shift(surface: Surface, origin: np.ndarray, free: np.ndarray, follows: bool) -> np.ndarray:
    """The best constant near `origin` for the `free` outputs.

    One whose best value is infinite stays as it is, or `follows` that way for as long as it has a gradient.
    """
    try:
        return _short_of_plateaus(surface, at(surface, origin), np.eye(len(origin))[free], follows).F
    except Unbounded:
        return origin


def typical_step(totals: Totals) -> np.ndarray:
    """A first guess at each output's scale: the step along which its slope would use up the whole loss."""
    with np.errstate(all="ignore"):
        step = np.abs(totals.loss) / totals.slope
    return np.where(np.isfinite(step) & (step > 0), step, 1.0)


def at(surface: Surface, F: np.ndarray) -> Constant:
    return Constant(F, surface.at(F)[1])


def best_constant(surface: Surface, origin: Constant, directions: np.ndarray) -> Constant:
    if len(origin.F) == 1:
        return _descend(surface, origin, directions)
    return _short_of_plateaus(surface, origin, directions, follows=True)


def _short_of_plateaus(surface: Surface, origin: Constant, directions: np.ndarray, follows: bool) -> Constant:
    """A shape parameter's best constant may be infinite, and no tree could bring it back from there."""
    point = _descend(surface, origin, directions)
    F, way = point.F.copy(), point.F - origin.F
    # An output that has kept its gradient is on no plateau, and one that has lost it may be at its minimum.
    suspects = (way != 0) & (point.totals.slope < origin.totals.slope)
    faded = point.totals.slope * PLATEAU ** (_LOOK_AHEAD / 2)
    if (
        suspects.sum() > FEW_OUTPUTS
    ):  # one look clears most of them, where a look for each would cost their square
        suspects &= (at(surface, F + _LOOK_AHEAD * way).totals.slope < faded) | ~point.is_balanced(BALANCED)
    for output in np.flatnonzero(suspects):
        step = np.where(np.arange(len(F)) == output, way, 0)
        fading = at(surface, F + _LOOK_AHEAD * step).totals.slope[output] < faded[output]
        if fading or not point.is_balanced(BALANCED)[output]:
            share = _share_before_plateau(surface, F - step, step, int(output))
            F -= (1 - share * follows) * step * (share < 1)
    held = F != point.F
    return _descend(surface, at(surface, F), directions[directions @ held == 0]) if held.any() else point


def _share_before_plateau(surface: Surface, F: np.ndarray, step: np.ndarray, output: int) -> float:
    """How much of the step leaves this output a gradient."""
    shares, steepest = 0.5 ** np.arange(_HALVINGS, -1, -1), 0.0
    for last, share in zip([0.0, *shares], shares, strict=False):
        slope = at(surface, F + share * step).totals.slope[output]
        steepest = float(np.fmax(steepest, slope))
        if slope < PLATEAU * steepest:
            return float(last)
    return 1.0


def _descend(surface: Surface, point: Constant, directions: np.ndarray) -> Constant:
    """Newton's steps in all the directions at once where the loss is convex, and else one direction at a time."""
    hessian, last = None, np.inf
    for _ in range(MAX_SWEEPS):
        before, totals = point, point.totals
        gradient, slope = directions @ totals.gradient, directions @ totals.slope
        if point.loss == np.inf or (np.abs(gradient) <= max(_EXACT, NOISE * surface.precision) * slope).all():
            break
        step = None
        if len(directions) > 1 and (directions @ totals.curvature > 0).all():
            # Among many outputs a Hessian costs a dozen evaluations, so it is kept while its steps do well.
            left = np.abs(gradient).sum()
            if hessian is None or len(directions) <= FEW_OUTPUTS or left > _CONTRACTED * last:
                hessian = directions @ surface.moments(point.F)[0] @ directions.T
            step, last = _newton_step(hessian, gradient), left
        if step is not None:
            point = _line_search(surface, point, step @ directions)
        elif len(directions) > FEW_OUTPUTS and (directions.sum(1) == 1).all():
            apart = _bisect_together(surface, point, directions.any(0))
            if apart.loss < point.loss and (apart.is_balanced(BALANCED) | ~directions.any(0)).all():
                return apart
        for direction in directions if point is before else ():
            gradient, curvature = direction @ point.totals.gradient, direction @ point.totals.curvature
            size = abs(gradient) / curvature
            size = size if 0 < size < np.inf else typical_step(point.totals)[direction.argmax()]
            point = _line_search(surface, point, -np.sign(gradient) * size * direction)
        rough = len(directions) > 1 and (step is None or point.is_irregular)
        if (rough and before.loss - point.loss <= _FADED * abs(point.loss)) or np.allclose(
            point.F, before.F, rtol=4 * np.finfo(float).eps, atol=0
        ):
            break
    return point


def _bisect_together(surface: Surface, origin: Constant, free: np.ndarray) -> Constant:
    """Where each output's slope turns, which is the minimum if they have a loss each, as quantiles do."""
    way, trial, stride = -np.sign(origin.totals.gradient) * free, typical_step(origin.totals), 2.0
    low, high = np.zeros_like(trial), np.where(way != 0, np.inf, 0)
    for _ in range(_BISECTIONS):
        descends = way * at(surface, origin.F + way * trial).totals.gradient < 0
        low, high = np.where(descends, trial, low), np.where(descends, high, np.minimum(trial, high))
        trial, stride = _next_trial(low, high, stride)
        if (high <= low * (1 + _FADED)).all():
            break
    return at(surface, origin.F + way * low)


def _next_trial(low: ArrayLike, high: ArrayLike, stride: float) -> tuple[np.ndarray, float]:
    """Within a bracket, or beyond its one end; and the next stride."""
    low, high = np.asarray(low), np.asarray(high)
    inwards = np.where(low > 0, np.sqrt(low) * np.sqrt(high), high / stride)
    return np.where(high == np.inf, low * stride, inwards), min(stride**2, _LONGEST_STRIDE)


def _newton_step(hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray | None:
    scale, scaled, least = scaled_hessian(hessian)
    if not least >= -_CONCAVE:
        return None
    return -np.linalg.pinv(scaled, rcond=IGNORED, hermitian=True) @ (gradient / scale) / scale


@np.errstate(all="ignore")
def scaled_hessian(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Each output's scale, the Hessian with a diagonal of ones, and its least eigenvalue; NaN if there is none."""
    scale = np.sqrt(np.diag(hessian))
    scaled = hessian / np.outer(scale, scale)
    return scale, scaled, np.linalg.eigvalsh(scaled)[0] if np.isfinite(scaled).all() else np.nan


def _line_search(surface: Surface, origin: Constant, step: np.ndarray) -> Constant:
    """A point along `step` where the slope has all but vanished, or else the last one before it turns."""
    first_slope = origin.totals.gradient @ step
    best, low, high, trial, stride = origin, 0.0, np.inf, 1.0, 2.0
    while first_slope < 0 and high > low * (1 + _EXACT) and high > _SHORTEST_SHARE:
        F = origin.F + trial * step
        if high < np.inf and np.array_equal(F, best.F):
            break
        point = at(surface, F)
        if point.totals.loss[0] == -np.inf or not np.abs(F).max() < _HUGE:
            raise Unbounded(
                "the loss falls without limit as F moves, so it has no minimum; check its sign, "
                "and that it takes (y, F)"
            )
        slope = point.totals.gradient @ step
        no_worse = point.loss <= origin.loss + ROUNDING * abs(origin.loss)
        if no_worse and abs(slope) <= -_LEVELLED * first_slope:
            return point
        if no_worse and slope < 0:
            best, low = point, trial
        else:
            high = trial
        following, stride = _next_trial(low, high, stride)
        trial = float(following)
    return best
