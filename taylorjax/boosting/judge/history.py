"""A forest's loss round by round, where its outputs were fitted in turn and no run has measured that."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.boosting import kernels
from taylorjax.boosting.data.dataset import Part
from taylorjax.boosting.model.forest import Forest
from taylorjax.boosting.train.objective import RowObjective
from taylorjax.boosting.train.surface import Setup
from taylorjax.boosting.tree.layout import Trees
from taylorjax.inputs.copies import padded
from taylorjax.inputs.tables.table import on_host

# The scores of so many rows, after each of about so many trees, stay in the cache. One shape compiles once.
_ROWS, _TREES = 1024, 128


def replayed(setup: Setup, forests: list[Forest], parts: list[Part]) -> np.ndarray:
    """The mean loss of each forest on its part, from the rounds that were `done` onwards."""
    total = sum(_summed(setup, forest, part) for forest, part in zip(forests, parts, strict=True))
    return setup.data.cluster.total(total) / sum(part.total_weight(setup.data.cluster) for part in parts)


def _summed(setup: Setup, forest: Forest, part: Part) -> np.ndarray:
    criterion, outputs, at_once = setup.criterion, forest.outputs, max(1, _TREES // forest.outputs)
    assert criterion.traced is not None
    chunks, mixing = [], None if setup.mixed is None else jnp.asarray(setup.mixing)
    for first in range(setup.done, max(forest.rounds, setup.done + 1), at_once):
        trees = Trees(*(array[first * outputs : (first + at_once) * outputs] for array in forest.trees))
        # With an output for each tree, a scorer keeps them apart.
        chunks.append(
            (kernels.ON_HOST.scorer(forest.binning, trees, np.zeros(at_once * outputs)), len(trees.value))
        )
    curve = np.zeros(1 + len(chunks) * at_once)
    for first in range(0, len(part.rows), _ROWS):
        block = part._replace(rows=part.rows[first : first + _ROWS])
        values, weight = on_host(block.take(block.values)), padded([block.take(block.weight)], _ROWS)
        y = jax.tree.map(
            lambda column, fill, b=block: padded([b.take(column)], _ROWS, fill), block.y, criterion.example
        )
        objective, F = RowObjective(criterion.traced, y, mixing), np.zeros((at_once + 1, outputs, _ROWS))
        F[-1, :, : len(block.rows)] = forest.sums(values, setup.done)
        for index, (score, count) in enumerate(chunks):
            F[0], F[1:, :, : len(block.rows)] = F[-1], score(values, count).reshape(at_once, outputs, -1)
            losses = np.asarray(_losses(objective, np.cumsum(F, axis=0, out=F), weight))
            curve[index * at_once + 1 : (index + 1) * at_once + 1] += losses[1:]
            curve[0] += 0 if index else losses[0]
    return curve[: forest.rounds - setup.done + 1]


@jax.jit
def _losses(objective: RowObjective, F: Array, weight: Array) -> Array:
    return jnp.where(weight > 0, weight * jax.vmap(objective.losses)(F), 0).sum(1)
