"""Exact 8-bit products on hardware that multiplies pairs of int16."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ...core.dtypes import INT16
from ..compiler.ir import I16, I32, U16, Value, call, shuffle
from ..compiler.vectors import round_down
from .layout import Format
from .multipliers import Multiplier
from .tile import Sums, Tile


@dataclass(frozen=True)
class PairProducts(Multiplier):
    """Exact 8-bit products from pairs of int16, for hardware whose 8-bit instructions saturate."""

    # The even bytes of a word widen with fewer instructions than its first two do.
    a_order: ClassVar[tuple[int, ...]] = (0, 2, 1, 3)
    a_in_place: ClassVar[bool] = False

    def widening_cycles(self, weights: Format) -> float:
        return 0.0 if weights.layout.element is INT16 else 0.55 * self.cycles

    def widen(self, units: Value, weights: Format, part: int, zeros: Value | None) -> Value:
        halves = units.view(I16)
        if weights.layout.element.bits == 4:
            halves = (halves.view(U16) >> (part % 2 * 8 + part // 2 * 4)) & 0xF
        elif weights.layout.element.bits == 8:
            halves = (halves if part else halves << 8) >> 8
        return halves.view(I32)

    def pair_sums(self, a: Value, b: Value) -> Value:
        if self.instruction:
            return call(self.instruction, I32 * self.lanes, a.view(I16), b.view(I16))
        products = a.view(I16).to(I32) * b.view(I16).to(I32)
        even, odd = (shuffle(products, None, range(side, 2 * self.lanes, 2)) for side in (0, 1))
        result: Value = even + odd
        return result

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        return self.isa.pin(total + self.pair_sums(a, b))


@dataclass(frozen=True)
class CrossedPairs(PairProducts):
    """Winograd's inner product: ax·bx + ay·by = (ax + by)(ay + bx) − ax·ay − bx·by.

    It takes as many instructions as `PairProducts`, but half as many multiplications, and additions run on
    every pipe. The last two terms belong to one operand each, so staging and widening sum them once and
    leave them after each row and each panel. It wraps on the way, and is exact at the end.
    """

    trailers: ClassVar[bool] = True

    def unroll(self, weights: Format) -> int:
        return 4

    def multiply_tile(self, tile: Tile) -> Sums:
        sums, word, pin = self.zeros(tile), I32 * self.lanes, self.isa.pin

        def multiply_step(k: Value) -> None:
            b = [
                [tile.load_b(v, k + offset, word).view(I16) for offset in (0, 2)] for v in range(tile.vectors)
            ]
            for row, totals in enumerate(sums):
                ax, ay = (self.broadcast(tile.a(row) + k * 2 + offset).view(I16) for offset in (0, 4))
                # All of a row's additions, then its multiplications: the order that keeps the pipes fullest.
                crossed = [(pin(ax + by), pin(ay + bx)) for bx, by in b]
                products = [pin(self.pair_sums(*factors)) for factors in crossed]
                for total, product in zip(totals, products, strict=True):
                    total.set(pin(total.value + product))

        tile.along_k(4, self.unroll(tile.reading.weights), multiply_step)
        end = round_down(tile.work.depth + 3, 4)
        for row, totals in enumerate(sums):
            of_row = self.broadcast(tile.a(row) + end * 2)
            for vector, total in enumerate(totals):
                total.set(total.value - of_row - tile.load_b(vector, end, word))
        return sums
