"""One run of boosting on fixed rows, advanced in chunks of rounds."""

import dataclasses
import time
from typing import NamedTuple

import jax
import numpy as np

from taylorjax.boosting.model.assembly import Draft
from taylorjax.boosting.train import compiled
from taylorjax.boosting.train.rounds import chunk_capacity
from taylorjax.boosting.train.state import Fixed, Progress, Scores, needs_damping
from taylorjax.boosting.tree.growth import Plan
from taylorjax.boosting.tree.layout import Trees
from taylorjax.inputs.cluster import Cluster
from taylorjax.progress import Pacer

CHUNK_SECONDS = 0.5
# Each chunk takes its working memory afresh, so it runs a few rounds even if they last longer.
FEW_ROUNDS = 12


class Curves(NamedTuple):
    """What a run has measured. Each pair is of the training rows and of the held-out ones."""

    weights: np.ndarray
    losses: list[np.ndarray]  # summed, at the start and after each round


@dataclasses.dataclass
class Trainer:
    plan: Plan
    cluster: Cluster
    fixed: Fixed
    state: tuple[Scores, Progress]
    blank: Draft
    curves: Curves

    def __post_init__(self) -> None:
        capacity = chunk_capacity(self.plan.depth, len(self.blank.outputs))
        self._chunks = [self.blank.trees]
        self._pacer = Pacer(CHUNK_SECONDS, capacity, steps=2, fewest=FEW_ROUNDS)

    @property
    def rounds(self) -> int:
        return len(self.curves.losses) - 1

    def draft(self, rounds: int) -> Draft:
        """What the first so many rounds have learnt."""
        count = rounds * len(self.blank.outputs)
        trees = Trees(*(np.concatenate(arrays)[:count] for arrays in zip(*self._chunks, strict=True)))
        return self.blank._replace(trees=trees)

    def advance(self, most: int) -> None:
        """Run one chunk, of at most so many rounds."""
        cluster, signs = self.cluster, (self.state[1], self.fixed.recipe.stepping.first_order)
        if not self.plan.damps and needs_damping(*jax.tree.map(np.asarray, signs)).any():
            self.plan = dataclasses.replace(self.plan, damps=True)
        count, began = np.int64(min(most, self._pacer.steps)), time.perf_counter()
        scores, progress, records = compiled.run_rounds(
            self.plan, cluster.mesh, self.fixed, *self.state, count
        )
        self.state = scores, progress
        self._pacer.wait(progress.round)
        done = int(progress.round) - self.rounds
        trees, losses = jax.tree.map(lambda array: np.asarray(array)[:done].copy(), records)
        self._chunks.append(Trees(*(array.reshape(-1, *array.shape[2:]) for array in trees)))
        self.curves.losses.extend(losses)
        self._pacer.note(done, max(cluster.exchange(time.perf_counter() - began)))
