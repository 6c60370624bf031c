"""Derivatives of a frozen function, by the best kind of autodiff that it allows.

Each function here takes the frozen function, for its modes, and an `fn` of one array that calls it.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike

from taylorjax.program import differences
from taylorjax.program.absorbing import hides_singularities, with_absorbing_zeros
from taylorjax.program.contents import uses, widest
from taylorjax.program.differences import Box
from taylorjax.program.freezing import Frozen, Modes, Program, keyed_on, remembered
from taylorjax.program.freshness import tracing_in
from taylorjax.program.guards import guarded
from taylorjax.program.keys import lowered_key
from taylorjax.program.tracing import is_float, is_tracer
from taylorjax.program.unit_vectors import at_identity
from taylorjax.program.walking import BILINEAR, CURVED, LINEAR, equations, is_inexact

# Columns are computed so many at a time, or as few as keep each of the function's arrays to so many entries.
COLUMNS_AT_ONCE, ENTRIES_AT_ONCE = 128, 2**24
# Up to this many, a GPU is quicker at the sums that single columns become than at a batch of tiny matrix products.
SINGLE_COLUMNS = 8
# A program made of these has every derivative in every mode, so none need be tried.
_SMOOTH = LINEAR | BILINEAR | CURVED | {
    "jit", "scan", "cond", "custom_jvp_call", "max", "min", "reduce_max", "reduce_min", "stop_gradient", "sign",
    "cholesky", "triangular_solve", "iota",
}  # fmt: skip
_NO_BOX = None, None


def differentiable(function: Frozen) -> Frozen:
    """The function made ready for derivatives by its last argument: guarded, with its modes and its rules known.

    Of several results, it is the sum of squares that has to have two derivatives.
    """
    question = "derivatives", function.program.origin
    function = Frozen(function.constants, remembered(question, function, lambda: _examined(function)))
    traced = tuple(place for place, x in enumerate(function.constants) if is_tracer(x) and is_float(x))
    if function.program.has_rules and traced:  # these may be differentiated too
        with contextlib.suppress(Exception):  # if they ever are, this is raised again
            return keyed_on(function, traced, functools.partial(_by_constants, traced))
        return function.with_program(key=(function.program.key, "not by", traced))
    return function


def value_and_grad(function: Frozen, fn: Callable, x: Array) -> tuple[Array, Array]:
    if function.program.modes.absorbing:
        return fn(x), _mended(function, lambda plain: value_and_grad(plain, fn, x)[1])
    with _rules_of(function):
        if function.program.modes.reverse:
            return jax.value_and_grad(fn)(x)
        value, slopes = _columns(function, lambda direction: jax.jvp(fn, (x,), (direction,)), x)
    return value, slopes.reshape(x.shape).astype(x.dtype)


def linearize(function: Frozen, fn: Callable, x: Array, box: Box = _NO_BOX) -> tuple[Array, Array, Callable]:
    """A scalar fn's value and gradient, and v ↦ Hv."""
    if function.program.modes.absorbing and function.program.modes.second != "differences":
        both = value_and_grad(function, fn, x)
        return *both, lambda v: _mended(function, lambda plain: linearize(plain, fn, x, box)[2](v))

    def gradient(x: Array) -> tuple[Array, Array]:
        return value_and_grad(function, fn, x)[::-1]

    def product(v: Array) -> Array:
        with _rules_of(function):
            if second == "differences":
                return differences.along(
                    lambda x: gradient(x)[0], x, g, v, box, lambda d: jnp.abs(jnp.sum(d * v))
                )
            return linear(v) if second == "forward" else linear(v)[0]  # H is symmetric

    with _rules_of(function):
        if (second := function.program.modes.second) == "differences":
            g, value = gradient(x)
        else:
            g, linear, value = (jax.linearize if second == "forward" else jax.vjp)(gradient, x, has_aux=True)
    return value, g, product


def hessian(function: Frozen, fn: Callable, x: Array, box: Box = _NO_BOX) -> tuple[Array, Array, Array]:
    """A scalar fn's value, gradient and Hessian, for a vector x."""
    if function.program.modes.absorbing and function.program.modes.second != "differences":
        return fn(x), *_mended(function, lambda plain: hessian(plain, fn, x, box)[1:])
    if function.program.modes.second == "forward":

        def column(direction: Array) -> tuple[tuple, Array]:
            both, change = jax.jvp(lambda x: value_and_grad(function, fn, x), (x,), (direction,))
            return both, change[1]

        with _rules_of(function):
            (value, g), matrix = _columns(function, column, x)
        return value, g, matrix
    value, g, product = linearize(function, fn, x, box)
    # One by one: a batch of such columns is slower to compile, and a callback may forbid it.
    matrix = lax.map(product, jnp.eye(x.size, dtype=x.dtype))
    return value, g, (matrix + matrix.T) / 2


def jacobian(function: Frozen, x: Array, box: Box = _NO_BOX, exact: bool = True) -> tuple[Array, Array]:
    """The results of a function of one vector, and their derivatives with one row for each entry of x.

    With one reverse derivative alone, exact ones take a pass for each result, and differences two for each row.
    """
    modes, basis = function.program.modes, jnp.eye(x.size, dtype=x.dtype)
    if not (exact or modes.forward or modes.second == "forward"):
        value = function(x)
        return value, lax.map(lambda v: differences.along(function, x, value, v, box, jnp.linalg.norm), basis)
    if modes.absorbing:
        return function(x), _mended(function, lambda plain: jacobian(plain, x)[1])
    with _rules_of(function):
        if modes.forward:
            return _columns(function, lambda direction: jax.jvp(function, (x,), (direction,)), x)
        value, pull = jax.vjp(function, x)
        if modes.second == "forward":  # then `pull` is plain linear code, and its transpose is forward mode
            push = jax.vjp(pull, jnp.zeros_like(value))[1]
            return value, lax.map(lambda v: push((v,))[0], basis, batch_size=_at_once(function))
        place = jnp.arange(len(value))
        return value, lax.map(lambda i: pull((place == i).astype(value.dtype))[0], place).T


def has_large_jacobian(function: Frozen) -> bool:
    """Whether `gram` should stand in for `jacobian`."""
    modes, (x,) = function.program.modes, function.arguments
    return modes.forward and modes.are_usual and function.output.size * x.size > ENTRIES_AT_ONCE


def gram(function: Frozen, x: Array) -> tuple[Array, Array, Array]:
    """The results r, with Jᵀr and JᵀJ. Only a few columns of J exist at any time."""
    with _rules_of(function):
        value, pull = jax.vjp(function, x)
        matrix = _columns(function, lambda v: ((), pull(jax.jvp(function, (x,), (v,))[1])[0]), x)[1]
        return value, pull(value)[0], matrix


def push_gradient(function: Frozen, fn: Callable, primal: Any, tangent: Any) -> Any:
    """The `jax.jvp` of an fn that takes the function's gradient, in a form that reverse mode can transpose."""
    modes = function.program.modes
    with _rules_of(function):
        if modes.are_usual:
            return jax.jvp(fn, (primal,), (tangent,))[1]
        (x, inputs), (value, outputs) = ravel_pytree(primal), ravel_pytree(fn(primal))

        def flat(x: Array) -> Array:
            return ravel_pytree(fn(inputs(x)))[0]

        if modes.second == "differences":
            basis = jnp.eye(x.size, dtype=x.dtype)
            matrix = lax.map(
                lambda v: differences.along(flat, x, value, v, _NO_BOX, jnp.linalg.norm), basis
            ).T
        else:
            exact = (jax.jacfwd if modes.second == "forward" else jax.jacrev)(flat)
            matrix = with_absorbing_zeros(exact, x) if modes.absorbing else exact(x)
    return outputs(jnp.dot(matrix, ravel_pytree(tangent)[0], precision="highest"))


def off_zero(F: Array) -> Array:
    """Smooth losses written with `abs`, `maximum` or `norm` have a wrong autodiff gradient at exactly F = 0."""
    return F + jnp.where(F == 0, nudge(F.dtype), 0).astype(F.dtype)


def nudge(dtype: DTypeLike) -> float:
    """What stands in for zero. Its third power and that of its inverse are still floats."""
    return 2.0 ** (jnp.finfo(dtype).minexp // 4)


def _mended(function: Frozen, derivative: Callable[[Frozen], Any]) -> Any:
    """Only derivatives are mended. Their callers take the value from the function itself, so that a NaN stays one."""
    plain = function.with_program(modes=function.program.modes._replace(absorbing=False))
    with _rules_of(function):
        return with_absorbing_zeros(lambda: derivative(plain))


def _rules_of(function: Frozen) -> contextlib.AbstractContextManager:
    """Rules are traced when they are first used, and must see the state that the function saw."""
    return tracing_in(function.program.state) if function.program.has_rules else contextlib.nullcontext()


def _at_once(function: Frozen) -> int:
    return min(COLUMNS_AT_ONCE, max(1, ENTRIES_AT_ONCE // widest(function)))


def _columns(function: Frozen, column: Callable[[Array], tuple], x: Array) -> tuple:
    """`column(direction)` gives a value that all directions share, and its change along this one."""
    basis = jnp.eye(x.size, dtype=x.dtype).reshape(x.size, *x.shape)
    if x.size <= SINGLE_COLUMNS and jax.default_backend() != "cpu":
        values, changes = zip(*map(column, basis), strict=True)
        return values[0], jax.tree.map(lambda *parts: jnp.stack(parts), *changes)
    if x.size <= (batch := _at_once(function)):
        has_products = x.size > SINGLE_COLUMNS and x.ndim == 1 and uses(function, "dot_general")
        values, changes = at_identity(jax.vmap(column), basis) if has_products else jax.vmap(column)(basis)
        return jax.tree.map(lambda x: x[0], values), changes  # a mutable array makes the value look batched
    return column(basis[0])[0], lax.map(lambda v: column(v)[1], basis, batch_size=batch)


def _examined(function: Frozen) -> Program:
    with _rules_of(function), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        function = function.with_program(jaxpr=guarded(function), key=(function.program.key, "guarded"))
        names = {
            e.primitive.name for e in equations(function.program.jaxpr) if any(map(is_inexact, e.outvars))
        }
        if names <= _SMOOTH and not function.program.has_rules:
            return function.program
        return _with_modes(function).program


def _with_modes(function: Frozen) -> Frozen:
    keys: list[Hashable] = []
    errors: list[Exception] = []

    def works(derivative: Callable) -> bool:
        def use(constants: tuple, others: list, x: Array) -> Array:
            total = Frozen(constants, function.program)
            return derivative(lambda x: jnp.sum(total(*others, x) ** 2))(x)

        *others, x = function.arguments
        try:
            if function.program.has_rules:
                keys.append(lowered_key(use, function.example.constants, others, x))
            else:
                jax.eval_shape(use, function.example.constants, others, x)
        except Exception as error:  # each library says in its own way that it has no such derivative
            errors.append(error)
            return False
        return True

    def push(fn: Callable) -> Callable:
        return lambda x: jax.jvp(fn, (x,), (x,))[1]

    def pull(fn: Callable) -> Callable:
        return lambda x: jax.vjp(fn, x)[1](x)[0]

    reverse, forward = works(jax.grad), works(push)
    if not (reverse or forward):
        errors[0].add_note(
            "JAX can differentiate this function neither in reverse nor in forward mode. Give the part that it "
            "cannot a jax.custom_jvp, or use tj.grid_search or tj.surrogate_search, which need no derivative."
        )
        raise errors[0]
    second = "differences"
    if reverse and works(lambda fn: push(jax.grad(fn))):
        second = "forward"
    elif reverse and works(lambda fn: pull(jax.grad(fn))):
        second = "reverse"
    elif forward and works(lambda fn: push(push(fn))):
        reverse, second = False, "forward"
    modes = Modes(forward, reverse, second)
    # A rule that has the usual derivatives holds no loop, so it is the user's own, and no solver's.
    modes = modes._replace(absorbing=hides_singularities(function, behind_rules=not modes.are_usual))
    return function.with_program(modes=modes, key=(function.program.key, *keys))


def _by_constants(places: tuple[int, ...], function: Frozen, *args: object) -> object:
    def total(moving: dict[int, Array]) -> Array:
        constants = tuple(moving.get(place, x) for place, x in enumerate(function.constants))
        return jnp.sum(Frozen(constants, function.program)(*args) ** 2)

    moving = {place: function.constants[place] for place in places}
    return jax.grad(total)(moving) if function.program.modes.reverse else jax.jvp(total, (moving,), (moving,))
