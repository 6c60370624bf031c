"""Run Numba kernels inside a compiled JAX program, on XLA's own threads.

A kernel is `kernel(turn, *reads, *writes)`. The tasks of one stage run side by side, and a stage
starts when the one before it has ended. Sharing XLA's pool means that no second pool competes with it for the
cores, and that any number of fits can run at once.
"""

import functools
import hashlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext as Context
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from taylorjax.boosting.kernels.cpu import abi, intrinsics
from taylorjax.boosting.kernels.cpu.compiling import Turn, cached, inlined, inner
from taylorjax.boosting.kernels.cpu.intrinsics import WORD, Typed, Values, fetch_add, peek, poke

TARGET = "taylorjax_kernel"

# Words of the plan, which is each call's first input. The stages' task counts follow, as running totals.
_KEY, _THREADS, _STAGES, _ENDS = range(4)
# Words of a job, which threads share. It lives on the heap, because a helper may wake after the call is over.
_NEXT, _DONE, _TOTAL, _OWNERS, _FRAME, _PLAN, _ENTRY, _FAILED, _REQUEST = range(9)
_REQUEST_WORDS = 5
_TAKEN = _REQUEST + _REQUEST_WORDS  # then, for each stage, the tasks taken from the back and from the front

# Pairs of a key and a function's address. Programs name kernels by key, because XLA's collectives hang unless
# every process compiles the very same program, and addresses differ.
_directory = np.zeros((1024, 2), np.int64)
_loading = threading.Lock()  # XLA refuses a second handler, which two first fits at once would register
_free_places = itertools.count()
_HELPER_KEY, _MESSAGE_KEY = 1, 2
_MESSAGE = np.frombuffer(b"a boosting kernel of taylorjax failed, most likely for lack of memory\0", np.uint8)
_DIRECTORY_SYMBOL = "taylorjax_directory"
llvmlite.binding.add_symbol(_DIRECTORY_SYMBOL, _directory.ctypes.data)
_loaded: list[object] = []  # the directory and XLA keep only addresses

_calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_yield = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32())
_kernel: Any = None  # these two are bound anew for each compiled kernel
_arguments: Any = None


def call(kernel: Callable, stages: Sequence[int], threads: int, reads: tuple, writes: tuple) -> Any:
    """Run `kernel` with so many tasks in each stage, and return `writes`.

    `reads` and `writes` are nested tuples. A leaf of `writes` is an array, which is updated in place, or a
    `jax.ShapeDtypeStruct`, which starts uninitialised. Arrays with no axes arrive as scalars.
    """
    inputs, (outputs, structure) = jax.tree.leaves(reads), jax.tree.flatten(writes)
    examples = jax.tree.map(lambda x: np.zeros((1,) * x.ndim, x.dtype)[()], (*reads, *writes))
    with _loading:
        _register_handler()
        key = _entry_point(kernel, numba.typeof(examples), len(inputs))
    plan = np.array([key, threads, len(stages), *itertools.accumulate(stages)])
    updated = [index for index, leaf in enumerate(outputs) if not isinstance(leaf, jax.ShapeDtypeStruct)]
    results = jax.ffi.ffi_call(
        TARGET,
        [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in outputs],
        input_output_aliases={1 + len(inputs) + place: index for place, index in enumerate(updated)},
    )(plan, *inputs, *(outputs[index] for index in updated))
    return jax.tree.unflatten(structure, results)


@intrinsic
def _directory_address(_: object) -> Typed:
    def generate(context: Context, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        return builder.ptrtoint(context.get_c_value(builder, WORD, _DIRECTORY_SYMBOL), WORD)

    return types.int64(), generate


@inner
def _look_up(key: int) -> int:
    place = 0
    while peek(_directory_address(), place) != key:
        place += 2
    return peek(_directory_address(), place + 1)


@inner
def _wait(job: int, done: int) -> None:
    spins = 0
    while peek(job, _DONE) < done:
        spins += 1
        if spins > 20_000:  # the thread that we wait for may need this core
            _yield()


@inner
def _work(job: int, from_front: bool) -> None:
    """Helpers take a stage's tasks from the back, so the caller keeps meeting the rows that it has in cache."""
    while True:
        task = fetch_add(job, _NEXT, 1)
        if task >= peek(job, _TOTAL):
            return
        plan, stage, first = peek(job, _PLAN), 0, 0
        while task >= peek(plan, _ENDS + stage):
            first = peek(plan, _ENDS + stage)
            stage += 1
        _wait(job, first)
        tasks = peek(plan, _ENDS + stage) - first
        taken = fetch_add(job, _TAKEN + 2 * stage + from_front, 1)
        task = taken if from_front else tasks - 1 - taken
        if not peek(job, _FAILED):  # a later stage would read what was never written
            failed = intrinsics.call_address(peek(job, _ENTRY), (peek(job, _FRAME), stage, task, tasks))
            fetch_add(job, _FAILED, failed)
        fetch_add(job, _DONE, 1)


@inner
def _release(job: int) -> None:
    if fetch_add(job, _OWNERS, -1) == 1:
        _free(job)


@inlined
def _error(frame: int) -> int:
    """What makes XLA end the program and raise in the caller."""
    new_error = peek(peek(frame, abi.FRAME_API), abi.API_NEW_ERROR)
    return intrinsics.call_address(
        new_error, (intrinsics.on_stack((32, 0, _look_up(_MESSAGE_KEY), abi.INTERNAL_ERROR)),)
    )


def _help(job: int) -> int:
    _work(job, False)
    _release(job)
    return 0


def _handle(frame: int) -> int:
    extension = peek(frame, abi.FRAME_EXTENSION)
    if extension != 0 and peek(extension, abi.EXTENSION_TYPE) & 0xFFFFFFFF == abi.METADATA_QUERY:
        poke(
            peek(extension, abi.EXTENSION_METADATA), abi.METADATA_VERSION, abi.API_MINOR << 32 | abi.API_MAJOR
        )
        return 0
    plan = peek(peek(peek(frame, abi.FRAME_INPUTS), 0), abi.BUFFER_DATA)
    total = peek(plan, _ENDS + peek(plan, _STAGES) - 1)
    threads = min(peek(plan, _THREADS), total)
    job = _calloc(_TAKEN + 2 * peek(plan, _STAGES), 8)
    if job == 0:
        return _error(frame)
    request = (8 * _REQUEST_WORDS, 0, peek(frame, abi.FRAME_CONTEXT), _look_up(_HELPER_KEY), job)
    head = (0, 0, total, threads, frame, plan, _look_up(peek(plan, _KEY)), 0)
    for index, word in enumerate(head + request):
        poke(job, index, word)
    schedule = peek(peek(frame, abi.FRAME_API), abi.API_SCHEDULE)
    for _ in range(threads - 1):
        if intrinsics.call_address(schedule, (job + 8 * _REQUEST,)) != 0:
            _release(job)
    # This thread works too and waits only for tasks that have begun, so a busy pool cannot block it.
    _work(job, True)
    _wait(job, total)
    failed = peek(job, _FAILED)
    _release(job)
    return _error(frame) if failed else 0


def _enter(frame: int, stage: int, task: int, tasks: int) -> int:
    arguments = (Turn(stage, task, tasks), *_arguments(frame))
    try:
        _kernel(*arguments)
    except Exception:
        return 1
    return 0


def _c_function(words: int) -> Callable:
    return functools.partial(numba.cfunc, types.int64(*[types.int64] * words))


def _publish(key: int, function: Any) -> int:
    _loaded.append(function)
    _directory[next(_free_places)] = key, function.address
    return key


@functools.cache
def _register_handler() -> None:
    _publish(_HELPER_KEY, cached(_c_function(1), _help))
    _directory[next(_free_places)] = _MESSAGE_KEY, _MESSAGE.ctypes.data
    handler = cached(_c_function(1), _handle)
    _loaded.append(handler)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")


@functools.cache
def _entry_point(kernel: Callable, signature: types.Type, inputs: int) -> int:
    """Compile `kernel` for these argument types, and return its key."""

    @intrinsic
    def arguments(_: object, frame: types.Type) -> Typed:
        def generate(context: Context, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
            places = itertools.chain(
                ((abi.FRAME_INPUTS, 1 + index) for index in range(inputs)),
                ((abi.FRAME_OUTPUTS, index) for index in itertools.count()),
            )
            return _view(context, builder, args[0], signature, places)

        return signature(types.int64), generate

    variant = f"{kernel.__module__}.{kernel.__name__} {signature}"
    key = int.from_bytes(hashlib.sha256(variant.encode()).digest()[:7])
    return _publish(key, cached(_c_function(4), _enter, variant, _kernel=kernel, _arguments=arguments))


def _view(context: Context, builder: ir.IRBuilder, frame: ir.Value, kind: Any, places: Iterator) -> ir.Value:
    """Emit code that sees the call's next buffers as a Numba value of this type."""
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_view(context, builder, frame, k, places) for k in kind])

    def word(address: ir.Value, index: int) -> ir.Value:
        return builder.load(intrinsics.word_pointer(builder, address, WORD(index)))

    side, index = next(places)
    buffer = word(word(frame, side), index)
    element = context.get_data_type(getattr(kind, "dtype", kind))
    data = builder.inttoptr(word(buffer, abi.BUFFER_DATA), element.as_pointer())
    if not isinstance(kind, types.Array):
        return context.unpack_value(builder, kind, data)
    shape = [word(word(buffer, abi.BUFFER_SHAPE), axis) for axis in range(kind.ndim)]
    itemsize = WORD(context.get_abi_sizeof(element))
    strides = list(itertools.accumulate([itemsize, *shape[:0:-1]], builder.mul))[::-1]
    array = context.make_array(kind)(context, builder)
    populate_array(array, data, shape, cgutils.pack_array(builder, strides), itemsize, meminfo=None)
    return array._getvalue()
