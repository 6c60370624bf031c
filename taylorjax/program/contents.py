"""What a frozen function contains: its operations, and the shapes of its arrays."""

from collections.abc import Iterator

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from taylorjax.program.freezing import Frozen

# These yield no more than they are given, and are often given data that all the lanes share.
_REARRANGING = {
    "transpose", "reshape", "squeeze", "slice", "convert_element_type", "stop_gradient", "device_put",
    "optimization_barrier",
}  # fmt: skip


def uses(function: Frozen, *primitives: str) -> bool:
    """Whether a JAX primitive with one of these names occurs anywhere in the function."""
    return any(eqn.primitive.name in primitives for eqn in _equations(function.program.jaxpr))


def widest(function: Frozen) -> int:
    """The entries in the largest array that one call takes, computes or returns."""
    ends = jax.tree.leaves((function.arguments, function.output))
    return max([_widest(function.program.jaxpr), *(end.size for end in ends)])


def broadcasts_to_square(function: Frozen, rows: int) -> bool:
    """Whether a column of so many rows meets a row of as many."""
    shapes = ({getattr(atom.aval, "shape", ()) for atom in eqn.invars} for eqn in function.program.jaxpr.eqns)
    return any({(rows, 1), (1, rows)} <= operands for operands in shapes)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _widest(jaxpr: Jaxpr) -> int:
    sizes = [1]
    for eqn in jaxpr.eqns:
        inner = list(map(_widest, jaxprs_in_params(eqn.params)))
        passes_on = eqn.primitive.name in _REARRANGING or (inner and eqn.primitive.name != "scan")
        sizes += inner if passes_on else [*inner, *(getattr(v.aval, "size", 1) for v in eqn.outvars)]
    return max(sizes)
