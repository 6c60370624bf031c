"""Models of a loss from its values at points in the unit cube, and the point that each would try next.

Each takes all the points tried, their losses (NaN where the loss failed) and a random generator.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg, spatial, special

from taylorjax.fitting.minimize import minimize
from taylorjax.optimize.methods.lbfgs import LBFGS

CANDIDATES = 2000
# Normal priors (mean, deviation) on the logs of: each length scale, the noise variance, the warp's offset.
_LENGTH, _NOISE, _OFFSET = (-0.7, 1.5), (-16.0, 5.0), (-1.0, 3.0)
_JITTER = 1e-10


def next_by_gaussian_process(
    points: np.ndarray, losses: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """The point of greatest expected improvement."""
    x, y = _finite(points, losses)
    count, size = x.shape
    # Padding to a few sizes lets one compiled fit serve many evaluations.
    padding = max(64, 1 << (count - 1).bit_length()) - count
    padded = np.pad(x, ((0, padding), (0, 0))), np.pad(y, (0, padding)), np.pad(np.ones(count), (0, padding))
    logs = np.asarray(_fit_process(*padded))
    lengths, z = np.exp(logs[:size]), np.log1p(y / np.exp(logs[-1]))
    among = _kernel(np, x, x, lengths)
    factor = linalg.cholesky(among + (np.exp(logs[-2]) + _JITTER) * np.eye(count), lower=True)
    whiten = linalg.solve_triangular(factor, np.eye(count), lower=True)
    level, residual = _centred(whiten @ z, whiten.sum(1))
    best = (level + (whiten @ among).T @ residual).min()

    def improvement(candidates: np.ndarray) -> np.ndarray:
        reach = whiten @ _kernel(np, x, candidates, lengths)
        deviation = np.sqrt((1 - (reach**2).sum(0)).clip(1e-14) * np.mean(residual**2))
        u = (best - level - residual @ reach) / deviation
        expected = deviation * (u * special.ndtr(u) + np.exp(-(u**2) / 2) / np.sqrt(2 * np.pi))
        return np.where(_worth_trying(candidates, points, losses), expected, -1)

    near_best = x[np.argsort(y)[:5]].repeat(CANDIDATES // 20, axis=0)
    near_best += random.normal(size=near_best.shape) * 10 ** random.uniform(-3, -1, (len(near_best), 1))
    candidates = np.concatenate([random.random((CANDIDATES, size)), near_best.clip(0, 1)])
    for spread in (0.05, 0.015, 0.005, 0.001):
        leaders = candidates[np.argsort(-improvement(candidates))[:5]]
        moved = leaders.repeat(50, axis=0) + random.normal(0, spread, (50 * len(leaders), size))
        candidates = np.concatenate([leaders, moved.clip(0, 1)])
    return candidates[np.argmax(improvement(candidates))]


def next_by_quadratic(points: np.ndarray, losses: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The minimum of a quadratic through the points around the best one, within their reach."""
    x, y = _finite(points, losses)
    size, centre = x.shape[1], x[np.argmin(y)]
    distance = np.abs(x - centre).max(1)
    reach = np.sort(distance)[: quadratic_terms(size)][-1]
    steps, (i, j) = (x - centre) / reach, np.triu_indices(size)
    design, weight = np.hstack([steps, steps[:, i] * steps[:, j]]), 1 / (0.5 + distance / reach) ** 4
    fitted = np.linalg.lstsq(design * weight[:, None], y * weight)[0]
    curvature = np.zeros((size, size))
    curvature[i, j] = fitted[size:]
    # Each point since the best was a miss, so the surface is trusted less far.
    misses = len(y) - 1 - np.argmin(y)
    radius = 0.7 ** (misses % (4 * size + 4))
    box = np.maximum(-radius, -centre / reach), np.minimum(radius, (1 - centre) / reach)
    step = np.asarray(_least_of_quadratic(fitted[:size], curvature, *box))
    # A step onto an old point teaches nothing; one in a random direction improves the next fit.
    options = centre + reach * np.vstack([step, step / 2, random.uniform(*box, (20, size))])
    return options[np.argmax(_worth_trying(options, points, losses, 1e-3 * reach))].clip(0, 1)


def quadratic_terms(size: int) -> int:
    return (size + 1) * (size + 2) // 2


def _finite(points: np.ndarray, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points that did not fail, with their losses above the least, in units of a typical one."""
    y = losses[np.isfinite(losses)] / 2 - np.nanmin(losses) / 2
    return points[np.isfinite(losses)], (y / np.median(y[y > 0])).clip(max=1e12)


def _worth_trying(
    candidates: np.ndarray, points: np.ndarray, losses: np.ndarray, gap: float = 1e-6
) -> np.ndarray:
    """Whether each candidate is new, and nearer to a point that worked than to one that failed."""
    distance = spatial.distance.cdist(candidates, points)
    return np.isfinite(losses)[distance.argmin(1)] & (distance.min(1) > gap)


def _kernel(xp: ModuleType, a: Any, b: Any, lengths: Any) -> Any:
    """Matérn 5/2."""
    r = xp.sqrt(5 * (a[:, None] - b) ** 2 @ lengths**-2 + 1e-30)
    return (1 + r + r**2 / 3) * xp.exp(-r)


def _centred(values: Any, ones: Any) -> tuple[Any, Any]:
    """The least squares level of whitened values, and what it leaves."""
    level = values @ ones / (ones @ ones)
    return level, values - level * ones


@jax.jit
def _fit_process(x: Array, y: Array, used: Array) -> Array:
    """The most probable settings of a process for log(1 + y / offset), which tames steep walls."""
    size, count = x.shape[1], used.sum()
    mean, deviation = np.transpose([*[_LENGTH] * size, _NOISE, _OFFSET])

    def negative_log_posterior(scaled: Array) -> Array:
        logs = mean + deviation * scaled
        diagonal = jnp.where(used > 0, jnp.exp(logs[-2]) + _JITTER, 1)
        covariance = _kernel(jnp, x, x, jnp.exp(logs[:size])) * jnp.outer(used, used) + jnp.diag(diagonal)
        factor, z = jnp.linalg.cholesky(covariance), jnp.log1p(y / jnp.exp(logs[-1]))
        whitened = jax.scipy.linalg.solve_triangular(factor, jnp.stack([z, used], 1), lower=True)
        _, residual = _centred(*whitened.T)
        stretch = z.sum() + count * logs[-1]  # the warp's Jacobian
        fit = count / 2 * jnp.log(residual @ residual) + jnp.log(jnp.diag(factor)).sum()
        return fit + stretch + scaled @ scaled / 2

    result = minimize(negative_log_posterior, jnp.zeros(size + 2), method=LBFGS(), tol=1e-2, max_steps=30)
    return mean + deviation * result.theta


@jax.jit
def _least_of_quadratic(slope: Array, curvature: Array, lower: Array, upper: Array) -> Array:
    return minimize(
        lambda e: slope @ e + e @ curvature @ e, 0 * slope, lower=lower, upper=upper, max_steps=100
    ).theta
