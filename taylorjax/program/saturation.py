"""Why a function is level between two points: a switch such as `maximum` is exact, while a smooth term only fades."""

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from taylorjax.program.freezing import Frozen
from taylorjax.program.walking import CURVED, call, equations, evaluate, is_inexact, is_solver

# Powers with positive whole exponents, products and abs keep a function piecewise polynomial, and it cannot fade.
_FADING = CURVED - {"mul", "square", "abs"}
# These reach their limits in floating point. Their operands have no units.
_SATURATING = {"exp", "exp2", "expm1", "logistic", "tanh", "erf", "erfc"}


def compare(function: Frozen, points: Array) -> tuple[Array, Array, Array]:
    """Between the first two rows of `points`: whether a term that can fade moves, and whether one moves to no effect.

    The function's result at the last row comes with them.
    """

    def run(x: Array) -> tuple[list, Array]:
        seen: list[tuple[Array, Array | None]] = []

        def apply(eqn: JaxprEqn, operands: list) -> list:
            name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
            if name in ("jit", "custom_jvp_call") and not is_solver(eqn):
                return evaluate(eqn.params["jaxpr" if name == "jit" else "call_jaxpr"], operands, apply)
            results = call(eqn, *operands)
            if _can_fade(eqn) or any(_can_fade(inner) for body in bodies for inner in equations(body)):
                pairs = list(zip(eqn.invars, operands, strict=True))[name == "div" :]
                watched = [jnp.asarray(value) for atom, value in pairs if is_inexact(atom)]
                seen.extend((value, results[0] if name in _SATURATING else None) for value in watched)
            return results

        return seen, evaluate(function.program.jaxpr, [*function.constants, x], apply)[0]

    seen, results = lax.map(run, points)
    bends = underflows = jnp.bool_(False)
    for operand, result in seen:
        size = jnp.max(jnp.abs(operand[0]), initial=0, where=jnp.isfinite(operand[0])) + (result is not None)
        moved = jnp.abs(operand[1] - operand[0]) > jnp.finfo(operand.dtype).eps ** 0.5 * size
        bends |= jnp.any(moved)
        if result is not None:
            underflows |= jnp.any(moved) & jnp.all(~moved | (result[0] == result[1]))
    return bends, underflows, results[-1]


def _can_fade(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return eqn.params["y"] < 0 if name == "integer_pow" else name in _FADING
