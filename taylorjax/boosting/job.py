"""Everything that `boost` was given, read, checked, and agreed among the processes."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify

from taylorjax.boosting import tables
from taylorjax.boosting.cluster import Cluster
from taylorjax.boosting.dataset import Part
from taylorjax.boosting.forest import Forest
from taylorjax.boosting.objective import as_loss, trace_loss
from taylorjax.boosting.options import MAX_OUTPUTS, Options, check_sizes, monotone_signs, share, whole_number
from taylorjax.boosting.targets import check_same_order, read_target, read_weights
from taylorjax.losses.loss import Loss
from taylorjax.tracing import Frozen


@dataclasses.dataclass(frozen=True)
class Job:
    loss: Loss
    traced: Frozen | None  # None for a loss that couples rows, which is traced for each number of rows
    example: Any  # a row of y, to pad with
    outputs: int
    cells: int  # of X, on all processes
    schema: tables.Schema
    options: Options
    monotone: np.ndarray
    earlier: Forest | None
    cluster: Cluster
    users_x64: bool
    data: Part
    validation: Part | float | None  # rows, or the share of `data` to hold out


def read_job(
    loss: Any,
    data: tuple[Any, Any, Any],
    validation: Any,
    outputs: Any,
    options: Options,
    monotone: Any,
    start: Any,
    cluster: Cluster,
) -> Job:
    with cluster.failing_together():
        if any(isinstance(leaf, jax.core.Tracer) for leaf in (*data, *vars(options).values())):
            raise TypeError("boost cannot run under jit, vmap or tj.sweep; use a Python loop or GridSearchCV")
        loss, options = as_loss(loss), options.checked()
        outputs = whole_number("outputs", outputs, 1, MAX_OUTPUTS)
        if not (start is None or isinstance(start, Forest)):
            raise TypeError(f"start must be a forest to continue, not {start!r}; put an offset in y instead")
        if start and start.link and loss.link and start.link != loss.link:
            raise ValueError(
                f"the start forest's scores are on the {start.link} link, and this loss's on {loss.link}"
            )
        sets = [_read_set(loss, *data, "")]
        if isinstance(validation, tuple | list) and len(validation) in (2, 3):
            X, y, weights = [*validation, None][:3]
            sets.append(_read_set(loss, X, y, weights, "validation "))
        elif validation is not None and (
            not isinstance(validation, float) or share("validation", validation) == 1
        ):
            raise ValueError("validation must be (X, y), (X, y, weights), or a share of the rows below 1.0")
        if loss.couples_rows:
            _refuse_for_coupled(options, [weight for *_, weight in sets], cluster)
        schema = tables.widen(start.schema, sets[0][0]) if start else tables.schema_of(sets[0][0])
        needed = [loss.outputs(y) if callable(loss.outputs) else loss.outputs for _, y, _ in sets]

    shared = cluster.exchange(
        (schema, needed, options, [(len(w), np.count_nonzero(w), w.sum()) for *_, w in sets])
    )
    schemas, needs, all_options, sizes = zip(*shared, strict=True)
    if len(set(all_options)) > 1 or len(set(map(len, sizes))) > 1:
        raise ValueError("every process must call boost with the same options")
    schema = tables.merge(schemas, keep_codes=start is not None)
    outputs = _agree_outputs(loss, outputs, [count for need in needs for count in need if count], start)
    rows, counted, weight_sum = np.sum(sizes, axis=0).T
    for name, count, positive, total in zip(
        ("X", "the validation data"), rows, counted, weight_sum, strict=False
    ):
        if not positive:
            raise ValueError(
                f"{name} has only weights of zero" if count else f"{name} is empty: it has no rows"
            )
        if not np.isfinite(total):
            raise ValueError(f"the weights of {name} overflow when summed")
    check_sizes(options, int(rows[0]), len(schema.features), outputs)
    scale = np.maximum(1.0, counted / weight_sum)

    with cluster.failing_together():
        ys, traced = [y for _, y, _ in sets], None
        if len({str(jax.tree.map(lambda column: column.shape[1:], y)) for y in ys}) > 1:
            raise ValueError("the validation y must have the same columns as y")
        if not loss.couples_rows:
            traced, ys = _trace_together(loss, ys, outputs)
        first_id = sum(size[0][0] for size in sizes[: cluster.rank])
        parts = [
            Part(
                _matrix(table, schema, cluster),
                y,
                w if factor == 1 else w * factor,
                np.flatnonzero(w),
                first_id,
            )
            for (table, _, w), y, factor in zip(sets, ys, scale, strict=False)
        ]
        signs = monotone_signs(monotone, schema, outputs)
        if start and signs.any():
            _check_monotone(start, signs, np.asarray(parts[0].values[:64]))
    examples = cluster.exchange([jax.tree.map(lambda c, row=row: c[row], ys[0]) for row in parts[0].rows[:1]])
    return Job(
        loss=loss,
        traced=traced,
        example=next(example for some in examples for example in some),
        outputs=outputs,
        cells=int(rows[0]) * len(schema.features),
        schema=schema,
        options=options.with_defaults(counted[0], len(schema.features), loss.couples_rows),
        monotone=signs,
        earlier=start,
        cluster=cluster,
        users_x64=jax.config.jax_enable_x64,  # type: ignore[attr-defined]
        data=parts[0],
        validation=parts[1] if len(parts) > 1 else validation,
    )


def _read_set(loss: Loss, X: Any, y: Any, weights: Any, prefix: str) -> tuple[tables.Table, Any, np.ndarray]:
    table = tables.read_table(X)
    given, y = y, read_target(y, table.rows, f"{prefix}y")
    for name, other in (("y", given), ("weights", weights)):
        check_same_order(X, other, prefix + name)
    if loss.check:
        loss.check(y)
    return table, y, read_weights(weights, table.rows, f"{prefix}weights")


def _matrix(table: tables.Table, schema: tables.Schema, cluster: Cluster) -> Any:
    """The values, made contiguous once, or left on the accelerator that will train on them."""
    values = tables.matrix_of(table, schema)
    if isinstance(values, jax.Array) and schema.numeric and cluster.devices[0] in values.devices():
        return values
    values = np.asarray(values)
    return values if values.flags.f_contiguous else np.ascontiguousarray(values)


def _check_monotone(start: Forest, signs: np.ndarray, rows: np.ndarray) -> None:
    """New trees cannot undo an earlier forest's breach, so look for one along some rows."""
    if not np.array_equal(start.mixing, np.eye(start.outputs)):
        raise ValueError("monotone cannot continue a forest whose outputs were decorrelated; start afresh")
    for feature in np.flatnonzero(signs.any(0)):
        edges = np.asarray(start.binning.edges)[np.asarray(start.binning.feature) == feature]
        grid = np.unique(np.append(edges[~np.isnan(edges)], -np.inf))
        lines = rows.astype(float).repeat(len(grid), axis=0)
        lines[:, feature] = np.tile(grid, len(rows))
        sums = start.sums(lines).reshape(start.outputs, len(rows), len(grid))
        if (signs[:, feature, None, None] * np.diff(sums) < -1e-12 * np.abs(sums).max(initial=0)).any():
            raise ValueError(
                f"the start forest is not monotone in {start.feature_names[feature]!r}; start afresh"
            )


def _refuse_for_coupled(options: Options, weights: list[np.ndarray], cluster: Cluster) -> None:
    for name, used in [
        ("weights", any((weight != 1).any() for weight in weights)),
        ("subsample", options.subsample not in (None, 1)),
        ("several devices", len(cluster.devices) > 1),
    ]:
        if used:
            raise ValueError(
                f"{name} cannot work with a loss that couples rows, which has no term for each row"
            )


def _agree_outputs(loss: Loss, asked: int, needed: list[int], start: Forest | None) -> int:
    """The default of 1 leaves the number to a loss or an earlier forest that knows it."""
    outputs = asked if asked > 1 else start.outputs if start else max(needed, default=1)
    spare_classes = loss.link == "softmax" and callable(loss.outputs)
    if needed and (outputs < max(needed) if spare_classes else outputs != max(needed)):
        raise ValueError(f"outputs is {outputs}, but this loss needs {max(needed)} for this y")
    if start and start.outputs != outputs:
        raise ValueError(f"outputs is {outputs}, but the start forest has {start.outputs}")
    return whole_number("outputs", outputs, 1, MAX_OUTPUTS)


def _trace_together(loss: Loss, ys: list[Any], outputs: int) -> tuple[Frozen, list[Any]]:
    """One program for the training and validation rows, and each y in the form that it takes."""
    count = len(jax.tree.leaves(ys[0])[0])
    traced, y = trace_loss(
        loss, jax.tree.map(lambda *c: np.concatenate(c), *ys) if len(ys) > 1 else ys[0], outputs
    )
    if outputs > 1 and any(traced.program.uses(name) for name in ("dynamic_slice", "gather")):
        _check_indices(traced, y, outputs)
    return traced, [
        jax.tree.map(lambda c, part=part: c[part], y) for part in (slice(count), slice(count, None))
    ]


def _check_indices(loss: Frozen, y: Any, outputs: int) -> None:
    """JAX clamps an index that is out of range, so `F[y]` with classes from 1 would train on wrong labels."""
    if message := _index_errors(loss, y, np.zeros(outputs, loss.program.jaxpr.invars[-1].aval.dtype)).get():  # type: ignore[attr-defined]
        raise ValueError(
            f"the loss indexes past the end of an array; number classes from 0 to outputs - 1. {message}"
        )


@jax.jit
def _index_errors(loss: Frozen, y: Any, F: Any) -> Any:
    return checkify.checkify(lambda y: jax.vmap(loss, (0, None))(y, F), checkify.index_checks)(y)[0]
