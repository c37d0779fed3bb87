"""The epilogue's `Math` as OpenCL C: each operation appends one statement that names its result."""

from __future__ import annotations

import math

from ..core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from ..core.polynomials import LOG_TAIL, polynomial

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}


def c_type(dtype: DType) -> str:
    """A 16-bit float is held as its bits, since few devices can compute with one."""
    if dtype is FLOAT32:
        return "float"
    return ("" if dtype.kind == "signed" else "u") + _INTEGERS[8 * dtype.itemsize]


def wrapping(dtype: DType, left: str, operator: str, right: str) -> str:
    """An expression in which integers wrap. Signed overflow is undefined in C, so it is done unsigned."""
    if dtype.is_float:
        return f"{left} {operator} {right}"
    unsigned = "ulong" if dtype.bits == 64 else "uint"
    return f"({c_type(dtype)})(({unsigned}){left} {operator} ({unsigned}){right})"


class Value:
    def __init__(self, emitter: Emitter, name: str, dtype: DType) -> None:
        self._emitter, self.name, self.dtype = emitter, name, dtype

    def text_of(self, other: Operand) -> str:
        """`other` in C, where a number takes this value's type."""
        if isinstance(other, Value):
            return other.name
        if not self.dtype.is_float:
            return f"({c_type(self.dtype)})({other}L)"
        return f"({'-' if other < 0 else ''}INFINITY)" if math.isinf(other) else f"({float(other)!r}f)"

    def _apply(self, left: Operand, operator: str, right: Operand) -> Value:
        first, second = self.text_of(left), self.text_of(right)
        if operator in ("+", "-", "*", "<<"):
            return self._emitter.value(self.dtype, wrapping(self.dtype, first, operator, second))
        dtype = self.dtype if operator in ("/", ">>", "&") else INT32
        return self._emitter.value(dtype, f"{first} {operator} {second}")

    def __add__(self, other: Operand) -> Value:
        return self._apply(self, "+", other)

    def __sub__(self, other: Operand) -> Value:
        return self._apply(self, "-", other)

    def __rsub__(self, other: Operand) -> Value:
        return self._apply(other, "-", self)

    def __mul__(self, other: Operand) -> Value:
        return self._apply(self, "*", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._apply(self, "/", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._apply(other, "/", self)

    def __lshift__(self, other: Operand) -> Value:
        return self._apply(self, "<<", other)

    def __rlshift__(self, other: Operand) -> Value:
        return self._apply(other, "<<", self)

    def __rshift__(self, other: Operand) -> Value:
        return self._apply(self, ">>", other)

    def __and__(self, other: Operand) -> Value:
        return self._apply(self, "&", other)

    def __lt__(self, other: Operand) -> Value:
        return self._apply(self, "<", other)

    def __gt__(self, other: Operand) -> Value:
        return self._apply(self, ">", other)

    def __le__(self, other: Operand) -> Value:
        return self._apply(self, "<=", other)

    def __ge__(self, other: Operand) -> Value:
        return self._apply(self, ">=", other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._apply(self, "==", other)

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | float


class Emitter:
    def __init__(self) -> None:
        self.statements: list[str] = []

    def value(self, dtype: DType, expression: str) -> Value:
        name = f"v{len(self.statements)}"
        self.statements.append(f"const {c_type(dtype)} {name} = {expression};")
        return Value(self, name, dtype)

    def _call(self, function: str, x: Value, *others: Operand) -> Value:
        return self.value(x.dtype, f"{function}({', '.join(map(x.text_of, (x, *others)))})")

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype is dtype:
            return x
        if x.dtype in (FLOAT16, BFLOAT16):
            return self.cast(self.value(FLOAT32, f"from_{x.dtype.tag}({x.name})"), dtype)
        if dtype in (FLOAT16, BFLOAT16):
            return self.value(dtype, f"to_{dtype.tag}({self.cast(x, FLOAT32).name})")
        return self.value(dtype, f"({c_type(dtype)}){x.name}")

    def round(self, x: Value) -> Value:
        # Adding 1.5 · 2²³ leaves the nearest integer in the low bits, and is faster than a conversion.
        return self.value(INT32, f"as_int({x.name} + 0x1.8p23f) - 0x4B400000")

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        return self.value(
            typed.dtype, f"{condition.name} ? {typed.text_of(if_true)} : {typed.text_of(if_false)}"
        )

    def clamp(self, x: Value, low: Operand, high: Operand) -> Value:
        raised = self.select(x < low, low, x)
        return self.select(raised > high, high, raised)

    def fma(self, x: Value, y: Operand, z: Operand) -> Value:
        return self._call("fma", x, y, z)

    def abs(self, x: Value) -> Value:
        return self._call("fabs", x)

    def sqrt(self, x: Value) -> Value:
        return self._call("sqrt", x)

    def tanh(self, x: Value) -> Value:
        return self._call("tanh", x)

    def exp(self, x: Value) -> Value:
        return self._call("exp", x)

    def log1p(self, x: Value) -> Value:
        return self._call("log1p", x)

    def normal_tail(self, x: Value) -> Value:
        return self._call("exp2", polynomial(self, x, LOG_TAIL))
