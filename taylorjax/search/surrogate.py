"""The note's second option, sequential design: model the loss, try what the model suggests, repeat."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.stats import qmc

from taylorjax.inputs.bounds import read_finite_box
from taylorjax.inputs.options import check_count
from taylorjax.progress import progress_bar
from taylorjax.search import surrogate_models

# Fitting a model takes time that grows like the cube of the evaluations.
MAX_EVALUATIONS, MAX_PARAMETERS = 512, 30
_MODELS = {"gp": surrogate_models.next_by_gaussian_process, "quadratic": surrogate_models.next_by_quadratic}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SurrogateSearch:
    """The best point, and in `thetas` and `losses` every point tried, in order along a leading axis."""

    theta: Any
    loss: float
    thetas: Any
    losses: np.ndarray

    @property
    def evaluations(self) -> int:
        return len(self.losses)

    def __repr__(self) -> str:
        theta = jax.tree.map(lambda leaf: leaf.tolist(), self.theta)
        return f"SurrogateSearch(theta={theta}, loss={self.loss:.10g}, {self.evaluations} evaluations)"


def surrogate_search(
    loss: Callable,
    lower: Any,
    upper: Any,
    evaluations: int = 40,
    model: str = "gp",
    seed: int = 0,
    args: Any = (),
) -> SurrogateSearch:
    """Minimise a costly `loss(theta, *args)` within bounds, in few evaluations and without derivatives.

    The loss is any Python function that returns a number; theta reaches it as NumPy values. Where it is not
    finite, the search keeps away.

    Args:
        lower, upper: finite bounds. They give theta its shape: a number, an array or any pytree.
        evaluations: how often the loss is called.
        model: "gp", a Gaussian process with expected improvement, or "quadratic", a local response surface.
        seed: of the space-filling start and the choice of candidates.
    """
    if model not in _MODELS:
        raise ValueError(f"model must be one of {list(_MODELS)}, not {model!r}.")
    evaluations = check_count("evaluations", evaluations, 1, MAX_EVALUATIONS)
    layout, low, high = read_finite_box(lower, upper)
    free = np.flatnonzero(low < high)
    if not 1 <= len(free) <= MAX_PARAMETERS:
        raise ValueError(f"The bounds must leave 1 to {MAX_PARAMETERS} parameters free, not {len(free)}.")
    random = np.random.default_rng(check_count("seed", seed, 0))
    args = args if isinstance(args, tuple) else (args,)
    needed = surrogate_models.quadratic_terms(len(free)) if model == "quadratic" else len(free) + 2
    start = min(evaluations, max(needed + 1, evaluations // 4))
    design = qmc.LatinHypercube(len(free), optimization="random-cd", seed=random).random(start)

    points, losses = np.empty((evaluations, len(free))), np.empty(evaluations)
    thetas, low, high = np.tile(low, (evaluations, 1)), low[free], high[free]
    with progress_bar(evaluations, "surrogate search", "evaluation") as bar:
        for n in range(evaluations):
            points[n] = design[n] if n < start else _suggest(model, points[:n], losses[:n], random)
            thetas[n, free] = (low * (1 - points[n]) + high * points[n]).clip(low, high)
            losses[n] = _as_number(loss(layout.at_point(thetas[n]), *args))
            bar.update()
    if not np.isfinite(losses).any():
        raise ValueError(f"The loss is not finite at any of the {evaluations} points tried.")
    best = np.argmin(np.where(np.isfinite(losses), losses, np.inf))
    theta = layout.at_point(thetas[best])
    return SurrogateSearch(theta, float(losses[best]), layout.at_point(thetas), losses)


def _suggest(model: str, points: np.ndarray, losses: np.ndarray, random: np.random.Generator) -> np.ndarray:
    losses = np.where(np.isfinite(losses), losses, np.nan)
    if np.isfinite(losses).sum() > points.shape[1] + 1 and np.nanmin(losses) < np.nanmax(losses):
        with jax.enable_x64(True):  # a covariance of close points is singular in float32
            return _MODELS[model](points, losses, random)
    # With nothing to model yet, go on filling the space.
    candidates = random.random((100, points.shape[1]))
    return candidates[np.linalg.norm(candidates[:, None] - points, axis=2).min(1).argmax()]


def _as_number(value: object) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TypeError(f"loss must return one real number, but it returned {value!r}.")
    return float(array.item())
