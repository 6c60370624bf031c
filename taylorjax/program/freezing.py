"""Turn a user's function into a value that `jax.jit` can cache on without ever going stale.

Caching on the function object misses a changed global, and caching on nothing compiles on every call. So
the function is traced afresh each time, its numbers become pytree leaves, and what remains is compared by
structure.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from taylorjax.program.keys import jaxpr_key

# Each lifted number is one more argument to pass, so a function written out term by term keeps its own.
MAX_LIFTED_NUMBERS = 48


@dataclasses.dataclass(frozen=True)
class Program:
    """What a function computes, without the numbers that it closes over. Equal programs compile alike."""

    key: Hashable = dataclasses.field(repr=False)
    inputs: jax.tree_util.PyTreeDef
    outputs: jax.tree_util.PyTreeDef
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """A traced function: call it like the original, on arguments shaped like the examples."""

    constants: tuple[Array, ...]
    program: Program = dataclasses.field(metadata={"static": True})

    @property
    def output(self) -> Any:
        """The result's shapes and dtypes, as a pytree of `jax.ShapeDtypeStruct`."""
        return self.program.outputs.unflatten(map(_example, self.program.jaxpr.outvars))

    @property
    def arguments(self) -> tuple:
        """Likewise for the arguments."""
        return self.program.inputs.unflatten(map(_example, self.program.jaxpr.invars[len(self.constants) :]))

    def __call__(self, *args: Any) -> Any:
        leaves = self.program.inputs.flatten_up_to(args)
        results = jax.core.eval_jaxpr(self.program.jaxpr, (), *self.constants, *leaves)
        return self.program.outputs.unflatten([jnp.asarray(result) for result in results])


def freeze(fn: Callable, *example_args: Any) -> Frozen:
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
    return Frozen(constants, Program(jaxpr_key(jaxpr), inputs, outputs, jaxpr))


def _example(atom: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype)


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


def _lift_constants(closed: ClosedJaxpr) -> tuple[Jaxpr, tuple[Array, ...]]:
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
    eqns = [e if e.primitive.name == "pow" else e.replace(invars=[*map(lift, e.invars)]) for e in jaxpr.eqns]
    if len(numbers) > MAX_LIFTED_NUMBERS:
        eqns, variables, numbers = jaxpr.eqns, [], []
    inputs = [*variables, *jaxpr.constvars, *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=inputs, eqns=eqns), (*numbers, *closed.consts)
