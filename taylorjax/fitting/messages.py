"""What happened, its likely causes and a remedy, in words."""

import numpy as np

from taylorjax.fitting.covariance import Basis, Caveat, Details
from taylorjax.optimize.verdict.status import Ending

DIFFERENCES = "JAX has no second derivative here, so the Hessian is from differences of the exact gradient."
_MOST_NAMES = 8

# Only methods that take every step can crawl, cycle, blow up, freeze or end at a saddle, so only they hear of Newton().
_ENDINGS = {
    Ending.MINIMUM: "Converged to a local minimum.",
    Ending.KINK: "Converged to a local minimum, which lies on a kink of the loss or of a constraint.",
    Ending.ROOT: "Converged to a root.",
    Ending.UNFINISHED: (
        "Ran out of steps while the loss was still falling. Raise max_steps, continue from result.theta, or try "
        "another start. If the loss runs a solver, tighten that solver's tolerance."
    ),
    Ending.CRAWLING: (
        "Ran out of steps: they crawl in one direction. Take longer steps, raise max_steps, or use tj.Newton()."
    ),
    Ending.CYCLING: "Ran out of steps: they cycle back and forth. Take smaller steps, or use tj.Newton().",
    Ending.SADDLE: (
        "The steps led to a point where the gradient is zero but which is not a minimum: a maximum, a saddle "
        "or an inflection. Try another start, or tj.Newton(), which leaves such points."
    ),
    Ending.LIMIT: (
        "Diverged: the loss levels off with no finite minimum as {}. Any other parameters have their values in that "
        "limit. If the limit makes no sense, add bounds or a penalty, or try another start."
    ),
    Ending.UNBOUNDED: "Diverged: the loss keeps falling as {}. Check its sign, or add bounds or a penalty.",
    Ending.BLOWN_UP: (
        "Diverged: the steps grew without limit, or left the loss's domain. Take smaller steps, add bounds, or use "
        "tj.Newton(). If that diverges too, the loss has no minimum this way."
    ),
    Ending.STUCK: (
        "Stalled: no step makes progress, yet the point cannot be confirmed as a minimum. The loss may have "
        "a jump or a kink that is not handled, be noisy here, or be undefined just beyond. Smooth it, give its domain "
        "as bounds, use float64, tighten the tolerance of any solver in it, or try another start."
    ),
    Ending.PLATEAU: (
        "Stalled on a plateau: the loss is constant here, or a term of it has underflowed. Start nearer to the data."
    ),
    Ending.FROZEN: (
        "Stalled: the steps are too small to change theta, or the Hessian is singular. Take longer steps, or use "
        "tj.Newton()."
    ),
    Ending.INFEASIBLE: (
        "Infeasible: no point nearby meets the constraints, and theta is where they come closest. Check that they "
        "agree with one another and with the bounds. If they do, start nearer to a point that meets them."
    ),
    Ending.NO_ROOT: (
        "No root: the residuals have a minimum here, but they are not zero. There may be no root, or none within "
        "the bounds; otherwise try another start."
    ),
}
_CAVEATS = {
    Caveat.NONE: "",
    Caveat.HELD: "The standard errors are those with the active constraints held.",
    Caveat.AT_BOUND: "No standard error for {}, at a bound; the others' are those with it held there.",
    Caveat.SINGULAR: (
        "No standard error for {}: the curvature is singular, so the data do not identify them (or they are at a "
        "bound). The others' errors hold."
    ),
    Caveat.NO_FREEDOM: "No standard errors: estimating the noise takes more residuals than free parameters.",
    Caveat.KINK: "No standard errors: at a kink the loss has no curvature to give them. Use a bootstrap.",
    Caveat.NOT_CONVERGED: "No standard errors, since the run did not converge.",
}


def of_ending(ending: Ending, heading: np.ndarray, names: list[str]) -> str:
    runs = [f"{names[i]} goes to {'+' if heading[i] > 0 else '-'}inf" for i in np.flatnonzero(heading)]
    return _ENDINGS[ending].format(_listed(runs) or "theta moves on, until it can no longer be computed")


def of_caveat(caveat: Caveat, unknown: np.ndarray, names: list[str]) -> str:
    return _CAVEATS[caveat].format(_listed([names[i] for i in np.flatnonzero(unknown)]))


def of_basis(basis: Basis, loss: float, details: Details) -> str:
    freedom = float(details.freedom)
    if basis == Basis.RESIDUALS:
        return f"The loss is half the sum of squared residuals, with {freedom:g} degrees of freedom."
    if basis == Basis.SIGMA:
        from scipy import special

        p_value = f" (p = {special.chdtrc(freedom, 2 * loss):.3g})" if freedom > 0 else ""
        return f"χ² = {2 * loss:.6g} with {freedom:g} degrees of freedom{p_value}. The errors are from sigma as given."
    if np.isnan(details.observations):
        return "The loss is taken to be a negative log-likelihood: a sum over observations, not a mean."
    kind = (
        "sandwich errors"
        if basis == Basis.SANDWICH
        else "errors that take the loss for a negative log-likelihood"
    )
    return f"{float(details.observations):,.10g} observations, with {kind}."


def _listed(items: list[str]) -> str:
    more = len(items) - _MOST_NAMES
    return ", ".join(items[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")
