"""The held-out rows' word on a set of scores: the level that suits them, and whether they beat another set."""

from typing import NamedTuple

import jax
import numpy as np

from taylorjax.boosting.data.dataset import Part
from taylorjax.boosting.train.constant import best_shift
from taylorjax.boosting.train.surface import Setup, place


class Verdict(NamedTuple):
    scores: list[np.ndarray]  # of each judge's held-out rows, before the level
    level: np.ndarray
    losses: np.ndarray  # of all those rows, after it
    loss: float  # their mean


class Jury:
    """All the judges' held-out rows, as one table."""

    def __init__(self, setup: Setup, held: list[Part]) -> None:
        y = jax.tree.map(lambda *columns: np.concatenate(columns), *(jax.tree.map(p.take, p.y) for p in held))
        self.weight = np.concatenate([part.take(part.weight) for part in held])
        self.surface = place(setup, [Part(None, y, self.weight, np.arange(len(self.weight)), 0)], [])
        (units,) = setup.data.cluster.gather(np.concatenate([part.units for part in held]))
        self.units, self.tallied = np.unique(units, return_inverse=True)[1], setup.data.tallied

    def hear(self, scores: list[np.ndarray], level: np.ndarray, free: np.ndarray, follows: bool) -> Verdict:
        """Set the level of the `free` outputs anew, shrunk by James and Stein's factor where the evidence is weak."""
        surface, level = self.surface.moved_to(scores), np.where(free, 0, level)
        shift = best_shift(surface, level, free, follows) - level
        if shift.any():
            z = np.array([self._deviations(g) for g in surface.of_part(surface.at(level)[0].g)[shift != 0]])
            level = level + shift * (1 - len(z) / max(z @ z, len(z)))
        losses = surface.of_part(surface.at(level)[0].loss)
        total, weight = surface.cluster.total(np.array([self.weight @ losses, self.weight.sum()]))
        return Verdict(scores, level, losses, total / weight)

    def prefers(self, new: Verdict, old: Verdict) -> bool:
        """Whether the loss is lower by more than a standard error."""
        return self._deviations(old.losses - new.losses) > 1

    def _deviations(self, values: np.ndarray) -> float:
        """How many standard errors the weighted sum is above zero. Rows that belong together count as one."""
        values, weight = self.surface.cluster.gather(values, self.weight)
        with np.errstate(all="ignore"):
            values = values / np.abs(values).max()
            sums = np.sqrt(weight) * values if self.tallied else np.bincount(self.units, weight * values)
            return float(np.nan_to_num(weight @ values / np.sqrt(sums @ sums)))
