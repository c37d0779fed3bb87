"""Functions of floats over their whole range, which the epilogue's `VectorMath` has no need of."""

from __future__ import annotations

import math as constants
from collections.abc import Sequence

from ...core.epilogue import ACTIVATIONS
from ..compiler.ir import F64, I64, Value, constant, intrinsic, select
from ..compiler.maths import VectorMath

# Taylor series in x², each long enough for float64 on the range where it is used.
_ERF = [
    2 / constants.sqrt(constants.pi) * (-1) ** n / constants.factorial(n) / (2 * n + 1) for n in range(18)
]
_SINE = [(-1) ** n / constants.factorial(2 * n + 1) for n in range(12)]
_TWICE_ATANH = [2 / (2 * n + 1) for n in range(11)]
_ERF_TERMS_FOR_FLOAT32 = 9
# The first part has 24 bits, so that its multiples are exact.
_PI_PARTS = (3.1415927410125732, -8.742278000372485e-08)
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
# A minimax fit of the normal tail's logarithm up to `_TAIL_END`, lowest power first.
_LOG_TAIL = (
    -0.693147181,
    -0.797893067,
    -0.318241786,
    -0.0365395917,
    0.00508978122,
    -0.000223812635,
    -8.51893147e-05,
    2.11305099e-05,
    -2.09343459e-06,
    8.0606876e-08,
)
_TAIL_END = 7.0


def _series(math: VectorMath, x: Value, coefficients: Sequence[float]) -> Value:
    odd: Value = math.polynomial(x * x, coefficients) * x
    return odd


def nearest(math: VectorMath, x: Value) -> Value:
    """Ties go to even."""
    whole = 2.0 ** (52 if x.type.bits == 64 else 23)  # from here on there are no fractions
    return select(math.abs(x) < whole, intrinsic("copysign", math.abs(x) + whole - whole, x), x)


def floor(math: VectorMath, x: Value) -> Value:
    rounded = nearest(math, x)
    return select(rounded > x, rounded - 1.0, rounded)


def ceil(math: VectorMath, x: Value) -> Value:
    negated: Value = floor(math, x * -1.0) * -1.0
    return negated


def exp(math: VectorMath, x: Value) -> Value:
    small = math.exp(math.abs(x) * -0.5)  # the root, since e⁻⁸⁸ is subnormal though e⁸⁸ is finite
    root = select(x > 0.0, 1.0 / small, small)
    result: Value = root * root
    return result


def erf(math: VectorMath, x: Value) -> Value:
    distance = math.clamp(math.abs(x), 0.0, 28.0)
    far = intrinsic("copysign", 1.0 - 2.0 * math.normal_tail(distance * constants.sqrt(2)), x)
    return select(
        distance < 1.0, _series(math, x, _ERF[: None if x.type.bits == 64 else _ERF_TERMS_FOR_FLOAT32]), far
    )


def gelu(math: VectorMath, x: Value, *_: Value) -> Value:
    """Unlike the epilogue's shorter fit, it keeps the relative error small far into the negative tail."""
    if x.type.bits == 64:
        exact: Value = ACTIVATIONS["gelu"](math, x, None, None)
        return exact
    distance = math.abs(x)
    tail = distance * math.exp(math.polynomial(distance, _LOG_TAIL))
    result: Value = math.clamp(x, 0.0, constants.inf) - select(distance < _TAIL_END, tail, 0.0)
    return result


def log(math: VectorMath, x: Value) -> Value:
    """In float64, to give the nearest float32 nearly always: models round logarithms to indices."""
    wide = x.to(F64)
    tiny = wide < 2.0**-1000
    bits = select(tiny, wide * 2.0**64, wide).view(I64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    fraction = (bits - (exponent << 52)).view(F64)  # from √½ to √2
    power = select(tiny, exponent - 64, exponent).to(F64)
    result = math.fma(
        power, constants.log(2), _series(math, (fraction - 1.0) / (fraction + 1.0), _TWICE_ATANH)
    )
    special = select(
        wide == 0.0, constant(wide.type, -constants.inf), select(wide < 0.0, constants.nan, wide)
    )
    return select((wide > 0.0) & (wide < constants.inf), result, special).to(x.type.element)


def power(math: VectorMath, x: Value, y: Value) -> Value:
    base, exponent = x.to(F64), y.to(F64)
    size = select(math.abs(base) == 1.0, 1.0, exp(math, exponent * log(math, math.abs(base))))
    whole, even = (nearest(math, value) == value for value in (exponent, exponent * 0.5))
    signed = select(whole & ~even, intrinsic("copysign", size, base), size)
    result = select((base < 0.0) & (base > -constants.inf) & ~whole, constants.nan, signed)
    result = select((exponent != exponent) & (base != 1.0), exponent, result)
    return select(exponent == 0.0, 1.0, result).to(x.type.element)


def _sine(math: VectorMath, x: Value, half_turns: float) -> Value:
    """sin(x + half_turns · π)."""
    wide = x.to(F64)
    turns = nearest(math, math.fma(wide, 1 / constants.pi, half_turns))
    for part in _PI_PARTS:
        wide = wide - (turns - half_turns) * part
    value = _series(math, math.clamp(wide, -2.0, 2.0), _SINE)
    return select(nearest(math, turns * 0.5) == turns * 0.5, value, value * -1.0).to(x.type.element)


def sin(math: VectorMath, x: Value) -> Value:
    return _sine(math, x, 0.0)


def cos(math: VectorMath, x: Value) -> Value:
    return _sine(math, x, 0.5)
