"""Going through a program's operations, to read them or to run them differently."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params

# Linear in all their floating-point operands together.
LINEAR = {
    "add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "convert_element_type", "copy",
    "reshape", "squeeze", "transpose", "rev", "stack", "broadcast_in_dim", "concatenate", "split", "pad",
    "slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter-add",
}  # fmt: skip
BILINEAR = frozenset(["mul", "dot_general", "conv_general_dilated"])
# Entry by entry, with curvature.
CURVED = {
    "mul", "div", "pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "logistic", "erf", "erfc", "erf_inv", "lgamma", "digamma", "abs",
}  # fmt: skip
# Libraries of solvers, which mind their own indices and singular values.
SOLVERS = {"equinox", "diffrax", "lineax", "optimistix"}
CALLS = ("jit", "remat2")
# What `jax_custom_vjp3` makes of a function with a rule. It shows its operations only when it is lowered.
OPAQUE = "call_hi_primitive"


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def evaluate(program: Any, operands: Sequence, apply: Callable[[JaxprEqn, list], Sequence]) -> list:
    """Run a jaxpr, closed or not, with `apply(eqn, operands)` for each operation that its results depend on."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for eqn in needed(jaxpr):
        known.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The operations that the results depend on, and those with an effect."""
    wanted, kept = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not wanted.isdisjoint(map(id, eqn.outvars)):
            wanted.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def not_finite(eqns: Sequence[JaxprEqn]) -> set[int]:
    """The ids of the constants that are written as an infinity or a NaN."""
    found: set[int] = set()
    for eqn in eqns:
        found.update(
            id(x)
            for x in eqn.invars
            if isinstance(x, Literal) and is_inexact(x) and not np.isfinite(x.val).all()
        )
        if eqn.primitive.name in ("convert_element_type", "broadcast_in_dim") and id(eqn.invars[0]) in found:
            found.add(id(eqn.outvars[0]))
    return found


def call(eqn: JaxprEqn, *operands: object, **changes: object) -> list:
    """Run one operation, with any of its parameters changed."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return results if eqn.primitive.multiple_results else [results]


def call_rewritten(eqn: JaxprEqn, operands: list, run: Callable[[ClosedJaxpr, Sequence], list]) -> list:
    """Run a loop, a cond or a function that has a rule, with `run(body, operands)` in place of each of its bodies."""

    def rewritten(body: ClosedJaxpr) -> ClosedJaxpr:
        return jax.make_jaxpr(lambda *inner: run(body, inner))(*body.in_avals)

    if eqn.primitive.name == "cond":
        return call(eqn, *operands, branches=tuple(map(rewritten, eqn.params["branches"])))
    name = {"while": "body_jaxpr", "scan": "jaxpr"}.get(eqn.primitive.name, "call_jaxpr")
    return call(eqn, *operands, **{name: rewritten(eqn.params[name])})


def expanded(eqn: JaxprEqn) -> ClosedJaxpr:
    """The ordinary operations that an opaque one stands for."""
    lowered = jax.jit(lambda *operands: call(eqn, *operands)).trace(*(x.aval for x in eqn.invars)).lojax
    return lowered.jaxpr


def carried(scan: JaxprEqn) -> slice:
    """Which of a scan's operands are its carry. Those before are constants, and those after are scanned over."""
    # An operand that is scanned over, or a result that is stacked, has one more axis than inside the body.
    body = scan.params["jaxpr"]
    stop = sum(len(shape(a)) == b.ndim for a, b in zip(scan.invars, body.in_avals, strict=True))
    count = sum(len(shape(a)) == b.ndim for a, b in zip(scan.outvars, body.out_avals, strict=True))
    return slice(stop - count, stop)


def varying_inside(eqn: JaxprEqn, varies: list[bool]) -> list[bool]:
    """Which arguments of the body of a loop or a cond may vary, given which of its operands do."""
    if eqn.primitive.name == "cond":
        return varies[1:]
    scan = eqn.primitive.name == "scan"
    carry = range(len(varies))[carried(eqn) if scan else slice(len(varies) - len(eqn.outvars), None)]
    flags = [flag or (place in carry and is_inexact(eqn.invars[place])) for place, flag in enumerate(varies)]
    return flags if scan else flags[eqn.params["cond_nconsts"] :]


def is_solver(eqn: JaxprEqn) -> bool:
    return not SOLVERS.isdisjoint(Path(source_file(eqn)).parts)


def source_file(eqn: JaxprEqn) -> str:
    """Where a jitted function is written, or the rule of a function that has one. Empty for other operations."""
    code = eqn.params.get({"jit": "jaxpr", "custom_jvp_call": "jvp_jaxpr_fun"}.get(eqn.primitive.name, ""))
    return getattr(getattr(getattr(code, "jaxpr", code), "debug_info", None), "func_filename", None) or ""


def shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def is_inexact(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def open_jaxpr(fn: Callable, *avals: object) -> Jaxpr:
    """The program of `fn`, with any constants inside a call, so that it takes only these arguments."""
    closed = jax.make_jaxpr(fn)(*avals)
    return (
        jax.make_jaxpr(jax.jit(jaxpr_as_fun(closed)))(*closed.in_avals) if closed.consts else closed
    ).jaxpr


def _is_plain_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and not is_solver(eqn)


def inlined(program: Any, enters: Callable[[JaxprEqn], bool] = _is_plain_call) -> ClosedJaxpr:
    """A closed jaxpr with the bodies of jitted functions, or of those that `enters` picks, in place of the calls."""

    def apply(eqn: JaxprEqn, operands: list) -> list:
        if enters(eqn):
            return evaluate(
                eqn.params["jaxpr" if eqn.primitive.name in CALLS else "call_jaxpr"], operands, apply
            )
        return call(eqn, *operands)

    avals = getattr(program, "in_avals", None) or [x.aval for x in program.invars]
    return jax.make_jaxpr(lambda *operands: evaluate(program, operands, apply))(*avals)
