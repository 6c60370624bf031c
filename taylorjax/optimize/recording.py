"""Recording a run, one row a step."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from taylorjax.optimize.problem import Point

# The Hessian is recorded for at most this many parameters.
MAX_TRACED_HESSIAN = 32

type Recording = dict[str, Any]  # arrays with a leading axis of rows; the Hessian may be None


def _row(point: Point, nu: object, epsilon: Array, delta: Array) -> Recording:
    hessian = point.hessian if point.theta.size <= MAX_TRACED_HESSIAN else None
    return point._asdict() | {"hessian": hessian, "nu": nu, "epsilon": epsilon, "delta": delta}


def blank_trace(point: Point, rows: int) -> Recording:
    row = _row(point, jax.ShapeDtypeStruct((), point.theta.dtype), point.theta, point.loss)
    return jax.tree.map(lambda leaf: jnp.full((rows, *leaf.shape), jnp.nan, leaf.dtype), row)


def record(
    trace: Recording, index: Array, stepped: Array, point: Point, nu: Array, epsilon: Array, delta: Array
) -> Recording:
    row = _row(point, nu, jnp.where(index == 0, jnp.nan, epsilon), delta)
    return jax.tree.map(lambda old, new: old.at[index].set(jnp.where(stepped, new, old[index])), trace, row)
