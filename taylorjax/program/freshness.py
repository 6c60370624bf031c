"""Keeping JAX's own caches from hiding a change.

JAX remembers the trace of a loop's body, or of a jitted function, for as long as the function object lives. Its
caches are also keyed on a context, which here is a digest of all the Python state that the function can reach. A
new context on every call would do too, but JAX never forgets one, and would compile its eager steps again.
"""

import contextlib
import hashlib
import io
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from taylorjax.program.tracing import is_tracer
from taylorjax.program.walking import SOLVERS

# These hold no state that a loss would read and its user change.
_STEADY = sys.stdlib_module_names | {
    "jax", "jaxlib", "numpy", "scipy", "pandas", "polars", "pyarrow", "optax", "taylorjax",
    "jaxtyping", *SOLVERS,
}  # fmt: skip
# With these, code can reach state that its names do not show.
_UNFORESEEABLE = {"globals", "eval", "exec", "open", "environ", "getenv", "modules", "import_module", "load"}
MAX_DIGESTED_BYTES = 2**25  # beyond this, tracing afresh is quicker than looking
MAX_CONTEXTS = 4096  # each leaves some 50 kB in JAX's caches, so after this many they are emptied

_context = jax.make_user_context(None)
_used: set[Hashable] = set()
_serial = itertools.count()


@contextlib.contextmanager
def tracing_in(state: Hashable) -> Iterator[None]:
    """Reuse only the traces that were made in this state. None is that of all other code."""
    if state not in _used:
        if len(_used) >= MAX_CONTEXTS:
            _used.clear()
            jax.clear_caches()
        _used.add(state)
    with _context(state):
        yield


def new_state() -> Hashable:
    return next(_serial)


def state_of(*things: object) -> Hashable:
    """A digest of all that these reach. Where that cannot be told, it is a value that never comes again."""
    digest = _Digest()
    try:
        _Describer(digest, protocol=5).dump(things)
    except Exception:  # whatever an object's own way of pickling raises
        return new_state()
    return digest.hash.digest()


def surroundings(fn: Callable) -> object:
    """What can reach a trace that JAX has kept. The data that `fn` itself reads cannot, as it always runs."""
    if not isinstance(fn, types.FunctionType):
        return fn
    return [value for value in reach(fn).values() if not isinstance(value, Array | np.ndarray | int | float)]


def reach(fn: types.FunctionType) -> dict[str, object]:
    """What a function can read besides its arguments, by name."""
    found: dict[str, object] = {
        "<code>": fn.__code__,
        "<own>": (fn.__defaults__, fn.__kwdefaults__, vars(fn)),
    }
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    if not _is_steady(fn.__globals__.get("__name__")):
        for name in _names(fn.__code__):
            found.setdefault(name, fn.__globals__.get(name, sys.modules.get(name)))
            if name in _UNFORESEEABLE:
                found[name] = [new_state()]
    return found


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _is_steady(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _STEADY


class _Digest(io.RawIOBase):
    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha256(), 0

    def write(self, data: Any) -> int:
        self.size += memoryview(data).nbytes
        if self.size > MAX_DIGESTED_BYTES:
            raise OverflowError
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        return memoryview(data).nbytes


class _Describer(pickle.Pickler):
    """Pickles functions, classes and modules by what they hold, not by name. Nothing is ever unpickled."""

    def reducer_override(self, thing: object) -> Any:
        held: object
        if isinstance(thing, types.FunctionType):
            if _is_steady(thing.__module__) and not thing.__closure__ and "<" not in thing.__qualname__:
                held = thing.__module__, thing.__qualname__, vars(thing)
            else:
                held = reach(thing)
        elif isinstance(thing, types.CodeType):
            held = thing.co_filename, thing.co_firstlineno, thing.co_code, thing.co_consts, thing.co_names
        elif isinstance(thing, types.ModuleType):
            held = thing.__name__ if _is_steady(thing.__name__) else _members(thing)
        elif isinstance(thing, type) and thing is not list:
            steady = _is_steady(thing.__module__)
            held = (thing.__module__, thing.__qualname__) if steady else (_members(thing), thing.__bases__)
        elif isinstance(thing, property):
            held = thing.fget
        elif isinstance(thing, types.MethodType):
            held = thing.__func__, thing.__self__
        elif (
            type(thing).__module__ == "taylorjax.program.freezing"
        ):  # traced already, so its data cannot go stale
            held = hash(getattr(thing, "program", thing))
        elif is_tracer(thing):
            held = str(jax.typeof(thing))
        elif callable(thing) and hasattr(thing, "__wrapped__"):  # these pickle by name, or not at all
            held = thing.__wrapped__, getattr(thing, "__dict__", None)
        else:
            return NotImplemented
        return list, (), [held]


def _members(owner: object) -> dict[str, object]:
    """Without what Python itself keeps there, such as a module's loader."""
    return {
        name: value
        for name, value in vars(owner).items()
        if not name.startswith(("__", "_abc_")) or isinstance(value, types.FunctionType)
    }
