"""Common losses. Each is an ordinary function `loss(y, F)` of one observation that also knows its link."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.inputs.options import check_number
from taylorjax.losses import observations
from taylorjax.losses.loss import Loss, With, coupled, grouped, sorted_link
from taylorjax.losses.observations import log_mean, target, width

__all__ = [
    "Loss",
    "absolute_error",
    "censored",
    "coupled",
    "cox",
    "cox_breslow",
    "focal",
    "gamma",
    "grouped",
    "huber",
    "log_loss",
    "negative_binomial",
    "normal",
    "poisson",
    "quantile",
    "ranking",
    "softmax",
    "squared_error",
    "tweedie",
]


def _squared_error(y: Array, F: Array) -> Array:
    return jnp.sum((y - F) ** 2) / 2


def _absolute_error(y: Array, F: Array) -> Array:
    return jnp.sum(jnp.abs(y - F))


def _huber(y: Array, F: Array, delta: float) -> Array:
    size = jnp.abs(y - F)
    return jnp.sum(jnp.where(size <= delta, (y - F) ** 2 / 2, delta * (size - delta / 2)))


def _quantile(y: Array, F: Array, levels: float | tuple[float, ...]) -> Array:
    return jnp.sum((jnp.asarray(levels) - (y < F)) * (y - F))


def _log_loss(y: Array, F: Array) -> Array:
    return jnp.sum(jnp.logaddexp(0, F) - y * F)


def _focal(y: Array, F: Array, gamma: float) -> Array:
    log_p, log_q = jax.nn.log_sigmoid(F), jax.nn.log_sigmoid(-F)
    return -y * jnp.exp(gamma * log_q) * log_p - (1 - y) * jnp.exp(gamma * log_p) * log_q


def _softmax(y: Array, F: Array) -> Array:
    shares = y if jnp.ndim(y) else jnp.arange(len(F)) == y
    return jnp.sum(shares) * jax.nn.logsumexp(F) - jnp.sum(shares * F)


def _poisson(y: Any, F: Array) -> Array:
    return jnp.exp(log_mean(y, F)) - target(y) * log_mean(y, F)


def _gamma(y: Any, F: Array) -> Array:
    return target(y) * jnp.exp(-log_mean(y, F)) + log_mean(y, F)


def _tweedie(y: Any, F: Array, power: float) -> Array:
    exposure = jnp.exp(log_mean(y, 0.0))
    first, second = 1 - power, 2 - power
    return exposure * jnp.exp(second * F) / second - target(y) * jnp.exp(first * F) / first


def _normal(y: Array, F: Array) -> Array:
    return ((y - F[0]) * jnp.exp(-F[1])) ** 2 / 2 + F[1] + np.log(2 * np.pi) / 2


def _negative_binomial(y: Any, F: Array) -> Array:
    # Past a size of a million the distribution is Poisson, and the difference of log-gammas is noise.
    count, log_size = target(y), -jnp.logaddexp(F[1], np.log(1e-6))
    size, odds = jnp.exp(log_size), log_mean(y, F[0]) - log_size
    ways = jax.lax.lgamma(count + size) - jax.lax.lgamma(size) - jax.lax.lgamma(count + 1.0)
    return (count + size) * jnp.logaddexp(0, odds) - count * odds - ways


def _censored(y: dict[str, Array], F: Array, scale: float) -> Array:
    z = (jnp.log(y["time"]) - F) / scale
    density = z**2 / 2 + jnp.log(scale * y["time"]) + np.log(2 * np.pi) / 2
    return jnp.where(y["event"] > 0, density, -jax.scipy.special.log_ndtr(-z))


@jax.jit
def _risk_sets(y: dict[str, Array]) -> dict[str, Array]:
    """The rows from the latest time to the earliest, where each tie ends, and each event's place in its tie."""
    order = jnp.argsort(-jnp.asarray(y["time"], float))
    time, event = -jnp.asarray(y["time"], float)[order], jnp.asarray(y["event"], float)[order]
    first, last = jnp.searchsorted(time, time), jnp.searchsorted(time, time, side="right") - 1
    before = jnp.cumsum(event) - event
    tied = jnp.maximum(before[last] + event[last] - before[first], 1)
    return {"order": order, "event": event, "last": last, "place": event * (before - before[first]) / tied}


def _cox(sets: dict[str, Array], F: Array, efron: bool) -> Array:
    F = (F - jax.lax.stop_gradient(F.max()))[sets["order"]]
    hazard = jnp.exp(F)
    at_risk = jnp.cumsum(hazard)[sets["last"]]
    if efron:
        tied = jnp.zeros_like(F).at[sets["last"]].add(sets["event"] * hazard)[sets["last"]]
        at_risk -= sets["place"] * tied
    return jnp.sum(sets["event"] * (jnp.log(at_risk) - F))


def _ranking(y: Array, F: Array, present: Array) -> Array:
    """The cross-entropy of a group's softmax against its gains 2^y − 1."""
    gain, fixed = jnp.where(present, jnp.exp2(y) - 1, 0), jax.lax.stop_gradient
    # NDCG divides by the ideal DCG, which lies between the greatest gain and their sum. This needs no sort.
    shares = gain / jnp.where(gain.sum() > 0, jnp.sqrt(gain.sum() * gain.max()), 1)
    F = F - fixed(F.max())
    odds = jnp.where(present, jnp.exp(F), 0)
    # The log of the total, expanded in each row's own score alone: the same g and h, in one pass.
    rise = (odds - fixed(odds)) / fixed(odds.sum())
    return shares.sum() * (jnp.log(fixed(odds.sum())) + jnp.sum(rise - rise**2 / 2)) - jnp.sum(shares * F)


_built_in = functools.partial(Loss, takes_offset=True)

squared_error = _built_in(_squared_error, "identity", width)
absolute_error = _built_in(_absolute_error, "identity", width)
log_loss = _built_in(_log_loss, "logit", width, observations.check_probabilities)
softmax = _built_in(_softmax, "softmax", observations.count_classes, observations.check_classes)
poisson = _built_in(_poisson, "log", 1, observations.check_amounts)
gamma = _built_in(_gamma, "log", 1, observations.check_positive)
normal = _built_in(_normal, "location_scale", 2)
negative_binomial = _built_in(_negative_binomial, "log", 2, observations.check_amounts)
cox = _built_in(
    With(_cox, True), "log", 1, observations.check_survival, couples_rows=True, prepare=_risk_sets
)
cox_breslow = dataclasses.replace(cox, function=With(_cox, False))
ranking = dataclasses.replace(
    grouped(_ranking, "identity", diagonal=True),
    outputs=1,
    check=observations.check_grades,
    takes_offset=True,
)


def huber(delta: float = 1.0) -> Loss:
    """Squared error up to a residual of `delta`, and linear beyond."""
    return _built_in(With(_huber, check_number("delta", delta, above=0)), "identity", width)


def quantile(level: float | Sequence[float] = 0.5) -> Loss:
    """The pinball loss for one quantile, or for a sequence of them with an output for each."""
    levels = [check_number("level", each, above=0, below=1) for each in np.ravel(level)]
    if len(levels) == 1:
        return _built_in(With(_quantile, levels[0]), "identity", 1)
    return _built_in(With(_quantile, tuple(levels)), sorted_link(levels), len(levels))


def focal(gamma: float = 2.0) -> Loss:
    """Log loss with easy rows down-weighted by (1 − p)^gamma. Its probabilities are not calibrated."""
    gamma = check_number("gamma", gamma, at_least=0)
    return _built_in(With(_focal, gamma), "logit", 1, observations.check_probabilities)


def tweedie(power: float = 1.5) -> Loss:
    """Compound Poisson-gamma amounts, with variance proportional to mean^power."""
    power = check_number("power", power, above=1, below=2)
    return _built_in(With(_tweedie, power), "log", 1, observations.check_amounts)


def censored(scale: float = 1.0) -> Loss:
    """Accelerated failure time: log time is normal with mean F and deviation `scale`, censored on the right."""
    scale = check_number("scale", scale, above=0)
    return _built_in(With(_censored, scale), "log", 1, observations.check_positive_times)


def is_quantile(loss: Loss) -> bool:
    return isinstance(loss.function, With) and loss.function.function is _quantile
