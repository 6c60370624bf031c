"""The compiled programs of a fit, on one device or sharded by rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from taylorjax.boosting.train import rounds
from taylorjax.boosting.train.group_objective import GroupObjective
from taylorjax.boosting.train.objective import FEW_OUTPUTS, CoupledObjective, RowObjective
from taylorjax.boosting.train.rounds import Record
from taylorjax.boosting.train.state import Fixed, Progress, Rows, Scores, full_sample
from taylorjax.boosting.tree.growth import Plan
from taylorjax.boosting.tree.layout import Totals
from taylorjax.inputs.cluster import row_spec

# XLA passes that slow these programs: hoisting keeps more arrays of all the rows alive, splitting sums over a few
# leaves only adds kernels, and library calls stop a row's few outputs from being fused. Unknown names are ignored.
_SKIPPED_PASSES = "while-loop-invariant-code-motion,tree_reduction_rewriter,dot-library-rewriter"
# A program holds about a hundred memory mappings, and Linux allows a process 65,530. Those used last are kept.
_KEPT_PROGRAMS = 64
_SAME = PartitionSpec()
_SCORES = Scores._make(map(row_spec, (1, 0, 1, 1)))


def _compile(function: Callable, donate: tuple[int, ...] = ()) -> Callable:
    """`jit`, for a plan, a mesh and then arrays, with a cache of its own that lets old programs go."""

    @functools.wraps(function)
    def call(plan: Plan, mesh: Mesh | None, *args: object) -> object:
        leaves, structure = jax.tree.flatten(args)
        return _program(function, donate, plan, mesh, structure, *(x.shape for x in leaves))(*args)

    return call


@functools.lru_cache(_KEPT_PROGRAMS)
def _program(
    function: Callable, donate: tuple[int, ...], plan: Plan, mesh: Mesh | None, *kind: object
) -> Callable:
    options = {"xla_disable_hlo_passes": _SKIPPED_PASSES}
    return jax.jit(functools.partial(function, plan, mesh), donate_argnums=donate, compiler_options=options)


@_compile
def evaluate(plan: Plan, mesh: Mesh | None, rows: Rows, F: Array, shift: Array) -> tuple[Scores, Totals]:
    """The loss and its derivatives when each output's scores are shifted by one number."""

    def run(rows: Rows, F: Array, shift: Array) -> tuple[Scores, Totals]:
        return rounds.evaluate(plan, rows, F + shift[:, None])

    return _sharded(run, mesh, (_specs(rows), row_spec(1), _SAME), (_SCORES, _SAME))(rows, F, shift)


@_compile
def moments(plan: Plan, mesh: Mesh | None, rows: Rows, F: Array, shift: Array) -> Array:
    """The training rows' sums of Hⱼₖ, Hⱼₖ², gⱼHⱼₖ and gⱼ² there, as (j, 4, k)."""

    def run(rows: Rows, F: Array, shift: Array) -> Array:
        def column(output: Array) -> Array:
            assert not isinstance(rows.objective, CoupledObjective)
            g, h = rows.objective.hessian_column(F + shift[:, None], output)
            terms = h, h * h, g * h, jnp.broadcast_to(g * g, h.shape)
            return jnp.stack([plan.totals(g, x, x, rows.weight, full_sample(rows)).gradient for x in terms])

        by_columns = functools.partial(lax.map, column, jnp.arange(len(F)))
        if len(F) <= FEW_OUTPUTS or not isinstance(rows.objective, RowObjective):
            return by_columns()
        _, g, form, misfits = rows.objective.in_outer_form(F + shift[:, None])

        def by_products() -> Array:
            (h, a, sign, *_), weight = form, jnp.maximum(full_sample(rows), 0)[:, None]
            own, signed = jnp.eye(len(F), dtype=bool), sign[:, None] * a
            triples = [(signed, a, h), (a * a, a * a, h * h), (g * signed, a, g * h)]
            sums = [
                jnp.where(own, weight.T @ on, jnp.einsum("rj,rk->jk", weight * x, y)) for x, y, on in triples
            ]
            return plan.across_devices(
                jnp.stack([*sums, jnp.broadcast_to((weight.T @ (g * g)).T, own.shape)], 1)
            )

        return lax.cond(plan.across_devices(misfits) == 0, by_products, by_columns)

    return _sharded(run, mesh, (_specs(rows), row_spec(1), _SAME), _SAME)(rows, F, shift)


@functools.partial(_compile, donate=(1,))
def run_rounds(plan: Plan, mesh: Mesh | None, fixed: Fixed, *rest: Any) -> tuple[Scores, Progress, Record]:
    """`rounds.run_rounds`. The scores are used up."""
    assert plan.grower is not None
    bins = jax.tree.map(row_spec, plan.grower.row_axes)
    specs = Fixed._make([_specs(fixed.rows), bins, _SAME]), _SCORES, _SAME, _SAME
    run = functools.partial(rounds.run_rounds, plan)
    return _sharded(run, mesh, specs, (_SCORES, _SAME, _SAME))(fixed, *rest)


def _specs(rows: Rows) -> Rows:
    objective = jax.tree.map(lambda _: _SAME, rows.objective)
    if isinstance(objective, RowObjective):
        objective = dataclasses.replace(objective, y=row_spec(0))
    if isinstance(objective, GroupObjective):
        objective = dataclasses.replace(objective, buckets=row_spec(0), places=row_spec(0))  # type: ignore[arg-type]
    return Rows._make([objective, row_spec(0), row_spec(0)])


def _sharded(function: Callable, mesh: Mesh | None, given: tuple, made: object) -> Callable:
    shard = functools.partial(jax.shard_map, mesh=mesh, in_specs=given, out_specs=made, check_vma=False)
    return function if mesh is None else shard(function)
