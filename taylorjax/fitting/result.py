"""What a run returns."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from taylorjax.fitting import bad_start
from taylorjax.fitting.covariance import Caveat
from taylorjax.fitting.trace import Trace, align
from taylorjax.inputs.options import check_number
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.verdict.status import Status
from taylorjax.program.tracing import is_traced

_DIFFERENCES = " JAX has no second derivative here, so the Hessian is from differences of the exact gradient."


class _Text(str):
    """A string that a notebook shows as it prints."""

    __repr__ = str.__str__


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """The end of a run. It is a pytree: under `vmap` every field gains a leading axis."""

    theta: Any  # the minimum; after a failure, the best finite point
    loss: Array
    gradient: Any
    steps: Any
    status: Any
    trace: Trace | None
    covariance: Array | None  # rows and columns in the order of `names`
    standard_errors: Any
    degrees_of_freedom: Array | None  # of the residual variance; infinite for a likelihood
    # If not, it is from differences of the exact gradient.
    exact_hessian: bool = dataclasses.field(metadata={"static": True})
    _caveat: Array | None
    _layout: Layout = dataclasses.field(metadata={"static": True})

    @property
    def success(self) -> Any:
        """Whether theta is a local minimum."""
        return self.status == Status.CONVERGED

    @property
    def names(self) -> list[str]:
        """The name of each scalar parameter."""
        return self._layout.names()

    @property
    def message(self) -> Any:
        """What happened and what to try: a string, or an array of them for many runs."""
        if is_traced(self.status):
            raise TypeError("Inside jit or vmap use result.status; read result.message outside.")
        messages = np.array([f"{s.message} {c.message}".strip() for s in Status for c in Caveat], object)
        caveat = Caveat.NONE if self._caveat is None else np.asarray(self._caveat)
        status = np.asarray(self.status)
        texts = np.array(messages[status * len(Caveat) + caveat], object)
        for lane in map(tuple, np.argwhere(status == Status.BAD_START)):
            texts[lane] = self._bad_start(lane)
        texts += "" if self.exact_hessian else _DIFFERENCES
        return texts[()]

    def _because(self, cause: str) -> "Result":
        """With a fuller `message` for a bad start. It is no field, so that unlike results still stack."""
        object.__setattr__(self, "_cause", cause)
        return self

    def _bad_start(self, lane: tuple[int, ...]) -> str:
        gradient = self._layout.flatten(jax.tree.map(lambda leaf: np.asarray(leaf)[lane], self.gradient))
        return vars(self).get("_cause") or bad_start.describe(
            np.asarray(self.loss)[lane], gradient, self._layout
        )

    def summary(self, level: float = 0.95) -> str:
        """A table of the estimates, with standard errors and intervals if the run had `covariance=True`."""
        check_number("level", level, above=0, below=1)
        if is_traced(self) or np.ndim(self.loss) != 0:
            raise ValueError("A summary is of one finished run, as in jax.tree.map(lambda x: x[i], result).")
        theta = self._layout.flatten(self.theta)
        columns, note = {"estimate": theta}, "Pass covariance=True for standard errors and intervals."
        if self.degrees_of_freedom is not None:
            from scipy import stats

            errors, freedom = self._layout.flatten(self.standard_errors), float(self.degrees_of_freedom)
            margin, tail = errors * stats.t.ppf((1 + level) / 2, freedom), 100 * (1 - level) / 2
            columns["std. error"] = errors
            columns |= {f"{tail:g}%": theta - margin, f"{100 - tail:g}%": theta + margin}
            note = (
                "The loss is taken to be a negative log-likelihood: a sum over observations, not a mean."
                if np.isinf(freedom)
                else f"The loss is half the sum of squared residuals, with {freedom:g} degrees of freedom."
            )
        cells = [[title, *(f"{value:.6g}" for value in values)] for title, values in columns.items()]
        heading = f"{self.message}\nloss {float(self.loss):.10g} after {int(self.steps)} steps"
        return _Text("\n\n".join([heading, align([["", *self.names], *cells]), note]))

    def __repr__(self) -> str:
        status = self.status
        if isinstance(status, int | np.ndarray | Array) and not is_traced(status):
            codes, counts = np.unique(np.asarray(status), return_counts=True)
            tally = ", ".join(f"{count} {Status(code)}" for code, count in zip(codes, counts, strict=True))
            status = f"[{tally}]" if np.ndim(status) else Status(codes[0])
        return f"Result(status={status}, theta={self.theta}, loss={self.loss}, steps={self.steps})"
