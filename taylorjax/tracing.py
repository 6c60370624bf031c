"""Turn a user's function into a value that `jax.jit` can cache on without ever going stale.

Caching on the function object misses a changed global, and caching on nothing compiles on every call. So
the function is traced afresh each time, its numbers become pytree leaves, and what remains is compared by
structure.
"""

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

# A derivative rule can call functions with rules of their own; this many layers of them are compared.
RULE_DEPTH = 2
# Each lifted number is one more argument to pass, so a function written out term by term keeps its own.
MAX_LIFTED_NUMBERS = 48

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_nested_keys: weakref.WeakKeyDictionary[Any, dict[int, Hashable]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Program:
    """What a function computes, without the numbers that it closes over. Equal programs compile alike."""

    key: Hashable = dataclasses.field(repr=False)
    inputs: Any
    outputs: Any
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)

    def uses(self, primitive: str) -> bool:
        """Whether the JAX primitive of this name occurs anywhere in the program."""
        return _uses(self.jaxpr, primitive)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """A traced function: call it like the original, on arguments shaped like the examples."""

    constants: tuple[Any, ...]
    program: Program = dataclasses.field(metadata={"static": True})

    @property
    def output(self) -> Any:
        """The result's shapes and dtypes, as a pytree of `jax.ShapeDtypeStruct`."""
        avals = [variable.aval for variable in self.program.jaxpr.outvars]
        return self.program.outputs.unflatten([jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals])  # type: ignore[attr-defined]

    def __call__(self, *args: Any) -> Any:
        leaves = self.program.inputs.flatten_up_to(args)
        results = jax.core.eval_jaxpr(self.program.jaxpr, (), *self.constants, *leaves)
        return self.program.outputs.unflatten([jnp.asarray(result) for result in results])


def freeze(fn: Callable[..., Any], *example_args: Any) -> Frozen:
    """Trace `fn` as it is now on pytrees of arrays or `jax.ShapeDtypeStruct`.

    Pass the result to a jitted function as an ordinary argument. Closed-over arrays, tracers and floats are
    its leaves; new values of those do not compile again, while a new program or derivative rule does.
    """
    try:
        # The fresh lambda defeats JAX's own cache, which is keyed on the function object.
        closed, output = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*example_args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        advice = _advice(error)
        if advice is None:
            raise
        raise TypeError(f"JAX cannot trace {getattr(fn, '__name__', 'the function')}: it {advice}") from error
    jaxpr, constants = _lift_constants(closed)
    inputs, outputs = jax.tree.structure(example_args), jax.tree.structure(output)
    return Frozen(constants, Program(_jaxpr_key(jaxpr, RULE_DEPTH), inputs, outputs, jaxpr))


def _advice(error: Exception) -> str | None:
    match error:
        case jax.errors.TracerBoolConversionError():
            return (
                "uses Python `if`, `while`, `and`, `or`, `max` or `min` on a traced value. "
                "Write jnp.where(condition, a, b), jnp.maximum(a, b), `&` or `|` instead."
            )
        case jax.errors.TracerArrayConversionError():
            return (
                "passes a traced value to NumPy, SciPy or pandas. Use jax.numpy and jax.scipy instead: "
                "jnp.exp(x) for np.exp(x), jnp.asarray(table)[index] for table[index]."
            )
        case jax.errors.NonConcreteBooleanIndexError():
            return "selects with a traced mask, as in x[mask]. Write jnp.where(mask, x, 0) instead."
        case jax.errors.ConcretizationTypeError() | jax.errors.TracerIntegerConversionError():
            return (
                "needs a traced value as a Python number (math.exp, float, int, range, a shape). "
                "Use jax.numpy instead, as in jnp.exp(x) for math.exp(x), and close over sizes and counts."
            )
    return None


def _lift_constants(closed: ClosedJaxpr) -> tuple[Jaxpr, tuple[Any, ...]]:
    """The program with its closed-over arrays and literal floats as leading arguments, and their values."""
    jaxpr = closed.jaxpr
    variables: list[Var] = []
    numbers: list[Any] = []

    def lift(atom: Any) -> Any:
        if not (isinstance(atom, Literal) and jnp.issubdtype(atom.aval.dtype, jnp.floating)):  # type: ignore[attr-defined]
            return atom
        variables.append(Var(atom.aval))
        numbers.append(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        return variables[-1]

    # A known exponent lets the compiler turn a power into products.
    eqns = [
        e if e.primitive.name == "pow" else e.replace(invars=list(map(lift, e.invars))) for e in jaxpr.eqns
    ]
    if len(numbers) > MAX_LIFTED_NUMBERS:
        eqns, variables, numbers = jaxpr.eqns, [], []
    inputs = [*variables, *jaxpr.constvars, *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=inputs, eqns=eqns), (*numbers, *closed.consts)


def _jaxpr_key(jaxpr: Jaxpr, depth: int) -> Hashable:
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
            known[depth] = _jaxpr_key(getattr(value, "jaxpr", value), depth), constants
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
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _uses(jaxpr: Jaxpr, primitive: str) -> bool:
    return any(
        eqn.primitive.name == primitive or any(_uses(sub, primitive) for sub in jaxprs_in_params(eqn.params))
        for eqn in jaxpr.eqns
    )
