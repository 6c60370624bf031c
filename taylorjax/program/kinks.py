"""Finding a function's kinks, and rounding them off.

Each kink is the larger of two smooth values, a and b, and lies where its switch z = a − b is zero. With a multiplier λ
between 0 and 1 and a width μ, it is replaced by the most that u·a + (1 − u)·b − μ(u − λ)²/2 can be for u in that
range. That has a continuous slope, is never larger, and is exact when the best u is λ.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from taylorjax.program.freezing import Frozen, Program, remembered
from taylorjax.program.freshness import tracing_in
from taylorjax.program.keys import is_numerics
from taylorjax.program.walking import (
    CALLS,
    CURVED,
    call,
    carried,
    equations,
    evaluate,
    inlined,
    is_inexact,
    is_solver,
    needed,
    open_jaxpr,
    varying_inside,
)

_KINKS = {"abs", "max", "min", "clamp", "reduce_max", "reduce_min", "select_n"}
_ORDERING = {"lt", "le", "gt", "ge"}
# At a value of zero these have a slope of zero or none, so a kink there is hidden, or beyond help.
_POWERS = {"square", "integer_pow", "pow", "sqrt", "log"}
_PASSING = {"select_n", "convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose"}


class _Lifted(NamedTuple):
    value: Program
    switches: Program
    size: int


def count(function: Frozen) -> int:
    """How many kinks the function may have, as a function of its last argument."""
    return lifted.size if (lifted := _lifted(function)) else 0


def smoothed(function: Frozen, multiplier: Array, width: Array) -> tuple[Frozen, Frozen]:
    """The function with its kinks rounded off, and its switches. A width of 0 leaves a kink as it is.

    A switch that is not finite, or that is known to be harmless, is NaN.
    """
    lifted, constants = _lifted(function), (multiplier, width, *function.constants)
    assert lifted is not None
    return Frozen(constants, lifted.value), Frozen(constants, lifted.switches)


def _lifted(function: Frozen) -> _Lifted | None:
    def find() -> _Lifted | None:
        program, (theta,) = function.program, function.arguments
        if not any(eqn.primitive.name in _KINKS for eqn in equations(program.jaxpr)):
            return None
        avals = [x.aval for x in program.jaxpr.invars]
        flat, varies = inlined(program.jaxpr, _is_entered), [False] * (len(avals) - 1) + [True]
        if not (size := _size(flat, varies)):
            return None

        def part(index: int) -> Program:
            def run(multiplier: Array, width: Array, *operands: Array) -> Array:
                results, switches = _run(flat, operands, varies, jnp.stack([multiplier, width]))
                return switches if index else results[0]

            jaxpr = open_jaxpr(run, *[jax.ShapeDtypeStruct((size,), theta.dtype)] * 2, *avals)
            return function.with_program(jaxpr=jaxpr, key=(program.key, "smoothed", index)).program

        return _Lifted(part(0), part(1), size)

    with tracing_in(function.program.state):
        return remembered("kinks", function, find)


def _is_entered(eqn: JaxprEqn) -> bool:
    """Of JAX's functions with a rule, `relu` is kinked, while `softplus` only looks so."""
    if eqn.primitive.name == "custom_jvp_call":
        (body,) = jaxprs_in_params(eqn.params)
        return is_numerics(body.debug_info.func_filename or "") and CURVED.isdisjoint(
            e.primitive.name for e in equations(body)
        )
    return eqn.primitive.name in CALLS and not is_solver(eqn)


def _size(program: ClosedJaxpr, varies: Sequence[bool]) -> int:
    def switches(*operands: Array) -> Array:
        return _run(program, operands, varies, None)[1]

    return jax.eval_shape(switches, *program.in_avals).size


def _survey(program: ClosedJaxpr, varies: Sequence[bool]) -> tuple[set[int], set[int]]:
    """The values that vary, with the comparisons of such; and the values that are used other than in a power."""
    eqns = needed(program.jaxpr)
    varying = {id(x) for x, flag in zip(program.jaxpr.invars, varies, strict=True) if flag}
    for eqn in eqns:
        name, given = eqn.primitive.name, [x for x in eqn.invars if id(x) in varying]
        if given and name != "stop_gradient":
            carries_on = name in _ORDERING or not any(map(is_inexact, given))
            varying.update(id(x) for x in eqn.outvars if is_inexact(x) or carries_on)
    felt = set(map(id, program.jaxpr.outvars))
    for eqn in reversed(eqns):
        name, results = eqn.primitive.name, {id(x) for x in eqn.outvars if is_inexact(x)}
        hides = name in _POWERS or (name == "mul" and eqn.invars[0] is eqn.invars[1])
        if not hides and results & (felt if name in _PASSING else varying):
            felt.update(map(id, eqn.invars))
    return varying, felt


def _run(
    program: ClosedJaxpr, operands: Sequence, varies: Sequence[bool], duals: Array | None
) -> tuple[list, Array]:
    """The results and the switches. `duals` has a row of multipliers and one of widths; None only counts the kinks."""
    (varying, felt), switches = _survey(program, varies), [jnp.zeros(0, bool)]

    def take(*shape: int) -> Array:
        first = sum(z.size for z in switches)
        return (
            jnp.zeros((2, *shape))
            if duals is None
            else duals[:, first : first + math.prod(shape)].reshape(2, *shape)
        )

    def larger(a: Array, b: Array, exact: Array, sign: Array | int = 1, kinked: Array | bool = True) -> Array:
        """In place of `exact`, which is the larger of a and b, or with a sign of −1 the smaller."""
        own, z = take(*exact.shape), sign * (a - b)
        z = jnp.where(kinked & jnp.isfinite(z), z, jnp.nan)
        switches.append(z.ravel() if duals is None else z.ravel().astype(duals.dtype))
        return _rounded(a, b, z, sign, *own.astype(exact.dtype), exact)

    def apply(eqn: JaxprEqn, operands: list) -> list:
        name, flags = eqn.primitive.name, [id(x) in varying for x in eqn.invars]
        if name == "scan" and any(flags):
            body, inside = inlined(eqn.params["jaxpr"], _is_entered), varying_inside(eqn, flags)
            if size := _size(body, inside):
                results, z = _scan(eqn, body, operands, inside, take(eqn.params["length"], size))
                switches.append(z.ravel())
                return results
        results = call(eqn, *operands)
        if (
            name not in _KINKS
            or not any(flags)
            or not jnp.issubdtype(jnp.result_type(operands[-1]), jnp.floating)
        ):
            return results
        exact, sign, powered = (
            jnp.asarray(results[0]),
            -1 if name.endswith("min") else 1,
            id(eqn.outvars[0]) not in felt,
        )
        if name == "abs" and not powered:
            return [larger(operands[0], -operands[0], exact)]
        if name in ("max", "min"):
            return [larger(*operands[:2], exact, sign, all(flags) or not powered or operands[flags[0]] != 0)]
        if name == "clamp":
            raised = larger(operands[1], operands[0], jnp.maximum(operands[1], operands[0]))
            return [larger(raised, operands[2], jnp.minimum(raised, operands[2]), -1)]
        if name == "select_n" and flags[0] and len(operands) == 3:
            # Near a kink, one branch is the larger wherever it is chosen, or else the smaller.
            chosen, other, own = operands
            return [larger(own, other, exact, jnp.where(jnp.where(chosen, own < other, own > other), -1, 1))]
        if name.startswith("reduce"):
            rows = jnp.moveaxis(operands[0], eqn.params["axes"], range(len(eqn.params["axes"]))).reshape(
                -1, *exact.shape
            )
            while half := len(rows) // 2:  # a tournament
                a, b = rows[:half], rows[half : 2 * half]
                winners = larger(a, b, (jnp.maximum if sign > 0 else jnp.minimum)(a, b), sign)
                rows = jnp.concatenate([winners, rows[2 * half :]])
            return [rows[0]]
        return results

    return evaluate(program, operands, apply), jnp.concatenate(switches)


def _rounded(
    a: Array, b: Array, z: Array, sign: Array | int, multiplier: Array, width: Array, exact: Array
) -> Array:
    rounds = (width > 0) & ~jnp.isnan(z)
    z, width = jnp.where(rounds, z, 0), jnp.where(rounds, width, 1)
    above, below = (1 - multiplier) * width, -multiplier * width
    between = b + sign * z * (multiplier + z / (2 * width))
    outside = jnp.where(z > 0, a - sign * above * (1 - multiplier) / 2, b + sign * below * multiplier / 2)
    return jnp.where(rounds, jnp.where((z >= below) & (z <= above), between, outside), exact)


def _scan(
    eqn: JaxprEqn, body: ClosedJaxpr, operands: list, varies: list[bool], duals: Array
) -> tuple[list, Array]:
    """Each turn of the loop has kinks of its own."""
    place = carried(eqn)
    length = place.stop - place.start

    def turn(carry: list, given: tuple[list, Array]) -> tuple[list, tuple[list, Array]]:
        results, z = _run(body, [*operands[: place.start], *carry, *given[0]], varies, given[1])
        return results[:length], (results[length:], z)

    given = operands[place.stop :], jnp.moveaxis(duals, 1, 0)
    carry, (stacked, z) = lax.scan(turn, operands[place], given, reverse=eqn.params["reverse"])
    return [*carry, *stacked], z
