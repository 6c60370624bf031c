"""The profile: the least loss with some parameters held, followed outwards from the minimum."""

import dataclasses
import heapq
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from taylorjax.optimize.judging import Outcome
from taylorjax.optimize.verdict.status import Ending, Status, status_of

# An end is found to this share of its height. A secant step's error is about the product of the last two misses.
_CLOSE = 1e-4
# A stride goes at most this many times as far from the estimate, so that each solve starts near its answer.
_GROWTH = 4
# The edge of the loss's domain, or a jump, is found to this share of a standard error.
_EDGE = 1e-6
# A profile has levelled off if a stride gains less than the last, and under this share of what is still to climb.
_LEVELLED = 1e-4
# A rise below this share of the one wanted may be rounding. Such a profile is level if it lasts for the second number
# of first strides: further still, the other parameters would have no digits left to cancel it with.
_NO_RISE, _FURTHEST = 1e-6, 1e9
# A fall of this much, in squared standard errors, shows a better minimum and not an inexact one.
_BETTER = 0.01
# A height within this share of the distance in standard errors is as expected, which noise would hardly be.
_EXPECTED = 0.25
# Rounding by more than this share of the rise wanted leaves an end with one digit or none.
_BLURRED = 0.1
# Noise so many times that at the estimate comes from being far out. That is the horizon, and a profile that comes
# within the second share of it without rising enough is open.
_NOISIER, _NEAR_HORIZON = 10, 0.1
# Enough to halve a stride through all the digits of a float, at a few solves each.
_MOST_SOLVES = 200
_SOLVED = Ending.MINIMUM, Ending.KINK, Ending.LIMIT


class _Station(NamedTuple):
    theta: np.ndarray
    deviance: float  # twice the rise in the loss, over the dispersion
    ending: int
    violates: bool = False

    @property
    def height(self) -> float:
        """For a quadratic loss, the distance in standard errors."""
        return float(np.sqrt(np.maximum(self.deviance, 0)))


@dataclasses.dataclass(frozen=True)
class Profile:
    """All vectors are flat."""

    solve: Callable[[np.ndarray, np.ndarray, np.ndarray], Outcome]  # from a start, between two bounds
    noise: Callable[[np.ndarray, np.ndarray], float]  # in the loss, at the end of a stride
    eps: float
    lower: np.ndarray
    upper: np.ndarray
    outcome: Outcome
    covariance: np.ndarray
    dispersion: np.ndarray
    names: list[str]

    def end(self, place: int, sign: int, height: float) -> float:
        """Where the profile first reaches this height on one side: else its bound, which may be infinite."""
        centre, wall = self._centre, (self.upper if sign > 0 else self.lower)[place]
        if centre.theta[place] == wall:
            return wall
        if centre.ending not in _SOLVED or not height * self.dispersion[place] > 0:
            return centre.theta[place] if self.dispersion[place] == 0 else np.nan
        if self.outcome.heading[place] == sign:
            return wall
        if self._rounding(place) > _BLURRED * height**2:
            raise ValueError(
                f"The loss, {float(self.outcome.loss):.6g}, rounds by too much to show the rise that ends an interval. "
                'Use float64, take a constant out of the loss, or use method="wald".'
            )
        return sign * self._climb(place, sign, height, sign * wall)

    def _climb(self, place: int, sign: int, height: float, wall: float) -> float:
        """Positions are multiplied by the sign, so that onwards is always up."""

        def position(station: _Station) -> float:
            return sign * float(station.theta[place])

        inside = last = self._centre
        slope, error, origin = self._slope(place), np.sqrt(self.covariance[place, place]), position(inside)
        first = stride = height * error if error > 0 else abs(origin) or 1.0
        missed = 0.0 if error > 0 else 1.0  # the first miss is all that there is of a parabola's own error
        outside, longest, gain, is_horizon = np.inf, np.inf, -np.inf, False
        for _ in range(_MOST_SOLVES):
            here = position(inside)
            goal = min(here + min(stride, longest), wall)
            found = self._at({place: sign * goal}, inside.theta + slope * (sign * goal - inside.theta[place]))
            finest, guess = _EDGE * (error if error > 0 else abs(here) or first), np.inf
            expected = abs(found.height * error - (goal - origin)) <= _EXPECTED * (goal - origin)
            if not expected and self._is_blurred(place, found, height):
                outside, is_horizon = goal, True  # nothing that was seen further out can be trusted
            elif not (found.ending in _SOLVED or (found.height < height and _is_feasible(found))):
                # Even an unfinished solve shows a point to be inside. This one does not, so try from nearer by.
                if goal - here <= finest:
                    return np.nan if _is_feasible(found) else here
                longest = (goal - here) / _GROWTH
                continue
            else:
                self._check_no_better(place, found)
                run, climb = goal - position(last), found.height - last.height
                guess, last = goal + (height - found.height) * run / climb if climb else np.inf, found
                miss = abs(found.height / height - 1)
                if miss * max(miss, missed) <= _CLOSE or miss * height**2 <= self._rounding(place):
                    return min(guess if abs(guess - goal) <= abs(run) else goal, wall)
                missed = min(miss, 1)
                slope = (self.outcome.heading == 0) * (found.theta - inside.theta) / (sign * (goal - here))
                if found.height > height:
                    outside, is_horizon = goal, False
                else:
                    before, gain = gain, found.deviance - inside.deviance
                    level = (
                        _has_levelled(found.deviance, gain, before, height)
                        or goal - origin > _FURTHEST * first
                    )
                    # Strides that something has shortened gain little anyway.
                    if goal == wall or (level and goal > 0 and outside == longest == wall == np.inf):
                        return wall
                    inside, longest, here = found, 2 * longest, goal
            if outside - here <= (_NEAR_HORIZON * (here - origin) if is_horizon else finest):
                return wall if is_horizon else here
            limit = min(outside, origin + _GROWTH * (here - origin)) if here > origin else outside
            stride = (
                guess if here < guess < limit else limit if limit < outside else (here + outside) / 2
            ) - here
        return np.nan

    def on_grid(self, axes: dict[int, np.ndarray], highest: float) -> np.ndarray:
        """The deviance on a grid of held values, spreading from the estimate until it exceeds `highest`; else NaN."""
        shape, centre = tuple(map(len, axes.values())), self._centre
        nearest = tuple(int(np.argmin(np.abs(axis - centre.theta[place]))) for place, axis in axes.items())
        deviance, queue, seen = np.full(shape, np.nan), [(0.0, nearest, centre.theta)], {nearest}
        while queue:
            _, cell, start = heapq.heappop(queue)
            found = self._at({place: axes[place][i] for place, i in zip(axes, cell, strict=True)}, start)
            deviance[cell] = found.deviance if found.ending in _SOLVED else np.nan
            if deviance[cell] <= highest or cell == nearest:
                around = (range(max(i - 1, 0), min(i + 2, n)) for i, n in zip(cell, shape, strict=True))
                for other in set(itertools.product(*around)) - seen:
                    seen.add(other)
                    heapq.heappush(queue, (deviance[cell], other, found.theta))
        return deviance

    @property
    def _centre(self) -> _Station:
        return _Station(np.asarray(self.outcome.theta), 0.0, int(self.outcome.ending))

    def _slope(self, place: int) -> np.ndarray:
        """How the other parameters' best values move with this one, at first."""
        variance = self.covariance[place, place]
        return np.nan_to_num(self.covariance[place] / (variance if variance > 0 else np.nan))

    def _at(self, held: dict[int, float], start: np.ndarray) -> _Station:
        lower, upper, places = self.lower.copy(), self.upper.copy(), list(held)
        lower[places] = upper[places] = list(held.values())
        found = self.solve(np.clip(start, lower, upper).astype(lower.dtype), lower, upper)
        deviance = 2 * float(found.loss - self.outcome.loss) / float(np.mean(self.dispersion[places]))
        return _Station(np.asarray(found.theta), deviance, int(found.ending), bool(found.violation))

    def _rounding(self, place: int) -> float:
        """Of a deviance, at the least."""
        return 2 * self.eps * abs(float(self.outcome.loss)) / self.dispersion[place]

    def _noise(self, place: int, station: _Station, stride: np.ndarray) -> float:
        """The largest change in the deviance there that may be none."""
        return 2 * float(self.noise(station.theta, stride)) / self.dispersion[place]

    def _is_blurred(self, place: int, found: _Station, height: float) -> bool:
        """Far out, large terms cancel, and the loss rises and falls by noise alone."""
        if not _is_feasible(found):
            return False
        noise = self._noise(place, found, found.theta - self._centre.theta)
        if not noise > max(_BLURRED * height**2, self.eps**0.5 * found.deviance):
            return False
        return noise > _NOISIER * self._noise(place, self._centre, 0 * found.theta)

    def _check_no_better(self, place: int, found: _Station) -> None:
        if found.deviance >= -_BETTER or (found.violates and found.ending not in _SOLVED):
            return
        if found.deviance < -self._noise(place, found, found.theta - self._centre.theta):
            raise ValueError(
                f"The profile has found a lower loss at {self.names[place]} = {found.theta[place]:.6g}, so the fit is "
                "only a local minimum. Fit again from there, or bound the parameter."
            )


def _has_levelled(deviance: float, gain: float, before: float, height: float) -> bool:
    return deviance > _NO_RISE * height**2 and gain <= min(before, _LEVELLED * (height**2 - deviance))


def _is_feasible(station: _Station) -> bool:
    return status_of(station.ending) not in (Status.BAD_START, Status.INFEASIBLE)
