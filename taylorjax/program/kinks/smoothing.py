"""Rounding a function's kinks off.

Each kink is the larger of two smooth values, a and b, and lies where its switch z = a − b is zero. With a multiplier λ
between 0 and 1 and a width μ, it is replaced by the most that u·a + (1 − u)·b − μ(u − λ)²/2 can be for u in that
range. That has a continuous slope, is never larger, and is exact when the best u is λ.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from taylorjax.program.freezing import Frozen, Program, remembered
from taylorjax.program.freshness import tracing_in
from taylorjax.program.kinks.forms import SIGNS, Kink, Reader, is_entered
from taylorjax.program.walking import carried, equations, evaluate, inlined, open_jaxpr, varying_inside

# Within this share of its width, a kink's two values may differ by rounding alone, which says nothing of its sign.
_TIE = 2.0**-20


class Smoothed(NamedTuple):
    value: Frozen
    switches: Frozen  # NaN for a kink that is not finite, or is known to be harmless
    signs: Frozen  # 1 where a kink is the larger of its values, and −1 where it is the smaller


def count(function: Frozen) -> int:
    """How many kinks the function may have, as a function of its last argument."""
    return _programs(function)[0]


def smoothed(function: Frozen, multiplier: Array, width: Array, sign: Array) -> Smoothed:
    """The function with its kinks rounded off. A width of 0 leaves a kink as it is; `sign` is the last one known."""
    return Smoothed._make(
        Frozen((multiplier, width, sign, *function.constants), each) for each in _programs(function)[1]
    )


def _programs(function: Frozen) -> tuple[int, list[Program]]:
    def find() -> tuple[int, list[Program]]:
        program, (theta,) = function.program, function.arguments
        if not any(eqn.primitive.name in SIGNS for eqn in equations(program.jaxpr)):
            return 0, []
        avals = [x.aval for x in program.jaxpr.invars]
        flat, varies = inlined(program.jaxpr, is_entered), [False] * (len(avals) - 1) + [True]
        size = _size(flat, varies)

        def part(index: int) -> Program:
            def run(*operands: Array) -> Array:
                (value,), seen = _run(flat, operands[3:], varies, jnp.stack(operands[:3]))
                return (value, *seen)[index]

            jaxpr = open_jaxpr(run, *[jax.ShapeDtypeStruct((size,), theta.dtype)] * 3, *avals)
            return function.with_program(jaxpr=jaxpr, key=(program.key, "smoothed", index)).program

        return size, list(map(part, range(3))) if size else []

    with tracing_in(function.program.state):
        return remembered("kinks", function, find)


def _size(program: ClosedJaxpr, varies: Sequence[bool]) -> int:
    return jax.eval_shape(
        lambda *operands: _run(program, operands, varies, None)[1][0], *program.in_avals
    ).size


def _run(
    program: ClosedJaxpr, operands: Sequence, varies: Sequence[bool], duals: Array | None
) -> tuple[list, list]:
    """The results, and the switches and signs. `duals` has the rows that `smoothed` takes; None only counts."""
    dtype = float if duals is None else duals.dtype
    switches, signs = [jnp.zeros(0, dtype)], [jnp.zeros(0, dtype)]

    def take(*shape: int) -> Array:
        if duals is None:
            return jnp.zeros((3, *shape))
        first = sum(z.size for z in switches)
        return duals[:, first : first + math.prod(shape)].reshape(3, *shape)

    def note(z: Array, sign: Array) -> None:
        switches.append(z.ravel().astype(dtype))
        signs.append(jnp.broadcast_to(sign, z.shape).ravel().astype(dtype))

    def replace(kink: Kink) -> Array:
        multiplier, width, known = take(*kink.exact.shape).astype(kink.exact.dtype)
        difference, sign = kink.a - kink.b, kink.sign
        if not isinstance(sign, int):
            sign = jnp.where(jnp.abs(difference) <= _TIE * width, known, sign)
        z = jnp.where(kink.real & jnp.isfinite(difference), sign * difference, jnp.nan)
        note(z, jnp.asarray(sign))
        return _rounded(kink._replace(sign=sign), z, multiplier, width)

    def apply(eqn: JaxprEqn, operands: list) -> list:
        if eqn.primitive.name == "scan" and any(flags := reader.varies(eqn)):
            body, inside = inlined(eqn.params["jaxpr"], is_entered), varying_inside(eqn, flags)
            if size := _size(body, inside):
                results, seen = _scan(eqn, body, operands, inside, take(eqn.params["length"], size))
                note(*seen)
                return results
        return reader.apply(eqn, operands)

    reader = Reader(program, varies, replace)
    return evaluate(program, operands, apply), [jnp.concatenate(switches), jnp.concatenate(signs)]


def _rounded(kink: Kink, z: Array, multiplier: Array, width: Array) -> Array:
    a, b, exact, sign, _ = kink
    rounds = (width > 0) & ~jnp.isnan(z)
    z, width = jnp.where(rounds, z, 0), jnp.where(rounds, width, 1)
    above, below = (1 - multiplier) * width, -multiplier * width
    between = b + sign * z * (multiplier + z / (2 * width))
    outside = jnp.where(z > 0, a - sign * above * (1 - multiplier) / 2, b + sign * below * multiplier / 2)
    return jnp.where(rounds, jnp.where((z >= below) & (z <= above), between, outside), exact)


def _scan(
    eqn: JaxprEqn, body: ClosedJaxpr, operands: list, varies: list[bool], duals: Array
) -> tuple[list, list]:
    """Each turn of the loop has kinks of its own."""
    place = carried(eqn)
    length = place.stop - place.start

    def turn(carry: list, given: tuple[list, Array]) -> tuple[list, Any]:
        results, seen = _run(body, [*operands[: place.start], *carry, *given[0]], varies, given[1])
        return results[:length], (results[length:], seen)

    given = operands[place.stop :], jnp.moveaxis(duals, 1, 0)
    carry, (stacked, seen) = lax.scan(turn, operands[place], given, reverse=eqn.params["reverse"])
    return [*carry, *stacked], seen
