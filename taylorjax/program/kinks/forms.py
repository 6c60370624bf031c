"""The ways of writing a kink, each read as the larger or the smaller of two smooth values."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from taylorjax.program.keys import is_numerics
from taylorjax.program.walking import CALLS, call, equations, is_inexact, is_solver, needed, not_finite

_ORDERING = {"lt", "le", "gt", "ge"}
# A function with none of these has no kink.
SIGNS = _ORDERING | {"abs", "max", "min", "clamp", "reduce_max", "reduce_min", "sign"}
# At a value of zero these have a slope of zero or none, so a kink there is hidden, or beyond help.
_POWERS = {"square", "integer_pow", "pow", "sqrt", "log"}
_PASSING = {"select_n", "convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose"}
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "abs", "convert_element_type"}


class Kink(NamedTuple):
    a: Array
    b: Array
    exact: Array  # the larger of the two, or with a sign of −1 the smaller
    sign: Array | int = 1
    real: Array | bool = True


class _Jump(NamedTuple):
    """A value such as `level - (r < 0)`, which makes a kink when it multiplies r."""

    chosen: Array
    own: Array | float
    other: Array | float


def is_entered(eqn: JaxprEqn) -> bool:
    """Of JAX's functions with a rule, `relu` is kinked, while `softplus` only looks so."""
    if eqn.primitive.name != "custom_jvp_call":
        return eqn.primitive.name in CALLS and not is_solver(eqn)
    (body,) = jaxprs_in_params(eqn.params)
    names = {inner.primitive.name for inner in equations(body)}
    return is_numerics(body.debug_info.func_filename or "") and names <= {"max", "min", "jit", *_PASSING}


class Reader:
    """Runs a program's operations in order, with `replace(kink)` in place of each kink."""

    def __init__(
        self, program: ClosedJaxpr, varies: Sequence[bool], replace: Callable[[Kink], Array]
    ) -> None:
        self._varying, self._felt = _survey(program, varies)
        self._jumps: dict[int, _Jump] = {}
        self._replace, self._endless = replace, not_finite(program.jaxpr.eqns)

    def varies(self, eqn: JaxprEqn) -> list[bool]:
        return [id(x) in self._varying for x in eqn.invars]

    def apply(self, eqn: JaxprEqn, operands: list) -> list:
        results, flags = call(eqn, *operands), self.varies(eqn)
        if len(results) != 1 or not any(flags):
            return results
        # A branch that is infinite marks the edge of a domain, as in a log density.
        if id(eqn.outvars[0]) not in self._varying or not self._endless.isdisjoint(map(id, eqn.invars)):
            return results
        if (jump := self._as_jump(eqn, operands, flags)) is not None:
            self._jumps[id(eqn.outvars[0])] = jump
            return results
        if not (is_inexact(eqn.outvars[0]) and all(map(jnp.isrealobj, operands))):
            return results
        return [self._rewritten(eqn, operands, flags, jnp.asarray(results[0]))]

    def _as_jump(self, eqn: JaxprEqn, operands: list, flags: list[bool]) -> _Jump | None:
        name, place = eqn.primitive.name, flags.index(True)
        if sum(flags) > 1 or not jnp.isrealobj(operands[0]):
            return None
        if name == "sign":
            one = jnp.ones_like(operands[0])
            return _Jump(operands[0] > 0, one, -one)
        if (
            place == 0
            and jnp.result_type(operands[0]) == jnp.bool_
            and name in ("select_n", "convert_element_type")
        ):
            return _Jump(operands[0], *(call(eqn, side, *operands[1:])[0] for side in (True, False)))
        if name in _ARITHMETIC and (jump := self._jumps.get(id(eqn.invars[place]))):
            return _Jump(
                jump.chosen, *(call(eqn, *operands[:place], x, *operands[place + 1 :])[0] for x in jump[1:])
            )
        return None

    def _rewritten(self, eqn: JaxprEqn, operands: list, flags: list[bool], exact: Array) -> Array:
        name, felt, replace = eqn.primitive.name, id(eqn.outvars[0]) in self._felt, self._replace
        sign, jumps = -1 if name.endswith("min") else 1, [self._jumps.get(id(x)) for x in eqn.invars]
        if name == "abs" and felt:
            return replace(Kink(operands[0], -operands[0], exact))
        if name in ("max", "min"):
            return replace(
                Kink(operands[0], operands[1], exact, sign, felt or all(flags) or operands[flags[0]] != 0)
            )
        if name == "clamp":
            low, value, high = operands
            raised = replace(Kink(value, low, jnp.maximum(value, low)))
            return replace(Kink(raised, high, jnp.minimum(raised, high), -1))
        if name == "select_n" and flags[0] and jnp.result_type(operands[0]) == jnp.bool_:
            return replace(_either(operands[0], operands[2], operands[1], exact))
        if name == "mul" and (jump := jumps[0] or jumps[1]) and not all(jumps):
            smooth = operands[jumps.index(None)]
            return replace(_either(jump.chosen, jump.own * smooth, jump.other * smooth, exact))
        if name in ("reduce_max", "reduce_min"):
            axes = eqn.params["axes"]
            rows = jnp.moveaxis(operands[0], axes, range(len(axes))).reshape(-1, *exact.shape)
            while half := len(rows) // 2:  # a tournament
                a, b = rows[:half], rows[half : 2 * half]
                winners = replace(Kink(a, b, (jnp.maximum if sign > 0 else jnp.minimum)(a, b), sign))
                rows = jnp.concatenate([winners, rows[2 * half :]])
            return rows[0]
        return exact


def _either(chosen: Array, own: Array, other: Array, exact: Array) -> Kink:
    """Near a kink, one branch is the larger wherever it is chosen, or else the smaller."""
    return Kink(own, other, exact, jnp.where(jnp.where(chosen, own < other, own > other), -1, 1))


def _survey(program: ClosedJaxpr, varies: Sequence[bool]) -> tuple[set[int], set[int]]:
    """The values that vary, with the comparisons of such; and the values that are used other than in a power."""
    eqns = needed(program.jaxpr)
    varying = {id(x) for x, flag in zip(program.jaxpr.invars, varies, strict=True) if flag}
    for eqn in eqns:
        name, given = eqn.primitive.name, [x for x in eqn.invars if id(x) in varying]
        if given and name != "stop_gradient":
            carries_on = name in _ORDERING or not any(map(is_inexact, given))
            varying.update(id(x) for x in eqn.outvars if is_inexact(x) or carries_on)
    used, felt = (set(map(id, program.jaxpr.outvars)) for _ in range(2))
    for eqn in reversed(eqns):
        name, results = eqn.primitive.name, {id(x) for x in eqn.outvars if is_inexact(x)}
        if not results & used & varying:  # no slope passes this way
            varying -= results
            continue
        used.update(map(id, eqn.invars))
        hides = name in _POWERS or (name == "mul" and eqn.invars[0] is eqn.invars[1])
        if not hides and (name not in _PASSING or results & felt):
            felt.update(map(id, eqn.invars))
    return varying, felt
