"""`core.epilogue`'s `Math` in PTX."""

from __future__ import annotations

import math
from typing import Any

from ...core.dtypes import FLOAT32, INT32, DType
from ..formula import CardMath
from .builder import Predicate, Ptx, Value, known, suffix


class PtxMath(CardMath):
    def __init__(self, ptx: Ptx) -> None:
        self._ptx = ptx

    def cast(self, x: Value, dtype: DType) -> Value:
        return x.to(dtype)

    def bits(self, x: Value) -> Value:
        return self._ptx.compute("mov.b32", INT32, x)

    def select(self, condition: Predicate, if_true: Any, if_false: Any) -> Value:
        return self._ptx.select(condition, if_true, if_false)

    def clamp(self, x: Value, low: Any, high: Any) -> Value:
        kind = "NaN.f32" if x.dtype.is_float else suffix(x.dtype)
        for limit, bound in (("max", low), ("min", high)):
            if known(bound) not in (-math.inf, math.inf):
                x = self._ptx.compute(f"{limit}.{kind}", x.dtype, x, x.text_of(bound))
        return x

    def fma(self, x: Value, y: Any, z: Any) -> Value:
        return x + z if known(y) == 1 else self._real("fma.rn", x, y, z)

    def abs(self, x: Value) -> Value:
        return self._real("abs", x)

    def sqrt(self, x: Value) -> Value:
        return self._real("sqrt.rn", x)

    def exp2(self, x: Value) -> Value:
        return self._real("ex2.approx.ftz", x)

    def log2(self, x: Value) -> Value:
        return self._real("lg2.approx.ftz", x)

    def _real(self, name: str, x: Value, *others: Any) -> Value:
        return self._ptx.compute(f"{name}.f32", FLOAT32, x, *map(x.text_of, others))
