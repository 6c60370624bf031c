"""Choosing from held-out loss how many rounds to run, and which outputs take part in each."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from taylorjax.boosting import kernels
from taylorjax.boosting.data.folds import FOLDS
from taylorjax.boosting.options import Options, most_rounds
from taylorjax.boosting.train.trainer import Trainer
from taylorjax.progress import progress_bar

# These count rounds times the learning rate. The search ends after PATIENCE without progress, or HORIZON in all.
PATIENCE, HORIZON = 3.0, 200.0
# An output rests for a WINDOW if its trees did the held-out rows no good in the last one. A deviation would
# otherwise shrink to the training residuals, and stop the fit long before the mean is learnt.
WINDOW = 0.2


class Schedule(NamedTuple):
    rounds: int
    window: int  # in rounds
    resting: list[np.ndarray]  # for each window, the outputs that rest
    held_out: np.ndarray | None = None  # the curve that it was chosen from


def fixed_schedule(rounds: int, outputs: int) -> Schedule:
    return Schedule(rounds, max(rounds, 1), [np.zeros(outputs, bool)])


def choose_schedule(runs: list[Trainer], options: Options, outputs: int) -> Schedule:
    """Advance the runs in step until their held-out loss stalls."""
    if not runs:  # a single row
        return fixed_schedule(0, outputs)
    rate = options.learning_rate
    patience = int(np.clip(PATIENCE / rate, 20, 500))
    window = patience // 2 if outputs == 1 else int(np.clip(WINDOW / rate, 4, 50))
    limit = min(np.clip(HORIZON / rate, 1000, 20_000), most_rounds(options.max_depth, outputs) // FOLDS)
    schedule = Schedule(0, window, [np.zeros(outputs, bool)])
    side_by_side = runs[0].plan.kernels.takes_one_core
    with (
        ThreadPoolExecutor(kernels.thread_count()) as pool,
        progress_bar(None, "choosing rounds", "round") as bar,
    ):
        while True:
            # The first window compiles, which every thread would otherwise do for itself.
            each = pool.map if side_by_side and runs[0].rounds else map
            list(each(functools.partial(_run_window, window, schedule.resting[-1]), runs))
            bar.update(window)
            curve = held_out_curve(runs)
            best = np.fmin.accumulate(curve)
            stalled = len(best) > patience and best[-1 - patience] - best[-1] <= 1e-7 * (best[0] - best[-1])
            if stalled or len(curve) > limit:
                return schedule._replace(rounds=int(np.nanargmin(curve)), held_out=curve)
            useless = ~(np.sum([run.curves.held_slopes[-window:] for run in runs], axis=(0, 1)) < 0)
            schedule.resting.append(useless & ~useless.all())


def held_out_curve(runs: list[Trainer]) -> np.ndarray:
    total = np.sum([run.curves.losses for run in runs], axis=0)[:, 1]
    return total / sum(run.curves.weights[1] for run in runs)


def _run_window(window: int, resting: np.ndarray, run: Trainer) -> None:
    end = run.rounds + window
    with jax.enable_x64(True):  # the setting belongs to a thread
        while run.rounds < end:
            run.advance(end - run.rounds, resting)


def follow(run: Trainer, schedule: Schedule) -> None:
    with progress_bar(schedule.rounds, "boosting", "round") as bar:
        while run.rounds < schedule.rounds:
            index, done = divmod(run.rounds, schedule.window)
            run.advance(min(schedule.window - done, schedule.rounds - run.rounds), schedule.resting[index])
            bar.update(run.rounds - bar.n)
