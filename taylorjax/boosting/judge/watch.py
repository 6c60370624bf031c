"""Watching a fit: the user's metric round by round, and their callback."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from taylorjax.boosting.data.dataset import Part
from taylorjax.boosting.model.assembly import Draft
from taylorjax.boosting.train.criterion import read_criterion
from taylorjax.boosting.train.surface import Setup, place
from taylorjax.boosting.tree.layout import Trees
from taylorjax.losses.loss import Loss, with_offset

type History = dict[str, np.ndarray]
type Measure = Callable[[np.ndarray], float]  # of some rows' scores, as (outputs, rows) before mixing
# So many rounds' scores are held at once as make about this many numbers.
_REPLAYED_SCORES = 1 << 22


@dataclasses.dataclass
class Gauge:
    """The metric on some rows, at the start and after each round so far."""

    measure: Measure
    part: Part
    weight: float
    F: np.ndarray
    curve: list[float]

    def catch_up(self, draft: Draft) -> None:
        outputs, values = len(draft.outputs), self.part.take(self.part.values)
        at_once = outputs * max(1, _REPLAYED_SCORES // max(self.F.size, 1))
        for first in range(outputs * (len(self.curve) - 1), len(draft.trees.value), at_once):
            trees = Trees(*(array[first : first + at_once] for array in draft.trees))
            # With a constant for each tree, their sums are kept apart.
            apart = draft._replace(trees=trees, constant=np.zeros(len(trees.value))).sums(values)
            for step in np.split(apart, len(apart) // outputs):
                self.F[draft.outputs] += step
                self.curve.append(self.measure(self.F))


def mean_metric(gauges: list[Gauge]) -> np.ndarray:
    return np.average([gauge.curve for gauge in gauges], axis=0, weights=[gauge.weight for gauge in gauges])


@dataclasses.dataclass
class Watch:
    metric: Callable | None = None
    callback: Callable | None = None
    stopped: bool = False  # the callback has ended some run

    def gauges(self, setup: Setup, parts: list[Part], scores: Iterable[np.ndarray]) -> list[Gauge]:
        """One for each part, from these scores on; or none if there is no metric."""
        if (metric := self.metric) is None:
            return []
        made = []
        for part, F in zip(parts, scores, strict=True):
            measure = (
                _of_loss(metric, setup, part) if isinstance(metric, Loss) else _of_arrays(metric, setup, part)
            )
            made.append(Gauge(measure, part, part.total_weight(setup.data.cluster), F.copy(), [measure(F)]))
        return made

    def report(self, setup: Setup, history: History) -> bool:
        """Whether the callback asks to stop."""
        if self.callback is None:
            return False
        with setup.data.cluster.failing_together(), jax.enable_x64(setup.criterion.users_x64):
            asks = bool(self.callback(history))
        stops = any(setup.data.cluster.exchange(asks))
        self.stopped |= stops
        return stops


def as_metric(metric: Loss, loss: Loss) -> Loss:
    """It sees the fit's offset, and may count errors. Its h is not read, so any will do."""
    return dataclasses.replace(
        metric,
        function=lambda *args: jnp.asarray(metric.function(*args), float),
        link=loss.link,
        diagonal=True,
        takes_offset=metric.takes_offset or loss.takes_offset,
    )


def _of_loss(metric: Loss, setup: Setup, part: Part) -> Measure:
    """Its weighted mean over the rows, or over the groups if it is by group."""
    outputs, cluster = setup.criterion.outputs, setup.data.cluster
    with jax.enable_x64(setup.criterion.users_x64):
        criterion, data = read_criterion(metric, setup.data._replace(parts=[part]), outputs)
    surface = place(setup._replace(criterion=criterion, data=data, mixing=np.eye(outputs)), data.parts, [])
    counted = part.only(np.unique(part.units, return_index=True)[1]) if metric.by_group else part
    weight, nothing = counted.total_weight(cluster), np.zeros(outputs)
    return lambda F: float(surface.moved_to([setup.mixing.T @ F]).at(nothing)[1].loss[0] / weight)


def _of_arrays(metric: Callable, setup: Setup, part: Part) -> Measure:
    cluster, loss = setup.data.cluster, setup.criterion.loss
    y = jax.tree.map(lambda column: cluster.gather(part.take(column))[0], part.y)
    (weight,) = cluster.gather(part.take(part.weight))
    weighs = np.ptp(weight) > 0 and "sample_weight" in inspect.signature(metric).parameters

    def measure(F: np.ndarray) -> float:
        (F,) = cluster.gather(F[0].copy() if len(F) == 1 else F.T @ setup.mixing)
        F = with_offset(F, y["offset"], loss.link) if loss.has_offset(y) else F
        with jax.enable_x64(setup.criterion.users_x64):
            found = np.asarray(metric(loss.observed(y), F, **({"sample_weight": weight} if weighs else {})))
        if found.dtype.kind not in "biuf" or found.shape not in ((), weight.shape):
            raise ValueError(
                f"metric(y, F) must return a number, or one for each of the {len(weight)} rows, not "
                f"{found.dtype} of shape {found.shape}. For a function of one row, pass tj.losses.Loss(function)"
            )
        if not found.ndim and np.ptp(weight) > 0 and not weighs:
            raise ValueError(
                "the rows have weights, so metric must take sample_weight, or return each row's value"
            )
        return float(np.average(found, weights=weight) if found.ndim else found)

    return measure
