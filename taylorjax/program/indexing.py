"""Finding an index past the end, which JAX takes for the last one without a word."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from taylorjax.program.freezing import Frozen, remembered
from taylorjax.program.keys import is_jaxs_own
from taylorjax.program.walking import CALLS, call, call_rewritten, evaluate, is_inexact, is_solver, shape

ADVICE = (
    "An index is past the end of an array, and JAX would read the last entry in its place. Number groups and "
    "classes from 0, and check the array's length. If the last entry is meant, clip the index."
)
# What stands for NaN in a table of integers: large enough to show, yet a loop that counts to it ends.
_ABSURD = 2**20


def may_overrun(function: Frozen) -> bool:
    return remembered("overruns", function, lambda: _may_overrun(function.program.jaxpr))


def overruns(function: Frozen, *args: object) -> Array:
    """Whether the result depends on a read past the end. One that a `where` discards does no harm."""
    spoilt, value = (
        _spoilt(function.program.jaxpr, [*function.constants, *jax.tree.leaves(args)])[0],
        function(*args),
    )
    # The two programs may round differently.
    rounding = jnp.finfo(value.dtype).eps ** 0.25 * (1 + jnp.nanmax(jnp.abs(value)))
    return jnp.any(jnp.isfinite(value) & ~(jnp.abs(spoilt - value) <= rounding))


def _may_overrun(program: Jaxpr) -> bool:
    return any(
        _is_unchecked(eqn) or (_is_entered(eqn) and any(map(_may_overrun, jaxprs_in_params(eqn.params))))
        for eqn in program.eqns
    )


def _is_entered(eqn: JaxprEqn) -> bool:
    # JAX's own functions, and the solvers that are built on while_loop, run past the end on purpose.
    return eqn.primitive.name in (*CALLS, "scan", "cond") and not (is_jaxs_own(eqn) or is_solver(eqn))


def _is_unchecked(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in ("gather", "dynamic_slice") or _poison(eqn) is None:
        return False
    if eqn.primitive.name == "gather":
        axes, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
        # This is what vmap makes of x[i].
        mapped = not axes.collapsed_slice_dims and all(
            eqn.params["slice_sizes"][a] == 1 for a in axes.start_index_map
        )
        return mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS or (
            mode == lax.GatherScatterMode.CLIP and mapped
        )
    starts = [(eqn.invars[1 + axis], length) for axis, length in _single_axes(eqn)]
    return not all(isinstance(start, Literal) and 0 <= start.val < length for start, length in starts)


def _poison(eqn: JaxprEqn) -> Any:
    dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    return (
        np.nan
        if is_inexact(eqn.outvars[0])
        else min(np.iinfo(dtype).max, _ABSURD)
        if jnp.issubdtype(dtype, jnp.integer)
        else None
    )


def _single_axes(eqn: JaxprEqn) -> list[tuple[int, int]]:
    """The axes, and their lengths, of which a slice takes one entry. A longer slice is documented to shift."""
    return [(axis, n) for axis, n in enumerate(shape(eqn.invars[0])) if eqn.params["slice_sizes"][axis] == 1]


def _spoilt(program: Jaxpr | ClosedJaxpr, operands: Sequence) -> list:
    """The results if every read past the end gave a value that spoils them."""

    def apply(eqn: JaxprEqn, operands: list) -> list:
        if _is_entered(eqn) and any(map(_may_overrun, jaxprs_in_params(eqn.params))):
            if eqn.primitive.name in CALLS:
                return _spoilt(eqn.params["jaxpr"], operands)
            return call_rewritten(eqn, operands, _spoilt)
        if not _is_unchecked(eqn):
            return call(eqn, *operands)
        if eqn.primitive.name == "gather":
            return call(eqn, *operands, mode=lax.GatherScatterMode.FILL_OR_DROP, fill_value=_poison(eqn))
        outside = [(operands[1 + axis] < 0) | (operands[1 + axis] >= n) for axis, n in _single_axes(eqn)]
        return [jnp.where(jnp.array(outside).any(), _poison(eqn), *call(eqn, *operands))]

    return evaluate(program, operands, apply)
