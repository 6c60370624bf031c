"""Results as text and as HTML."""

import html
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from taylorjax.optimize.verdict.status import Status

# A digest of many runs lists this many parameters, and a notebook's table the second number.
_DIGESTED, _SHOWN = 8, 100


class Report(NamedTuple):
    heading: str
    names: list[str]
    columns: Mapping[str, np.ndarray]
    note: str

    def text(self, most: int | None = None) -> str:
        return _Text("\n\n".join(filter(None, [self.heading, align(self._cells(most)), self.note])))

    def html(self) -> str:
        head, *rows = ([html.escape(cell) for cell in row] for row in zip(*self._cells(_SHOWN), strict=True))
        lines = ["".join(f"<th>{cell}</th>" for cell in head)]
        lines += [f"<th>{name}</th>" + "".join(f"<td>{cell}</td>" for cell in cells) for name, *cells in rows]
        heading, note = (html.escape(text).replace("\n", "<br>") for text in (self.heading, self.note))
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        # The classes keep MathJax from reading dollar signs in names as formulas.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{heading}</p><table>{table}</table><p>{note}</p></div>'

    def _cells(self, most: int | None) -> list[list[str]]:
        names = self.names[:most]
        cells = [[title, *(f"{x:.6g}" for x in values[:most])] for title, values in self.columns.items()]
        if more := len(self.names) - len(names):
            return [["", *names, f"and {more:,} more"], *([*column, ""] for column in cells)]
        return [["", *names], *cells]


class _Text(str):
    """A string that a notebook shows as it prints."""

    __repr__ = str.__str__


def digest(status: np.ndarray, names: list[str], columns: np.ndarray) -> Report:
    """Many runs: their statuses, and the spread of the last axis of `columns` among those that converged, if any."""
    codes, counts = np.unique(status, return_counts=True)
    tally = ", ".join(f"{count:,} {Status(code)}" for code, count in zip(codes, counts, strict=True))
    converged = status == Status.CONVERGED
    chosen = columns[converged] if converged.any() else columns.reshape(-1, len(names))
    spread = np.quantile(chosen, [0, 0.5, 1], axis=0, method="nearest") if len(chosen) else ()
    note = "The table is of the runs that converged." if converged.any() and not converged.all() else ""
    heading = f"Result of {' × '.join(f'{size:,}' for size in status.shape)} runs: {tally}"
    return Report(heading, names, dict(zip(("min", "median", "max"), spread, strict=False)), note)


def briefly(report: Report) -> str:
    return report.text(most=_DIGESTED + 1)


def align(columns: Sequence[Sequence[str]]) -> str:
    """Columns of text as right-aligned lines."""
    widths = [max(map(len, column)) for column in columns]
    padded = [[cell.rjust(width) for cell in column] for column, width in zip(columns, widths, strict=True)]
    return "\n".join("  ".join(row) for row in zip(*padded, strict=True))
