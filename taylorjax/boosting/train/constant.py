"""The constant that minimises the loss: a forest's start, and the shift that sets its level.

`minimize` needs a smooth loss and a compilation of its own. This search follows slopes on the host, so it also
finds medians and quantiles, and it reuses the evaluation that boosting compiles anyway.
"""

import contextlib
from typing import NamedTuple

import jax
import numpy as np

from taylorjax.boosting.data.bins import in_edge_sample
from taylorjax.boosting.train.state import is_flat
from taylorjax.boosting.train.surface import Surface
from taylorjax.boosting.tree.layout import Totals

MAX_SWEEPS = 40
# An output is on a plateau once its rows keep only this share of their gradient.
PLATEAU = 0.01
# Sums over the rows that agree to this share are equal but for rounding.
_ROUNDING = 1e-12
# Rows that pull both ways to within this share are at a minimum, even if it is a kink.
_BALANCED = 0.05
# A line search ends where this share of the slope is left, and sweeps end when they gain this share of the loss.
_LEVELLED, _FADED = 0.1, 1e-7
# Eigenvalues of the scaled Hessian within this of zero are directions that the loss ignores.
IGNORED = 1e-9


class Unbounded(ValueError):
    """The loss has no lower limit."""


class _Point(NamedTuple):
    F: np.ndarray
    totals: Totals

    @property
    def loss(self) -> float:
        finite = np.isfinite(self.totals.loss[0]) and np.isfinite(self.totals.slope).all()
        return float(self.totals.loss[0]) if finite else np.inf


@np.errstate(all="ignore")
def find_start(surface: Surface, guess: np.ndarray | None) -> np.ndarray:
    """The best constant near the guess, or else the best that some likely places lead to."""
    outputs = len(surface.outputs)
    point = _at(surface, np.zeros(outputs) if guess is None else guess)
    # A loss that ignores a constant, as Cox's does, has no better one.
    if guess is not None or (point.totals.slope.all() and _is_balanced(point, _ROUNDING).all()):
        return _minimum(surface, point, np.eye(outputs)).F
    twins = _twins(point)
    if not _is_irregular(point):
        point = _minimum(surface, point, twins)
    if point.loss == np.inf or _is_irregular(point) or not _is_balanced(point, _BALANCED).all():
        patterns = [np.ones(outputs), twins[0]][: min(outputs, 2)]
        others = [_at(surface, value * pattern) for value in _landmarks(surface) for pattern in patterns]
        point = _minimum(surface, _lowest([*others, point]), twins)
    if len(twins) == outputs:
        return point.F
    # Twins, such as a mixture's components, are now at a saddle. Each set in turn is spread by its own scale.
    candidates = []
    weight = surface.cluster.total(surface.parts[0].take(surface.parts[0].weight).sum())
    for members in twins[twins.sum(1) > 1] > 0:
        F = point.F.copy()
        F[members] += np.linspace(-0.5, 0.5, members.sum()) * np.sqrt(
            weight / point.totals.curvature[members]
        )
        with contextlib.suppress(Unbounded):  # a component has shrunk to a single value
            candidates.append(_minimum(surface, _at(surface, F), np.eye(outputs)))
    return _lowest([point, *candidates]).F


@np.errstate(all="ignore")
def best_shift(surface: Surface, origin: np.ndarray, free: np.ndarray, follows: bool) -> np.ndarray:
    """The best constant near `origin` for the `free` outputs.

    One whose best value is infinite stays as it is, or `follows` that way for as long as it has a gradient.
    """
    try:
        return _short_of_plateaus(surface, _at(surface, origin), np.eye(len(origin))[free], follows).F
    except Unbounded:
        return origin


def typical_step(totals: Totals) -> np.ndarray:
    """A first guess at each output's scale: the step along which its slope would use up the whole loss."""
    with np.errstate(all="ignore"):
        step = np.abs(totals.loss) / totals.slope
    return np.where(np.isfinite(step) & (step > 0), step, 1.0)


def _at(surface: Surface, F: np.ndarray) -> _Point:
    return _Point(F, surface.at(F)[1])


def _lowest(points: list[_Point]) -> _Point:
    """Among equal minima, the first one is the same at every scale of the loss and of y."""
    least = min(point.loss for point in points)
    return next(point for point in points if point.loss <= least + _ROUNDING * abs(least))


def _twins(point: _Point) -> np.ndarray:
    """Directions that move together the outputs that a loss which is not convex cannot tell apart.

    While there are any, outputs with no curvature stay where they are: the weights of twins do not matter.
    """
    sums = np.array(point.totals[:3]).T
    if not (_is_irregular(point) and np.isfinite(sums).all()):
        return np.eye(len(sums))
    alike = np.isclose(sums[:, None], sums, rtol=_ROUNDING, atol=0).all(2) & (point.totals.curvature > 0)
    curved = (
        point.totals.curvature > _ROUNDING * np.where(alike.sum(1) > 1, point.totals.curvature, np.inf).min()
    )
    return 1.0 * alike[np.unique(alike[curved].argmax(1))] if curved.any() else np.eye(len(sums))


def _landmarks(surface: Surface) -> list[float]:
    """Scores at which a loss that is flat, not convex or undefined at zero may come near its minimum."""
    train, cluster = surface.parts[0], surface.cluster
    chosen = train.rows[in_edge_sample(train.ids, cluster)]
    mine = [column[chosen] for column in jax.tree.leaves(train.y) if column.ndim == 1][:4]
    weight, *columns = cluster.gather(train.weight[chosen], *mine)
    values = [
        float(value)
        for column in columns
        for value in np.quantile(column, [0.5, 0.25, 0.75], weights=weight, method="inverted_cdf")
    ]
    logs = [np.log(value) for value in values[::3] if value > 0]
    return [value for value in dict.fromkeys([*values, *logs, 0.5, 1.0]) if np.isfinite(value)]


def _is_balanced(point: _Point, share: float) -> np.ndarray:
    totals = point.totals
    return (np.abs(totals.gradient) <= share * totals.slope) & (totals.slope + totals.curvature > 0)


def _is_irregular(point: _Point) -> bool:
    return bool((is_flat(point.totals) | (point.totals.curvature == 0)).any())


def _minimum(surface: Surface, origin: _Point, directions: np.ndarray) -> _Point:
    if len(origin.F) == 1:
        return _descend(surface, origin, directions)
    return _short_of_plateaus(surface, origin, directions, follows=True)


def _short_of_plateaus(surface: Surface, origin: _Point, directions: np.ndarray, follows: bool) -> _Point:
    """A shape parameter's best constant may be infinite, and no tree could bring it back from there."""
    point = _descend(surface, origin, directions)
    F, way = point.F.copy(), point.F - origin.F
    # An output that has kept its gradient is on no plateau, and one that has lost it may be at its minimum.
    for output in np.flatnonzero((way != 0) & (point.totals.slope < origin.totals.slope)):
        step = np.where(np.arange(len(F)) == output, way, 0)
        fading = _at(surface, F + step / 8).totals.slope[output] < point.totals.slope[output] * PLATEAU ** (
            1 / 16
        )
        if fading or not _is_balanced(point, _BALANCED)[output]:
            share = _share_before_plateau(surface, F - step, step, int(output))
            F -= (1 - share * follows) * step * (share < 1)
    held = F != point.F
    return _descend(surface, _at(surface, F), directions[directions @ held == 0]) if held.any() else point


def _share_before_plateau(surface: Surface, F: np.ndarray, step: np.ndarray, output: int) -> float:
    """How much of the step leaves this output a gradient."""
    shares, steepest = 0.5 ** np.arange(10, -1, -1), 0.0
    for last, share in zip([0.0, *shares], shares, strict=False):
        slope = _at(surface, F + share * step).totals.slope[output]
        steepest = float(np.fmax(steepest, slope))
        if slope < PLATEAU * steepest:
            return float(last)
    return 1.0


def _descend(surface: Surface, point: _Point, directions: np.ndarray) -> _Point:
    """Newton's steps in all the directions at once where the loss is convex, and else one direction at a time."""
    for _ in range(MAX_SWEEPS):
        before, totals = point, point.totals
        gradient, slope = directions @ totals.gradient, directions @ totals.slope
        if point.loss == np.inf or (np.abs(gradient) <= _ROUNDING / 10 * slope).all():
            break
        step = None
        if len(directions) > 1 and (directions @ totals.curvature > 0).all():
            step = _newton_step(directions @ surface.moments(point.F)[0] @ directions.T, gradient)
        if step is not None:
            point = _line_search(surface, point, step @ directions)
        for direction in directions if point is before else ():
            gradient, curvature = direction @ point.totals.gradient, direction @ point.totals.curvature
            size = abs(gradient) / curvature
            size = size if 0 < size < np.inf else typical_step(point.totals)[direction.argmax()]
            point = _line_search(surface, point, -np.sign(gradient) * size * direction)
        rough = len(directions) > 1 and (step is None or _is_irregular(point))
        if (rough and before.loss - point.loss <= _FADED * abs(point.loss)) or np.allclose(
            point.F, before.F, rtol=1e-15, atol=0
        ):
            break
    return point


def _newton_step(hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray | None:
    scale = np.sqrt(np.diag(hessian))
    scaled = hessian / np.outer(scale, scale)
    if not np.isfinite(scaled).all() or np.linalg.eigvalsh(scaled)[0] < -1e-6:
        return None
    inverse = np.linalg.pinv(scaled, rcond=1e-10 if len(scale) == 2 else 1e-7, hermitian=True)
    return -inverse @ (gradient / scale) / scale


def _line_search(surface: Surface, origin: _Point, step: np.ndarray) -> _Point:
    """A point along `step` where the slope has all but vanished, or else the last one before it turns."""
    first_slope = origin.totals.gradient @ step
    best, low, high, trial, stride = origin, 0.0, np.inf, 1.0, 2.0
    while first_slope < 0 and high > low * (1 + 1e-13) and high > 1e-30:
        F = origin.F + trial * step
        if high < np.inf and np.array_equal(F, best.F):
            break
        point = _at(surface, F)
        if point.totals.loss[0] == -np.inf or not np.abs(F).max() < 1e300:
            raise Unbounded(
                "the loss falls without limit as F moves, so it has no minimum; check its sign, "
                "and that it takes (y, F)"
            )
        slope = point.totals.gradient @ step
        no_worse = point.loss <= origin.loss + _ROUNDING * abs(origin.loss)
        if no_worse and abs(slope) <= -_LEVELLED * first_slope:
            return point
        if no_worse and slope < 0:
            best, low = point, trial
        else:
            high = trial
        trial = low * stride if high == np.inf else np.sqrt(low) * np.sqrt(high) if low else high / stride
        stride = min(stride**2, 1e10)
    return best
