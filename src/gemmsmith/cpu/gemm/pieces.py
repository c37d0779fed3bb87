"""float32 as the sum of two bfloat16 pieces, for `fast_math="split"`.

Each 32 values of k become 16 words of high pieces, then 16 of low ones, so they keep their size. Word j holds
values j and j + 16, in A and in B alike, which takes no shuffles.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ..compiler.ir import F32, PTR, U32, Module, Value, loop, minimum, select, when
from ..compiler.isa import Isa
from ..compiler.vectors import round_down
from .records import Work

HALF = 16
_VECTOR = F32 * HALF
# Scaling by this before cutting the low bits off is nearly rounding. Adding to the bits could lose a NaN.
_ROUNDING = 1 + 2**-8.5


def _pieces(first: Value, second: Value) -> tuple[Value, Value]:
    def rounded(x: Value) -> Value:
        bits: Value = (x * _ROUNDING).view(U32) & 0xFFFF0000
        return bits

    high = rounded(first), rounded(second)
    low = rounded(first - high[0].view(F32)), rounded(second - high[1].view(F32))
    return (high[0] >> 16) | high[1], (low[0] >> 16) | low[1]


def split_row(start: Value, depth: Value) -> None:
    """In place, in a staged row that is padded with zeros."""
    with loop(0, depth * F32.size, 2 * _VECTOR.size) as offset:
        places = start + offset, start + offset + _VECTOR.size
        for place, words in zip(places, _pieces(*(each.load(_VECTOR) for each in places)), strict=True):
            place.store(words)


@dataclass(frozen=True)
class SplitB:
    """Splits float32 panels at `work.b_source` into panels at `work.b`."""

    isa: Isa
    exports: ClassVar[tuple[str, ...]] = ("expand_b",)

    def build(self, module: Module) -> None:
        with module.function("expand_b", PTR, exported=True) as function:
            work = Work(function.arguments[0], hoisted=True)
            depth = work.depth
            whole = round_down(depth, 2 * HALF)
            with loop(0, work.columns, HALF) as column:
                panel = column // HALF
                source, target = work.b_source + panel * work.b_source_stride, work.b + panel * work.b_stride

                def split(k: Value, ragged: bool) -> None:
                    def load(row: Value) -> Value:
                        read = minimum(row, depth - 1) if ragged else row
                        values: Value = (source + read * _VECTOR.size).load(_VECTOR)
                        return select(row < depth, values, 0.0) if ragged else values

                    with loop(k, k + HALF) as row:
                        high, low = _pieces(load(row), load(row + HALF))
                        (target + row * _VECTOR.size).store(high)
                        (target + (row + HALF) * _VECTOR.size).store(low)

                with loop(0, whole, 2 * HALF) as k:
                    split(k, False)
                with when(whole < depth):
                    split(whole, True)
