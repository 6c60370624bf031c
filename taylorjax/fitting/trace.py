"""The record of a run, one row a step."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from taylorjax.extras import require
from taylorjax.fitting.report import align
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.recording import Recording
from taylorjax.program.tracing import is_traced

# Rows times parameters.
MAX_TRACE_ENTRIES = 2**26


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Trace:
    """Row 0 is the start; row k is the point after step k, with the step that led to it.

    Under `jit` and `vmap` there are always max_steps + 1 rows, and those after the last step are NaN.
    """

    nu: Array
    theta: Any
    gradient: Any
    hessian: Array | None  # None if the method forms no Hessian
    epsilon: Any
    loss: Array
    delta: Array  # the fall in the loss
    _layout: Layout = dataclasses.field(metadata={"static": True})

    def __len__(self) -> int:
        return self.loss.shape[-1]

    def columns(self) -> dict[str, np.ndarray]:
        """The table of a single run, with one column for each entry of theta."""
        if self.loss.ndim != 1:
            raise ValueError("This trace holds many runs. Pick one: jax.tree.map(lambda x: x[i], trace).")
        order, names = self._layout.order, self._layout.listed_names()
        rows = max(int(np.sum(~np.isnan(self.loss))), 1)
        table = {"iter": np.arange(rows)}
        for field in dataclasses.fields(self)[:-1]:
            leaves = jax.tree.leaves(getattr(self, field.name))
            if not leaves or (field.name == "hessian" and len(names) > 1):
                continue
            block = np.hstack([np.asarray(leaf).reshape(len(self), -1)[:rows] for leaf in leaves])
            if block.shape[1] == 1:
                table[field.name] = block[:, 0]
            else:
                prefix = "" if field.name == "theta" else f"{field.name}:"
                prefixes = [f"theta:{n}" if not prefix and n in _RESERVED else prefix + n for n in names]
                table.update(zip(prefixes, block.T[order], strict=True))
        return table

    def to_frame(self) -> Any:
        """The table as a pandas DataFrame."""
        return require("pandas", "pandas").DataFrame(self.columns()).set_index("iter")

    def table(self, decimals: int = 2) -> str:
        """The table as text."""

        def cell(value: Any) -> str:
            if isinstance(value, np.integer):
                return str(value)
            return "NA" if np.isnan(value) else f"{value:z.{decimals}{'f' if abs(value) < 1e7 else 'e'}}"

        return align([[name, *map(cell, values)] for name, values in self.columns().items()])

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.loss) != 1:
            return f"Trace(loss of shape {np.shape(self.loss)})"
        return self.table()


_RESERVED = {"iter", *(field.name for field in dataclasses.fields(Trace))}


def in_listed_order(matrix: Array, layout: Layout) -> Array:
    return matrix[..., layout.order[:, None], layout.order] if layout.places else matrix


def shaped_like_theta(rows: Recording, layout: Layout) -> Trace:
    shaped = {name: layout.unflatten(rows[name]) for name in ("theta", "gradient", "epsilon")}
    if (hessian := rows["hessian"]) is not None:
        shaped["hessian"] = hessian[:, 0, 0] if layout.is_scalar else in_listed_order(hessian, layout)
    return Trace(**rows | shaped, _layout=layout)
