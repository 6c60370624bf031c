"""How the rows pull on a fit at its start: how unevenly, and how far."""

from typing import NamedTuple

import numpy as np

from taylorjax.boosting.data.dataset import Dataset, Part
from taylorjax.boosting.train.state import FLAT_SHARE, Scores
from taylorjax.boosting.train.surface import Surface

# A row is wild if it holds this share of all the squared gradient. It would decide any sum over rows alone.
_WILD = 1 / 3
# Once those are set aside the next may be wild, up to so many times; and once for so many rows, as few are all wild.
_PASSES, _ROWS_PER_PASS = 3, 100
# The mean square of a normal deviate, over the square of its mean size.
_NORMAL_UNEVENNESS = np.pi / 2
# Down an exponential, Newton's steps never shrink. A row lags if its own minimum is more than the first number of
# them away, which a hundred rounds at the usual rate do not cover, yet within the second.
_LAGGING = 8, 128


def tame_rows(data: Dataset, part: Part, g: np.ndarray) -> np.ndarray:
    """Which rows are not wild."""
    return _tame(data, *_pulls(data, part, g))


def _tame(data: Dataset, counts: np.ndarray, squares: np.ndarray) -> np.ndarray:
    squares, tame = counts * squares, np.ones(len(counts), bool)
    for _ in range(min(_PASSES, data.cluster.total(len(tame)) // _ROWS_PER_PASS)):
        tame &= (squares <= _WILD * data.cluster.total(squares @ tame)[:, None]).all(0)
    return tame


def rarity(data: Dataset, g: np.ndarray) -> float:
    """How many training rows say as much as one with normal noise. It is about 1 / (6p) for events of chance p."""
    counts, squares = _pulls(data, data.parts[0], g)
    counts, squares = counts * _tame(data, counts, squares), squares.sum(0)
    total, first, second = data.cluster.total(
        np.array([counts.sum(), counts @ np.sqrt(squares), counts @ squares])
    )
    return max(1.0, total * second / first**2 / _NORMAL_UNEVENNESS) if first > 0 else 1.0


def _pulls(data: Dataset, part: Part, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many rows each one stands for, and the square of each one's pull, scaled so that none overflows."""
    weight = part.take(part.weight)
    counts, pull = (weight, g) if data.weights_count else (np.ones(len(weight)), weight * g)
    largest = np.max(data.cluster.exchange(np.abs(pull).max(1, initial=0, keepdims=True)), axis=0)
    return counts, (pull / np.where(largest > 0, largest, 1)) ** 2


class Tails(NamedTuple):
    quadratic: bool  # the curvature stays as it is
    lagging: bool  # many rows have a minimum of their own, but far down an exponential


def read_tails(surface: Surface, scores: Scores) -> Tails:
    """What the loss of one output does along each row's own Newton step."""
    F, g, h = (surface.of_part(array) for array in (scores.F, scores.g, scores.h))

    def after(steps: int) -> tuple[np.ndarray, np.ndarray]:
        there = surface.moved_to([F + steps * step]).at(np.zeros(1))[0]
        return surface.of_part(there.g) * np.sign(step), surface.of_part(there.h)

    def are_many(rows: np.ndarray) -> bool:
        count, of = surface.cluster.total(np.array([np.count_nonzero(rows), rows.size]))
        return bool(count > FLAT_SHARE * of)

    with np.errstate(all="ignore"):
        step = np.where(h > 0, -g / h, 0)
        slope, curvature = after(_LAGGING[0])
        if not are_many(curvature != h):
            return Tails(quadratic=True, lagging=False)
        return Tails(False, are_many(slope < 0) and are_many((slope < 0) & (after(_LAGGING[1])[0] > 0)))
