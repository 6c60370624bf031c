"""How Numba compiles and caches the CPU kernels, and how it reads `formulas` and `cuts`."""

import functools
import hashlib
import inspect
import types
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numba
import numpy as np
from numba.extending import overload, register_jitable

from taylorjax.boosting.tree import cuts, formulas, layout

# All that is compiled into a kernel.
SOURCES = [*(Path(str(m.__file__)) for m in (cuts, formulas, layout)), *sorted(Path(__file__).parent.glob("*.py"))]
OPTIONS: dict[str, Any] = {"error_model": "numpy"}
_MAGIC = 1.5 * 2.0**52  # adding this leaves the nearest integer in a float's low bits
_MAGIC_BITS = int(np.float64(_MAGIC).view(np.int64))

scalar: ModuleType = formulas  # kernels call it by this name, with numbers in place of arrays
choice: ModuleType = cuts  # likewise
inner = register_jitable(**OPTIONS)
inlined = register_jitable(forceinline=True, **OPTIONS)
# For a hot loop that allocates nothing. Numba would otherwise count references to each array that it passes on.
uncounted = register_jitable(_nrt=False, **OPTIONS)


class Turn(NamedTuple):
    """Which of a kernel's tasks to run."""

    stage: int
    task: int
    tasks: int  # in this stage


@inlined
def share(count: int, turn: Turn) -> range:
    """One task's stretch of `range(count)`."""
    return range(count * turn.task // turn.tasks, count * (turn.task + 1) // turn.tasks)


def cached(decorator: Callable, function: Callable, variant: str = "", **bound: object) -> Any:
    """Compile `function` through Numba's disk cache, with `bound` added to its globals.

    Numba notices changes to a function's own file only, so the cached name carries a digest of all the
    files that kernels are made from.
    """
    scope = function.__globals__ | bound if bound else function.__globals__
    copy = types.FunctionType(function.__code__, scope, function.__name__)
    settings = f"{_source_digest()} {variant} {numba.config.BOUNDSCHECK}"
    copy.__qualname__ = f"{function.__name__}_{hashlib.sha256(settings.encode()).hexdigest()[:12]}"
    try:
        return decorator(cache=True, **OPTIONS)(copy)
    except RuntimeError:  # neither the package's folder nor the user's cache folder can be written
        return decorator(**OPTIONS)(copy)


def threadable(function: Callable) -> Callable:
    """A cached kernel that Python threads can run side by side."""
    return cached(functools.partial(numba.njit, nogil=True), function)


@functools.cache
def _source_digest() -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in SOURCES)).hexdigest()


# Scalar meanings for the few array operations that `formulas` uses. The two conversions avoid the CPU's own
# instructions for int64, which AVX2 cannot vectorise.
_SCALAR_VERSIONS: dict[Callable, Callable] = {
    jnp.where: lambda a, b, c: b if a else c,
    jnp.maximum: lambda a, b: a if a > b else b,
    jnp.minimum: lambda a, b: a if a < b else b,
    jnp.abs: lambda a: abs(a),
    formulas.to_float: lambda a: np.int64(a + _MAGIC_BITS).view(np.float64) - _MAGIC,
    formulas.to_int: lambda a: np.float64(a + _MAGIC).view(np.int64) - _MAGIC_BITS,
}


def _teach(function: Callable, scalar_version: Callable) -> None:
    overload(function, strict=False, jit_options={"forceinline": True, **OPTIONS})(lambda *_: scalar_version)


for _function, _scalar_version in _SCALAR_VERSIONS.items():
    _teach(_function, _scalar_version)
for _function in [*vars(formulas).values(), *vars(cuts).values()]:
    if inspect.isfunction(_function) and _function.__module__ != "typing" and _function not in _SCALAR_VERSIONS:
        inlined(_function)
