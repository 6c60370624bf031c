"""Advancing runs, for a number of rounds or until their held-out loss stalls."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from taylorjax.boosting import kernels
from taylorjax.boosting.data.folds import FOLDS
from taylorjax.boosting.options import Options, most_rounds
from taylorjax.boosting.train.trainer import Trainer
from taylorjax.progress import progress_bar

# These count rounds times the learning rate. The search ends after PATIENCE without progress, or HORIZON in all.
PATIENCE, HORIZON = 3.0, 200.0
# Progress is a gain of at least this share of all so far, so that a loss that only fades does not run to the end.
_PROGRESS = 1e-7


def best_rounds(runs: list[Trainer], options: Options, outputs: int) -> int:
    """Advance the runs in step, and return the number of rounds at which their held-out loss is least."""
    rate, limit = options.learning_rate, options.max_rounds if options.rounds is None else options.rounds
    patience = int(np.clip(PATIENCE / rate, 20, 500))
    if limit is None:
        limit = int(
            min(np.clip(HORIZON / rate, 1000, 20_000), most_rounds(options.max_depth, outputs) // FOLDS)
        )
    with (
        ThreadPoolExecutor(kernels.thread_count()) as pool,
        progress_bar(options.rounds, "choosing rounds", "round") as bar,
    ):
        while (done := runs[0].rounds) < limit:
            # The first window compiles, which every thread would otherwise do for itself.
            each = pool.map if done and len(runs) > 1 and runs[0].plan.kernels.takes_one_core else map
            list(each(functools.partial(_run_until, min(done + patience // 2, limit)), runs))
            bar.update(runs[0].rounds - done)
            best = np.fmin.accumulate(mean_curve(runs, held_out=True))
            stalled = len(best) > patience and best[-1 - patience] - best[-1] <= _PROGRESS * (
                best[0] - best[-1]
            )
            if stalled and options.rounds is None:
                break
    return int(np.nanargmin(mean_curve(runs, held_out=True)))


def follow(run: Trainer, rounds: int) -> Trainer:
    with progress_bar(rounds, "boosting", "round") as bar:
        while run.rounds < rounds:
            run.advance(rounds - run.rounds)
            bar.update(run.rounds - bar.n)
    return run


def mean_curve(runs: list[Trainer], held_out: bool) -> np.ndarray:
    total = np.sum([run.curves.losses for run in runs], axis=0)[:, int(held_out)]
    return total / sum(run.curves.weights[int(held_out)] for run in runs)


def _run_until(end: int, run: Trainer) -> None:
    with jax.enable_x64(True):  # the setting belongs to a thread
        while run.rounds < end:
            run.advance(end - run.rounds)
