"""Rounding quotients to integers, as quantising does."""

from __future__ import annotations

import operator
from collections.abc import Callable

from .ir import I32, Operand, Value, Variable, branch, constant, intrinsic
from .isa import Isa
from .maths import VectorMath
from .vectors import reduce_lanes

_MODERATE = 2.0**90  # with a divisor between this and its reciprocal, no step that matters underflows


class Divisor:
    """Dividing 512 bits is slow. A product by the reciprocal, refined once, is the very same quotient.

    See Brisebarre, Muller and Raina, doi:10.1109/TC.2004.37. Make one outside the loop that uses it.
    """

    def __init__(self, isa: Isa, by: Value, low: Operand, high: Operand) -> None:
        """`low` and `high` are whole, and bound the results."""
        self._math, self._by, self._bounds = VectorMath(isa), by, (low, high)
        self._divides = isa.vector_bytes < 64
        if not self._divides:
            moderate = ((by > 1 / _MODERATE) & (by < _MODERATE)).to(I32)
            self._moderate = (reduce_lanes(moderate, operator.and_) if by.type.lanes else moderate) != 0
            self._prepared = 1.0 / by, 0.0 - by, by * low, by * high

    def round(self, x: Value, spread: Callable[[Value], Value] | None = None, bounded: bool = False) -> Value:
        """`spread` takes the divisor's lanes to those of `x`. If `bounded`, a moderate one needs no clamp."""
        math, lanes = self._math, x.type.lanes

        def wide(value: Value) -> Value:
            return spread(value) if spread else value if value.type.lanes else value.splat(lanes)

        def divided() -> Value:
            low, high = (wide(each) if isinstance(each, Value) else each for each in self._bounds)
            return math.round(math.clamp(x / wide(self._by), low, high))

        if self._divides:
            return divided()
        levels = Variable(constant(I32 * lanes, 0))
        with branch(self._moderate) as (usually, rarely):
            with usually:
                inverse, negated, low, high = map(wide, self._prepared)
                within = x if bounded else math.clamp(x, low, high)
                rough = within * inverse
                remainder = intrinsic("fma", rough, negated, within)
                levels.set(math.round(intrinsic("fma", remainder, inverse, rough)))
            with rarely:
                levels.set(divided())
        return levels.value
