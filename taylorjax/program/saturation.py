"""Why a function is level between two points: a switch such as `maximum` is exact, while a smooth term only fades."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from taylorjax.program.walking import CURVED, call, equations, evaluate, is_inexact, is_solver

# Powers with positive whole exponents, products and abs keep a function piecewise polynomial, and it cannot fade.
_FADING = CURVED - {"mul", "square", "abs"}
# These reach their limits in floating point. Their operands have no units.
_SATURATING = {"exp", "exp2", "expm1", "logistic", "tanh", "erf", "erfc"}


class Movement(NamedTuple):
    """Counts of entries, so that those of blocks of rows add up."""

    moved: Array  # operands of terms that can fade
    saturating: tuple[
        tuple[Array, Array], ...
    ]  # for each such term: operands that moved, and those to some effect

    @property
    def bends(self) -> Array:
        return self.moved > 0

    @property
    def underflows(self) -> Array:
        return jnp.any(
            jnp.array([(moved > 0) & (effective == 0) for moved, effective in self.saturating], bool)
        )


def compare(fn: Callable[[Array], Array], points: Array) -> tuple[Movement, Array]:
    """What moves between the first two rows of `points`, and the result at the last row."""
    program = jax.make_jaxpr(fn)(points[0])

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

        return seen, evaluate(program, [x], apply)[0]

    seen, results = lax.map(run, points)
    total, saturating = jnp.zeros((), int), []
    for operand, result in seen:
        size = jnp.max(jnp.abs(operand[0]), initial=0, where=jnp.isfinite(operand[0])) + (result is not None)
        moved = jnp.abs(operand[1] - operand[0]) > jnp.finfo(operand.dtype).eps ** 0.5 * size
        total += jnp.sum(moved)
        if result is not None:
            saturating.append((jnp.sum(moved), jnp.sum(moved & (result[0] != result[1]))))
    return Movement(total, tuple(saturating)), results[-1]


def _can_fade(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return eqn.params["y"] < 0 if name == "integer_pow" else name in _FADING
