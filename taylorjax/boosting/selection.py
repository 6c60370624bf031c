"""Choosing from held-out loss how many rounds to run, and which outputs take part in each."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from taylorjax.boosting.dataset import Part
from taylorjax.boosting.formulas import scramble
from taylorjax.boosting.job import Job
from taylorjax.boosting.kernels.cpu import CpuKernels
from taylorjax.boosting.kernels.cpu.threads import thread_count
from taylorjax.boosting.options import most_rounds
from taylorjax.boosting.ranking import fold_of
from taylorjax.boosting.training import Run
from taylorjax.progress import progress_bar

FOLDS = 5
# Folds are added until this many rows have been held out, so that small data gets a steady curve too.
HELD_OUT_ROWS = 2500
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


def given_split(job: Job) -> tuple[Part, Part | None]:
    if not isinstance(job.validation, float):
        return job.data, job.validation
    held = scramble(job.data.ids, _salt(job)) < job.validation * 2**31
    if not job.cluster.total(np.array([held.sum(), (~held).sum()])).all():
        raise ValueError(f"validation={job.validation} leaves no rows on one side; there are too few")
    return _divide(job.data, held)


def folds(job: Job) -> list[tuple[Part, Part]]:
    rows = job.cluster.total(len(job.data.rows))
    # A loss that couples rows compiles anew for each fold.
    count = 1 if job.loss.couples_rows else min(FOLDS, -(-HELD_OUT_ROWS * FOLDS // rows))
    fold = fold_of(job.data.ids, FOLDS, _salt(job))
    sizes = job.cluster.total(np.bincount(fold, minlength=FOLDS))
    return [
        _divide(job.data, fold == index) for index in np.flatnonzero((sizes > 0) & (sizes < rows))[:count]
    ]


def _divide(data: Part, held: np.ndarray) -> tuple[Part, Part]:
    return data._replace(rows=data.rows[~held]), data._replace(rows=data.rows[held])


def _salt(job: Job) -> int:
    return 3 + job.options.seed % 2**30


def choose_schedule(job: Job, runs: list[Run]) -> Schedule:
    """Advance the runs in step until their held-out loss stalls."""
    if not runs:  # a single row
        return fixed_schedule(0, job.outputs)
    rate = job.options.learning_rate
    patience = int(np.clip(PATIENCE / rate, 20, 500))
    window = patience // 2 if job.outputs == 1 else int(np.clip(WINDOW / rate, 4, 50))
    limit = min(
        np.clip(HORIZON / rate, 1000, 20_000), most_rounds(job.options.max_depth, job.outputs) // FOLDS
    )
    schedule = Schedule(0, window, [np.zeros(job.outputs, bool)])
    side_by_side = runs[0].plan.kernels == CpuKernels(threads=1)
    with ThreadPoolExecutor(thread_count()) as pool, progress_bar(None, "choosing rounds", "round") as bar:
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
            useless = ~(np.sum([run.held_slopes[-window:] for run in runs], axis=(0, 1)) < 0)
            schedule.resting.append(useless & ~useless.all())


def held_out_curve(runs: list[Run]) -> np.ndarray:
    return np.sum([run.losses for run in runs], axis=0)[:, 1] / sum(run.weights[1] for run in runs)


def _run_window(window: int, resting: np.ndarray, run: Run) -> None:
    end = run.rounds + window
    with jax.enable_x64(True):  # the setting belongs to a thread
        while run.rounds < end:
            run.advance(end - run.rounds, resting)
