"""What a frozen function contains: its operations, and the shapes of its arrays."""

from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from taylorjax.program.freezing import Frozen
from taylorjax.program.walking import equations, inlined, needed, shape

# These yield no more than they are given, and are often given data that all the lanes share.
_REARRANGING = {
    "transpose", "reshape", "squeeze", "slice", "convert_element_type", "stop_gradient", "device_put",
    "optimization_barrier",
}  # fmt: skip
_SELECTING = _REARRANGING | {"broadcast_in_dim", "concatenate", "stack", "unstack", "dynamic_slice", "gather"}


def uses(function: Frozen, *primitives: str) -> bool:
    """Whether a JAX primitive with one of these names occurs anywhere in the function."""
    return any(eqn.primitive.name in primitives for eqn in equations(function.program.jaxpr))


def widest(function: Frozen) -> int:
    """The entries in the largest array that one call takes, computes or returns."""
    ends = jax.tree.leaves((function.arguments, function.output))
    return max([widest_computed(function), *(end.size for end in ends)])


def widest_computed(function: Frozen) -> int:
    return _widest(function.program.jaxpr)


def used_arguments(function: Frozen) -> list[bool]:
    """For each leaf of the arguments, whether the result depends on it."""
    jaxpr = inlined(function.program.jaxpr).jaxpr
    read = {id(x) for eqn in needed(jaxpr) for x in eqn.invars} | set(map(id, jaxpr.outvars))
    return [id(x) in read for x in jaxpr.invars[len(function.constants) :]]


def tested_for_nan(function: Frozen) -> list[bool]:
    """For each leaf of the arguments, whether the function asks if it, or a part of it, is NaN."""
    jaxpr = inlined(function.program.jaxpr).jaxpr
    tested: set[int] = set()
    for eqn in reversed(jaxpr.eqns):
        name, operands = eqn.primitive.name, list(map(id, eqn.invars))
        asks = name == "is_finite" or (name in ("ne", "eq") and operands[0] == operands[1])
        if asks or (name in _SELECTING and not tested.isdisjoint(map(id, eqn.outvars))):
            tested.update(operands)
    return [id(x) in tested for x in jaxpr.invars[len(function.constants) :]]


def broadcasts_to_square(function: Frozen, columns: Sequence[int]) -> bool:
    """Whether a column that comes from the constants in these places meets a row as long that does not.

    In a kernel matrix, both come from the same data.
    """
    jaxpr = inlined(function.program.jaxpr).jaxpr
    derived, lengths = (
        {id(jaxpr.invars[place]) for place in columns},
        {shape(jaxpr.invars[i])[0] for i in columns},
    )
    for eqn in jaxpr.eqns:
        own, other = ({shape(x) for x in eqn.invars if (id(x) in derived) == side} for side in (True, False))
        if eqn.primitive.name != "dot_general" and any((n, 1) in own and (1, n) in other for n in lengths):
            return True
        derived.update(map(id, eqn.outvars) if own else ())
    return False


def _widest(jaxpr: Jaxpr) -> int:
    sizes = [1]
    for eqn in jaxpr.eqns:
        inner = list(map(_widest, jaxprs_in_params(eqn.params)))
        passes_on = eqn.primitive.name in _REARRANGING or (inner and eqn.primitive.name != "scan")
        sizes += inner if passes_on else [*inner, *(getattr(v.aval, "size", 1) for v in eqn.outvars)]
    return max(sizes)
