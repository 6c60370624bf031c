"""Whole numbers reach the user's function as floats, unless it needs integers.

Integers wrap around in x ** 2 and give nonsense in 10 ** k, without a word. A float in the place of an index or a seed
is an error, so trying floats first finds out which are needed.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from taylorjax.program.tracing import is_tracer

# `convert(name, floats, integers)` gives one of the two forms. The second is made on request, and may be None.
type Convert = Callable[[Hashable, object, Callable], Any]
# Each input that is tried as floats on its own costs a trace.
MAX_TRIED_APART = 16


def preferring_floats[T](attempt: Callable[[Convert], T]) -> T:
    """`attempt(convert)`, with as many inputs as floats as it will take."""
    offered: dict[Hashable, Callable] = {}
    errors: list[Exception] = []

    def tried(floats: set[Hashable] | None) -> list[T]:
        """The result, if there is one, when these inputs are floats. None stands for all."""

        def convert(name: Hashable, as_floats: object, as_integers: Callable) -> object:
            offered[name] = as_integers
            return as_floats if floats is None or name in floats or (x := as_integers()) is None else x

        try:
            return [attempt(convert)]
        except Exception as error:  # whatever the function raises for the wrong kind of number
            errors.append(error)
            return []

    if results := tried(None):
        return results[0]
    if all(as_integers() is None for as_integers in offered.values()):
        raise errors[0]
    floats: set[Hashable] = set()
    results = tried(floats)
    whole = [name for name, as_integers in offered.items() if as_integers() is not None]
    # If integers alone fail, the first pass only finds the input that must be a float.
    for name in whole[: MAX_TRIED_APART if len(whole) > 1 else 0] * (1 if results else 2):
        if name not in floats and (better := tried(floats | {name})):
            results, floats = better, floats | {name}
    if not results:
        raise errors[1]
    return results[0]


def exact_floats(array: Any, dtype: DTypeLike = float) -> Any:
    """Integers as floats of this type, or wider if need be. None if they would lose digits, as long ids would."""
    if is_tracer(array):
        return array.astype(float) if jax.config.jax_enable_x64 else None  # type: ignore[attr-defined]
    with jax.ensure_compile_time_eval():
        largest = max(-int(array.min(initial=0)), int(array.max(initial=0)))
        for kind in map(jax.dtypes.canonicalize_dtype, (dtype, float)):
            if largest <= 2 ** (jnp.finfo(kind).nmant + 1):
                return array.astype(kind)
    return None
