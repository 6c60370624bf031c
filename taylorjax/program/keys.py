"""Comparing programs, so that equal ones share their compiled code and different ones never do.

Most programs are compared by their structure. Some hold Python objects that say nothing until they are run, such as
derivative rules and other libraries' operations. Those are compared by the code that they lower to.
"""

import dataclasses
import hashlib
import types
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from taylorjax.program.tracing import is_tracer
from taylorjax.program.walking import OPAQUE, source_file

_RULES = ("custom_jvp_call", "custom_vjp_call")
_PLAIN_PACKAGES = ("jax", "jaxlib", "numpy", "builtins", "ml_dtypes", "functools")
# JAX's own numerical functions take no code from the user, and never change.
_NUMERICS = tuple(
    str(Path(jax.__file__).parent / "_src" / name) for name in ("numpy", "nn", "scipy", "lax", "ops")
)
_CONTROL_FLOW = str(Path(jax.__file__).parent / "_src" / "lax" / "control_flow")
_known: weakref.WeakKeyDictionary[object, "Structure"] = weakref.WeakKeyDictionary()


class Structure(NamedTuple):
    key: Hashable
    nests: bool  # it holds traces of other code than JAX's, which JAX may have kept from an earlier call
    has_rules: bool  # the key does not settle its derivatives
    is_foreign: bool  # nor even its values


def structure_of(jaxpr: Jaxpr) -> Structure:
    reader = _Reader()
    return Structure(reader.jaxpr(jaxpr), reader.nests, reader.has_rules, reader.is_foreign)


def lowered_key(fn: Callable, *examples: object) -> Hashable:
    """A key for all that `fn` computes. The lowered text only numbers its callbacks, so the structure is in it too."""
    traced = jax.jit(lambda *args: fn(*args), keep_unused=True).trace(*examples)
    text = traced.lower().as_text()
    return hashlib.sha256(text.encode()).digest(), _Reader().value(traced.lojax.jaxpr)


def is_jaxs_own(eqn: JaxprEqn) -> bool:
    """Whether this is a call of one of JAX's numerical functions, with its derivative rule if it has one."""
    return is_numerics(source_file(eqn))


def is_numerics(file: str) -> bool:
    return file.startswith(_NUMERICS) and not file.startswith(_CONTROL_FLOW)


def array_key(value: object) -> Hashable:
    if is_tracer(value):
        return object()  # equal to nothing: compiling again is slow, but never wrong
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # a mutable reference, or an array on other hosts
        return object()
    return (
        object()
        if array.dtype == object
        else (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
    )


class _Reader:
    nests = has_rules = is_foreign = False

    def jaxpr(self, jaxpr: Jaxpr) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        position = {variable: index for index, variable in enumerate(inputs)}

        def atom_key(atom: Any) -> Hashable:
            return (atom.aval, array_key(atom.val)) if isinstance(atom, Literal) else position[atom]

        key: list[Hashable] = [variable.aval for variable in inputs]
        for eqn in jaxpr.eqns:
            key.append((eqn.primitive, tuple(map(atom_key, eqn.invars)), self.parameters(eqn)))
            for variable in eqn.outvars:
                position[variable] = len(position)
        return (*key, tuple(map(atom_key, jaxpr.outvars)))

    def parameters(self, eqn: JaxprEqn) -> Hashable:
        name, inner = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
        # A scatter's or a reduction's own little program is JAX's.
        self.nests |= bool(inner) and not name.startswith("scatter") and not is_jaxs_own(eqn)
        if name in _RULES:
            own = is_jaxs_own(eqn)
            self.has_rules |= not own
            rule = eqn.params["jvp_jaxpr_fun"].debug_info.func_src_info if own else None
            return rule, self.value(eqn.params["call_jaxpr"])
        if name == OPAQUE or any(map(_is_foreign, eqn.params.values())):
            self.nests = self.has_rules = self.is_foreign = True
            return tuple(map(self.jaxpr, inner))  # for their callbacks
        return tuple((name, self.value(value)) for name, value in eqn.params.items())

    def value(self, value: Any) -> Hashable:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            if (known := _known.get(value)) is None:  # jax.numpy reuses its own programs from call to call
                known = structure_of(getattr(value, "jaxpr", value))
                constants = tuple(map(array_key, getattr(value, "consts", ())))
                known = _known[value] = known._replace(key=_Hashed((known.key, constants)))
            self.nests |= known.nests
            self.has_rules |= known.has_rules
            self.is_foreign |= known.is_foreign
            return known.key
        if isinstance(value, tuple | list):
            return tuple(map(self.value, value))
        if isinstance(value, np.ndarray | jax.Array | float):
            return array_key(value)
        if isinstance(value, types.FunctionType):
            return _function_key(value)
        if (
            callable(value) and dataclasses.is_dataclass(value) and _package(value) == "jax"
        ):  # around a callback
            return self.value([getattr(value, field.name) for field in dataclasses.fields(value)])
        try:
            hash(value)
        except TypeError:
            return object()
        return type(value).__name__, value  # 1 is not True


class _Hashed:
    """A large key that is hashed once."""

    def __init__(self, key: Hashable) -> None:
        self.key, self.hash = key, hash(key)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashed) and self.hash == other.hash and self.key == other.key


def _function_key(fn: types.FunctionType) -> Hashable:
    """A callback that is defined anew in each call is the same one, if it shares its code and its variables."""
    cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
    if fn.__module__ == "equinox._errors":  # its variables are its messages, and the caller's line to print
        return fn.__code__, repr(cells["msgs"].cell_contents) if "msgs" in cells else None
    return fn if cells or fn.__defaults__ or fn.__kwdefaults__ else (fn.__code__, id(fn.__globals__))


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_foreign(value: object) -> bool:
    if type(value) in (tuple, list):
        return any(map(_is_foreign, value))  # type: ignore[call-overload]
    return _package(value) not in _PLAIN_PACKAGES
