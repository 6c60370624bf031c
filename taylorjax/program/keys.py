"""Comparing programs by structure, so that equal ones share their compiled code."""

import hashlib
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from taylorjax.program.tracing import is_tracer

# A derivative rule can call functions with rules of their own; this many layers of them are compared.
RULE_DEPTH = 2
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_nested_keys: weakref.WeakKeyDictionary[Any, dict[int, Hashable]] = weakref.WeakKeyDictionary()


def jaxpr_key(jaxpr: Jaxpr, depth: int = RULE_DEPTH) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    position = {variable: index for index, variable in enumerate(inputs)}

    def atom_key(atom: Any) -> Hashable:
        return (atom.aval, _array_key(atom.val)) if isinstance(atom, Literal) else position[atom]

    key: list[Hashable] = [variable.aval for variable in inputs]
    for eqn in jaxpr.eqns:
        key.append((eqn.primitive, tuple(map(atom_key, eqn.invars)), _parameters_key(eqn, depth)))
        for variable in eqn.outvars:
            position[variable] = len(position)
    return (*key, tuple(map(atom_key, jaxpr.outvars)))


def _parameters_key(eqn: JaxprEqn, depth: int) -> Hashable:
    if eqn.primitive.name not in _CUSTOM_RULES:
        return tuple((name, _value_key(value, depth)) for name, value in eqn.params.items())
    # The rules are opaque Python closures, so compare the derivative that they produce.
    trace_rule = _forward_rule if eqn.primitive.name == "custom_jvp_call" else _reverse_rule
    try:
        rule = trace_rule(eqn) if depth else None
    except (TypeError, ValueError, NotImplementedError):  # if it is ever needed, it will raise again
        rule = None
    return _value_key(eqn.params["call_jaxpr"], depth), _value_key(rule, depth - 1)


def _forward_rule(eqn: JaxprEqn) -> Any:
    tangent_is_zero = [False] * (len(eqn.invars) - eqn.params["num_consts"])
    return eqn.params["jvp_jaxpr_fun"].call_wrapped(*tangent_is_zero)


def _reverse_rule(eqn: JaxprEqn) -> Any:
    inputs = [Var(atom.aval) for atom in eqn.invars]
    body = eqn.params["call_jaxpr"].jaxpr
    call = body.replace(
        constvars=[], invars=inputs, outvars=eqn.outvars, eqns=[eqn.replace(invars=[*inputs])]
    )

    def pull_back(constants: list[Any], primals: list[Any]) -> Any:
        results, pull = jax.vjp(lambda *xs: jax.core.eval_jaxpr(call, (), *constants, *xs), *primals)
        inexact = [jnp.issubdtype(result.dtype, jnp.inexact) for result in results]
        zeros = [np.zeros(result.shape, jax.dtypes.float0) for result in results]
        return results, pull([r if i else z for r, i, z in zip(results, inexact, zeros, strict=True)])

    avals, closed_over = [variable.aval for variable in inputs], eqn.params["num_consts"]
    return jax.make_jaxpr(pull_back)(avals[:closed_over], avals[closed_over:])


def _value_key(value: Any, depth: int) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        known = _nested_keys.setdefault(value, {})  # jax.numpy reuses its own programs from call to call
        if depth not in known:
            constants = tuple(map(_array_key, getattr(value, "consts", ())))
            known[depth] = jaxpr_key(getattr(value, "jaxpr", value), depth), constants
        return known[depth]
    if isinstance(value, tuple | list):
        return tuple(_value_key(item, depth) for item in value)
    if isinstance(value, np.ndarray | jax.Array | float):
        return _array_key(value)
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing: compiling again is slow, but never wrong
    return value


def _array_key(value: Any) -> Hashable:
    if is_tracer(value):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
