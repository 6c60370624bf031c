"""How Numba compiles and caches the CPU kernels, and how it reads `formulas` and `cuts`."""

import functools
import hashlib
import inspect
import types
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable

from taylorjax.boosting.tree import cuts, formulas, layout

# All that is compiled into a kernel.
SOURCES = [
    *(Path(str(m.__file__)) for m in (cuts, formulas, layout)),
    *sorted(Path(__file__).parent.glob("*.py")),
]
OPTIONS: dict[str, Any] = {"error_model": "numpy"}
_MAGIC = 1.5 * 2.0**52  # adding this leaves the nearest integer in a float's low bits
_MAGIC_BITS = int(np.float64(_MAGIC).view(np.int64))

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
    except (RuntimeError, OSError):  # no cache folder can be written, or the disk is full
        return decorator(**OPTIONS)(copy)


def threadable(function: Callable) -> Callable:
    """A cached kernel that Python threads can run side by side."""
    kernel = cached(functools.partial(numba.njit, nogil=True), function)

    def call(*args: object) -> object:
        try:
            return kernel(*args)
        except OSError:  # it was compiled, but could not be saved
            return kernel(*args)

    return call


@functools.cache
def _source_digest() -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in SOURCES)).hexdigest()


def _for_scalars(module: ModuleType, **replaced: object) -> ModuleType:
    """A copy of the module for Numba, with some of its names replaced. The original is left as it is."""
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module))
    for name, function in vars(module).items():
        if inspect.isfunction(function) and function.__module__ == module.__name__:
            setattr(copy, name, inlined(types.FunctionType(function.__code__, vars(copy))))
    vars(copy).update(replaced)
    return copy


# Scalar meanings for the few array operations that the formulas use.
_jnp = ModuleType("scalar_jnp")
vars(_jnp).update(
    where=inlined(lambda a, b, c: b if a else c),
    maximum=inlined(lambda a, b: a if a > b else b),
    minimum=inlined(lambda a, b: a if a < b else b),
    abs=inlined(lambda a: abs(a)),
    inf=np.inf,
)
# The two conversions avoid the CPU's own instructions for int64, which AVX2 cannot vectorise.
scalar = _for_scalars(
    formulas,
    jnp=_jnp,
    to_float=inlined(lambda a: np.int64(a + _MAGIC_BITS).view(np.float64) - _MAGIC),
    to_int=inlined(lambda a: np.float64(a + _MAGIC).view(np.int64) - _MAGIC_BITS),
)
choice = _for_scalars(cuts, jnp=_jnp, formulas=scalar)
