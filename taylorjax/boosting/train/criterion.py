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
from taylorjax.inputs.options import check_count
from taylorjax.inputs.tables.targets import rows_of
from taylorjax.inputs.whole_numbers import Convert, preferring_floats
from taylorjax.losses.loss import Loss
from taylorjax.program import indexing
from taylorjax.program.derivatives import differentiable
from taylorjax.program.freezing import Frozen, freeze
from taylorjax.program.tracing import is_tracer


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
        if not loss.couples_rows:
            ys = [part.y for part in parts]
            y = jax.tree.map(lambda *columns: np.concatenate(columns), *ys) if len(ys) > 1 else ys[0]
            traced, y = trace_loss(loss, y, outputs)
            if indexing.may_overrun(traced) and _overruns(traced, y):
                raise ValueError(
                    f"the loss cannot take this y; number classes from 0 to outputs - 1. {indexing.ADVICE}"
                )
            spans = slice(len(parts[0].weight)), slice(len(parts[0].weight), None)
            ys = [rows_of(y, span) for span in spans]
            parts = [part._replace(y=y) for part, y in zip(parts, ys, strict=False)]
    examples = data.cluster.exchange([rows_of(parts[0].y, row) for row in parts[0].rows[:1]])
    example, x64 = next(itertools.chain(*examples)), jax.config.jax_enable_x64  # type: ignore[attr-defined]
    return Criterion(loss, traced, example, outputs, x64), data._replace(parts=parts)


def agree_outputs(loss: Loss, asked: int, needed: list[int], earlier: int | None) -> int:
    """The default of 1 leaves the number to a loss or an earlier forest that knows it."""
    outputs = asked if asked > 1 else earlier or max(needed, default=1)
    spare_classes = loss.link == "softmax" and callable(loss.outputs)
    if needed and (outputs < max(needed) if spare_classes else outputs != max(needed)):
        raise ValueError(f"outputs is {outputs}, but this loss needs {max(needed)} for this y")
    if earlier and earlier != outputs:
        raise ValueError(f"outputs is {outputs}, but the start forest has {earlier}")
    return check_count("outputs", outputs, 1, MAX_OUTPUTS)


def trace_loss(loss: Loss, y: Any, outputs: int) -> tuple[Frozen, Any]:
    """The loss as a program, and y in the form that it takes. Call this in the user's own float mode."""
    rows = len(jax.tree.leaves(y)[0])
    leading = (rows,) if loss.couples_rows else ()
    score = jax.ShapeDtypeStruct((*leading, outputs) if outputs > 1 else leading, jnp.result_type(float))

    def attempt(given: Any, whole: type, convert: Convert) -> tuple[Frozen, Any]:
        def column(path: tuple, x: np.ndarray) -> np.ndarray:
            if not loss.prepare and not is_tracer(x):
                x = convert(path, x, lambda: x.astype(whole) if _fits(x, whole) else None)
            return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)

        form = jax.tree.map_with_path(column, given)
        row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), form)
        return freeze(loss.function, form if loss.couples_rows else row, score), form

    # The loss may also expect a dict of one column as that column, or flags in place of 0 and 1.
    shapes = (
        [loss.prepare(y)]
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
        f"{'all of y' if loss.couples_rows else 'one row of y'}"
        + (f", with the keys {list(y)}." if isinstance(y, dict) else ".")
    )
    raise errors[0]


def _fits(x: np.ndarray, whole: type) -> bool:
    return bool(np.all(np.isin(x, (0, 1)) if whole is bool else (x == np.round(x)) & (np.abs(x) < 2**31)))


@jax.jit
def _overruns(loss: Frozen, y: Any) -> Array:
    F = jnp.full_like(loss.arguments[1], 0.5)  # inside the domain of more losses than zero is
    return jax.vmap(lambda y: indexing.overruns(loss, y, F))(y).any()


def _check_output(output: object, loss: Loss) -> None:
    if not isinstance(output, jax.ShapeDtypeStruct) or output.shape != ():
        got = f"an array of shape {output.shape}" if hasattr(output, "shape") else repr(output)
        what = "all the rows" if loss.couples_rows else "one observation"
        raise ValueError(f"the loss must return a scalar for {what}, but returned {got}; sum its terms")
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(f"the loss must return a float that varies smoothly with F, not {output.dtype}")
