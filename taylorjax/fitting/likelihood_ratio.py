"""Testing a model against a larger one that contains it."""

from typing import NamedTuple

import jax
import numpy as np

from taylorjax.fitting.covariance import Basis
from taylorjax.fitting.result import Result
from taylorjax.optimize.verdict.status import Ending, Status
from taylorjax.optimize.verdict.tolerance import doubtful
from taylorjax.program.tracing import is_traced


class LikelihoodRatio(NamedTuple):
    statistic: float | np.ndarray
    df: int | np.ndarray
    p_value: float | np.ndarray


def likelihood_ratio(smaller: Result, larger: Result) -> LikelihoodRatio:
    """Twice the gain in log-likelihood, against χ² with as many degrees of freedom as parameters were added.

    Both losses must keep the same constant terms. For least squares with no `sigma`, the variance is estimated, and
    the p-value is that of the F test. In a result of many runs, lanes that cannot be compared get NaN.
    """
    from scipy import special

    if not (isinstance(smaller, Result) and isinstance(larger, Result)) or is_traced(smaller, larger):
        raise TypeError("likelihood_ratio takes two finished results, outside jit and vmap.")
    if Basis.SANDWICH in (smaller._basis, larger._basis):
        raise ValueError(
            "Sandwich and clustered errors allow for a wrong likelihood, and then its ratio is not χ². Use the z and "
            "p of to_frame(), or fit with covariance=True and no clusters."
        )
    if (smaller._basis == Basis.RESIDUALS) != (larger._basis == Basis.RESIDUALS):
        raise ValueError(
            "One of these is a least squares fit with unknown errors, so its loss is no likelihood."
        )
    small, large = jax.device_get((smaller._with_errors(), larger._with_errors()))
    assert small._details is not None and large._details is not None
    df, count = large._details.parameters - small._details.parameters, large._details.observations
    gain, eps = np.asarray(small.loss - large.loss), float(np.finfo(large.loss.dtype).eps)
    faults = {
        "Both fits must have converged. See their messages.": ~(_has_settled(small) & _has_settled(large)),
        "The fits are to different numbers of observations.": np.abs(small._details.observations - count)
        > doubtful(count, eps),
        "The second model must have more free parameters than the first.": df <= 0,
        "The larger model fits worse, so it is at a local minimum or does not contain the smaller. Start it from "
        "the smaller one's estimates.": gain < -doubtful(large.loss, eps),
    }
    for message, fault in faults.items():
        if np.ndim(gain) == 0 and fault:
            raise ValueError(message)
        gain = np.where(fault, np.nan, gain)
    gain = np.maximum(gain, 0)
    if large._basis == Basis.RESIDUALS:
        share, freedom = gain / large.loss, np.asarray(large.degrees_of_freedom)
        statistic, p_value = count * np.log1p(share), special.fdtrc(df, freedom, share * freedom / df)
    else:
        statistic, p_value = 2 * gain, special.chdtrc(df, 2 * gain)
    values = statistic, np.asarray(df, int), p_value
    return LikelihoodRatio(*(x if np.ndim(x) else x.item() for x in values))


def _has_settled(result: Result) -> np.ndarray:
    return np.asarray((result.status == Status.CONVERGED) | (result._ending == Ending.LIMIT))
