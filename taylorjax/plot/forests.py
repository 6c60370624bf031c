"""Pictures of forests."""

from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes

from taylorjax.plot.drawing import labelled, literal, with_legend

_LONGEST_LABEL = 40


def learning_curves(forest: Any, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The mean loss after each round, on the training rows and on any held-out ones."""
    forest, ax, colour = getattr(forest, "forest_", forest), labelled(ax, "round", "mean loss"), None
    for name in sorted(forest.history.keys() - {"metric"}, reverse=True):
        dashes = "--" if name == "train" and "validation" in forest.history else "-"
        text = literal(f"{label}, {name}" if label else name)
        colour = ax.plot(forest.history[name], dashes, color=colour, label=text)[0].get_color()
    if len(held := forest.history.get("validation", ())) > forest.rounds + 1:
        text = literal(f"{label + ', ' if label else ''}{forest.rounds} rounds chosen")
        ax.plot(forest.rounds, held[forest.rounds], "o", color=colour, label=text)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return with_legend(ax)


def importance(
    forest: Any, kind: str = "gain", top: int = 20, ax: Axes | None = None, output: int | None = None
) -> Axes:
    """The `top` features by the total "gain" or the "count" of their splits, for one `output` or all."""
    totals = getattr(forest, "forest_", forest).importance(kind, output)
    names = sorted(totals, key=totals.get, reverse=True)[:top][::-1]
    ax = labelled(ax, "total gain" if kind == "gain" else "number of splits", "")
    ax.barh(range(len(names)), [totals[name] for name in names])
    short = [name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…" for name in names]
    ax.set_yticks(range(len(names)), list(map(literal, short)))
    ax.margins(y=0.02)
    return ax
