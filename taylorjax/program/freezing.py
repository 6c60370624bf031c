"""Turn a user's function into a value that `jax.jit` can cache on without ever going stale.

Caching on the function object misses a changed global, and caching on nothing compiles on every call. So
the function is traced afresh each time, its numbers become pytree leaves, and what remains is compared by
structure.
"""

import collections
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from taylorjax.forks import refuse_if_forked
from taylorjax.program.freshness import new_state, state_of, surroundings, tracing_in
from taylorjax.program.keys import Structure, array_key, lowered_key, structure_of
from taylorjax.program.tracing import is_traced, is_tracer
from taylorjax.program.walking import equations, is_inexact, open_jaxpr

# Each lifted number is one more argument to pass, so a function written out term by term keeps its own.
MAX_LIFTED_NUMBERS = 48
KEPT_PROGRAMS = 256  # what is found out about a program is remembered for this many

_found: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_finding = threading.Lock()
_nesting: weakref.WeakSet[object] = weakref.WeakSet()  # the code of functions that are known to nest others


class Modes(NamedTuple):
    """Which kinds of autodiff a function allows."""

    forward: bool = True
    reverse: bool = True
    second: str = "forward"  # how its gradient is differentiated: "forward", "reverse" or "differences"
    absorbing: bool = False  # its derivatives need `with_absorbing_zeros`

    @property
    def are_usual(self) -> bool:
        """Whether the Hessian is forward over reverse and needs no mending, so that its products are linear code."""
        return self.reverse and self.second == "forward" and not self.absorbing


@dataclasses.dataclass(frozen=True)
class Program:
    """What a function computes, without the numbers that it closes over. Equal programs compile alike."""

    key: Hashable = dataclasses.field(repr=False)
    inputs: jax.tree_util.PyTreeDef
    outputs: jax.tree_util.PyTreeDef
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    has_rules: bool = dataclasses.field(
        compare=False
    )  # which the key leaves out until `differentiable` adds them
    state: Hashable = dataclasses.field(compare=False)  # in which it was traced, and its rules must be
    origin: Hashable = dataclasses.field(
        compare=False
    )  # if it has rules, the state of the function and its data
    modes: Modes = dataclasses.field(default=Modes())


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

    @property
    def example(self) -> "Frozen":
        """The function with shapes and dtypes in place of its constants."""
        return Frozen(tuple(map(_example, self.program.jaxpr.invars[: len(self.constants)])), self.program)  # type: ignore[arg-type]

    def with_program(self, **changes: Any) -> "Frozen":
        return Frozen(self.constants, dataclasses.replace(self.program, **changes))

    def inside(self, wrap: Callable, extra: object, *arguments: object) -> "Frozen":
        """`wrap(self, extra, *arguments)` as a function of such arguments. `wrap` may read nothing else."""
        leaves, tree = jax.tree.flatten(extra)
        types = tuple(jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype) for x in leaves)
        given, inputs = jax.tree.flatten(arguments)
        key = wrap, tree, types, inputs, tuple(given)

        def build() -> Program:
            def run(extra: object, constants: tuple, arguments: tuple) -> Array:
                return wrap(Frozen(constants, self.program), extra, *arguments)

            own = tuple(x.aval for x in self.program.jaxpr.invars[: len(self.constants)])
            with tracing_in(self.program.state):
                jaxpr = open_jaxpr(run, jax.tree.unflatten(tree, types), own, arguments)
            return dataclasses.replace(self.program, jaxpr=jaxpr, inputs=inputs, key=(self.program.key, key))

        return Frozen((*leaves, *self.constants), remembered((key, self.program.origin), self, build))

    def detached(self) -> "Frozen":
        """A copy to keep, which the user's later changes to an array cannot reach."""
        with jax.ensure_compile_time_eval():
            return jax.tree.map(lambda x: x if is_tracer(x) else x.copy() if hasattr(x, "copy") else x, self)

    def __call__(self, *args: object) -> Any:
        leaves = self.program.inputs.flatten_up_to(args)
        results = jax.core.eval_jaxpr(self.program.jaxpr, (), *self.constants, *leaves)
        return self.program.outputs.unflatten([jnp.asarray(result) for result in results])


def freeze(fn: Callable, *examples: object, source: Callable | None = None, data: object = None) -> Frozen:
    """Trace `fn` as it is now on pytrees of arrays or `jax.ShapeDtypeStruct`.

    Pass the result to a jitted function as an ordinary argument. Closed-over arrays, tracers and floats are
    its leaves; new values of those do not compile again, while a new program does. To differentiate it there,
    first pass it through `differentiable`.

    If `fn` only wraps the user's function, `source` is that function and `data` what else it is given.
    """
    refuse_if_forked()
    source = source or fn
    code = getattr(source, "__code__", None) or getattr(type(source).__call__, "__code__", None)
    if code not in _nesting:
        function, structure = _trace(fn, examples, None, source)
    if code in _nesting or structure.nests:
        settings = [x for x in jax.tree.leaves(data) if not isinstance(x, Array | np.ndarray)]
        function, structure = _trace(fn, examples, state_of(surroundings(source), settings), source)
        _nesting.update([code] if code and structure.nests else [])
    remembered("seeds", function, lambda: _check_seeds(function))
    if not is_traced(function):
        remembered(("repeats", code), function, lambda: _check_repeats(fn, examples, function, source))
    if structure.has_rules:
        function = function.with_program(origin=state_of(source, data))
    if structure.is_foreign:
        function = keyed_on(function, "values", lambda f, *args: f(*args))
    return function


def remembered[T](question: Hashable, function: Frozen, find: Callable[[], T]) -> T:
    """`find()`, unless the same was lately asked of an equal program. A question about rules names their origin."""
    key = question, function.program
    with _finding:
        if key in _found:
            _found.move_to_end(key)
            return _found[key]
    answer = find()
    with _finding:
        _found[key] = answer
        if len(_found) > KEPT_PROGRAMS:
            _found.popitem(last=False)
    return answer


def keyed_on(function: Frozen, purpose: Hashable, use: Callable) -> Frozen:
    """The function, equal only to those for which `use(function, *arguments)` computes the same."""

    def find() -> Hashable:
        with tracing_in(function.program.state):
            return lowered_key(
                lambda c, x: use(Frozen(c, function.program), *x),
                function.example.constants,
                function.arguments,
            )

    return function.with_program(
        key=(function.program.key, remembered((purpose, function.program.origin), function, find))
    )


def _trace(fn: Callable, examples: tuple, state: Hashable, source: Callable) -> tuple[Frozen, Structure]:
    try:
        with tracing_in(state):  # the new lambda is a function that JAX has not seen
            closed, output = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*examples)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        if (advice := _advice(error)) is None:
            raise
        raise TypeError(f"JAX cannot trace {_name(source)}: it {advice}") from error
    jaxpr, constants = _lift_constants(closed)
    structure, trees = structure_of(jaxpr), map(jax.tree.structure, (examples, output))
    program = Program(structure.key, next(trees), next(trees), jaxpr, structure.has_rules, state, None)
    return Frozen(constants, program), structure


def _check_seeds(function: Frozen) -> None:
    """JAX would say so only when it compiles, too late for an integer to be passed instead."""
    if any(
        e.primitive.name == "random_seed" and is_inexact(e.invars[0])
        for e in equations(function.program.jaxpr)
    ):
        raise TypeError("The seed of a random key must be an integer, not a float.")


def _check_repeats(fn: Callable, examples: tuple, first: Frozen, source: Callable) -> None:
    """One draw of NumPy's random numbers would be frozen into the program, and the fit would be to that draw."""
    second = _trace(fn, examples, None if first.program.state is None else new_state(), source)[0]
    if not all(itertools.starmap(_same_numbers, itertools.zip_longest(_numbers(first), _numbers(second)))):
        raise ValueError(
            f"A second call of {_name(source)} gave other numbers, as if it drew random numbers "
            "with NumPy or read a clock. It is traced once, not called at each step, so draw them beforehand and "
            "pass them in, or use jax.random with a key."
        )


def _numbers(function: Frozen) -> Iterator[object]:
    yield from function.constants
    for eqn in equations(function.program.jaxpr):
        yield from (atom.val for atom in eqn.invars if isinstance(atom, Literal))
        yield from (x for inner in eqn.params.values() for x in getattr(inner, "consts", ()))


def _same_numbers(first: object, second: object) -> bool:
    if first is second or any(is_tracer(x) or isinstance(x, jax.Ref) for x in (first, second)):
        return True
    return array_key(first) == array_key(second)


def _name(fn: Callable) -> str:
    name = getattr(fn, "__name__", "<lambda>")
    return "the function" if name == "<lambda>" else f"the function {name}"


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
        if not np.isfinite(
            np.asarray(atom.val, float)
        ).all():  # such a number marks a branch that is never meant to count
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
