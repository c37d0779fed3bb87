"""`core.epilogue`'s `Math` for Triton, which emits operations while a kernel compiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import triton.language as tl

from ...core.dtypes import DType
from ..formula import CardMath, apply_formula, divides_exactly
from .compile_time import assemble, at_compile_time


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


class TritonMath(CardMath):
    def __init__(self, semantic: Any, exact_division: bool) -> None:
        self._semantic, self._exact_division = semantic, exact_division

    def emit(self, builtin: Any, *arguments: Any) -> Value:
        unwrapped = (argument.tensor if isinstance(argument, Value) else argument for argument in arguments)
        return Value(self, builtin(*unwrapped, _semantic=self._semantic))

    def like(self, model: Value, x: Any) -> Value:
        return x if isinstance(x, Value) else self.emit(tl.full, (), x, model.tensor.dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        return self.emit(tl.cast, x, getattr(tl, dtype.name))

    def bits(self, x: Value) -> Value:
        return self.emit(tl.cast, x, tl.int32, None, True)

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
        return x * self.emit(assemble, "rcp.approx.ftz.f32 $0, $1;", tl.float32, y)

    def fma(self, x: Value, y: Any, z: Any) -> Value:
        return self.emit(tl.fma, *self._broadcast(x, self.like(x, y), self.like(x, z)))

    def abs(self, x: Value) -> Value:
        return self.emit(tl.abs, x)

    def sqrt(self, x: Value) -> Value:
        return self.emit(tl.sqrt_rn, x)

    def exp2(self, x: Value) -> Value:
        return self.emit(tl.exp2, x)

    def log2(self, x: Value) -> Value:
        return self.emit(tl.log2, x)

    def _broadcast(self, *values: Value) -> list[Value]:
        widest = values[0].tensor
        for value in values[1:]:
            widest, _ = tl.broadcast(widest, value.tensor, _semantic=self._semantic)
        return [Value(self, tl.broadcast(v.tensor, widest, _semantic=self._semantic)[0]) for v in values]


@at_compile_time
def finish_tile(formula: Any, sums: Any, terms: Any, scalars: Any, _semantic: Any = None) -> Any:
    """The values to store for a tile of raw sums. `terms` and `scalars` are those that `formula` names."""
    formula = getattr(formula, "value", formula)
    emitter = TritonMath(_semantic, divides_exactly(formula))
    values = [Value(emitter, tensor) for tensor in (*terms, *scalars)]
    return apply_formula(emitter, formula, Value(emitter, sums), values).tensor
