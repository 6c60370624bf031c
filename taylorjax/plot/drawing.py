"""What all the pictures share."""

from matplotlib import pyplot
from matplotlib.axes import Axes


def labelled(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        ax = pyplot.subplots(figsize=(6, 4), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def with_legend(ax: Axes, markerscale: float = 1) -> Axes:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(edgecolor="none", markerscale=markerscale)
    return ax


def literal(text: str) -> str:
    """Text that matplotlib shows as it is: `$` starts a formula, and a leading `_` hides a legend entry."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")
