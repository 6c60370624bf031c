"""Machine operations that Numba has no spelling for."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext as Context
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import intrinsic

Values = Sequence[ir.Value]
type Typed = tuple[Signature, Callable[..., ir.Value]]  # what an intrinsic gives: its types, and its emitter
WORD = ir.IntType(64)
_PAIR = ir.VectorType(WORD, 2)


def word_pointer(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    """A pointer to the `index`-th 64-bit word at an integer address."""
    return builder.gep(builder.inttoptr(address, WORD.as_pointer()), [index])


@intrinsic
def peek(_: object, address: Type, index: Type) -> Typed:
    """Read a word, seeing all that was written before it was."""

    def generate(context: Context, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        return builder.load_atomic(word_pointer(builder, *args), "acquire", 8)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def poke(_: object, address: Type, index: Type, value: Type) -> Typed:
    """Write a word."""

    def generate(context: Context, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        builder.store(args[2], word_pointer(builder, *args[:2]))

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def fetch_add(_: object, address: Type, index: Type, amount: Type) -> Typed:
    """Add to a word atomically, and return what it held."""

    def generate(context: Context, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        return builder.atomic_rmw("add", word_pointer(builder, *args[:2]), args[2], "acq_rel")

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def call_address(_: object, address: Type, words: Type) -> Typed:
    """Call a C function that takes a tuple's words and returns one."""

    def generate(context: Context, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        function = builder.inttoptr(args[0], ir.FunctionType(WORD, [WORD] * len(words)).as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(words))), generate


@intrinsic
def on_stack(_: object, words: Type) -> Typed:
    """The address of a copy of a tuple's words, which lasts until the calling function returns."""

    def generate(context: Context, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, args[0]), WORD)

    return types.int64(types.UniTuple(types.int64, len(words))), generate


def _element(
    context: Context, builder: ir.IRBuilder, array_type: Type, array: ir.Value, index: ir.Value, kind: ir.Type
) -> ir.Value:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, kind.as_pointer()), [index])


@intrinsic
def add_word(_: object, table: Type, word: Type, source: Type, row: Type, width: Type) -> Typed:
    """Add the pair `source[row]` to `table[k, byte k of word]` for the first `width` bytes.

    The table is a contiguous (8, 256, 2) int64 array. This is the innermost step of all boosting.
    """

    def generate(context: Context, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        pair = builder.load(_element(context, builder, source, args[2], args[3], _PAIR), align=8)
        for byte in range(8):
            with builder.if_then(builder.icmp_signed(">", args[4], WORD(byte)), likely=True):
                value = builder.and_(builder.lshr(args[1], WORD(8 * byte)), WORD(255))
                cell = _element(context, builder, table, args[0], builder.add(value, WORD(256 * byte)), _PAIR)
                builder.store(builder.add(builder.load(cell, align=8), pair), cell, align=8)

    return types.void(table, types.uint64, source, types.uint64, types.int64), generate


@intrinsic
def running_pairs(_: object, target: Type, source: Type, count: Type) -> Typed:
    """The running sums of the first `count` pairs of a contiguous (n, 2) int64 array, a pair at a time."""

    def generate(context: Context, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        total = cgutils.alloca_once_value(builder, _PAIR([0, 0]))
        with cgutils.for_range(builder, args[2]) as loop:
            pair = builder.load(_element(context, builder, source, args[1], loop.index, _PAIR), align=8)
            builder.store(builder.add(builder.load(total), pair), total)
            cell = _element(context, builder, target, args[0], loop.index, _PAIR)
            builder.store(builder.load(total), cell, align=8)

    return types.void(target, source, types.int64), generate


@intrinsic
def prefetch(_: object, array: Type, index: Type) -> Typed:
    """Start loading the cache line of a contiguous array's `index`-th word. Any index is safe."""

    def generate(context: Context, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        small = ir.IntType(32)
        word = _element(context, builder, array, args[0], args[1], WORD)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, small, small, small])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(word, cgutils.voidptr_t), small(0), small(3), small(1)])

    return types.void(array, types.uint64), generate


@intrinsic
def copy_shuffled(
    _: object, target: Type, at: Type, source: Type, start: Type, shuffles: Type, which: Type
) -> Typed:
    """Copy eight uint16 from `source[start:]` to `target[at:]`, their bytes in the order `shuffles[which]`."""

    def generate(context: Context, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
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
