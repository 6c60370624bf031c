"""Pictures of a loss, and of the steps on it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from taylorjax.expansion import expand
from taylorjax.fitting.result import Result
from taylorjax.inputs.theta import read_theta
from taylorjax.optimize.verdict.status import Status
from taylorjax.plot.drawing import labelled, literal, with_legend
from taylorjax.search.grid import grid_search


def approximations(
    loss: Callable,
    theta: float,
    lower: float | None = None,
    upper: float | None = None,
    orders: Sequence[int] = (1, 2),
    args: object = (),
    ax: Axes | None = None,
) -> Axes:
    """A loss of one number, with its Taylor approximations at theta."""
    if np.ndim(theta) or not read_theta(theta)[0].is_scalar:
        raise ValueError("theta must be one number. For a slice, pass lambda t: loss(theta + t * direction).")
    reach = max(1.0, abs(theta))
    lower, upper = theta - reach if lower is None else lower, theta + reach if upper is None else upper
    ax = labelled(ax, "θ", "loss")
    x = np.asarray(_curve(ax, loss, lower, upper, args).get_xdata())
    limits = ax.get_ylim()
    for order, dashes in zip(orders, ["--", "-.", ":"] * len(orders), strict=False):
        ax.plot(x, expand(loss, theta, order, args)(x - theta), dashes, label=f"order {order}")
    ax.plot(theta, expand(loss, theta, 0, args)(0.0), "o", color="black", label=f"θ = {theta:.4g}")
    ax.set_ylim(limits[0] - 0.15 * (limits[1] - limits[0]), limits[1])
    return with_legend(ax)


def path(
    loss: Callable,
    result: Result,
    lower: Any = None,
    upper: Any = None,
    args: object = (),
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The steps of a traced run: on the loss's curve for one parameter, and on its contours for two.

    To compare runs, pass the same `ax` again: the view grows to hold them all, unless it was given.
    """
    losses, points, _ = _steps(result)
    layout = read_theta(result.theta)[0]
    if layout.size > 2:
        raise ValueError(f"path draws one or two parameters, but theta has {layout.size}. Use convergence.")
    # A run that diverged would flatten the picture, so the view holds only the steps near the start's loss.
    seen = points[np.abs(losses - losses[0]) <= 100 * np.abs(losses[:3] - losses[0]).max()]
    seen = seen if result.status == Status.DIVERGED else points
    margin = np.where(np.ptp(seen, axis=0) > 0, 0.25 * np.ptp(seen, axis=0), 1)
    low, high, given = seen.min(0) - margin, seen.max(0) + margin, lower is not None or upper is not None
    names = [literal(name.replace("theta", "θ")) for name in layout.names()]
    ax = labelled(ax, *[*names, "loss"][:2])
    drawn = next(
        (artist for artist in ax.get_children() if artist.get_gid() in ("loss", "loss as given")), None
    )
    view = np.sort([ax.get_xlim(), ax.get_ylim()][: layout.size]).T
    if drawn is not None and drawn.get_gid() == "loss" and ((seen < view[0]) | (seen > view[1])).any():
        drawn.remove()
        drawn, low, high = None, np.minimum(low, view[0]), np.maximum(high, view[1])
    if drawn is None:
        lower, upper = (
            layout.unflatten(own) if end is None else end for end, own in ((lower, low), (upper, high))
        )
        drawn = (_curve if layout.size == 1 else _contours)(ax, loss, lower, upper, args)
        drawn.set_gid("loss as given" if given else "loss")
        if isinstance(drawn, Line2D):
            _frame(ax, *np.asarray(drawn.get_xydata()).T)
    x, y = points[:, 0], losses if layout.size == 1 else points[:, 1]
    (line,) = ax.plot(x, y, "o-", markersize=3.5, linewidth=1.2, label=literal(label or "steps"))
    ax.plot(x[0], y[0], "o", markersize=8, color=line.get_color(), markerfacecolor="white")
    ax.plot(x[-1], y[-1], "*", markersize=13, color=line.get_color(), markeredgecolor="white", zorder=3)
    return with_legend(ax)


def convergence(
    result: Result, minimum: float | None = None, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The gradient's norm at each step of a traced run, or the loss above a known `minimum`."""
    losses, _, gradients = _steps(result)
    if minimum is None:
        ax, size = labelled(ax, "step", "norm of the gradient"), np.hypot.reduce(np.abs(gradients), axis=1)
    else:
        ax, size = labelled(ax, "step", "loss − minimum"), losses - minimum
    ax.plot(size, marker="o" if len(size) <= 60 else "", markersize=3.5, label=label and literal(label))
    ax.set_yscale("log", nonpositive="mask")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return with_legend(ax)


def _steps(result: Result) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A run's losses, and its flat thetas and gradients, with a row for each step."""
    if (trace := getattr(result, "trace", None)) is None:
        raise ValueError("This picture needs the result of a run with trace=True.")
    if np.ndim(result.loss):
        raise ValueError("This result holds many runs. Pick one, such as sweep.best.result.")
    rows = int(result.steps) + 1

    def flat(tree: Any) -> np.ndarray:
        return np.hstack([np.asarray(leaf)[:rows].reshape(rows, -1) for leaf in jax.tree.leaves(tree)])

    return flat(trace.loss)[:, 0], flat(trace.theta), flat(trace.gradient)


def _curve(ax: Axes, loss: Callable, lower: Any, upper: Any, args: object) -> Line2D:
    grid = grid_search(loss, lower, upper, 512, args)
    return ax.plot(grid.axes[0], grid.losses, color="black", label="loss", zorder=1.9)[0]


def _frame(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Fix the view on a curve, so that steps that fly off do not stretch it."""
    low, high = y[np.isfinite(y)].min(), y[np.isfinite(y)].max()
    margin = 0.05 * (high - low) or 1
    ax.set(xlim=(x[0], x[-1]), ylim=(low - margin, high + margin))


def _contours(ax: Axes, loss: Callable, lower: Any, upper: Any, args: object) -> Artist:
    grid = grid_search(loss, lower, upper, 181, args)
    # Levels at quantiles show a narrow valley and its steep walls alike.
    levels = np.unique(np.quantile(grid.losses[np.isfinite(grid.losses)], np.linspace(0.05, 0.97, 11) ** 2))
    lines = ax.contour(
        *grid.axes, grid.losses.reshape(181, 181).T, levels, colors="0.65", linewidths=0.7, linestyles="-"
    )
    ax.set(xlim=grid.axes[0][[0, -1]], ylim=grid.axes[1][[0, -1]])
    gap = np.diff(levels).min(initial=np.inf).clip(1e-300)
    digits = 2 + int(np.log10(max(1, np.abs(levels).max() / gap / 300)))
    ax.clabel(lines, levels[1::2], fontsize=7, colors="0.4", fmt=lambda x: f"{float(f'{x:.{digits}g}'):g}")
    return lines
