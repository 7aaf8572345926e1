"""The exponential and the logarithm of `lanes`."""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir

from torchlinear.kernels.cpu.lanes import Emitter, emits, primitive, vector_type


@primitive
def exp(_: Any, value: Any) -> Any:
    """e^x for x <= 0, to about one unit in the last place. NaN stays; 0 replaces what is nearly subnormal.

    x = n log 2 + r with n whole and |r| <= log 2 / 2, so e^x = 2^n e^r, and a short Taylor series gives e^r.
    """
    limits: Any = np.finfo(f"float{value.bits}")
    # Adding this rounds to a whole number and leaves it, with the exponent's bias, in the lowest bits.
    rounder = 1.5 * 2.0**limits.nmant + limits.maxexp - 1
    log2_parts = (0.693359375, -2.1219444005469057e-4)

    def emit(call: Emitter) -> Any:
        builder, x, floats = call.builder, call.lanes(0, value), vector_type(value)
        integers = ir.VectorType(ir.IntType(value.bits), value.piece_lanes)

        def constant(number: float) -> Any:
            return floats([float(limits.dtype.type(number))] * value.piece_lanes)

        multiply_add = functools.partial(_multiply_add, builder)
        rounded = multiply_add(x, constant(1 / math.log(2)), constant(rounder))
        whole, rest = builder.fsub(rounded, constant(rounder)), x
        for part in log2_parts:
            rest = multiply_add(whole, constant(-part), rest)
        # Horner's rule in r^2, on pairs of terms, halves the chain of dependent operations.
        degree, square = 7 if value.bits == 32 else 13, builder.fmul(rest, rest)
        pairs = [
            multiply_add(constant(1 / math.factorial(power)), rest, constant(1 / math.factorial(power - 1)))
            for power in range(degree, 1, -2)
        ]
        tail = functools.reduce(lambda series, pair: multiply_add(series, square, pair), pairs)
        series = builder.fadd(multiply_add(tail, square, rest), constant(1))
        scale = builder.shl(builder.bitcast(rounded, integers), integers([int(limits.nmant)] * value.piece_lanes))
        vanishes = builder.fcmp_ordered("<", x, constant(math.log(limits.tiny) + 1))
        return builder.select(vanishes, constant(0), builder.fmul(series, builder.bitcast(scale, floats)))

    return emits(value, (value,), emit)


@primitive
def log(_: Any, value: Any) -> Any:
    """The logarithm of a finite normal number, to a few units in the last place. NaN stays.

    x = 2^n m with m between sqrt(1/2) and sqrt(2), and log m = 2 artanh s, a short series in s = (m - 1) / (m + 1).
    """
    limits: Any = np.finfo(f"float{value.bits}")
    root_bits = int(limits.dtype.type(math.sqrt(0.5)).view(f"int{value.bits}"))

    def emit(call: Emitter) -> Any:
        builder, x, floats = call.builder, call.lanes(0, value), vector_type(value)
        integers = ir.VectorType(ir.IntType(value.bits), value.piece_lanes)

        def constant(number: float) -> Any:
            return floats([float(limits.dtype.type(number))] * value.piece_lanes)

        bits, digits = builder.bitcast(x, integers), integers([int(limits.nmant)] * value.piece_lanes)
        whole = builder.ashr(builder.sub(bits, integers([root_bits] * value.piece_lanes)), digits)
        rest = builder.bitcast(builder.sub(bits, builder.shl(whole, digits)), floats)
        ratio = builder.fdiv(builder.fsub(rest, constant(1)), builder.fadd(rest, constant(1)))
        degree, square = 9 if value.bits == 32 else 19, builder.fmul(ratio, ratio)
        series = constant(2 / degree)
        for power in range(degree - 2, 0, -2):
            series = _multiply_add(builder, series, square, constant(2 / power))
        result = _multiply_add(
            builder, builder.sitofp(whole, floats), constant(math.log(2)), builder.fmul(series, ratio)
        )
        return builder.select(builder.fcmp_unordered("uno", x, x), x, result)

    return emits(value, (value,), emit)


def _multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(left, right, flags=["contract"]), addend, flags=["contract"])
