"""Some rows on the devices, with their loss as a function of one shift for each output."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from taylorjax.boosting import kernels
from taylorjax.boosting.data.dataset import Dataset, Part
from taylorjax.boosting.data.shards import capacity_for
from taylorjax.boosting.options import Options
from taylorjax.boosting.shape import Shape
from taylorjax.boosting.train import compiled
from taylorjax.boosting.train.criterion import Criterion, trace_loss
from taylorjax.boosting.train.grouping import group_objective
from taylorjax.boosting.train.objective import CoupledObjective, RowObjective
from taylorjax.boosting.train.state import HELD_OUT, Objective, Rows, Scores
from taylorjax.boosting.tree.growth import Plan
from taylorjax.boosting.tree.layout import Totals
from taylorjax.inputs.cluster import AXIS, Cluster, local_rows
from taylorjax.inputs.copies import aligned_zeros, padded


class Setup(NamedTuple):
    """What all the runs of a fit share."""

    criterion: Criterion
    data: Dataset
    options: Options
    shape: Shape
    mixing: np.ndarray
    done: int  # the rounds of the forest that is continued

    @property
    def mixed(self) -> Array | None:
        """The mixing on the devices, unless it is the identity."""
        plain = np.array_equal(self.mixing, np.eye(len(self.mixing)))
        return None if plain else self.data.cluster.everywhere(self.mixing)


@dataclasses.dataclass(frozen=True)
class Surface:
    plan: Plan
    cluster: Cluster
    parts: list[Part]  # the rows that count, then any that are only watched
    outputs: np.ndarray  # those that can move
    rows: Rows
    F: Array
    precision: float  # of the floats that the loss is evaluated in

    def at(self, shift: np.ndarray) -> tuple[Scores, Totals]:
        scores, totals = compiled.evaluate(self.plan, self.cluster.mesh, self.rows, self.F, shift)
        return scores, jax.device_get(totals)

    def moments(self, shift: np.ndarray) -> np.ndarray:
        """`compiled.moments`, as (4, j, k). The first is the Hessian."""
        return np.swapaxes(compiled.moments(self.plan, self.cluster.mesh, self.rows, self.F, shift), 0, 1)

    def of_part(self, array: Array, index: int = 0) -> np.ndarray:
        """This process's entries for the rows of one part."""
        first = sum(len(part.rows) for part in self.parts[:index])
        return local_rows(array)[..., first : first + len(self.parts[index].rows)]

    def moved_to(self, scores: list[np.ndarray]) -> "Surface":
        """With other scores for the leading parts."""
        return dataclasses.replace(self, F=_by_rows(self.cluster, scores, len(self.outputs), self.capacity))

    @property
    def capacity(self) -> int:
        return len(self.rows.weight) // self.cluster.processes


def place(setup: Setup, parts: list[Part], scores: list[np.ndarray], only: int | None = None) -> Surface:
    """`scores` are (outputs, rows) for each part, or absent for zeros. With `only`, the other outputs stay fixed."""
    criterion, data, cluster = setup.criterion, setup.data, setup.data.cluster
    threads = min(cluster.exchange(kernels.thread_count())) // cluster.local_devices
    chosen = kernels.for_training(cluster.devices, data.rows * len(data.schema.features), threads)
    plan = Plan(
        chosen,
        setup.options.max_depth,
        setup.shape.is_monotone,
        setup.shape.limits_interactions,
        AXIS if cluster.mesh else None,
    )
    # One size for all the runs of a fit, so that they compile once.
    capacity = capacity_for(
        max(sum(len(part.rows) for part in each) for each in (parts, data.parts)), cluster
    )
    ys, mixing = [jax.tree.map(part.take, part.y) for part in parts], setup.mixed
    objective: Objective
    if criterion.loss.by_group:
        # A splitter may put a group's rows on both sides, where they are two groups.
        keys = np.concatenate([len(parts) * part.units + index for index, part in enumerate(parts)])
        known = np.concatenate([np.unique(part.units, return_counts=True)[1] for part in data.parts])
        joined = jax.tree.map(lambda *columns: np.concatenate(columns), *ys)
        objective = group_objective(criterion, joined, keys, known, cluster, capacity)
        if mixing is not None:  # which spreads a diagonal Hessian
            objective = dataclasses.replace(objective, mixing=mixing, diagonal=False)
    elif criterion.traced is None:
        with jax.enable_x64(criterion.users_x64):
            traced = tuple(trace_loss(criterion.loss, y, criterion.outputs) for y in ys)
        objective = CoupledObjective(
            cluster.everywhere(traced), tuple(len(part.rows) for part in parts), mixing
        )
    else:
        y: Any = jax.tree.map(
            lambda fill, *c: cluster.by_rows(padded(c, capacity, fill)), criterion.example, *ys
        )
        if only is not None:
            y = y, cluster.by_rows(padded([each.T for each in scores], capacity))
            scores = [each[only, None] for each in scores]
        loss, output = cluster.everywhere((criterion.traced, None if only is None else np.int64(only)))
        objective = RowObjective(loss, y, mixing, output)
    weight = padded([part.take(part.weight) for part in parts], capacity, 0)
    ids = padded([parts[0].units.astype(np.int32)], capacity, HELD_OUT)
    rows = Rows(objective, cluster.by_rows(weight), cluster.by_rows(ids))
    outputs = np.arange(criterion.outputs) if only is None else np.array([only])
    F, kind = (
        _by_rows(cluster, scores, len(outputs), capacity),
        np.float64 if criterion.users_x64 else np.float32,
    )
    return Surface(plan, cluster, parts, outputs, rows, F, float(np.finfo(kind).eps))


def _by_rows(cluster: Cluster, scores: list[np.ndarray], outputs: int, capacity: int) -> Array:
    F = aligned_zeros((outputs, capacity), np.dtype(float))
    if scores:
        np.concatenate(scores, axis=1, out=F[:, : sum(each.shape[1] for each in scores)])
    return cluster.by_rows(F, axis=1)
