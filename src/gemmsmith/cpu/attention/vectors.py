"""Reading and writing the caller's rows a vector at a time, whatever their type and step."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...core.dtypes import FLOAT32, DType
from ..compiler.ir import F32, U8, Operand, Type, Value, constant, loop, select, when
from ..compiler.isa import Isa
from ..compiler.vectors import convert, load_lanes, round_down, storage_type, store_lanes
from .records import Form

HIDDEN = -math.inf  # the score of a key that a row does not see


class Span(NamedTuple):
    """One vector's columns."""

    start: Value
    length: Value | None = None  # if they do not fill it


def spans(length: Value, lanes: int) -> Iterator[Span]:
    """A `for` over this emits its body twice: in a loop over whole vectors, and for a last, partial one."""
    whole = round_down(length, lanes)
    with loop(0, whole, lanes, lands=True) as start:
        yield Span(start)
    with when(whole < length):
        yield Span(whole, length - whole)


class Row(NamedTuple):
    isa: Isa
    form: Form
    start: Value
    step: Value

    def read(self, span: Span, dtype: DType = FLOAT32) -> Value:
        """One register of `dtype`, viewed as float32. Lanes past the span are zero."""
        values = self._load(span, storage_type(self.form.dtype) * self.isa.lanes(dtype))
        return convert(self.isa, values, self.form.dtype, dtype).view(F32)

    def read_mask(self, span: Span) -> Value:
        """What to add to the scores. Lanes past the span mean nothing."""
        if self.form.dtype.is_float:
            return self.read(span)
        return select(self._load(span, U8 * self.isa.lanes(FLOAT32)) == 0, constant(F32, HIDDEN), 0.0)

    def write(self, span: Span, values: Value) -> None:
        stored = convert(self.isa, values, FLOAT32, self.form.dtype)
        store_lanes(self.isa, self.address(span.start), stored, span.length, self._spacing)

    def address(self, column: Operand) -> Value:
        address: Value = self.start + column * (
            self.form.dtype.itemsize if self.form.contiguous else self.step
        )
        return address

    @property
    def _spacing(self) -> Value | None:
        return None if self.form.contiguous else self.step

    def _load(self, span: Span, type: Type) -> Value:
        return load_lanes(self.isa, self.address(span.start), type, span.length, self._spacing)


def any_lane(condition: Value) -> Value:
    found: Value = condition.view(Type("unsigned", condition.type.lanes) * 1).lane(0) != 0
    return found


def padded(size: Value, unit: int) -> Value:
    """Rounded up to a multiple of a power of two."""
    rounded: Value = (size + (unit - 1)) & -unit
    return rounded


def in_units(size: Value, unit: int) -> Value:
    """Divided by a power of two, for a size that is not negative."""
    quotient: Value = size >> (unit.bit_length() - 1)
    return quotient
