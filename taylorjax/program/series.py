"""Pushing a truncated power series through a JAX program.

Nesting `jvp` k times makes a program that grows like 3^k, and `jax.experimental.jet` knows only some
operations. Here sums, products, quotients and linear solves have rules of their own, and any other y = f(x)
follows from y' = jvp(f)(x, x'), which needs series that are one term shorter. So whatever has a `jvp` works.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from taylorjax.program.tracing import is_float
from taylorjax.program.walking import BILINEAR, CALLS, LINEAR, OPAQUE, call, carried, evaluate, is_inexact


@dataclasses.dataclass(frozen=True)
class _Series:
    """A value that depends on t. `terms[j]` is the coefficient of t^j."""

    terms: Array


type Operand = _Series | Array


def along_line(function: Callable[[Array], Array], point: Array, direction: Array, order: int) -> Array:
    """The Taylor coefficients of t ↦ function(point + t · direction), stacked along a new first axis."""
    terms = jnp.stack([point, direction, *[jnp.zeros_like(point)] * (order - 1)])[: order + 1]
    (result,) = _through(lambda x: [function(x)], [_Series(terms)], order + 1)
    return _terms(result, order + 1)


def _value(x: Operand) -> Array:
    return x.terms[0] if isinstance(x, _Series) else x


def _terms(x: Operand, length: int) -> Array:
    if isinstance(x, _Series):
        return x.terms
    return jnp.concatenate([jnp.asarray(x)[None], jnp.zeros_like(x, shape=(length - 1, *jnp.shape(x)))])


def _call_with(eqn: JaxprEqn, operands: list[Operand], places: list[int], *values: Array) -> list[Array]:
    """Call the operation on the operands at t = 0, but with these values in these places."""
    changed = dict(zip(places, values, strict=True))
    return call(eqn, *(changed[i] if i in changed else _value(x) for i, x in enumerate(operands)))


def _through(function: Callable, operands: Sequence[Operand], length: int) -> list[Operand]:
    """Apply a function of arrays to operands, some of which are series."""
    if length == 1:
        return list(function(*map(_value, operands)))
    closed = jax.make_jaxpr(function)(*map(_value, operands))
    return _evaluate(closed, operands, length)


def _evaluate(program: Any, operands: Sequence[Operand], length: int) -> list[Operand]:
    return evaluate(program, operands, lambda eqn, inner: _apply(eqn, inner, length))


def _apply(eqn: JaxprEqn, operands: list[Operand], length: int) -> list[Operand]:
    name = eqn.primitive.name
    varying = [place for place, x in enumerate(operands) if isinstance(x, _Series)]
    if any(isinstance(x.aval, jax.ref.AbstractRef) for x in (*eqn.invars, *eqn.outvars)):
        raise TypeError(
            "expand cannot follow a mutable array (jax.new_ref). Write x = x.at[i].set(value) instead."
        )
    if not varying or not any(map(is_inexact, eqn.outvars)):
        return call(eqn, *map(_value, operands))
    if name in CALLS:
        return _evaluate(eqn.params["jaxpr"], operands, length)
    if name == "scan":
        return _scan(eqn, operands, length)
    if name == "cond":
        return _cond(eqn, operands, length)
    if name in LINEAR:
        return _by_terms(eqn, operands, [i for i, x in enumerate(operands) if is_float(_value(x))], length)
    if (name in BILINEAR and len(varying) == 1) or (name == "div" and varying == [0]):
        return _by_terms(eqn, operands, varying, length)
    if name in BILINEAR:
        return [_product(eqn, *(_terms(x, length) for x in operands))]
    if name == "div":
        return [_quotient(*(_terms(x, length) for x in operands))]
    if name == "triangular_solve":
        product: Callable = functools.partial(_triangular_product, **eqn.params)
        return _solve(eqn, operands, 1, product, operands[:1], length)
    if name == "custom_linear_solve" and len(eqn.outvars) == 1:
        product, counts = jaxpr_as_fun(eqn.params["jaxprs"].matvec), eqn.params["const_lengths"]
        return _solve(eqn, operands, sum(counts), product, operands[: counts.matvec], length)
    if name == "pow" and isinstance(eqn.invars[1], Literal) and (power := eqn.invars[1].val) % 1 == 0:
        # The general rule ends in 0 · x^-1, which is NaN at zero.
        return _through(lambda x: [x ** int(power)], operands[:1], length)
    return _integrate(eqn, operands, varying, length)


def _by_terms(eqn: JaxprEqn, operands: list[Operand], places: list[int], length: int) -> list[Operand]:
    if eqn.primitive.name == "gather" and eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        # What fills a gap is a constant, so it belongs to the first term alone.
        slopes = eqn.replace(params=eqn.params | {"fill_value": 0})
        terms = jax.vmap(lambda x: call(slopes, x, operands[1])[0])(_terms(operands[0], length)[1:])
        return [_Series(jnp.concatenate([call(eqn, *map(_value, operands))[0][None], terms]))]
    by_term = jax.vmap(functools.partial(_call_with, eqn, operands, places))
    return list(map(_Series, by_term(*(_terms(operands[place], length) for place in places))))


def _product(eqn: JaxprEqn, a: Array, b: Array) -> _Series:
    """Term j is the sum over i of a[i] · b[j − i]."""
    lag = np.arange(len(a)) - np.arange(len(a))[:, None]
    (pairs,) = jax.vmap(jax.vmap(functools.partial(call, eqn), (None, 0)))(a, b[abs(lag)])
    return _Series(jnp.where(np.expand_dims(lag >= 0, tuple(range(2, pairs.ndim))), pairs, 0).sum(0))


@jax.jit
def _long_division(a: Array, b: Array) -> Array:
    def take_term(rest: Array, _: None) -> tuple[Array, Array]:
        term = rest[0] / b[0]
        return jnp.roll(rest - term * b, -1, axis=0), term

    return lax.scan(take_term, a, length=len(a))[1]


def _quotient(a: Array, b: Array) -> _Series:
    rank = max(a.ndim, b.ndim)  # one operand may be a scalar
    a, b = jnp.broadcast_arrays(*(x[(..., *[None] * (rank - x.ndim))] for x in (a, b)))
    return _Series(_long_division(a, b))


def _solve(
    eqn: JaxprEqn, operands: list[Operand], place: int, product: Callable, matrix: list[Operand], length: int
) -> list[Operand]:
    """x such that `product(*matrix, x)` is the operand at `place`. Each term solves for what the earlier leave."""
    b = _terms(operands[place], length)

    def add_term(j: Array, x: Array) -> Array:
        (reached,) = _through(product, [*matrix, _Series(x)], length)
        return x.at[j].set(_call_with(eqn, operands, [place], b[j] - _terms(reached, length)[j])[0])

    return [_Series(lax.fori_loop(0, length, add_term, jnp.zeros_like(b)))]


def _triangular_product(a: Array, x: Array, **form: bool) -> list[Array]:
    a = jnp.tril(a) if form["lower"] else jnp.triu(a)
    a = jnp.where(np.eye(a.shape[-1], dtype=bool), 1, a) if form["unit_diagonal"] else a
    a = a.mT if form["transpose_a"] else a
    a = a.conj() if form["conjugate_a"] else a
    return [a @ x if form["left_side"] else x @ a]


def _integrate(eqn: JaxprEqn, operands: list[Operand], varying: list[int], length: int) -> list[Operand]:
    """The series of y from that of y' = jvp(f)(x, x')."""
    results = call(eqn, *map(_value, operands))
    smooth = [index for index, result in enumerate(results) if is_float(result)]

    def function(*values: Array) -> list[Array]:
        results = _call_with(eqn, operands, varying, *values)
        return [results[index] for index in smooth]

    def slopes(*both: Array) -> list[Operand]:
        values, tangents = both[: len(varying)], both[len(varying) :]
        if eqn.primitive.name not in ("custom_vjp_call", OPAQUE):  # which forbid forward mode
            return jax.jvp(function, values, tangents)[1]
        at, pull_back = jax.vjp(function, *values)
        return jax.vjp(pull_back, at)[1](tangents)[0]

    def powers(like: Array) -> np.ndarray:
        return np.arange(1, length, dtype=like.dtype).reshape(-1, *[1] * (like.ndim - 1))

    terms = [_terms(operands[place], length) for place in varying]
    shorter = [*(x[:-1] for x in terms), *(x[1:] * powers(x) for x in terms)]
    for index, slope in zip(smooth, _through(slopes, list(map(_Series, shorter)), length - 1), strict=True):
        slope = _terms(slope, length - 1)
        results[index] = _Series(jnp.concatenate([results[index][None], slope / powers(slope)]))
    return results


def _packed(values: Sequence[Operand], length: int) -> list[Array]:
    """Every float as the terms of a series, so that branches and iterations agree on their types."""
    return [_terms(x, length) if is_float(_value(x)) else _value(x) for x in values]


def _unpacked(values: Sequence[Array]) -> list[Operand]:
    return [_Series(x) if is_float(x) else x for x in values]


def _cond(eqn: JaxprEqn, operands: list[Operand], length: int) -> list[Operand]:
    def branch(program: Any) -> list[Array]:
        return _packed(_evaluate(program, operands[1:], length), length)

    return _unpacked(lax.switch(operands[0], [functools.partial(branch, b) for b in eqn.params["branches"]]))


def _scan(eqn: JaxprEqn, operands: list[Operand], length: int) -> list[Operand]:
    body, carry = eqn.params["jaxpr"], carried(eqn)
    constants, start, xs = operands[: carry.start], operands[carry], operands[carry.stop :]

    def step(carry: list[Array], parts: list[Array]) -> tuple[list[Array], list[Array]]:
        slices = [_Series(p) if isinstance(x, _Series) else p for x, p in zip(xs, parts, strict=True)]
        results = _packed(_evaluate(body, [*constants, *_unpacked(carry), *slices], length), length)
        return results[: len(start)], results[len(start) :]

    by_step = [x.terms.swapaxes(0, 1) if isinstance(x, _Series) else x for x in xs]
    end, ys = lax.scan(step, _packed(start, length), by_step, eqn.params["length"], eqn.params["reverse"])
    return _unpacked([*end, *(y.swapaxes(0, 1) if is_float(y) else y for y in ys)])
