"""Pictures of sweeps."""

import numpy as np
from matplotlib import colors, patches
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh

from taylorjax.optimize.verdict.status import Status
from taylorjax.plot.drawing import labelled, literal, with_legend
from taylorjax.search.sweep_results import Sweep

# Okabe and Ito's colours, which colour-blind readers can tell apart, in the order of the statuses.
_OUTCOMES = [*(status.name.lower().replace("_", " ") for status in Status), "cycling"]
_STATUS_COLOURS = ["#0072B2", "#E69F00", "#CC79A7", "#D55E00", "#009E73", "#555555", "#56B4E9", "#8C510A"]


def sweep(swept: Sweep, x: str | None = None, y: str | None = None, ax: Axes | None = None) -> Axes:
    """A sweep's lanes, coloured by status and by whether they cycle, against the grid `x` (by default the first).

    `y` is a field of the results, by default "steps" or else "loss". If it names a second grid, the picture
    is a map of the statuses. Results with no status make a map of their loss, by default if there are two grids.
    """
    x = x or next(iter(swept.grids))
    if y is None and len(swept.shape) == 2 and swept.field("status") is None:
        y = next((name for name, grid in swept.grids.items() if name != x and np.ndim(grid) == 1), None)
    y = y or ("loss" if swept.field("steps") is None else "steps")
    across, up, status = _by_lane(swept, x), _by_lane(swept, y), swept.field("status")
    ax = labelled(ax, literal(x), literal(y))
    for name, values, set_scale in ((x, across, ax.set_xscale), (y, up, ax.set_yscale)):
        if _suits_log_scale(values, is_grid=name in swept.grids):
            set_scale("log")
    is_map = y in swept.grids and len(swept.shape) == 2
    if status is None and is_map:
        ax.figure.colorbar(_map(ax, swept, across, up, _by_lane(swept, "loss")), ax=ax, label="loss")
        return ax
    if status is None:
        ax.plot(across.ravel(), up.ravel(), ".")
        return ax
    cycling = swept.field("cycling")
    status = status if cycling is None else np.where(cycling, _OUTCOMES.index("cycling"), status)
    present = np.unique(status)
    names = [_OUTCOMES[code] for code in present]
    if is_map:
        _map(
            ax,
            swept,
            across,
            up,
            status,
            cmap=colors.ListedColormap(_STATUS_COLOURS),
            clim=(0, len(_OUTCOMES) - 1),
        )
        keys = [patches.Patch(color=_STATUS_COLOURS[code]) for code in present]
        ax.legend(keys, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        return ax
    for code, name in zip(present, names, strict=True):
        chosen, many = status == code, status.size > 2000
        colour, size = _STATUS_COLOURS[code], 3 if many else 5
        ax.plot(across[chosen], up[chosen], ".", label=name, color=colour, markersize=size, rasterized=many)
    return with_legend(ax, markerscale=2.5)


def _map(
    ax: Axes, swept: Sweep, across: np.ndarray, up: np.ndarray, values: np.ndarray, **style: object
) -> QuadMesh:
    order = np.ix_(*(np.argsort(grid) for grid in swept.grids.values()))
    mesh = ax.pcolormesh(across[order], up[order], values[order], rasterized=True)
    mesh.update(style)
    ax.set(xlim=(across.min(), across.max()), ylim=(up.min(), up.max()))
    return mesh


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
