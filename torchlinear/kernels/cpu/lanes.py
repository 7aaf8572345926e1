"""Explicit vectors for Numba kernels: with `exponential` and `transposing`, the only code here that speaks LLVM.

A `Lanes` value is a fixed number of floats held in registers. `+ - * /` and comparisons work lane by lane, with
scalars broadcast, and a product feeding a sum is fused. These are plain LLVM vectors, which the compiler cuts to fit
AVX-512, AVX2 or NEON. All functions here can be called only from compiled code, and none checks bounds. An index is a
tuple with one integer for each axis of a C-contiguous array.

    zero = blank(table, (0, 0))                   # two cache lines of the table's dtype: 32 float32, or 16 float64
    row = load(zero, table, (3, 0)) * 2.0
    store(table, (3, 0), where(row > 1.0, zero - row, 0.0))
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

LINE_BYTES = 64
HAS_AVX512 = "+avx512f" in (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES)
Lanes = Any
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class LanesType(types.Type):  # type: ignore[misc]
    """Numba's type for `count` floats of `bits` bits, or for `count` flags if `bits` is 1.

    LLVM breaks a vector into scalars unless its length is a power of two, so 48 lanes are held as three pieces of 16.
    """

    def __init__(self, bits: int, count: int) -> None:
        self.bits, self.count, self.piece_lanes = bits, count, count & -count
        self.pieces = count // self.piece_lanes
        super().__init__(f"Lanes{count}x{bits}")


def vector_type(kind: LanesType) -> Any:
    """The LLVM type of one piece."""
    return ir.VectorType({1: ir.IntType(1), 32: ir.FloatType(), 64: ir.DoubleType()}[kind.bits], kind.piece_lanes)


register_model(LanesType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, ir.ArrayType(vector_type(kind), kind.pieces))
)


class Emitter:
    """Writes the instructions of one call, for one piece of its vectors."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any, piece: int) -> None:
        self.context, self.builder, self.kinds, self.values = context, builder, signature.args, values
        self.result, self.piece = signature.return_type, piece

    def lanes(self, argument: int, kind: LanesType) -> Any:
        """An argument as a piece of `kind`: a scalar is repeated, and floats are converted."""
        value, given = self.values[argument], self.kinds[argument]
        if isinstance(given, LanesType):
            return self.convert(self.builder.extract_value(value, self.piece), given.bits, kind)
        return self.repeat(self.context.cast(self.builder, value, given, _scalar(kind)), kind)

    def numbers(self, kind: LanesType) -> range:
        return range(self.piece * kind.piece_lanes, (self.piece + 1) * kind.piece_lanes)

    def convert(self, value: Any, bits: int, kind: LanesType) -> Any:
        if bits == kind.bits:
            return value
        return (self.builder.fpext if bits < kind.bits else self.builder.fptrunc)(value, vector_type(kind))

    def repeat(self, scalar: Any, kind: LanesType) -> Any:
        single = self.builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, _INT32(0))
        return self.pick(single, [0] * kind.piece_lanes)

    def pick(self, value: Any, lanes: Any) -> Any:
        return self.builder.shuffle_vector(value, value, ir.VectorType(_INT32, len(lanes))(list(lanes)))

    def element(self, argument: int) -> Any:
        """A pointer into an array argument, at the index that follows it."""
        kind, builder = self.kinds[argument], self.builder
        if kind.layout != "C" or kind.ndim != len(self.kinds[argument + 1]):
            raise TypeError(f"expected a C-contiguous array and an index for each axis, got {kind}")
        array = self.context.make_array(kind)(self.context, builder, self.values[argument])
        index = zip(cgutils.unpack_tuple(builder, self.values[argument + 1]), self.kinds[argument + 1])
        places = [self.context.cast(builder, place, given, types.intp) for place, given in index]
        return cgutils.get_item_pointer(self.context, builder, kind, array, places)

    def address(self, argument: int, like: LanesType) -> tuple[Any, LanesType]:
        """A pointer to this piece of the lanes that begin at `element`, and their type as stored."""
        stored = LanesType(self.kinds[argument].dtype.bitwidth, like.count)
        pointer = self.builder.gep(self.element(argument), [_INT32(self.numbers(like).start)])
        return self.builder.bitcast(pointer, vector_type(stored).as_pointer()), stored

    def leading(self, argument: int, like: LanesType) -> Any:
        """Flags on as many first lanes as an integer argument says."""
        limit = self.context.cast(self.builder, self.values[argument], self.kinds[argument], types.int32)
        numbers = ir.VectorType(_INT32, like.piece_lanes)(list(self.numbers(like)))
        return self.builder.icmp_signed("<", numbers, self.repeat(limit, like))

    def masked(self, action: str, stored: LanesType, result: Any, arguments: list[Any]) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.masked.{action}.v{stored.piece_lanes}f{stored.bits}.p0"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def larger(self, left: Any, right: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", right, left), right, left)

    def fold(self, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine all lanes of the first argument: piece with piece, then half with half."""
        value = functools.reduce(combine, cgutils.unpack_tuple(self.builder, self.values[0]))
        size = self.kinds[0].piece_lanes
        while size := size // 2:
            value = combine(self.pick(value, range(size)), self.pick(value, range(size, 2 * size)))
        return self.builder.extract_element(value, _INT32(0))


def _lowering(emit: Callable[[Emitter], Any]) -> Callable[..., Any]:
    """Numba's code generator for `emit`, which runs once for a scalar result and otherwise once for each piece."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = signature.return_type
        if isinstance(result, types.Number):
            return emit(Emitter(context, builder, signature, values, 0))
        count = _widest(result, *signature.args).pieces
        pieces = [emit(Emitter(context, builder, signature, values, piece)) for piece in range(count)]
        return None if result == types.void else cgutils.pack_array(builder, pieces)

    return lower


def _scalar(kind: LanesType) -> Any:
    return types.float32 if kind.bits == 32 else types.float64


def _widest(*kinds: Any) -> LanesType:
    return max((kind for kind in kinds if isinstance(kind, LanesType)), key=lambda kind: kind.bits)


def emits(result: Any, kinds: tuple[Any, ...], emit: Callable[[Emitter], Any]) -> Any:
    return result(*kinds), _lowering(emit)


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Callers pass the arguments after the first; `definition` sees their types and says what to emit."""
    return cast(Callable[..., Any], intrinsic(definition))


@primitive
def blank(_: Any, array: Any, tile: Any) -> Any:
    """Zeros of the array's dtype, filling as many cache lines as the tuple `tile` has items."""
    kind = LanesType(array.dtype.bitwidth, len(tile) * 8 * LINE_BYTES // array.dtype.bitwidth)
    return emits(kind, (array, tile), lambda call: vector_type(kind)(None))


@primitive
def lane_count(_: Any, like: Any) -> Any:
    """The number of lanes, a constant to the compiler."""
    return emits(types.int64, (like,), lambda call: _INT64(like.count))


@primitive
def lane_numbers(_: Any, like: Any) -> Any:
    """0, 1, 2, ... as floats."""
    return emits(like, (like,), lambda call: vector_type(like)([float(lane) for lane in call.numbers(like)]))


@primitive
def fill(_: Any, like: Any, value: Any) -> Any:
    """A scalar in every lane."""
    return emits(like, (like, value), lambda call: call.lanes(1, like))


@primitive
def doubles(_: Any, value: Any) -> Any:
    """The same lanes in float64."""
    return emits(LanesType(64, value.count), (value,), lambda call: call.lanes(0, call.result))


@primitive
def load(_: Any, like: Any, array: Any, index: Any) -> Any:
    """The elements from `index` on, converted to the type of `like`."""

    def emit(call: Emitter) -> Any:
        pointer, stored = call.address(1, like)
        return call.convert(call.builder.load(pointer, align=4, typ=vector_type(stored)), stored.bits, like)

    return emits(like, (like, array, index), emit)


@primitive
def repeat(_: Any, like: Any, array: Any, index: Any) -> Any:
    """The element at `index` in every lane. Unlike `array[index]`, it spends no time on negative indices."""

    def emit(call: Emitter) -> Any:
        element = call.builder.load(call.element(1))
        return call.repeat(call.context.cast(call.builder, element, array.dtype, _scalar(like)), like)

    return emits(like, (like, array, index), emit)


@primitive
def load_some(_: Any, rest: Any, array: Any, index: Any, count: Any) -> Any:
    """Like `load`, but touches at most `count` elements. The other lanes are those of `rest`."""

    def emit(call: Emitter) -> Any:
        pointer, stored = call.address(1, rest)
        arguments = [pointer, _INT32(4), call.leading(3, rest), call.lanes(0, stored)]
        return call.convert(call.masked("load", stored, vector_type(stored), arguments), stored.bits, rest)

    return emits(rest, (rest, array, index, count), emit)


@primitive
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write the lanes from `index` on, converted to the array's dtype."""

    def emit(call: Emitter) -> None:
        pointer, stored = call.address(0, value)
        call.builder.store(call.lanes(2, stored), pointer, align=4)

    return emits(types.void, (array, index, value), emit)


@primitive
def store_some(_: Any, array: Any, index: Any, value: Any, count: Any) -> Any:
    """Like `store`, but touches at most `count` elements."""

    def emit(call: Emitter) -> None:
        builder, (pointer, stored) = call.builder, call.address(0, value)
        lanes, flags = call.lanes(2, stored), call.leading(3, value)
        if HAS_AVX512:
            call.masked("store", stored, ir.VoidType(), [lanes, pointer, _INT32(4), flags])
            return
        # AVX2's masked store is very slow on AMD's processors, so only a register that is partly wanted gets one.
        register = LanesType(stored.bits, min(stored.piece_lanes, 256 // stored.bits))
        limit = call.context.cast(builder, call.values[3], count, types.int64)
        for first in range(0, stored.piece_lanes, register.count):
            own, before = range(first, first + register.count), call.numbers(value).start + first
            place = builder.gep(
                builder.bitcast(pointer, vector_type(register).as_pointer()), [_INT32(first // len(own))]
            )
            with builder.if_else(builder.icmp_signed(">=", limit, _INT64(before + len(own)))) as (whole, less):
                with whole:
                    builder.store(call.pick(lanes, own), place, align=4)
                with less, builder.if_then(builder.icmp_signed(">", limit, _INT64(before))):
                    arguments = [call.pick(lanes, own), place, _INT32(4), call.pick(flags, own)]
                    call.masked("store", register, ir.VoidType(), arguments)

    return emits(types.void, (array, index, value, count), emit)


@primitive
def where(_: Any, flags: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the flagged lanes and `other` in the rest. One of the two may be a scalar."""
    kind = _widest(chosen, other)

    def emit(call: Emitter) -> Any:
        return call.builder.select(call.lanes(0, flags), call.lanes(1, kind), call.lanes(2, kind))

    return emits(kind, (flags, chosen, other), emit)


@primitive
def maximum(_: Any, left: Any, right: Any) -> Any:
    """The larger in each lane; `left` if either is NaN."""
    return emits(left, (left, right), lambda call: call.larger(call.lanes(0, left), call.lanes(1, left)))


@primitive
def pick(_: Any, value: Any, lane: Any) -> Any:
    """One lane of a vector that is a single piece."""

    def emit(call: Emitter) -> Any:
        return call.builder.extract_element(call.lanes(0, value), call.values[1])

    return emits(_scalar(value), (value, lane), emit)


@primitive
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes."""
    return emits(_scalar(value), (value,), lambda call: call.fold(call.builder.fadd))


@primitive
def largest(_: Any, value: Any) -> Any:
    """The largest lane. NaN may or may not be noticed."""
    return emits(_scalar(value), (value,), lambda call: call.fold(call.larger))


@primitive
def flag_bits(_: Any, flags: Any) -> Any:
    """At most 64 flags as an integer, with lane 0 in the lowest bit."""

    def emit(call: Emitter) -> Any:
        builder, bits = call.builder, _INT64(0)
        for number, piece in enumerate(cgutils.unpack_tuple(builder, call.values[0])):
            piece = builder.zext(builder.bitcast(piece, ir.IntType(flags.piece_lanes)), _INT64)
            bits = builder.or_(bits, builder.shl(piece, _INT64(number * flags.piece_lanes)))
        return bits

    return emits(types.int64, (flags,), emit)


@primitive
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest set bit; 64 if there is none."""
    return emits(types.int64, (types.int64,), lambda call: call.builder.cttz(call.values[0], ir.IntType(1)(0)))


def _define_operator(function: Any, emit: Callable[[Any, Any, Any], Any], *, compares: bool = False) -> None:
    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, kinds: Any, _: Any) -> Any:
            if not any(isinstance(kind, LanesType) for kind in kinds):
                return None
            kind = _widest(*kinds)
            return (LanesType(1, kind.count) if compares else kind)(*kinds)

    def apply(call: Emitter) -> Any:
        kind = _widest(*call.kinds)
        return emit(call.builder, call.lanes(0, kind), call.lanes(1, kind))

    infer_global(function)(Template)
    for pair in (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType):
        lower_builtin(function, *pair)(_lowering(apply))


def _define_operators() -> None:
    def arithmetic(name: str) -> Callable[[Any, Any, Any], Any]:
        return lambda builder, left, right: getattr(builder, name)(left, right, flags=["contract"])

    def comparison(symbol: str) -> Callable[[Any, Any, Any], Any]:
        return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)

    for name, instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
        _define_operator(getattr(operator, name), arithmetic(instruction))
        _define_operator(getattr(operator, f"i{name}"), arithmetic(instruction))
    for function, symbol in (operator.lt, "<"), (operator.gt, ">"), (operator.eq, "=="):
        _define_operator(function, comparison(symbol), compares=True)
    _define_operator(operator.and_, lambda builder, left, right: builder.and_(left, right))


_define_operators()
