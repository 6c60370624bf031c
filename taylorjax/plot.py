"""Pictures of losses, runs, sweeps and forests. Each draws on `ax`, or on a new one, and returns it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from taylorjax.expansion import expand
from taylorjax.extras import require
from taylorjax.fitting.result import Result
from taylorjax.inputs.theta import read_theta
from taylorjax.optimize.verdict.status import Status
from taylorjax.search.grid import grid_search
from taylorjax.search.sweep_results import Sweep

require("matplotlib", "plot")

from matplotlib import colors, patches, pyplot, ticker  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402

__all__ = ["approximations", "convergence", "importance", "learning_curves", "path", "sweep"]

# Okabe and Ito's colours, which colour-blind readers can tell apart, in the order of the statuses.
_OUTCOMES = [*(status.name.lower().replace("_", " ") for status in Status), "cycling"]
_STATUS_COLOURS = ["#0072B2", "#E69F00", "#CC79A7", "#D55E00", "#009E73", "#555555", "#56B4E9", "#8C510A"]
_LONGEST_LABEL = 40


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
    ax = _axes(ax, "θ", "loss")
    x = _curve(ax, loss, lower, upper, args)
    limits = ax.get_ylim()
    for order, dashes in zip(orders, ["--", "-.", ":"] * len(orders), strict=False):
        ax.plot(x, expand(loss, theta, order, args)(x - theta), dashes, label=f"order {order}")
    ax.plot(theta, expand(loss, theta, 0, args)(0.0), "o", color="black", label=f"θ = {theta:.4g}")
    ax.set_ylim(limits[0] - 0.15 * (limits[1] - limits[0]), limits[1])
    return _with_legend(ax)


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

    To compare runs, pass the same `ax` again: the loss is drawn once.
    """
    losses, points, _ = _steps(result)
    layout = read_theta(result.theta)[0]
    if layout.size > 2:
        raise ValueError(f"path draws one or two parameters, but theta has {layout.size}. Use convergence.")
    # A run that diverged would flatten the picture, so the view holds only the steps near the start's loss.
    seen = points[np.abs(losses - losses[0]) <= 100 * np.abs(losses[:3] - losses[0]).max()]
    seen = seen if result.status == Status.DIVERGED else points
    margin = np.where(np.ptp(seen, axis=0) > 0, 0.25 * np.ptp(seen, axis=0), 1)
    lower = layout.unflatten(seen.min(0) - margin) if lower is None else lower
    upper = layout.unflatten(seen.max(0) + margin) if upper is None else upper
    names = [_literal(name.replace("theta", "θ")) for name in layout.names()]
    ax = _axes(ax, *[*names, "loss"][:2])
    if not any(artist.get_gid() == "loss" for artist in ax.get_children()):
        (_curve if layout.size == 1 else _contours)(ax, loss, lower, upper, args)
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    x, y = points[:, 0], losses if layout.size == 1 else points[:, 1]
    (line,) = ax.plot(x, y, "o-", markersize=3.5, linewidth=1.2, label=_literal(label or "steps"))
    ax.plot(x[0], y[0], "o", markersize=8, color=line.get_color(), markerfacecolor="white")
    ax.plot(x[-1], y[-1], "*", markersize=13, color=line.get_color(), markeredgecolor="white", zorder=3)
    return _with_legend(ax)


def convergence(
    result: Result, minimum: float | None = None, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The gradient's norm at each step of a traced run, or the loss above a known `minimum`."""
    losses, _, gradients = _steps(result)
    if minimum is None:
        ax, size = _axes(ax, "step", "norm of the gradient"), np.hypot.reduce(np.abs(gradients), axis=1)
    else:
        ax, size = _axes(ax, "step", "loss − minimum"), losses - minimum
    ax.plot(size, marker="o" if len(size) <= 60 else "", markersize=3.5, label=label and _literal(label))
    ax.set_yscale("log", nonpositive="mask")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return _with_legend(ax)


def sweep(swept: Sweep, x: str | None = None, y: str | None = None, ax: Axes | None = None) -> Axes:
    """A sweep's lanes, coloured by status and by whether they cycle, against the grid `x` (by default the first).

    `y` is a field of the results, by default "steps" or else "loss". If it names a second grid, the picture
    is a map of the statuses.
    """
    x = x or next(iter(swept.grids))
    y = y or ("loss" if swept.field("steps") is None else "steps")
    across, up, status = _by_lane(swept, x), _by_lane(swept, y), swept.field("status")
    ax = _axes(ax, _literal(x), _literal(y))
    for name, values, set_scale in ((x, across, ax.set_xscale), (y, up, ax.set_yscale)):
        if _suits_log_scale(values, is_grid=name in swept.grids):
            set_scale("log")
    if status is None:
        ax.plot(across.ravel(), up.ravel(), ".")
        return ax
    cycling = swept.field("cycling")
    status = status if cycling is None else np.where(cycling, _OUTCOMES.index("cycling"), status)
    present = np.unique(status)
    names = [_OUTCOMES[code] for code in present]
    if y in swept.grids and len(swept.shape) == 2:
        order = np.ix_(*(np.argsort(grid) for grid in swept.grids.values()))
        shades = colors.ListedColormap(_STATUS_COLOURS)
        cells = across[order], up[order], status[order]
        ax.pcolormesh(*cells, cmap=shades, vmin=0, vmax=len(_OUTCOMES) - 1, rasterized=True)
        ax.set(xlim=(across.min(), across.max()), ylim=(up.min(), up.max()))
        keys = [patches.Patch(color=_STATUS_COLOURS[code]) for code in present]
        ax.legend(keys, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return ax
    for code, name in zip(present, names, strict=True):
        chosen, many = status == code, status.size > 2000
        colour, size = _STATUS_COLOURS[code], 3 if many else 5
        ax.plot(across[chosen], up[chosen], ".", label=name, color=colour, markersize=size, rasterized=many)
    return _with_legend(ax, markerscale=2.5)


def learning_curves(forest: Any, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The mean loss after each round, on the training rows and on any held-out ones."""
    forest, ax, colour = getattr(forest, "forest_", forest), _axes(ax, "round", "mean loss"), None
    for name in sorted(forest.history, reverse=True):
        dashes = "--" if name == "train" and len(forest.history) > 1 else "-"
        text = _literal(f"{label}, {name}" if label else name)
        colour = ax.plot(forest.history[name], dashes, color=colour, label=text)[0].get_color()
    if len(held := forest.history.get("validation", ())) > forest.rounds + 1:
        text = _literal(f"{label + ', ' if label else ''}{forest.rounds} rounds chosen")
        ax.plot(forest.rounds, held[forest.rounds], "o", color=colour, label=text)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return _with_legend(ax)


def importance(forest: Any, kind: str = "gain", top: int = 20, ax: Axes | None = None) -> Axes:
    """The `top` features by the total "gain" or the "count" of their splits."""
    totals = getattr(forest, "forest_", forest).importance(kind)
    names = sorted(totals, key=totals.get, reverse=True)[:top][::-1]
    ax = _axes(ax, "total gain" if kind == "gain" else "number of splits", "")
    ax.barh(range(len(names)), [totals[name] for name in names])
    short = [name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…" for name in names]
    ax.set_yticks(range(len(names)), list(map(_literal, short)))
    ax.margins(y=0.02)
    return ax


def _axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        ax = pyplot.subplots(figsize=(6, 4), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _with_legend(ax: Axes, markerscale: float = 1) -> Axes:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(edgecolor="none", markerscale=markerscale)
    return ax


def _literal(text: str) -> str:
    """Text that matplotlib shows as it is: `$` starts a formula, and a leading `_` hides a legend entry."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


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


def _curve(ax: Axes, loss: Callable, lower: Any, upper: Any, args: object) -> np.ndarray:
    grid = grid_search(loss, lower, upper, 512, args)
    ax.plot(grid.axes[0], grid.losses, color="black", label="loss", gid="loss")
    return grid.axes[0]


def _contours(ax: Axes, loss: Callable, lower: Any, upper: Any, args: object) -> None:
    grid = grid_search(loss, lower, upper, 181, args)
    # Levels at quantiles show a narrow valley and its steep walls alike.
    levels = np.unique(np.quantile(grid.losses[np.isfinite(grid.losses)], np.linspace(0.05, 0.97, 11) ** 2))
    lines = ax.contour(
        *grid.axes, grid.losses.reshape(181, 181).T, levels, colors="0.65", linewidths=0.7, linestyles="-"
    )
    lines.set_gid("loss")
    gap = np.diff(levels).min(initial=np.inf).clip(1e-300)
    digits = 2 + int(np.log10(max(1, np.abs(levels).max() / gap / 300)))
    ax.clabel(lines, levels[1::2], fontsize=7, colors="0.4", fmt=lambda x: f"{float(f'{x:.{digits}g}'):g}")


def _by_lane(swept: Sweep, name: str) -> np.ndarray:
    """A grid or a field of the results, with one number for each lane."""
    values = swept.field(name)
    if name in swept.grids and np.ndim(grid := swept.grids[name]) == 1:
        values = np.asarray(grid)[np.indices(swept.shape, sparse=True)[list(swept.grids).index(name)]]
        values = np.broadcast_to(values, swept.shape)
    if values is None or np.shape(values) != swept.shape:
        raise ValueError(f"{name!r} must be a grid of numbers, or a field with one number for each lane.")
    return np.asarray(values)


def _suits_log_scale(values: np.ndarray, is_grid: bool) -> bool:
    """A grid suits one if it is nearer to geometric than to even; results do if they span powers of ten."""
    distinct = np.unique(values[np.isfinite(values)])
    if len(distinct) < 3 or distinct[0] <= 0 or distinct[-1] < 30 * distinct[0]:
        return False
    return not is_grid or bool(np.median(distinct) < 0.25 * distinct[-1])
