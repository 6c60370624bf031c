"""What a run returns."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.extras import require
from taylorjax.fitting import bad_start, inference, messages, report
from taylorjax.fitting.covariance import Basis, Caveat, Details
from taylorjax.fitting.profile import Profile
from taylorjax.fitting.trace import Trace
from taylorjax.inputs.options import check_number
from taylorjax.inputs.theta import Layout
from taylorjax.optimize.verdict.status import Ending, Status
from taylorjax.program.tracing import is_traced


class Origin(NamedTuple):
    """What the result of a plain call can still do with its loss and data."""

    with_errors: Callable[[], "Result"]
    profile: Callable[[], Profile]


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
    degrees_of_freedom: Array | None  # of the residuals; infinite for a likelihood
    multipliers: tuple  # for each constraint, the derivative of the loss by its limit, shaped like its value
    _violation: Array | None
    _details: Details | None
    _ending: Array
    _heading: Array  # the sign in which each parameter runs off, or 0
    # If not, it is from differences of the exact gradient.
    exact_hessian: bool = dataclasses.field(metadata={"static": True})
    _layout: Layout = dataclasses.field(metadata={"static": True})
    _basis: Basis = dataclasses.field(metadata={"static": True})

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
        """The name of each scalar parameter, in the order of theta0."""
        return self._layout.listed_names()

    @property
    def aic(self) -> Array:
        """2 · loss + 2 · parameters. Those that are fixed, not identified or set by an equality do not count."""
        return 2 * self.loss + 2 * self._of_likelihood("aic").parameters

    @property
    def bic(self) -> Array:
        """2 · loss + log(observations) · parameters. NaN for `minimize`, which knows of no observations."""
        details = self._of_likelihood("bic")
        return 2 * self.loss + jnp.log(details.observations) * details.parameters

    @property
    def message(self) -> Any:
        """What happened and what to try: a string, or an array of them for many runs."""
        if is_traced(self.status):
            raise TypeError("Inside jit or vmap use result.status; read result.message outside.")
        result, names = jax.device_get(self), self._layout.names()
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
        if self._details is not None:
            unknown = np.isnan(flat(self.standard_errors)) & (heading == 0)
            parts.append(messages.of_caveat(Caveat(int(self._details.caveat[lane])), unknown, names))
        return " ".join(filter(None, [*parts, "" if self.exact_hessian else messages.DIFFERENCES]))

    def intervals(self, level: float = 0.95, method: str = "wald") -> tuple[Any, Any]:
        """The lower and upper ends of confidence intervals, each shaped like theta.

        "wald" goes by the standard errors. "profile" goes by the loss itself, minimised over the other parameters
        within any bounds and constraints; an end is infinite if that never rises enough.
        """
        lower, upper = (self._layout.as_given(self._layout.unflatten(x)) for x in self._ends(level, method))
        return lower, upper

    def derived(self, fn: Callable) -> inference.Derived:
        """`fn(theta)`, with its standard error by the delta method."""
        if not callable(fn):
            raise TypeError(f"derived needs a function of theta, not {type(fn).__name__}.")
        size, back = self._layout.size, np.argsort(self._layout.order)
        matrix = self._with_errors().covariance.reshape(*np.shape(self.loss), size, size)  # type: ignore[union-attr]
        return inference.delta_method(
            fn, self._layout, self._flat(self.theta), matrix[..., back[:, None], back]
        )

    def to_frame(self, level: float = 0.95, method: str = "wald", covariance: bool = False) -> Any:
        """A pandas table with a row for each name: estimate, standard_error, z, p, lower and upper.

        With `covariance=True` its columns are the names too, and hold the covariance.
        """
        pandas, lanes, size = require("pandas", "pandas"), np.shape(self.loss), self._layout.size
        index = pandas.MultiIndex.from_product([*map(range, lanes), self.names]) if lanes else self.names
        errors = self._with_errors()
        if covariance:
            return pandas.DataFrame(np.reshape(errors.covariance, (-1, size)), index, self.names)  # type: ignore[arg-type]
        theta, error, freedom = self._flat(self.theta), self._flat(errors.standard_errors), errors._freedom
        z = theta / np.where(error > 0, error, np.nan)
        p = inference.two_sided(z, None if freedom is None else np.asarray(freedom)[..., None])
        titles = "estimate", "standard_error", "z", "p", "lower", "upper"
        columns = zip(titles, (theta, error, z, p, *self._ends(level, method)), strict=True)
        return pandas.DataFrame({title: x[..., self._layout.order].ravel() for title, x in columns}, index)

    def summary(self, level: float = 0.95, method: str = "wald") -> str:
        """A table of the estimates, with standard errors and intervals if the run had a covariance."""
        check_number("level", level, above=0, below=1)
        if is_traced(self):
            raise ValueError("A summary is of a finished result, outside jit and vmap.")
        return (self if method == "wald" else self._with_errors())._report(level, method).text()

    def _report(self, level: float = 0.95, method: str = "wald") -> report.Report:
        theta, order = self._flat(self.theta), self._layout.order
        if np.ndim(self.loss):
            both = np.concatenate([np.asarray(self.loss)[..., None], theta[..., order]], axis=-1)
            return report.digest(np.asarray(self.status), ["loss", *self.names], both)
        columns, note = {"estimate": theta}, "Pass covariance=True for standard errors and intervals."
        if self._details is not None:
            tail, (lower, upper) = 100 * (1 - level) / 2, self._ends(level, method)
            columns |= {
                "std. error": self._flat(self.standard_errors),
                f"{tail:g}%": lower,
                f"{100 - tail:g}%": upper,
            }
            note = messages.of_basis(self._basis, float(self.loss), self._details)
            if self._basis in (Basis.LIKELIHOOD, Basis.SANDWICH) and np.isfinite(self._details.observations):
                note += f"\nAIC {float(self.aic):.8g}, BIC {float(self.bic):.8g}"
        heading = f"{self.message}\nloss {float(self.loss):.10g} after {int(self.steps)} steps"
        return report.Report(heading, self.names, {title: x[order] for title, x in columns.items()}, note)

    def _ends(self, level: float, method: str) -> tuple[np.ndarray, np.ndarray]:
        check_number("level", level, above=0, below=1)
        if method not in ("wald", "profile"):
            raise ValueError(f'method must be "wald" or "profile", not {method!r}.')
        errors = self._with_errors()
        height = inference.quantile(level, errors._freedom)
        if method == "wald":
            theta, margin = self._flat(self.theta), height[..., None] * self._flat(errors.standard_errors)
            return theta - margin, theta + margin
        profile, places = self._origin("A profile").profile(), range(self._layout.size)
        lower, upper = (
            np.array([profile.end(place, sign, float(height)) for place in places]) for sign in (-1, 1)
        )
        return lower, upper

    def _flat(self, tree: object) -> np.ndarray:
        return self._layout.flatten(tree, np.shape(self.loss))

    @property
    def _freedom(self) -> Array | None:
        """Of Student's t, where the errors rest on an estimated variance."""
        return self.degrees_of_freedom if self._basis == Basis.RESIDUALS else None

    def _with_errors(self) -> "Result":
        if self._details is None and "_kept" not in vars(self):
            raise ValueError(
                "This needs the covariance. Under jit or vmap, or to pickle it, pass covariance=True."
            )
        return self if self._details is not None else self._origin("This").with_errors()._with(**self._extras)

    def _of_likelihood(self, name: str) -> Details:
        if self._basis == Basis.RESIDUALS:
            raise AttributeError(f"{name} needs a likelihood. Give least_squares a sigma, or use tj.fit.")
        return self._with_errors()._details  # type: ignore[return-value]

    def _origin(self, what: str) -> Origin:
        if "_kept" not in vars(self):
            raise ValueError(
                f"{what} needs the result of a plain call: not from jit or vmap, and not unpickled."
            )
        return vars(self)["_kept"]

    @property
    def _extras(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name in ("_cause", "_kept")}

    def _with(self, **extras: object) -> "Result":
        """A copy with a fuller `_cause` or its origin `_kept`. They are no fields, so that unlike results stack."""
        copy = dataclasses.replace(self)
        vars(copy).update(self._extras | extras)
        return copy

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_kept"}

    @property
    def _is_finished(self) -> bool:
        """Not so while it is traced, or while a tree of other things has its shape."""
        is_array = isinstance(self._ending, Array | np.ndarray | np.generic)
        return is_array and self._ending.dtype.kind == "i" and not is_traced(self)

    def _repr_html_(self) -> str | None:
        return self._report().html() if self._is_finished else None

    def __repr__(self) -> str:
        if self._is_finished and np.ndim(self.loss):
            return report.briefly(self._report())
        status = Status(int(self.status)) if self._is_finished else self.status
        return f"Result(status={status}, theta={self.theta}, loss={self.loss}, steps={self.steps})"
