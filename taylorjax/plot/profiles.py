"""Pictures of the loss around a fit, minimised over the parameters that are not shown."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from taylorjax.fitting import inference
from taylorjax.fitting.profile import Profile
from taylorjax.fitting.result import Result
from taylorjax.inputs.options import check_number
from taylorjax.plot.drawing import labelled, literal, with_legend

_POINTS = 61  # along each axis
# The view reaches this many times as high, in standard errors, as the level that is marked.
_BEYOND = 1.3
# A side with no end is shown for so many times the width of the other side.
_OPEN = 3


def profile(result: Result, name: str, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Twice the rise in the negative log-likelihood as one parameter moves, with its interval and Wald's parabola."""
    check_number("level", level, above=0, below=1)
    found, (place,) = _find(result, name)
    height = float(inference.quantile(level, result._with_errors()._freedom))
    x, estimate = _axis(found, place, _BEYOND * height), found.outcome.theta[place]
    ax = labelled(ax, literal(name), "profile deviance")
    (line,) = ax.plot(x, found.on_grid({place: x}, np.inf), label="profile")
    if (variance := found.covariance[place, place]) > 0:
        ax.plot(x, (x - estimate) ** 2 / variance, "--", color="0.5", linewidth=1, label="Wald")
    ends = np.clip([found.end(place, sign, height) for sign in (-1, 1)], x[0], x[-1])
    ax.plot(ends, [height**2] * 2, ":", color=line.get_color(), label=f"{100 * level:g}% interval")
    ax.set_ylim(0, (_BEYOND * height) ** 2)
    return with_legend(ax)


def contour(
    result: Result, x: str, y: str, levels: Sequence[float] = (0.68, 0.95), ax: Axes | None = None
) -> Axes:
    """Joint confidence regions for two parameters: each contains the true pair with the probability of its level."""
    if x == y:
        raise ValueError(f"x and y must be two parameters, but both are {x!r}.")
    shares = np.unique([check_number("levels", level, above=0, below=1) for level in np.atleast_1d(levels)])
    found, places = _find(result, x, y)
    deviances = inference.joint_quantile(shares, result._with_errors()._freedom)
    axes = {place: _axis(found, place, _BEYOND * deviances[-1] ** 0.5) for place in places}
    deviance = found.on_grid(axes, _BEYOND**2 * deviances[-1])
    ax = labelled(ax, literal(x), literal(y))
    (dot,) = ax.plot(*found.outcome.theta[np.array(places)], "o")
    lines = ax.contour(*axes.values(), deviance.T, deviances, colors=[dot.get_color()])
    ax.clabel(
        lines, fmt={at: f"{100 * share:g}%" for at, share in zip(deviances, shares, strict=True)}, fontsize=8
    )
    return ax


def _find(result: Result, *names: str) -> tuple[Profile, list[int]]:
    found = result._origin("This picture").profile()
    for name in set(names) - set(found.names):
        raise ValueError(f"There is no parameter {name!r}. The names are {result.names}.")
    return found, list(map(found.names.index, names))


def _axis(found: Profile, place: int, height: float) -> np.ndarray:
    estimate = found.outcome.theta[place]
    sides = np.abs([found.end(place, sign, height) - estimate for sign in (-1, 1)])
    if np.isnan(sides).all() or not sides.any():
        raise ValueError(f"{found.names[place]} has no profile: it is fixed, or the fit did not converge.")
    known = np.isfinite(sides)
    sides = np.where(known, sides, _OPEN * (sides[known].max(initial=0) or abs(estimate) or 1))
    box = found.lower[place], found.upper[place]
    return np.linspace(*np.clip([estimate - sides[0], estimate + sides[1]], *box), _POINTS)  # type: ignore[call-overload]
