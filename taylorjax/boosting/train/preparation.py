"""Setting up a run on placed rows: its bins, its recipe and its first state."""

import dataclasses

import jax
import numpy as np

from taylorjax.boosting import kernels
from taylorjax.boosting.data.dataset import Dataset
from taylorjax.boosting.data.shards import bin_parts
from taylorjax.boosting.model.assembly import Draft
from taylorjax.boosting.model.nodes import no_trees
from taylorjax.boosting.options import Options
from taylorjax.boosting.train.constant import typical_step
from taylorjax.boosting.train.influence import Tails, rarity, read_tails
from taylorjax.boosting.train.recipe import Weighing, make_recipe, weigh
from taylorjax.boosting.train.state import Fixed, Progress, Scores, is_flat
from taylorjax.boosting.train.surface import Setup, Surface
from taylorjax.boosting.train.trainer import Curves, Trainer
from taylorjax.boosting.tree.layout import Totals

# When the rounds are chosen, a leaf holds so many rows, or one for every so many of a small table's.
_LEAF_ROWS, _ROWS_PER_LEAF_ROW = 5, 50
# Where rows lag, steps are searched for this sum of learning rates, which leaves a twentieth of the way.
_CATCHING_UP = 3.0
# The first search starts this far below the guess at a step, and the first blur is this far below, as both can grow.
_FIRST_REACH, _FIRST_BLUR = 1e-3, 1e-9


def begin(setup: Setup, surface: Surface, constant: np.ndarray) -> Trainer:
    """A run that starts from the surface's scores plus a constant."""
    cluster, parts, plan = surface.cluster, surface.parts, surface.plan
    data, (scores, totals) = setup.data._replace(parts=parts), evaluated(surface, constant)
    weighing = weigh(data, by_count=setup.options.min_leaf is None and not data.weights_count)
    tails = (
        read_tails(surface, scores)
        if len(constant) == 1 and not setup.criterion.loss.couples_rows and not is_flat(totals).any()
        else Tails(False, False)
    )
    # Where the expansion is exact, a rare pull cannot carry a leaf beyond it.
    gradient = None if tails.quadratic or setup.options.l2 is not None else surface.of_part(scores.g)
    options = _with_leaf_defaults(setup.options, data, weighing, gradient)

    columns, binned = bin_parts(data, lambda: surface.of_part(scores.g), surface.capacity)
    grower, binned = kernels.for_growing(plan.kernels, binned, len(parts[0].rows), plan.depth)
    plan = dataclasses.replace(plan, grower=cluster.exchange(grower)[0])  # all must run one program
    bins = jax.tree.map(cluster.by_rows, grower.arrange(binned), grower.row_axes)
    recipe = make_recipe(options, setup.shape.of(surface.outputs), columns, weighing, totals, setup.done)
    reach, wary = (
        typical_step(totals),
        np.full(len(constant), tails.lagging * _CATCHING_UP / options.learning_rate, np.int64),
    )
    progress = Progress._make([np.int64(0), totals, _FIRST_REACH * reach, _FIRST_BLUR * reach, wary])
    recipe, progress = cluster.everywhere((recipe, progress))
    weights = np.array([*(part.total_weight(cluster) for part in parts), 0][:2])
    curves = Curves(weights, [np.array([totals.loss[0], totals.held_loss[0]])])
    draft = Draft(surface.outputs, constant, columns, no_trees(0, 1 << plan.depth))
    return Trainer(plan, cluster, Fixed(surface.rows, bins, recipe), (scores, progress), draft, curves)


def evaluated(surface: Surface, constant: np.ndarray) -> tuple[Scores, Totals]:
    """`surface.at(constant)`, or an error that names the row on which no fit can start."""
    scores, totals = surface.at(constant)
    if np.isfinite(totals).all():
        return scores, totals
    with surface.cluster.failing_together():
        for index, part in enumerate(surface.parts):
            F, loss, g = (surface.of_part(array, index) for array in scores[:3])
            for bad in np.flatnonzero(~np.isfinite(loss) | ~np.isfinite(g).all(0))[:1]:
                row, table = part.rows[bad], "" if part.y is surface.parts[0].y else " of the validation data"
                y = jax.tree.map(lambda column, row=row: column[row].tolist(), part.y)
                where = f"row {row}{table} (y = {y}, F = {F[:, bad].squeeze()})"
                if not np.isfinite(loss[bad]):
                    raise ValueError(f"the loss is {loss[bad]} at {where}, and at every F tried")
                raise ValueError(
                    f"the loss is finite but its gradient is NaN or infinite at {where}, as that of "
                    "sqrt or norm is at 0"
                )
    raise ValueError("the loss or its derivatives overflow when summed over the rows; rescale y or the loss")


def _with_leaf_defaults(options: Options, data: Dataset, weighing: Weighing, g: np.ndarray | None) -> Options:
    """The penalty is worth one informative row, however rare those are and whatever the weights' scale."""
    row = 1.0 if data.weights_count else float(weighing.total) / data.cluster.total(len(data.parts[0].rows))
    if options.l2 is None:
        options = dataclasses.replace(options, l2=row * (1 if g is None else rarity(data, g)))
    if options.min_leaf is None:
        fewest = np.clip(data.counted // _ROWS_PER_LEAF_ROW, 1, _LEAF_ROWS)
        options = dataclasses.replace(options, min_leaf=float(row * fewest))
    return options
