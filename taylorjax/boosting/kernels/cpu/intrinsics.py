"""Machine operations that Numba has no spelling for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WORD = ir.IntType(64)
_PAIR = ir.VectorType(WORD, 2)


def word_pointer(builder: Any, address: Any, index: Any) -> Any:
    """A pointer to the `index`-th 64-bit word at an integer address."""
    return builder.gep(builder.inttoptr(address, WORD.as_pointer()), [index])


@intrinsic
def peek(context: Any, address: Any, index: Any) -> Any:
    """Read a word, seeing all that was written before it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(word_pointer(builder, *args), "acquire", 8)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def poke(context: Any, address: Any, index: Any, value: Any) -> Any:
    """Write a word."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], word_pointer(builder, *args[:2]))

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def fetch_add(context: Any, address: Any, index: Any, amount: Any) -> Any:
    """Add to a word atomically, and return what it held."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", word_pointer(builder, *args[:2]), args[2], "acq_rel")

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def call_address(context: Any, address: Any, words: Any) -> Any:
    """Call a C function that takes a tuple's words and returns one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = builder.inttoptr(args[0], ir.FunctionType(WORD, [WORD] * len(words)).as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(words))), generate


def _element(context: Any, builder: Any, array_type: Any, array: Any, index: Any, kind: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, kind.as_pointer()), [index])


@intrinsic
def add_word(context: Any, table: Any, word: Any, source: Any, row: Any, width: Any) -> Any:
    """Add the pair `source[row]` to `table[k, byte k of word]` for the first `width` bytes.

    The table is a contiguous (8, 256, 2) int64 array. This is the innermost step of all boosting.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pair = builder.load(_element(context, builder, source, args[2], args[3], _PAIR), align=8)
        for byte in range(8):
            with builder.if_then(builder.icmp_signed(">", args[4], WORD(byte)), likely=True):
                value = builder.and_(builder.lshr(args[1], WORD(8 * byte)), WORD(255))
                cell = _element(context, builder, table, args[0], builder.add(value, WORD(256 * byte)), _PAIR)
                builder.store(builder.add(builder.load(cell, align=8), pair), cell, align=8)

    return types.void(table, types.uint64, source, types.uint64, types.int64), generate


@intrinsic
def running_pairs(context: Any, target: Any, source: Any, count: Any) -> Any:
    """The running sums of the first `count` pairs of a contiguous (n, 2) int64 array, a pair at a time."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = cgutils.alloca_once_value(builder, _PAIR([0, 0]))
        with cgutils.for_range(builder, args[2]) as loop:
            pair = builder.load(_element(context, builder, source, args[1], loop.index, _PAIR), align=8)
            builder.store(builder.add(builder.load(total), pair), total)
            builder.store(
                builder.load(total), _element(context, builder, target, args[0], loop.index, _PAIR), align=8
            )

    return types.void(target, source, types.int64), generate


@intrinsic
def prefetch(context: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of a contiguous array's `index`-th word. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        small = ir.IntType(32)
        pointer = builder.bitcast(
            _element(context, builder, array, args[0], args[1], WORD), cgutils.voidptr_t
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, small, small, small])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, small(0), small(3), small(1)])

    return types.void(array, types.uint64), generate


@intrinsic
def copy_shuffled(
    context: Any, target: Any, at: Any, source: Any, start: Any, shuffles: Any, which: Any
) -> Any:
    """Copy eight uint16 from `source[start:]` to `target[at:]`, their bytes in the order `shuffles[which]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, short = ir.VectorType(ir.IntType(8), 16), ir.IntType(16)
        to = builder.bitcast(_element(context, builder, target, args[0], args[1], short), vector.as_pointer())
        at = builder.bitcast(_element(context, builder, source, args[2], args[3], short), vector.as_pointer())
        order = builder.load(_element(context, builder, shuffles, args[4], args[5], vector), align=1)
        given = result = builder.load(at, align=1)
        for byte in map(WORD, range(16)):  # LLVM knows this pattern as one shuffle instruction
            taken = builder.extract_element(given, builder.extract_element(order, byte))
            result = builder.insert_element(result, taken, byte)
        builder.store(result, to, align=1)

    return types.void(target, types.uint64, source, types.uint64, shuffles, types.uint64), generate
