"""Sixteen floats as one value in Numba, whose own vectorizer gives up on sums and on the exponential.

An intrinsic gets the types of its arguments, and returns its signature and a function that emits its instructions.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.polynomial import Chebyshev, Polynomial

LANES = 16
_FLOATS, _WORDS, _HALVES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), ir.IntType(32), ir.IntType(16)))


class Lanes(types.Type):
    """An LLVM vector, which LLVM lowers to AVX-512, AVX2 or NEON."""


lanes = Lanes("lanes")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _repeat(builder: ir.IRBuilder, value: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _WORDS(0))


def _on_lanes(emit: Any) -> Any:
    """A typing function's answer for `emit(builder, *vectors)`. A number among the arguments fills every lane."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        vectors = [
            value if kind == lanes else _repeat(builder, context.cast(builder, value, kind, types.float32), _FLOATS)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *vectors)

    return generate


def _call(builder: ir.IRBuilder, name: str, *values: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(values))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), values)


def _define(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return lanes(a, b), _on_lanes(lambda builder, *vectors: getattr(builder, instruction)(*vectors))

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if lanes in (a, b) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic
def fill(_: Any, number: Any) -> Any:
    return lanes(number), _on_lanes(lambda builder, vector: vector)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return lanes(a, b, c), _on_lanes(lambda builder, *vectors: _call(builder, "fmuladd", *vectors))


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """A NaN is less than nothing, and nothing is less than it."""

    def emit(builder: ir.IRBuilder, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return lanes(a, b, then, otherwise), _on_lanes(emit)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """To a relative 3e-7 near 0. It stays within 2 to the power of 100 either way, and is finite for a NaN."""

    def emit(builder: ir.IRBuilder, x: Any) -> Any:
        power = builder.fmul(x, _FLOATS(math.log2(math.e)))
        for sign, bound in ((">", _FLOATS(-100.0)), ("<", _FLOATS(100.0))):
            power = builder.select(builder.fcmp_ordered(sign, power, bound), power, bound)
        whole = _call(builder, "rint", power)
        part = builder.fsub(power, whole)
        *terms, highest = Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(kind=Polynomial).coef.tolist()
        series = _FLOATS(highest)
        for term in reversed(terms):
            series = _call(builder, "fmuladd", series, part, _FLOATS(term))
        exponent = builder.shl(builder.fptosi(whole, _WORDS), _WORDS(23))
        return builder.bitcast(builder.add(builder.bitcast(series, _WORDS), exponent), _FLOATS)

    return lanes(x), _on_lanes(emit)


def _address(context: Any, builder: ir.IRBuilder, kind: Any, values: Any, vector: Any) -> Any:
    array, index, *_ = values
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """From a flat array of float32, or of uint16 that holds bf16. No bound is checked."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        if array.dtype == types.float32:
            return builder.load(_address(context, builder, array, values, _FLOATS), align=4)
        halves = builder.load(_address(context, builder, array, values, _HALVES), align=2)
        return builder.bitcast(builder.shl(builder.zext(halves, _WORDS), _WORDS(16)), _FLOATS)

    return lanes(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        vector = values[-1]
        if array.dtype == types.float32:
            builder.store(vector, _address(context, builder, array, values, _FLOATS), align=4)
            return
        bits = builder.bitcast(vector, _WORDS)
        is_odd = builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1))
        rounded = builder.lshr(builder.add(bits, builder.add(is_odd, _WORDS(0x7FFF))), _WORDS(16))  # to nearest even
        # The carry would turn some NaNs into zeros or infinities.
        rounded = builder.select(builder.fcmp_unordered("uno", vector, vector), _WORDS(0x7FC0), rounded)
        builder.store(builder.trunc(rounded, _HALVES), _address(context, builder, array, values, _HALVES), align=2)

    return types.void(array, types.intp, lanes), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Any index will do, since nothing is read."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        word = ir.IntType(32)
        pointer = _address(context, builder, array, values, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, word(0), word(3), word(1)])  # to read, to keep, as data

    return types.void(array, types.intp), generate


@intrinsic
def lane_numbers(_: Any) -> Any:
    return lanes(), lambda *_: _FLOATS([float(lane) for lane in range(LANES)])
