"""Derivatives that exist, though the chain rule gives 0 · ∞ or 0 · NaN on the way.

That happens at a dose of zero in (x / k) ** n, in the dead branch of a `where`, and on the diagonal of a matrix of
distances. In each, an entry is stuck at a singular value: it has the same one when the argument moves a little. Such an
entry is a constant, so derivatives of any order and mode may skip it. An entry that is singular only at this very
argument, as in sqrt(theta) at 0, is left alone, and its derivative stays infinite.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from taylorjax.program.freezing import Frozen
from taylorjax.program.keys import is_jaxs_own
from taylorjax.program.tracing import is_float
from taylorjax.program.walking import (
    BILINEAR,
    CURVED,
    LINEAR,
    call,
    call_rewritten,
    equations,
    evaluate,
    inlined,
    is_inexact,
    needed,
    not_finite,
    open_jaxpr,
    shape,
    varying_inside,
)

# The size of the first operand at which these have a finite value but no finite derivative.
_EDGES = {
    "sqrt": 0,
    "cbrt": 0,
    "pow": 0,
    "atan2": 0,
    "xlogy": 0,
    "xlog1py": 0,
    "asin": 1,
    "acos": 1,
    "acosh": 1,
}
# These can turn an operand that is not finite into a finite result.
_ABSORBING = {
    "select_n", "max", "min", "clamp", "reduce_max", "reduce_min", "exp", "exp2", "expm1", "logistic", "tanh",
    "erf", "erfc", "atan", "pow", "rsqrt", "custom_jvp_call",
}  # fmt: skip
_ENTRYWISE = CURVED | {
    "add", "sub", "neg", "max", "min", "sign", "select_n", "convert_element_type", "broadcast_in_dim", "jit",
    "custom_jvp_call", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite",
}  # fmt: skip
_ENTERED = "scan", "while", "cond"
# How far the argument moves, as a power of the rounding error: far enough that a square of the move still shows.
MOVE = 0.25


class _Pair(NamedTuple):
    """A value that depends on the argument, and what it is when the argument has moved."""

    here: Array
    moved: Array


def guarded(function: Frozen) -> Jaxpr:
    """The program with its stuck entries held constant, for derivatives by its last argument."""
    jaxpr = function.program.jaxpr
    varies = [place == len(jaxpr.invars) - 1 for place in range(len(jaxpr.invars))]
    if not any(
        eqn.primitive.name in _ABSORBING | {"div", "integer_pow", *_EDGES} for eqn in equations(jaxpr)
    ):
        return jaxpr
    flat = inlined(jaxpr)
    if not _needs_guards(flat, varies):
        return jaxpr
    return open_jaxpr(lambda *operands: _run(flat, operands, varies), *(x.aval for x in jaxpr.invars))


def may_be_singular(names: set[str]) -> bool:
    """Whether operations of these names can make a finite value that has no finite derivative."""
    return bool(names & _EDGES.keys() or (names & _ABSORBING and names & {"log", "div"}))


def _plan(program: ClosedJaxpr, varies: Sequence[bool]) -> tuple[dict[int, bool], set[int]]:
    """The operations to guard, each with whether it may be harmlessly non-finite; and those to run moved as well."""
    jaxpr = program.jaxpr
    eqns, varying = needed(jaxpr), {id(x) for x, flag in zip(jaxpr.invars, varies, strict=True) if flag}
    lost = not_finite(eqns)
    for eqn in eqns:
        if not varying.isdisjoint(map(id, eqn.invars)):
            varying.update(id(x) for x in eqn.outvars if is_inexact(x))

    exposed = set(map(id, jaxpr.outvars))  # the result is finite only if these are
    guards: dict[int, bool] = {}
    moved: set[int] = set()
    for eqn in reversed(eqns):
        flags, harmless = [id(x) in varying for x in eqn.invars], exposed.isdisjoint(map(id, eqn.outvars))
        if not harmless:
            exposed.update(id(x) for place, x in enumerate(eqn.invars) if not _absorbs(eqn, place, lost))
        if varying.isdisjoint(map(id, eqn.outvars)):
            continue
        if eqn.primitive.name in _ENTERED:
            if any(_needs_guards(inlined(body), varying_inside(eqn, flags)) for body in _bodies(eqn)):
                guards[id(eqn)] = False
        elif _is_curved(eqn, flags) and (harmless or _edge(eqn, flags) is not None):
            guards[id(eqn)] = harmless
            by_base = _edge(eqn, flags) is not None and (not harmless or eqn.primitive.name == "pow")
            moved.update(map(id, eqn.invars[:1] if by_base else eqn.outvars))
        if not moved.isdisjoint(map(id, eqn.outvars)) and _can_rerun(eqn):
            moved.update([id(eqn), *map(id, eqn.invars)])
    return guards, moved


def _needs_guards(program: ClosedJaxpr, varies: Sequence[bool]) -> bool:
    return bool(_plan(program, varies)[0])


def _absorbs(eqn: JaxprEqn, place: int, lost: set[int]) -> bool:
    name = eqn.primitive.name
    if name == "select_n" and not lost.isdisjoint(map(id, eqn.invars)) and len(eqn.invars) == 3:
        return place == 0  # as in a log density, which is minus infinity outside its support
    return (
        name in _ABSORBING or (name, place) == ("div", 1) or (name == "integer_pow" and eqn.params["y"] < 0)
    )


def _name(eqn: JaxprEqn) -> str:
    if eqn.primitive.name == "custom_jvp_call" and is_jaxs_own(eqn):
        return next(jaxprs_in_params(eqn.params)).debug_info.func_name
    return eqn.primitive.name


def _is_curved(eqn: JaxprEqn, varies: list[bool]) -> bool:
    name = eqn.primitive.name
    if name == "custom_jvp_call":
        inner = (e for body in jaxprs_in_params(eqn.params) for e in equations(body))
        # Its rule is for fixed shapes, and a guard would make an array of a scalar.
        same = {shape(x) for x, flag in zip(eqn.invars, varies, strict=True) if flag} == set(
            map(shape, eqn.outvars)
        )
        same &= len(eqn.outvars) == 1
        return same and all(e.primitive.name in _ENTRYWISE for e in inner)
    scales = name == "mul" and any(
        not flag and not shape(x) for x, flag in zip(eqn.invars, varies, strict=True)
    )
    return name in CURVED and not scales


def _edge(eqn: JaxprEqn, varies: list[bool]) -> float | None:
    name = _name(eqn)
    if name == "pow" and (
        not varies[0] or (isinstance(eqn.invars[1], Literal) and np.all(eqn.invars[1].val % 1 == 0))
    ):
        return None
    return (
        0 if name == "abs" and eqn.invars[0].aval != eqn.outvars[0].aval else _EDGES.get(name)
    )  # if complex


def _can_rerun(eqn: JaxprEqn) -> bool:
    """Loops are costly, and the user's own code must not see a point that the solver did not choose."""
    if eqn.primitive.name == "custom_jvp_call":
        return is_jaxs_own(eqn)
    return eqn.primitive.name != "jit" and eqn.primitive.name in _ENTRYWISE | LINEAR | BILINEAR | {
        "real",
        "imag",
        "complex",
        "conj",
        "clamp",
    }


def _bodies(eqn: JaxprEqn) -> Sequence[ClosedJaxpr]:
    name = eqn.primitive.name
    return (
        eqn.params["branches"]
        if name == "cond"
        else [eqn.params["body_jaxpr" if name == "while" else "jaxpr"]]
    )


def _run(program: ClosedJaxpr, operands: Sequence, varies: Sequence[bool]) -> list:
    guards, moved = _plan(program, varies)

    def apply(eqn: JaxprEqn, operands: list) -> list:
        flags, here = [isinstance(x, _Pair) for x in operands], list(map(_here, operands))
        there = [x.moved if isinstance(x, _Pair) else x for x in operands]
        others = call(eqn, *there) if id(eqn) in moved else None
        if id(eqn) not in guards:
            results = call(eqn, *here)
        elif eqn.primitive.name in _ENTERED:
            results = call_rewritten(
                eqn, here, lambda body, x: _run(inlined(body), x, varying_inside(eqn, flags))
            )
        else:
            stuck = _stuck(eqn, here, there, others, _edge(eqn, flags), guards[id(eqn)])
            held = [_held(stuck, x) if flag else x for x, flag in zip(here, flags, strict=True)]
            results = [_held(stuck, *call(eqn, *held))]
        if not any(flags):
            return results
        pairs = zip(eqn.outvars, results, others or map(moved_a_little, results), strict=True)
        return [_Pair(a, b) if is_inexact(variable) else a for variable, a, b in pairs]

    given = [_Pair(x, moved_a_little(x)) if flag else x for x, flag in zip(operands, varies, strict=True)]
    return list(map(_here, evaluate(program, given, apply)))


def _stuck(
    eqn: JaxprEqn, here: list, there: list, others: list | None, edge: float | None, harmless: bool
) -> Array:
    (value,) = call(eqn, *map(lax.stop_gradient, here))
    # A power is too costly to run moved. Off its edge, it is non-finite only on open sets.
    stuck = ~jnp.isfinite(value) & ~jnp.isfinite(others[0] if others else value) & harmless
    if edge is None:
        return stuck
    at_edge = (jnp.abs(here[0]) == edge) | ~jnp.isfinite(here[0])
    return jnp.where(at_edge, (here[0] == there[0]) | (jnp.isnan(here[0]) & jnp.isnan(there[0])), stuck)


def _here(value: _Pair | Array) -> Array:
    return value.here if isinstance(value, _Pair) else value


def moved_a_little(value: Any) -> Array:
    """Each entry moves by a different share, so that no difference or ratio of two stays as it is."""
    if not is_float(value):
        return value
    value, eps = lax.stop_gradient(value), float(jnp.finfo(jax.typeof(value).dtype).eps)
    share = eps**MOVE * (1.5 + jnp.sin(jnp.arange(1.0, jnp.size(value) + 1)).reshape(jnp.shape(value)))
    return value + (share * jnp.where(value == 0, 1, value)).astype(jax.typeof(value).dtype)


def _held(stuck: Array, value: Array) -> Array:
    return jnp.where(stuck, lax.stop_gradient(value), value)
