"""What Triton's and PTX's epilogues share: the formula's inputs, and the functions that a card lacks."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..core.dtypes import DType
from ..core.epilogue import ROUNDER, ROUNDER_BITS, Math, Value, finish, subtract_zero_points
from ..core.polynomials import LOG_TAIL, polynomial
from .launch import Formula

# tanh(x) / x in powers of x², to 4e-9 for |x| below `_TANH_SERIES_END`.
_TANH_SERIES, _TANH_SERIES_END = (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0), 0.22


class CardMath(Math, ABC):
    """The part of `Math` that is built from a card's own instructions."""

    @abstractmethod
    def bits(self, x: Value) -> Value:
        """A float32's bits, as an int32."""

    @abstractmethod
    def exp2(self, x: Value) -> Value: ...

    @abstractmethod
    def log2(self, x: Value) -> Value: ...

    def round(self, x: Value) -> Value:
        return self.bits(x + ROUNDER) - ROUNDER_BITS

    def exp(self, x: Value) -> Value:
        return self.exp2(x * math.log2(math.e))

    def log1p(self, x: Value) -> Value:
        return self.log2(x + 1.0) * math.log(2)

    def tanh(self, x: Value) -> Value:
        size = self.abs(x)
        small = self.exp(size * -2.0)
        far = (1.0 - small) / (1.0 + small)
        near = x * polynomial(self, x * x, _TANH_SERIES)
        return self.select(size < _TANH_SERIES_END, near, self.select(x < 0.0, 0.0 - far, far))

    def normal_tail(self, x: Value) -> Value:
        return self.exp2(polynomial(self, x, LOG_TAIL))


class _Inputs:
    def __init__(self, emitter: Math, values: dict[str, Value]) -> None:
        self._math, self._values = emitter, values

    def term(self, name: str) -> Value:
        return self._values[name]

    def scalar(self, name: str, dtype: DType) -> Value:
        return self._math.cast(self.term(name), dtype)

    def previous(self) -> Value:
        return self.term("previous")

    def optional(self, name: str, dtype: DType) -> Value | None:
        return self.scalar(name, dtype) if name in self._values else None


def divides_exactly(formula: Formula) -> bool:
    """Activations divide by numbers near 1, where a reciprocal is within two units in the last place."""
    return formula.epilogue.rounding is not None


def apply_formula(emitter: Math, formula: Formula, sums: Value, values: Sequence[Value]) -> Value:
    """What to store for raw sums, given the terms and then the scalars that `formula` names."""
    epilogue = formula.epilogue
    inputs = _Inputs(emitter, dict(zip(formula.terms + formula.scalars, values, strict=True)))
    names = ("depth", "row_sum", "column_sum", "a_zero", "b_zero")
    x = emitter.cast(sums, epilogue.total)
    x = subtract_zero_points(x, *(inputs.optional(name, epilogue.total) for name in names))
    return finish(emitter, epilogue, x, inputs)
