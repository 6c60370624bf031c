"""The user's loss as a program, and y in the form that it takes."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.boosting.data.dataset import Dataset
from taylorjax.boosting.options import MAX_OUTPUTS
from taylorjax.inputs.cluster import Cluster
from taylorjax.inputs.options import check_count
from taylorjax.inputs.tables.targets import rows_of
from taylorjax.inputs.whole_numbers import Convert, preferring_floats
from taylorjax.losses.loss import Loss
from taylorjax.losses.observations import check_numbering, count_classes
from taylorjax.program import indexing
from taylorjax.program.derivatives import differentiable
from taylorjax.program.freezing import Frozen, freeze
from taylorjax.program.tracing import is_tracer

# A loss that fails is tried with up to so many outputs, and with as many as y has classes or columns.
_TRIED_OUTPUTS = 12
# A loss by group is first traced for a group of this size, which no usual number of outputs can be mistaken for.
_PROBED_ROWS = 37


class Criterion(NamedTuple):
    """The loss as one fit calls it."""

    loss: Loss
    traced: Frozen | None  # None for a loss that couples rows, which is traced for each number of rows
    example: Any  # a row of y, to pad with
    outputs: int
    users_x64: bool


def read_criterion(loss: Loss, data: Dataset, outputs: int) -> tuple[Criterion, Dataset]:
    """One program for the training and validation rows, and the data with y converted for it."""
    traced, parts = None, data.parts
    with data.cluster.failing_together():
        if len({str(jax.tree.map(lambda column: column.shape[1:], part.y)) for part in parts}) > 1:
            raise ValueError("the validation y must have the same columns as y")
        if not loss.couples_all:
            ys = [part.y for part in parts]
            y = jax.tree.map(lambda *columns: np.concatenate(columns), *ys) if len(ys) > 1 else ys[0]
            traced, y = _checked(loss, y, outputs)
            spans = slice(len(parts[0].weight)), slice(len(parts[0].weight), None)
            ys = [rows_of(y, span) for span in spans]
            parts = [part._replace(y=y) for part, y in zip(parts, ys, strict=False)]
        elif len(parts[0].rows):
            _checked(loss, parts[0].y, outputs)
    examples = data.cluster.exchange([rows_of(parts[0].y, row) for row in parts[0].rows[:1]])
    example, x64 = next(itertools.chain(*examples)), jax.config.jax_enable_x64  # type: ignore[attr-defined]
    return Criterion(loss, None if loss.couples_rows else traced, example, outputs, x64), data._replace(
        parts=parts
    )


def _checked(loss: Loss, y: Any, outputs: int) -> tuple[Frozen, Any]:
    """`trace_loss`, or an error that says so if more outputs would mend it."""
    try:
        return _within_bounds(loss, y, outputs)
    except (TypeError, IndexError, ValueError) as error:
        if loss.outputs:
            raise
        columns = jax.tree.leaves(y)
        whole = [x for x in columns if x.ndim == 1 and _fits(x, int) and x.min(initial=0) >= 0]
        likely = {*range(2, _TRIED_OUTPUTS + 1), *(x.shape[-1] for x in columns if x.ndim > 1)}
        classes = {int(x.max(initial=0)) + 1: x for x in whole}
        for count in sorted(count for count in likely | set(classes) if count > outputs):
            try:
                form = (_within_bounds if count <= MAX_OUTPUTS else trace_loss)(loss, y, count)[1]
            except Exception:  # whatever the loss raises for the wrong shape
                continue
            advice = "" if outputs > 1 else " F is one number unless you say otherwise."
            if count in classes and any(x.dtype.kind == "i" for x in jax.tree.leaves(form)):
                check_numbering(np.unique(classes[count]))
                advice += f" y goes up to {count - 1}; number classes from 0 to outputs - 1."
            raise ValueError(
                f"with outputs={outputs}, the loss reads more scores than it gets: pass outputs={count}.{advice}"
            ) from error
        raise


def _within_bounds(loss: Loss, y: Any, outputs: int) -> tuple[Frozen, Any]:
    traced, y = trace_loss(loss, y, outputs)
    if indexing.may_overrun(traced) and _overruns(traced, _as_cases(loss, y)):
        raise ValueError(
            f"the loss cannot take this y; number classes from 0 to outputs - 1. {indexing.ADVICE}"
        )
    return traced, y


def _as_cases(loss: Loss, y: Any) -> Any:
    """Values of the program's first argument, along a leading axis, that between them hold all of y."""
    if loss.by_group:
        groups = jax.tree.map(
            lambda x: np.resize(x, (-(-len(x) // _PROBED_ROWS), _PROBED_ROWS, *x.shape[1:])), y
        )
        return groups, np.ones(jax.tree.leaves(groups)[0].shape[:2], bool)
    return jax.tree.map(lambda x: x[None], y) if loss.couples_rows else y


def needed_outputs(loss: Loss, y: object) -> int | None:
    return loss.outputs(loss.observed(y)) if callable(loss.outputs) else loss.outputs


def check_class_codes(loss: Loss, y: Any, cluster: Cluster) -> None:
    """For a loss that takes its number of outputs from the greatest class."""
    if loss.outputs is count_classes and (y := jax.tree.leaves(loss.observed(y))[0]).ndim == 1:
        check_numbering(np.unique(cluster.gather(np.unique(y))[0]))


def agree_outputs(loss: Loss, asked: int, needed: list[int], earlier: int | None) -> int:
    """The default of 1 leaves the number to a loss or an earlier forest that knows it."""
    outputs = asked if asked > 1 else earlier or max(needed, default=1)
    spare_classes = loss.link == "softmax" and callable(loss.outputs)
    if needed and (outputs < max(needed) if spare_classes else outputs != max(needed)):
        raise ValueError(f"outputs is {outputs}, but this loss needs {max(needed)} for this y")
    if earlier and earlier != outputs:
        raise ValueError(f"outputs is {outputs}, but the start forest has {earlier}")
    return check_count("outputs", outputs, 1, MAX_OUTPUTS)


def trace_loss(loss: Loss, y: Any, outputs: int, width: int = _PROBED_ROWS) -> tuple[Frozen, Any]:
    """The loss as a program, and y in the form that it takes. Call this in the user's own float mode.

    For a loss by group, the program takes a pair of y and `present`, for a group of so many rows.
    """
    leading = (width,) if loss.by_group else (len(jax.tree.leaves(y)[0]),) if loss.couples_rows else ()
    score = jax.ShapeDtypeStruct((*leading, outputs) if outputs > 1 else leading, jnp.result_type(float))

    def attempt(given: Any, whole: type, convert: Convert) -> tuple[Frozen, Any]:
        def column(path: tuple, x: np.ndarray) -> np.ndarray:
            if not loss.prepare and not is_tracer(x):
                x = convert(path, x, lambda: x.astype(whole) if _fits(x, whole) else None)
            return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)

        form = jax.tree.map_with_path(column, given)
        case = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape[1:]), x.dtype), form)
        if loss.by_group:
            pair = case, jax.ShapeDtypeStruct(leading, bool)
            return freeze(
                lambda y, F: loss.of_prepared(y[0], F, y[1]), pair, score, source=loss.function
            ), form
        return freeze(
            loss.of_prepared, form if loss.couples_rows else case, score, source=loss.function
        ), form

    # The loss may also expect a dict of one column as that column, or flags in place of 0 and 1.
    shapes = (
        [loss.prepared(y)]
        if loss.prepare
        else [*y.values(), y]
        if isinstance(y, dict) and len(y) == 1
        else [y]
    )
    errors = []
    for given, whole in itertools.product(shapes, (int, bool)):
        try:
            frozen, form = preferring_floats(functools.partial(attempt, given, whole))
        except (TypeError, IndexError, KeyError, ValueError) as error:
            errors.append(error)
            continue
        _check_output(frozen.output, loss)
        return differentiable(frozen), form
    errors[0].add_note(
        f"The loss was called with F of shape {score.shape}, for outputs={outputs}, and "
        f"y for {_scope(loss)}" + (f", with the keys {list(y)}." if isinstance(y, dict) else ".")
    )
    raise errors[0]


def _scope(loss: Loss) -> str:
    return "one group" if loss.by_group else "all the rows" if loss.couples_rows else "one observation"


def _fits(x: np.ndarray, whole: type) -> bool:
    return bool(np.all(np.isin(x, (0, 1)) if whole is bool else (x == np.round(x)) & (np.abs(x) < 2**31)))


@jax.jit
def _overruns(loss: Frozen, y: Any) -> Array:
    F = jnp.full_like(loss.arguments[1], 0.5)  # inside the domain of more losses than zero is
    return jax.vmap(lambda y: indexing.overruns(loss, y, F))(y).any()


def _check_output(output: object, loss: Loss) -> None:
    if not isinstance(output, jax.ShapeDtypeStruct) or output.shape != ():
        got = f"an array of shape {output.shape}" if hasattr(output, "shape") else repr(output)
        raise ValueError(
            f"the loss must return a scalar for {_scope(loss)}, but returned {got}; sum its terms"
        )
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(f"the loss must return a float that varies smoothly with F, not {output.dtype}")
