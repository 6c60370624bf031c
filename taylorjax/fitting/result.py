"""What a run returns."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from taylorjax.fitting import bad_start, messages
from taylorjax.fitting.covariance import Caveat
from taylorjax.fitting.trace import Trace, align
from taylorjax.inputs.options import check_number
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.verdict.status import Ending, Status
from taylorjax.program.tracing import is_traced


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
    multipliers: tuple  # for each constraint, the derivative of the loss by its limit, shaped like its value
    _violation: Array | None
    _caveat: Array | None
    _ending: Array
    _heading: Array  # the sign in which each parameter runs off, or 0
    # If not, it is from differences of the exact gradient.
    exact_hessian: bool = dataclasses.field(metadata={"static": True})
    _layout: Layout = dataclasses.field(metadata={"static": True})

    @property
    def success(self) -> Any:
        """Whether theta is a local minimum."""
        return self.status == Status.CONVERGED

    @property
    def violation(self) -> Any:
        """The furthest that any constraint is beyond its limit, in its own units. For `root`, the largest residual."""
        return np.zeros(np.shape(self.loss))[()] if self._violation is None else self._violation

    @property
    def cycling(self) -> Any:
        """Whether the run is out of steps because they go back and forth, and not because they are short."""
        return self._ending == Ending.CYCLING

    @property
    def names(self) -> list[str]:
        """The name of each scalar parameter."""
        return self._layout.names()

    @property
    def message(self) -> Any:
        """What happened and what to try: a string, or an array of them for many runs."""
        if is_traced(self.status):
            raise TypeError("Inside jit or vmap use result.status; read result.message outside.")
        result, names = jax.device_get(self), self.names
        texts = np.empty(np.shape(result._ending), object)
        for lane in np.ndindex(texts.shape):
            texts[lane] = vars(self).get("_cause") or result._message(lane, names)
        return texts[()]

    def _message(self, lane: tuple[int, ...], names: list[str]) -> str:
        def flat(tree: Any) -> np.ndarray:
            return self._layout.flatten(jax.tree.map(lambda leaf: np.asarray(leaf)[lane], tree))

        ending, heading = Ending(int(self._ending[lane])), np.asarray(self._heading[lane])
        if ending == Ending.BAD_START:
            return bad_start.describe(np.asarray(self.loss)[lane], flat(self.gradient), self._layout)
        parts = [messages.of_ending(ending, heading, names)]
        if self._caveat is not None:
            unknown = np.isnan(flat(self.standard_errors)) & (heading == 0)
            parts.append(messages.of_caveat(Caveat(int(self._caveat[lane])), unknown, names))
        return " ".join(filter(None, [*parts, "" if self.exact_hessian else messages.DIFFERENCES]))

    def _because(self, cause: str) -> "Result":
        """With a fuller `message` for a bad start. It is no field, so that unlike results still stack."""
        object.__setattr__(self, "_cause", cause)
        return self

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
