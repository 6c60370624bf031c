"""The derivative of X @ beta along every unit vector is X. Autodiff multiplies it by the identity to find that out,
which is half of the work in a regression's Hessian."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from taylorjax.program.walking import call, evaluate


class _Units(NamedTuple):
    """Neighbouring columns of the identity."""

    value: Array
    first: int


def at_identity[T](fn: Callable[[Array], T], identity: Array) -> T:
    """`fn(identity)`, without its products with columns of that."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(identity)
    results = evaluate(program, [_Units(identity, 0)], _apply)
    return jax.tree.unflatten(jax.tree.structure(shapes), list(map(_value, results)))


def _value(operand: _Units | Array) -> Array:
    return operand.value if isinstance(operand, _Units) else operand


def _apply(eqn: JaxprEqn, operands: list) -> list:
    name, known = eqn.primitive.name, [isinstance(x, _Units) for x in operands]
    if name == "dot_general" and sum(known) == 1:
        side, (summed, batched) = known.index(True), eqn.params["dimension_numbers"]
        if tuple(summed[side]) == (1,) and not batched[side]:
            (units, first), other = operands[side], jnp.moveaxis(operands[1 - side], summed[1 - side][0], -1)
            padded = jnp.pad(
                other, [*[(0, 0)] * (other.ndim - 1), (first, len(units) - first - units.shape[1])]
            )
            return [(padded if side else jnp.moveaxis(padded, -1, 0)).astype(eqn.outvars[0].aval.dtype)]  # type: ignore[attr-defined]
    results = call(eqn, *map(_value, operands))
    if (
        name == "slice"
        and known[0]
        and len(results[0]) == len(operands[0].value)
        and not eqn.params["strides"]
    ):
        return [_Units(results[0], operands[0].first + eqn.params["start_indices"][1])]
    return results
