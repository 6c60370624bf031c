"""Advancing runs, for a number of rounds or until their held-out loss or metric stalls."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from taylorjax.boosting import kernels
from taylorjax.boosting.data.folds import FOLDS
from taylorjax.boosting.judge.watch import Gauge, History, Watch, mean_metric
from taylorjax.boosting.options import most_rounds
from taylorjax.boosting.train.surface import Setup
from taylorjax.boosting.train.trainer import Trainer
from taylorjax.progress import progress_bar

# These count rounds times the learning rate. The search ends after PATIENCE without progress, or HORIZON in all.
PATIENCE, HORIZON = 3.0, 200.0
# Progress is a gain of at least this share of all so far, so that a loss that only fades does not run to the end.
_PROGRESS = 1e-7
# With a fixed number of rounds, a callback sees the history after every so many.
_REPORTED_ROUNDS = 10


@dataclasses.dataclass(frozen=True)
class Course:
    """Runs that advance in step while the user watches."""

    setup: Setup
    runs: list[Trainer]
    watch: Watch
    gauges: list[Gauge]  # one for each run, if there is a metric

    def history(self) -> History:
        for run, gauge in zip(self.runs, self.gauges, strict=False):
            gauge.catch_up(run.draft(run.rounds))
        history = {"train": mean_curve(self.runs, held_out=False)}
        if self.runs[0].curves.weights[1]:
            history["validation"] = mean_curve(self.runs, held_out=True)
        return history | ({"metric": mean_metric(self.gauges)} if self.gauges else {})


def best_rounds(course: Course) -> int:
    """Advance the runs, and return the number of rounds at which the metric is least, or else the held-out loss."""
    runs, options, outputs = course.runs, course.setup.options, course.setup.criterion.outputs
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
            history = course.history()
            best = np.fmin.accumulate(history.get("metric", history["validation"]))
            best = best[np.isfinite(best)]
            stalled = len(best) > patience and best[-1 - patience] - best[-1] <= _PROGRESS * (
                best[0] - best[-1]
            )
            if course.watch.report(course.setup, history) or (stalled and options.rounds is None):
                break
    history = course.history()
    if np.isnan(judged := history.get("metric", history["validation"])).all():
        raise ValueError("the metric is NaN after every round, so it cannot choose among them")
    return int(np.lexsort([history["validation"], judged])[0])


def follow(run: Trainer, rounds: int, course: Course | None = None) -> Trainer:
    """A `course` of this one run is reported on, and may stop it early."""
    window = _REPORTED_ROUNDS if course and course.watch.callback is not None else rounds
    with progress_bar(rounds, "boosting", "round") as bar:
        while run.rounds < rounds:
            end = min(run.rounds + window, rounds)
            while run.rounds < end:
                run.advance(end - run.rounds)
                bar.update(run.rounds - bar.n)
            if course and course.watch.report(course.setup, course.history()):
                break
    return run


def mean_curve(runs: list[Trainer], held_out: bool) -> np.ndarray:
    total = np.sum([run.curves.losses for run in runs], axis=0)[:, int(held_out)]
    return total / sum(run.curves.weights[int(held_out)] for run in runs)


def _run_until(end: int, run: Trainer) -> None:
    with jax.enable_x64(True):  # the setting belongs to a thread
        while run.rounds < end:
            run.advance(end - run.rounds)
