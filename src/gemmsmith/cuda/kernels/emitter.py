"""`core.epilogue`'s `Math` and `Inputs` for Triton, which emit operations while a kernel compiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton.language as tl

from ...core.dtypes import DType
from ...core.epilogue import finish, subtract_zero_points
from .compile_time import assemble, at_compile_time

# Adding this leaves a float32's nearest integer in its low bits, at eight times a conversion's rate.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# log₂(erfc(x / √2) / 2), highest power first. Fitted so that x times the tail is within 5e-7 on [0, 40].
_LOG_TAIL = (-0.00047340966, 0.0070853536, -0.05182967, -0.45998952, -1.1507895, -1.0000373)
# tanh(x) / x in powers of x², to 4e-9 for |x| below `_TANH_SERIES_END`.
_TANH_SERIES, _TANH_SERIES_END = (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0), 0.22


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        operands = (self, self.math.like(self, other))
        return self.math.emit(getattr(tl.tensor, name), *(reversed(operands) if reflected else operands))

    return apply


class Value:
    def __init__(self, math: TritonMath, tensor: Any) -> None:
        self.math, self.tensor = math, tensor

    __add__ = __radd__ = _operator("__add__")
    __mul__ = __rmul__ = _operator("__mul__")
    __and__ = __rand__ = _operator("__and__")
    __sub__, __rsub__ = _operator("__sub__"), _operator("__sub__", reflected=True)
    __lshift__, __rlshift__ = _operator("__lshift__"), _operator("__lshift__", reflected=True)
    __rshift__, __rrshift__ = _operator("__rshift__"), _operator("__rshift__", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("__lt__", "__le__", "__gt__", "__ge__"))
    __eq__, __ne__ = map(_operator, ("__eq__", "__ne__"))  # type: ignore[assignment]

    def __truediv__(self, other: Any) -> Value:
        return self.math.divide(self, self.math.like(self, other))

    def __rtruediv__(self, other: Any) -> Value:
        return self.math.divide(self.math.like(self, other), self)


class TritonMath:
    def __init__(self, semantic: Any, exact_division: bool) -> None:
        self._semantic, self._exact_division = semantic, exact_division

    def emit(self, builtin: Any, *arguments: Any) -> Value:
        unwrapped = (argument.tensor if isinstance(argument, Value) else argument for argument in arguments)
        return Value(self, builtin(*unwrapped, _semantic=self._semantic))

    def like(self, model: Value, x: Any) -> Value:
        return x if isinstance(x, Value) else self.emit(tl.full, (), x, model.tensor.dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        return self.emit(tl.cast, x, getattr(tl, dtype.name))

    def round(self, x: Value) -> Value:
        return self.emit(tl.cast, x + _ROUNDER, tl.int32, None, True) - _ROUNDER_BITS

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        model = if_true if isinstance(if_true, Value) else if_false
        return self.emit(tl.where, condition, self.like(model, if_true), self.like(model, if_false))

    def clamp(self, x: Value, low: Any, high: Any) -> Value:
        nan = tl.PropagateNan.ALL if x.tensor.dtype.is_floating() else tl.PropagateNan.NONE
        for limit, bound in ((tl.maximum, low), (tl.minimum, high)):
            if isinstance(bound, Value) or math.isfinite(bound):
                x = self.emit(limit, x, self.like(x, bound), nan)
        return x

    def divide(self, x: Value, y: Value) -> Value:
        if self._exact_division:
            return self.emit(tl.div_rn, *self._broadcast(x, y))
        # Activations divide by numbers near 1, where this is within two units in the last place.
        return x * self.emit(assemble, "rcp.approx.ftz.f32 $0, $1;", tl.float32, y)

    def fma(self, x: Value, y: Any, z: Any) -> Value:
        return self.emit(tl.fma, *self._broadcast(x, self.like(x, y), self.like(x, z)))

    def abs(self, x: Value) -> Value:
        return self.emit(tl.abs, x)

    def sqrt(self, x: Value) -> Value:
        return self.emit(tl.sqrt_rn, x)

    def exp(self, x: Value) -> Value:
        return self.emit(tl.exp2, x * math.log2(math.e))

    def log1p(self, x: Value) -> Value:
        return self.emit(tl.log, x + 1.0)

    def tanh(self, x: Value) -> Value:
        size = self.abs(x)
        small = self.exp(size * -2.0)
        far = (1.0 - small) / (1.0 + small)
        near = x * self._polynomial(x * x, _TANH_SERIES)
        return self.select(size < _TANH_SERIES_END, near, self.select(x < 0.0, 0.0 - far, far))

    def normal_tail(self, x: Value) -> Value:
        return self.emit(tl.exp2, self._polynomial(x, _LOG_TAIL))

    def _polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        total = self.like(x, coefficients[0])
        for coefficient in coefficients[1:]:
            total = self.fma(x, total, coefficient)
        return total

    def _broadcast(self, *values: Value) -> list[Value]:
        widest = values[0].tensor
        for value in values[1:]:
            widest, _ = tl.broadcast(widest, value.tensor, _semantic=self._semantic)
        return [Value(self, tl.broadcast(v.tensor, widest, _semantic=self._semantic)[0]) for v in values]


class TritonInputs:
    def __init__(self, math: TritonMath, values: Mapping[str, Any]) -> None:
        self._math, self._values = math, values

    def term(self, name: str) -> Value:
        return Value(self._math, self._values[name])

    def scalar(self, name: str, dtype: DType) -> Value:
        return self._math.cast(self.term(name), dtype)

    def previous(self) -> Value:
        return self.term("previous")

    def optional(self, name: str, dtype: DType) -> Value | None:
        return self.scalar(name, dtype) if name in self._values else None


@at_compile_time
def nearest_integer(x: Any, _semantic: Any = None) -> Any:
    emitter = TritonMath(_semantic, exact_division=True)
    return emitter.round(Value(emitter, x)).tensor


@at_compile_time
def apply_formula(formula: Any, sums: Any, terms: Any, scalars: Any, _semantic: Any = None) -> Any:
    """The values to store for a tile of raw sums. `terms` and `scalars` are those that `formula` names."""
    formula = getattr(formula, "value", formula)
    epilogue = formula.epilogue
    emitter = TritonMath(_semantic, exact_division=epilogue.rounding is not None)
    inputs = TritonInputs(
        emitter, dict(zip(formula.terms + formula.scalars, (*terms, *scalars), strict=True))
    )
    names = ("depth", "row_sum", "column_sum", "a_zero", "b_zero")
    x = emitter.cast(Value(emitter, sums), epilogue.total)
    x = subtract_zero_points(x, *(inputs.optional(name, epilogue.total) for name in names))
    return finish(emitter, epilogue, x, inputs).tensor
