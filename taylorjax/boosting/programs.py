"""The compiled programs of a fit, on one device or sharded by rows."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from taylorjax.boosting import rounds
from taylorjax.boosting.cluster import row_spec
from taylorjax.boosting.layout import Totals
from taylorjax.boosting.objective import hessian_column
from taylorjax.boosting.state import Progress, Rows, Scores, Settings, full_sample
from taylorjax.boosting.tree import Plan

# XLA passes that slow these programs: hoisting keeps more arrays of all the rows alive, splitting sums over a few
# leaves only adds kernels, and library calls stop a row's few outputs from being fused. Unknown names are ignored.
_SKIPPED_PASSES = "while-loop-invariant-code-motion,tree_reduction_rewriter,dot-library-rewriter"
_compile = functools.partial(
    jax.jit, static_argnums=(0, 1), compiler_options={"xla_disable_hlo_passes": _SKIPPED_PASSES}
)
_SAME = PartitionSpec()
_SCORES = Scores(row_spec(1), row_spec(0), row_spec(1), row_spec(1))


@_compile
def evaluate(plan: Plan, mesh: Mesh | None, rows: Rows, F: Any) -> tuple[Scores, Totals]:
    """The loss and its derivatives at F, which is (outputs, rows) or one constant for each output."""

    def run(rows: Rows, F: Any) -> tuple[Scores, Totals]:
        return rounds.evaluate(plan, rows, _for_all(rows, F))

    return _sharded(run, mesh, rows, (row_spec(1) if F.ndim > 1 else _SAME,), (_SCORES, _SAME))(rows, F)


@_compile
def summed_hessian(plan: Plan, mesh: Mesh | None, rows: Rows, F: Any) -> Any:
    """The Hessian of the training loss with respect to a constant score."""

    def run(rows: Rows, F: Any) -> Any:
        def column(output: Any) -> Any:
            change = hessian_column(rows.objective, _for_all(rows, F), output)
            return plan.totals(change[0], change, change, rows.weight, full_sample(rows)).gradient

        return lax.map(column, jnp.arange(len(F)))

    return _sharded(run, mesh, rows, (_SAME,), _SAME)(rows, F)


@functools.partial(_compile, donate_argnums=5)
def run_rounds(
    plan: Plan,
    mesh: Mesh | None,
    rows: Rows,
    bins: Any,
    settings: Settings,
    scores: Scores,
    progress: Progress,
    count: Any,
) -> Any:
    specs = jax.tree.map(row_spec, plan.kernels.row_axes), _SAME, _SCORES, _SAME, _SAME
    run = _sharded(functools.partial(rounds.run_rounds, plan), mesh, rows, specs, (_SCORES, _SAME, _SAME))
    return run(rows, bins, settings, scores, progress, count)


def _for_all(rows: Rows, F: Any) -> Any:
    return F if F.ndim > 1 else jnp.broadcast_to(F[:, None], (len(F), len(rows.weight)))


def _sharded(function: Any, mesh: Mesh | None, rows: Rows, other_specs: Any, out_specs: Any) -> Any:
    if mesh is None:
        return function
    objective = dataclasses.replace(jax.tree.map(lambda _: _SAME, rows.objective), y=row_spec(0))
    in_specs = Rows(objective, row_spec(0), row_spec(0)), *other_specs
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
