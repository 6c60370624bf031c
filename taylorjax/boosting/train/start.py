"""A forest's start: the best constant, also where the loss is flat or undefined at zero, or has twin outputs."""

import contextlib

import jax
import numpy as np

from taylorjax.boosting.data.bins import in_edge_sample
from taylorjax.boosting.train.constant import (
    BALANCED,
    NOISE,
    ROUNDING,
    Constant,
    Unbounded,
    at,
    best_constant,
)
from taylorjax.boosting.train.surface import Surface

# Landmarks are the quartiles of so many columns of y. Further ones are seldom the response.
_LANDMARK_COLUMNS = 4


@np.errstate(all="ignore")
def find_start(surface: Surface, guess: np.ndarray | None) -> np.ndarray:
    """The best constant near the guess, or else the best that some likely places lead to."""
    outputs = len(surface.outputs)
    point = at(surface, np.zeros(outputs) if guess is None else guess)
    # A loss that ignores a constant, as Cox's does, has no better one.
    level = point.is_balanced(max(ROUNDING, NOISE * surface.precision))
    if guess is not None or (point.totals.slope.all() and level.all()):
        return best_constant(surface, point, np.eye(outputs)).F
    twins = _twins(point)
    if not point.is_irregular:
        point = best_constant(surface, point, twins)
    if point.loss == np.inf or point.is_irregular or not point.is_balanced(BALANCED).all():
        patterns = [np.ones(outputs), twins[0]][: min(outputs, 2)]
        others = [at(surface, value * pattern) for value in _landmarks(surface) for pattern in patterns]
        point = best_constant(surface, _lowest([*others, point]), twins)
    if len(twins) == outputs:
        return point.F
    # Twins, such as a mixture's components, are now at a saddle. Each set in turn is spread by its own scale.
    candidates = []
    weight = surface.parts[0].total_weight(surface.cluster)
    for members in twins[twins.sum(1) > 1] > 0:
        F = point.F.copy()
        F[members] += np.linspace(-0.5, 0.5, members.sum()) * np.sqrt(
            weight / point.totals.curvature[members]
        )
        with contextlib.suppress(Unbounded):  # a component has shrunk to a single value
            candidates.append(best_constant(surface, at(surface, F), np.eye(outputs)))
    return _lowest([point, *candidates]).F


def _lowest(points: list[Constant]) -> Constant:
    """Among equal minima, the first one is the same at every scale of the loss and of y."""
    least = min(point.loss for point in points)
    return next(point for point in points if point.loss <= least + ROUNDING * abs(least))


def _twins(point: Constant) -> np.ndarray:
    """Directions that move together the outputs that a loss which is not convex cannot tell apart.

    While there are any, outputs with no curvature stay where they are: the weights of twins do not matter.
    """
    sums = np.array(point.totals[:3]).T
    if not (point.is_irregular and np.isfinite(sums).all()):
        return np.eye(len(sums))
    alike = np.isclose(sums[:, None], sums, rtol=ROUNDING, atol=0).all(2) & (point.totals.curvature > 0)
    curved = (
        point.totals.curvature > ROUNDING * np.where(alike.sum(1) > 1, point.totals.curvature, np.inf).min()
    )
    return 1.0 * alike[np.unique(alike[curved].argmax(1))] if curved.any() else np.eye(len(sums))


def _landmarks(surface: Surface) -> list[float]:
    """Scores at which a loss that is flat, not convex or undefined at zero may come near its minimum."""
    train, cluster = surface.parts[0], surface.cluster
    chosen = train.rows[in_edge_sample(train.ids, cluster)]
    mine = [column[chosen] for column in jax.tree.leaves(train.y) if column.ndim == 1][:_LANDMARK_COLUMNS]
    weight, *columns = cluster.gather(train.weight[chosen], *mine)
    values = [
        float(value)
        for column in columns
        for value in np.quantile(column, [0.5, 0.25, 0.75], weights=weight, method="inverted_cdf")
    ]
    logs = [np.log(value) for value in values[::3] if value > 0]
    return [value for value in dict.fromkeys([*values, *logs, 0.5, 1.0]) if np.isfinite(value)]
