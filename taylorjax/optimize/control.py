"""Control flow that stays cheap under `vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def choose[T](condition: ArrayLike, if_true: T, if_false: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def when[T](condition: ArrayLike, update: Callable[[T], T], value: T) -> T:
    """`update(value)` if the condition holds, else `value`.

    Under `vmap`, `lax.cond` always computes both branches; a loop of at most one trip is skipped unless some
    lane needs it.
    """
    return lax.while_loop(lambda c: c[0], lambda c: (jnp.bool_(False), update(c[1])), (condition, value))[1]


def like[T](template: T, value: Any) -> T:
    """`value` with the dtypes of `template`, as a loop's carry must keep them."""
    return jax.tree.map(lambda old, new: lax.convert_element_type(new, old.dtype), template, value)


def first_that_applies(cases: Sequence[tuple[ArrayLike, ArrayLike]], otherwise: ArrayLike) -> Array:
    """The code of the first case whose condition holds."""
    return jnp.select([applies for applies, _ in cases], [jnp.int32(code) for _, code in cases], otherwise)
