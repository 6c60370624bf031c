"""Zero doses and dead branches inside a solver: of an ODE, a linear system or a root.

Guards cannot go there, since the solver's derivative rules hold the user's code as it was. So the derivative's own
program is mended instead: a product of zero and something that is not finite counts as zero.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from taylorjax.program.freezing import Frozen
from taylorjax.program.guards import may_be_singular
from taylorjax.program.tracing import is_float, stopped
from taylorjax.program.walking import (
    CALLS,
    OPAQUE,
    SOLVERS,
    call,
    call_rewritten,
    equations,
    evaluate,
    expanded,
    is_inexact,
    is_solver,
)

_JAX = Path(jax.__file__).parent
_REWRITTEN = "scan", "while", "cond", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"
_WITH_VJP = "custom_vjp_call", OPAQUE


def hides_singularities(function: Frozen, behind_rules: bool) -> bool:
    """Whether the user has given any operation that could need a guard to a solver, or to any function with a rule."""
    rules = _WITH_VJP if behind_rules else ()
    sealed = (e for e in equations(function.program.jaxpr) if is_solver(e) or e.primitive.name in rules)
    written = [inner for eqn in sealed for inner in _within(eqn) if _is_users(inner)]
    return may_be_singular({e.primitive.name for eqn in written for e in (eqn, *_within(eqn))})


def with_absorbing_zeros(fn: Callable, *args: object) -> Any:
    """`fn(*args)`, where 0 · ∞, 0 · NaN and 0 / 0 are zero."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), _run(program, jax.tree.leaves(args)))


def _run(program: ClosedJaxpr, operands: Sequence) -> list:
    def apply(eqn: JaxprEqn, operands: list) -> list:
        name = eqn.primitive.name
        if name in CALLS:
            return _run(eqn.params["jaxpr"], operands)
        if name in _REWRITTEN:
            return call_rewritten(eqn, operands, _run)
        results = call(eqn, *operands)
        if name == OPAQUE:
            mended = _run(expanded(eqn), list(map(stopped, operands)))
            return [_standing_for(a, b) if is_float(a) else a for a, b in zip(mended, results, strict=True)]
        if name not in ("mul", "div") or not is_inexact(eqn.outvars[0]):
            return results
        zero = (operands[0] == 0) | (operands[1] == 0 if name == "mul" else jnp.isinf(operands[1]))
        return [jnp.where(zero & jnp.isnan(results[0]), 0, results[0])]

    return evaluate(program, operands, apply)


@jax.custom_jvp
def _standing_for(value: Array, original: Array) -> Array:
    """The value, with the derivative of the original, whose rule its expansion has lost."""
    return value


_standing_for.defjvp(lambda primals, tangents: (_standing_for(*primals), tangents[1]))


def _within(eqn: JaxprEqn) -> list[JaxprEqn]:
    bodies = [expanded(eqn).jaxpr] if eqn.primitive.name == OPAQUE else jaxprs_in_params(eqn.params)
    found = [inner for body in bodies for inner in equations(body)]
    return found + [inner for each in found if each.primitive.name == OPAQUE for inner in _within(each)]


def _is_users(eqn: JaxprEqn) -> bool:
    """Whether this is arithmetic that neither JAX nor a solver wrote."""
    if not (eqn.source_info.traceback and any(map(is_inexact, eqn.outvars))):
        return False
    files = (Path(frame.file_name) for frame in eqn.source_info.traceback.frames)
    caller = next((file for file in files if not file.is_relative_to(_JAX / "_src")), _JAX)
    return not (
        caller.is_relative_to(_JAX) or SOLVERS.intersection(caller.parts) or eqn.primitive.name in _REWRITTEN
    )
