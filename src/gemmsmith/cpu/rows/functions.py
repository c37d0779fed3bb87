"""The elementwise functions. Each takes scalars or vectors of one type, except for `select`'s condition."""

from __future__ import annotations

import math as constants
import operator
from collections.abc import Callable
from functools import partial

from ...core.dtypes import BFLOAT16, BOOLEAN, FLOAT16, FLOAT32, DType
from ...core.epilogue import ACTIVATIONS
from ...core.expression import SCAN
from ..compiler.ir import BOOL, F32, I32, I64, Type, Value, constant, select, type_of
from ..compiler.isa import Isa
from ..compiler.maths import VectorMath
from ..compiler.vectors import convert, storage_type
from . import elementary


def working_type(dtype: DType) -> Type:
    return BOOL if dtype is BOOLEAN else F32 if dtype in (FLOAT16, BFLOAT16) else type_of(dtype)


def from_storage(isa: Isa, stored: Value, dtype: DType) -> Value:
    if dtype is BOOLEAN:
        truth: Value = stored != 0
        return truth
    return convert(isa, stored, dtype, FLOAT32) if dtype in (FLOAT16, BFLOAT16) else stored


def to_storage(isa: Isa, value: Value, dtype: DType) -> Value:
    if dtype in (FLOAT16, BFLOAT16):
        return convert(isa, value, FLOAT32, dtype)
    return value.to(storage_type(dtype))


def cast(isa: Isa, value: Value, dtype: DType) -> Value:
    if dtype is BOOLEAN:
        truth: Value = value != 0
        return truth
    if value.type.is_float and not dtype.is_float and dtype.bits < 32:
        value = value.to(I32)
    value = value.to(working_type(dtype))
    return from_storage(isa, to_storage(isa, value, dtype), dtype) if dtype.is_float else value


def larger(x: Value, y: Value) -> Value:
    """NaN on either side gives NaN."""
    return select((y > x) | (y != y), y, x)


def smaller(x: Value, y: Value) -> Value:
    return select((y < x) | (y != y), y, x)


def _safe_divisor(y: Value) -> Value:
    """The hardware traps on zero, and on the least integer divided by −1."""
    return select((y == 0) | (y == -1) if y.type.kind == "signed" else y == 0, 1, y)


def _divide(_: VectorMath, x: Value, y: Value) -> Value:
    if x.type.is_float:
        quotient: Value = x / y
        return quotient
    quotient = x // _safe_divisor(y)
    return select(y == 0, 0, select(y == -1, 0 - x, quotient) if y.type.kind == "signed" else quotient)


def _remainder(_: VectorMath, x: Value, y: Value) -> Value:
    """Of integers, with the sign of `x`."""
    rest: Value = x % _safe_divisor(y)
    return rest


def _modulo(math: VectorMath, x: Value, y: Value) -> Value:
    rest = _remainder(math, x, y)
    return select((rest != 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def _shift(shift: Callable[[Value, Value], Value], _: VectorMath, x: Value, count: Value) -> Value:
    return select(count < x.type.bits, shift(x, count & (x.type.bits - 1)), 0)


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _, *arguments: function(*arguments)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **ACTIVATIONS,  # which take two parameters after x
    **{name: _plain(getattr(operator, name)) for name in ("add", "sub", "mul", "eq", "lt", "le", "xor")},
    **{name: getattr(elementary, name) for name in ("exp", "log", "sin", "cos", "erf", "floor", "ceil")},
    "gelu": elementary.gelu,
    "pow": elementary.power,
    "round": elementary.nearest,
    "round_within": lambda math, x, low, high: math.round(math.clamp(x, low, high)),  # to int32
    "and": _plain(operator.and_),
    "or": _plain(operator.or_),
    "not": _plain(operator.invert),
    "shift_left": partial(_shift, operator.lshift),
    "shift_right": partial(_shift, operator.rshift),
    "div": _divide,
    "fmod": _remainder,
    "mod": _modulo,
    "max": _plain(larger),
    "min": _plain(smaller),
    "select": _plain(select),
    "abs": lambda math, x, *_: math.abs(x) if x.type.is_float else select(x < 0, 0 - x, x),
    "sqrt": lambda math, x, *_: math.sqrt(x),
    "exp_of_negative": lambda math, x: math.exp(x),
}
# Cycles for a vector, where that is not about one.
CYCLES = dict.fromkeys((*ACTIVATIONS, "div", "exp", "exp_of_negative", "erf"), 12)
CYCLES |= {"clamp": 2, "abs": 1} | dict.fromkeys(("log", "pow", "sin", "cos", "fmod", "mod"), 80)

# How each reduction combines two values, and what it starts from as a float.
COMBINERS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "reduce_sum": (operator.add, 0.0),
    "reduce_prod": (operator.mul, 1.0),
    "reduce_max": (larger, -constants.inf),
    "reduce_min": (smaller, constants.inf),
    SCAN: (operator.add, 0.0),
}


def identity_of(op: str, dtype: DType) -> Value:
    start = COMBINERS[op][1]
    return constant(
        working_type(dtype), start if dtype.is_float else min(max(start, dtype.lowest), dtype.highest)
    )


def failure_code(term: int, index: Value) -> Value:
    """Holds both, so that the error can name the node and the index, as far as 48 bits hold it."""
    index, most = index.to(I64), (1 << 47) - 1
    code: Value = (select(index > most, most, select(index < -most, -most, index)) << 16) | (term + 1)
    return code


def read_failure(code: int) -> tuple[int, int]:
    return (code & 0xFFFF) - 1, code >> 16
