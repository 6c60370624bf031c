"""One run of boosting on fixed rows, advanced in chunks of rounds."""

import dataclasses
import time
from typing import Any

import jax
import numpy as np

from taylorjax.boosting import programs
from taylorjax.boosting.binning import BinnedColumn
from taylorjax.boosting.job import Job
from taylorjax.boosting.layout import Trees
from taylorjax.boosting.rounds import chunk_capacity
from taylorjax.boosting.state import Progress, Rows, Scores, Settings, needs_damping
from taylorjax.boosting.tree import Plan

# A compiled loop cannot be interrupted, so chunks of rounds are sized to last about this long.
CHUNK_SECONDS = 0.5
# Each chunk takes its working memory afresh, so it runs a few rounds even if they last this long.
FEW_ROUNDS, LONGEST_SECONDS = 12, 3.0


@dataclasses.dataclass
class Run:
    job: Job
    plan: Plan
    rows: Rows
    bins: Any
    settings: Settings
    scores: Scores
    progress: Progress
    start: np.ndarray
    mixing: np.ndarray
    columns: list[BinnedColumn]
    weights: np.ndarray  # of the training rows and of the held-out ones
    losses: list[np.ndarray]  # their summed losses, at the start and after each round
    trees: list[Trees] = dataclasses.field(default_factory=list)
    held_slopes: list[np.ndarray] = dataclasses.field(default_factory=list)
    chunk: int = 2
    waits_long: bool = False

    @property
    def rounds(self) -> int:
        return len(self.losses) - 1

    def advance(self, most: int, resting: np.ndarray) -> None:
        """Run one chunk, of at most so many rounds, in which the `resting` outputs stay as they are."""
        cluster = self.job.cluster
        self.settings = self.settings._replace(resting=cluster.everywhere(resting))
        if (
            not self.plan.damps
            and needs_damping(jax.tree.map(np.asarray, self.progress), self.job.options.order == 1).any()
        ):
            self.plan = dataclasses.replace(self.plan, damps=True)
        count, began = min(most, self.chunk), time.perf_counter()
        self.scores, self.progress, records = programs.run_rounds(
            self.plan,
            cluster.mesh,
            self.rows,
            self.bins,
            self.settings,
            self.scores,
            self.progress,
            np.int64(count),
        )
        while self.waits_long and not self.progress.round.is_ready():
            time.sleep(0.01)  # unlike JAX's own wait, this lets Ctrl-C through
        done = int(self.progress.round) - self.rounds
        trees, losses, held_slopes = jax.tree.map(lambda array: np.asarray(array)[:done].copy(), records)
        self.trees.append(Trees(*(array.reshape(-1, *array.shape[2:]) for array in trees)))
        self.losses.extend(losses)
        self.held_slopes.extend(held_slopes)
        seconds = max(cluster.exchange(time.perf_counter() - began))
        limit = chunk_capacity(self.plan.depth, self.job.outputs)
        pace = seconds / max(done, 1)
        self.chunk = int(
            np.clip(max(CHUNK_SECONDS / pace, min(FEW_ROUNDS, LONGEST_SECONDS / pace)), 1, limit)
        )
        self.waits_long = self.chunk * pace > 2 * CHUNK_SECONDS
