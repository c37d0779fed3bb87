"""The formula after the sums, written once for every device.

The functions here compute nothing: they call a back end's `Math`, which emits code in its own language.
"""

from __future__ import annotations

import math as constants
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from .dtypes import FLOAT32, FLOAT64, INT32, INT64, DType

# A typed value in generated code. It supports + - * / << >> & and comparisons, with another value of its
# type or with a Python number on either side. Integers wrap; >> is arithmetic. Floats are never contracted
# or reassociated.
Value = Any

# Adding this leaves a float32's nearest integer in its low bits, which is quicker than a conversion.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


class Math(Protocol):
    """The operations that a back end supplies. Any argument but the first may be a Python number."""

    def cast(self, x: Value, dtype: DType) -> Value:
        """Integers wrap; floats round to nearest even. Never called from float to integer."""

    def round(self, x: Value) -> Value:
        """The nearest int32, ties to even, of a float32 with |x| < 2²²."""

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        """One of the two choices may be a Python number."""

    def clamp(self, x: Value, low: Value, high: Value) -> Value:
        """NaN in `x` stays NaN."""

    def fma(self, x: Value, y: Value, z: Value) -> Value: ...
    def abs(self, x: Value) -> Value: ...
    def sqrt(self, x: Value) -> Value: ...
    def tanh(self, x: Value) -> Value: ...

    def exp(self, x: Value) -> Value:
        """Needed for x ≤ 0 only, where it must reach 0; NaN stays NaN."""

    def log1p(self, x: Value) -> Value:
        """Needed on [0, 1] only."""

    def normal_tail(self, x: Value) -> Value:
        """erfc(x / √2) / 2, needed on [0, 40] only, with x times its error below 1e-6."""


class Inputs(Protocol):
    """What a back end reads for the element at one logical (batch, row, column)."""

    def term(self, name: str) -> Value:
        """The element of one of `Problem.terms`, in its own type."""

    def scalar(self, name: str, dtype: DType) -> Value:
        """One of `Problem.scalars`."""

    def previous(self) -> Value:
        """What `out` holds."""


class Scalars(NamedTuple):
    """Run-time constants of the epilogue, on which compiled code must not depend."""

    alpha: float = 1.0
    beta: float = 1.0
    first: float = 0.0  # the activation's parameters
    second: float = 0.0
    out_zero: int = 0

    @property
    def ones(self) -> tuple[str, ...]:
        """The factors that are 1. Code that may depend on this saves their multiplications."""
        return tuple(name for name in ("alpha", "beta") if getattr(self, name) == 1)


class Epilogue(NamedTuple):
    """The steps between the sums and the stored result; enough to key the code that is generated for them."""

    total: DType  # the type of the sums as `finish` takes them
    result: DType
    accumulate: bool = False
    bias: Literal["sum", "real"] | None = None  # added before the scales, or after them
    a_scale: bool = False
    b_scale: bool = False
    activation: str | None = None  # "clamp" stands for relu and relu6 too
    rounding: str | None = None  # set when requantising
    exact: bool = False  # requantises the integer sums, not a float result
    extreme: bool = False  # b's scale or alpha is so far from 1 that a partial product could leave the range
    residual: bool = False  # added before the activation
    gate: bool = False  # multiplies after it
    given_sums: bool = False  # the caller's own sums join the product's

    @property
    def long(self) -> bool:
        """Whether it is a long chain of dependent steps, so that a CPU needs a few side by side."""
        return self.activation not in (None, "clamp")


def sign_shift(actual: DType, wanted: DType) -> int:
    """What to add to an operand, and to its zero point, for hardware that takes only the sign `wanted`."""
    if actual.kind == wanted.kind:
        return 0
    return (1 if wanted.kind == "unsigned" else -1) << (actual.bits - 1)


def subtract_zero_points(
    product: Value, depth: Value, row_sum: Value, column_sum: Value, a_zero: Value, b_zero: Value
) -> Value:
    """Σ(a − za)(b − zb) from Σab, Σa and Σb, all of one integer type. Pass None for an absent zero point."""
    if a_zero is not None:
        product = product + column_offset(column_sum, a_zero)
    if b_zero is not None:
        product = product + row_offset(depth, row_sum, a_zero, b_zero)
    return product


def column_offset(column_sum: Value, a_zero: Value) -> Value:
    return 0 - a_zero * column_sum


def row_offset(depth: Value, row_sum: Value, a_zero: Value, b_zero: Value) -> Value:
    return b_zero * ((0 if a_zero is None else depth * a_zero) - row_sum)


def finish(math: Math, epilogue: Epilogue, x: Value, inputs: Inputs) -> Value:
    """The value to store, from the sums `x`, whose zero points are already subtracted."""
    if epilogue.given_sums:
        x = x + math.cast(inputs.term("sums"), epilogue.total)
    if epilogue.bias == "sum":
        x = x + math.cast(inputs.term("bias"), epilogue.total)
    if epilogue.exact:
        return _requantize_sums(math, epilogue, x, inputs)
    if epilogue.rounding is None and not epilogue.result.is_float:
        return _integer_result(math, epilogue, x, inputs)
    y = _real_result(math, epilogue, x, inputs)
    if epilogue.rounding is None:
        return math.cast(y, epilogue.result)
    y = math.cast(y, FLOAT32) / inputs.term("multiplier")
    return _round_to_grid(math, epilogue, math.select(y == y, y, 0.0), inputs)


def _integer_result(math: Math, epilogue: Epilogue, x: Value, inputs: Inputs) -> Value:
    dtype = integer_working_type(epilogue)
    x = math.cast(x, dtype)
    if epilogue.accumulate:
        x = x + math.cast(inputs.previous(), dtype)
    if epilogue.activation:
        x = math.clamp(x, inputs.term("low"), inputs.term("high"))
    return math.cast(x, epilogue.result)


def integer_working_type(epilogue: Epilogue) -> DType:
    return epilogue.total if epilogue.total.bits >= epilogue.result.bits else epilogue.result


def real_working_type(epilogue: Epilogue) -> DType:
    return FLOAT64 if FLOAT64 in (epilogue.total, epilogue.result) else FLOAT32


def _real_result(math: Math, epilogue: Epilogue, x: Value, inputs: Inputs) -> Value:
    dtype = real_working_type(epilogue)
    y = _scaled(math, epilogue, math.cast(x, dtype), inputs)
    if epilogue.bias == "real":
        y = math.fma(math.cast(inputs.term("bias"), dtype), inputs.scalar("beta", dtype), y)
    if epilogue.residual:
        y = y + math.cast(inputs.term("residual"), dtype)
    if epilogue.accumulate:
        y = y + math.cast(inputs.previous(), dtype)
    if epilogue.activation:
        y = ACTIVATIONS[epilogue.activation](
            math, y, inputs.scalar("first", dtype), inputs.scalar("second", dtype)
        )
    return y * math.cast(inputs.term("gate"), dtype) if epilogue.gate else y


def _scaled(math: Math, epilogue: Epilogue, y: Value, inputs: Inputs) -> Value:
    """y · alpha · the scales, which overflows or underflows only if the whole product does."""
    dtype = real_working_type(epilogue)
    alpha = inputs.scalar("alpha", dtype)
    a_scale, b_scale = (
        [math.cast(inputs.term(name), dtype)] if present else []
        for name, present in (("a_scale", epilogue.a_scale), ("b_scale", epilogue.b_scale))
    )
    if epilogue.extreme:
        scales = a_scale + b_scale
        return _product_in_range(math, [y, scales[0] * 0.0 + alpha, *scales])  # alpha in every lane
    # a's scale may be anything, so it comes last.
    y = y * (b_scale[0] * alpha if b_scale else alpha)
    return y * a_scale[0] if a_scale else y


def _product_in_range(math: Math, factors: list[Value]) -> Value:
    """The least factor times the greatest lies between them, or between them and the whole product."""
    while len(factors) > 2:
        last = len(factors) - 1
        for i, j in [*((0, j) for j in range(1, last + 1)), *((i, last) for i in range(1, last))]:
            x, y = factors[i], factors[j]
            swap = math.abs(y) < math.abs(x)
            factors[i], factors[j] = math.select(swap, y, x), math.select(swap, x, y)
        factors = [factors[0] * factors[last], *factors[1:last]]
    return factors[0] * factors[1]


def _round_to_grid(math: Math, epilogue: Epilogue, y: Value, inputs: Inputs) -> Value:
    # The bounds are whole numbers, so clamping before rounding gives the same result, and cannot overflow.
    steps = math.round(math.clamp(y, inputs.term("low"), inputs.term("high")))
    return math.cast(steps + inputs.scalar("out_zero", INT32), epilogue.result)


def _round_away(math: Math, y: Value) -> Value:
    """The nearest int32, with ties away from zero."""
    size = math.abs(y)
    even = math.round(size)
    steps = math.select(size - math.cast(even, FLOAT32) == 0.5, even + 1, even)
    return math.select(y < 0.0, 0 - steps, steps)


def _requantize_sums(math: Math, epilogue: Epilogue, x: Value, inputs: Inputs) -> Value:
    if epilogue.rounding == "nearest_even":
        return _round_to_grid(math, epilogue, math.cast(x, FLOAT32) * inputs.term("multiplier"), inputs)
    if epilogue.rounding == "nearest_away":
        y = math.cast(x, FLOAT32) * inputs.term("multiplier") + inputs.term("offset")
        return math.cast(
            _round_away(math, math.clamp(y, inputs.term("low"), inputs.term("high"))), epilogue.result
        )
    x, multiplier, shift, low, high = (
        math.cast(value, INT64) for value in (x, *map(inputs.term, ("multiplier", "shift", "low", "high")))
    )
    scale_down = _scale_down_int64 if epilogue.total is INT64 else _scale_down_int32
    if epilogue.rounding == "floor":
        steps = scale_down(math, x + math.cast(inputs.term("offset"), INT64), multiplier, shift)
        return math.cast(math.clamp(steps, low, high), epilogue.result)
    # A left shift before the multiplication equals a shorter right shift after it.
    first = shift if epilogue.rounding == "ruy" else math.clamp(shift, -64, 0)
    steps = (scale_down(math, x, multiplier, first + 30) + 1) >> 1
    if epilogue.rounding != "ruy":
        second = math.clamp(shift, 0, 62)
        half = (1 << second) >> 1
        if epilogue.rounding == "gemmlowp":
            steps = math.select(steps < 0, steps - math.clamp(second, 0, 1), steps)
        steps = (steps + half) >> second
    return math.cast(math.clamp(steps, low, high) + inputs.scalar("out_zero", INT64), epilogue.result)


def _scale_down_int32(math: Math, x: Value, multiplier: Value, shift: Value) -> Value:
    """⌊x · multiplier / 2^shift⌋, for |x| ≤ 2³²."""
    return (x * multiplier) >> math.clamp(shift, 0, 63)


def _scale_down_int64(math: Math, x: Value, multiplier: Value, shift: Value) -> Value:
    """The same where the product needs up to 93 bits; a quotient past any output's range saturates."""
    low_bits = (1 << 31) - 1
    x = math.clamp(x, -(1 << 61), 1 << 61)
    lower = (x & low_bits) * multiplier
    upper = (x >> 31) * multiplier + (lower >> 31)
    short = math.clamp(shift, 0, 31)
    limit = 1 << (short + 31)
    joined = (math.clamp(upper, 0 - limit, limit - 1) << (31 - short)) + ((lower & low_bits) >> short)
    return joined >> math.clamp(shift - 31, 0, 63)


def _sigmoid(math: Math, x: Value) -> Value:
    small = math.exp(0.0 - math.abs(x))
    return math.select(x < 0.0, small, 1.0) / (small + 1.0)


def _gated(math: Math, x: Value, gate: Value) -> Value:
    """x · gate, for a gate that vanishes as x falls; the limit at −∞ is 0, not NaN."""
    return math.clamp(x, -1e4, constants.inf) * gate


def _scaled_silu(math: Math, x: Value, gain: Value) -> Value:
    share = _sigmoid(math, x * gain)
    return math.select(share == 0.0, 0.0, x * share)  # the limit, where x is infinite


def _hardsigmoid(math: Math, x: Value) -> Value:
    return math.clamp(x + 3.0, 0.0, 6.0) / 6.0


def _gelu(math: Math, x: Value) -> Value:
    distance = math.clamp(math.abs(x), 0.0, 40.0)
    return math.clamp(x, 0.0, constants.inf) - distance * math.normal_tail(distance)


def _gelu_tanh(math: Math, x: Value) -> Value:
    gain = 2 * constants.sqrt(2 / constants.pi)  # (1 + tanh u) / 2 is the sigmoid of 2u
    return _gated(math, x, _sigmoid(math, x * math.fma(x * x, gain * 0.044715, gain)))


def _elu(math: Math, x: Value, alpha: Value) -> Value:
    # This is exp(x) − 1 without its cancellation near zero, which a large alpha would expose.
    half = math.tanh(x * 0.5)
    return math.select(x > 0.0, x, alpha * ((half + half) / (1.0 - half)))


ACTIVATIONS: dict[str, Callable[[Math, Value, Value, Value], Value]] = {
    "clamp": lambda math, x, low, high: math.clamp(x, low, high),
    "leaky_relu": lambda math, x, slope, _: math.select(x < 0.0, x * slope, x),
    "elu": lambda math, x, alpha, _: _elu(math, x, alpha),
    "gelu": lambda math, x, *_: _gelu(math, x),
    "gelu_tanh": lambda math, x, *_: _gelu_tanh(math, x),
    "silu": lambda math, x, *_: _gated(math, x, _sigmoid(math, x)),
    "scaled_silu": lambda math, x, gain, _: _scaled_silu(math, x, gain),
    "sigmoid": lambda math, x, *_: _sigmoid(math, x),
    "tanh": lambda math, x, *_: math.tanh(x),
    "scaled_tanh": lambda math, x, height, gain: math.tanh(x * gain) * height,
    "hardswish": lambda math, x, *_: _gated(math, x, _hardsigmoid(math, x)),
    "hardsigmoid": lambda math, x, *_: _hardsigmoid(math, x),
    "scaled_hardsigmoid": lambda math, x, slope, offset: math.clamp(math.fma(x, slope, offset), 0.0, 1.0),
    "linear": lambda math, x, slope, offset: math.fma(x, slope, offset),
    "softplus": lambda math, x, *_: (
        math.clamp(x, 0.0, constants.inf) + math.log1p(math.exp(0.0 - math.abs(x)))
    ),
    "abs": lambda math, x, *_: math.abs(x),
    "square": lambda math, x, *_: x * x,
    "sqrt": lambda math, x, *_: math.sqrt(x),
}
