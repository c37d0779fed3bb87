"""The operations of `core.epilogue.Math` on vectors: polynomials for float32, the C library for float64."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.dtypes import BY_NAME, DType
from ...core.epilogue import ROUNDER, ROUNDER_BITS
from .ir import F32, F64, I32, Operand, Value, call, constant, intrinsic, maximum, minimum, select
from .isa import Isa
from .vectors import convert

# Minimax fits, lowest power first: 2^f on [−½, ½] to 1e-7, and log₂ of the normal tail, for GELU to 6e-7.
_EXP2 = (
    1.0,
    0.6931470036506653,
    0.24022242426872253,
    0.05550733581185341,
    0.009671516716480255,
    0.0013264738954603672,
)
_COARSE_EXP2 = (1.0, 0.69328293, 0.24221097, 0.05500893)  # to 1e-4, which is ample for bfloat16
_LEAST_WEIGHT = -110.0
_LOG2_TAIL = (
    -1.0,
    -1.1510225534439087,
    -0.45953238010406494,
    -0.05220865458250046,
    0.00722346268594265,
    -0.0004915369208902121,
)
_TANH_SERIES = (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)  # in x², good below 0.3
_ATANH_SERIES = tuple(2 / odd for odd in range(1, 15, 2))


class VectorMath:
    def __init__(self, isa: Isa) -> None:
        self._isa = isa

    def cast(self, x: Value, dtype: DType) -> Value:
        """A 16-bit float must already be widened; one that this returns is held as its bits."""
        source = BY_NAME[
            {"float": "float", "signed": "int", "unsigned": "uint"}[x.type.kind] + str(x.type.bits)
        ]
        return convert(self._isa, x, source, dtype)

    def round(self, x: Value) -> Value:
        rounded: Value = (x + ROUNDER).view(I32) - ROUNDER_BITS
        return rounded

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        return select(condition, if_true, if_false)

    def clamp(self, x: Value, low: Operand, high: Operand) -> Value:
        x = maximum(x, low)
        return x if isinstance(high, float) and high == math.inf else minimum(x, high)

    def fma(self, x: Value, y: Operand, z: Operand) -> Value:
        return intrinsic("fmuladd", x, y, z)

    def abs(self, x: Value) -> Value:
        return intrinsic("fabs", x)

    def sqrt(self, x: Value) -> Value:
        return intrinsic("sqrt", x)

    def exp(self, x: Value) -> Value:
        return _by_lane("exp", x) if x.type.bits == 64 else self._exp2(x * math.log2(math.e))

    def tanh(self, x: Value) -> Value:
        if x.type.bits == 64:
            return _by_lane("tanh", x)
        small = self.exp(self.abs(x) * -2.0)
        far = intrinsic("copysign", (1.0 - small) / (1.0 + small), x)
        return select(self.abs(x) < 0.3, x * self.polynomial(x * x, _TANH_SERIES), far)

    def log1p(self, x: Value) -> Value:
        if x.type.bits == 64:
            return _by_lane("log1p", x)
        ratio = x / (x + 2.0)
        logarithm: Value = ratio * self.polynomial(ratio * ratio, _ATANH_SERIES)
        return logarithm

    def normal_tail(self, x: Value) -> Value:
        if x.type.bits == 64:
            tail: Value = _by_lane("erfc", x * math.sqrt(0.5)) * 0.5
            return tail
        return self._exp2(self.polynomial(x, _LOG2_TAIL))

    def softmax_weight(self, x: Value, coarse: bool = False) -> Value:
        """2^x, but zero well before it or its products would be subnormal, and so slow."""
        fit = _COARSE_EXP2 if coarse else _EXP2
        power = self._isa.exp2(x, lambda fraction: self.polynomial(fraction, fit))
        return select(x < _LEAST_WEIGHT, 0.0, self._exp2_in_range(x, fit) if power is None else power)

    def _exp2(self, x: Value) -> Value:
        return self._exp2_in_range(maximum(x, -127.0), _EXP2)  # there the exponent field, and so 2^x, is zero

    def _exp2_in_range(self, x: Value, fit: Sequence[float]) -> Value:
        shifted = x + (ROUNDER + 127)
        power = (shifted.view(I32) << 23).view(F32)
        result: Value = self.polynomial(x - (shifted - (ROUNDER + 127)), fit) * power
        return result

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        total = constant(x.type, coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, coefficient)
        return total


def _by_lane(function: str, x: Value) -> Value:
    if not x.type.lanes:
        return call(function, F64, x)
    result = x
    for lane in range(x.type.lanes):
        result = result.with_lane(lane, call(function, F64, x.lane(lane)))
    return result
