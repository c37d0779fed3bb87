"""The tiled method's two products: scoresᵀ = k · qᵀ, and resultᵀ += vᵀ · weightsᵀ.

All three operands lie in panels one vector wide, of 32-bit words: a float32, or two bfloat16 along the sum.
B and the sums have one query in each lane. A panel of A holds `lanes` rows, as a run of squares.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ..compiler.ir import F32, I64, PTR, Function, Module, Value, Variable, constant, loop, switch
from ..gemm.multipliers import Multiplier, outer_product
from ..isa.amx import TileProducts
from .kernel import Tiling
from .prefetching import streams_at
from .vectors import in_units, padded

_UNROLL = 4  # words


class Panels(NamedTuple):
    start: Value
    stride: Value

    def at(self, index: Value | int) -> Value:
        address: Value = self.start + self.stride * index
        return address

    def from_(self, index: Value) -> Panels:
        return Panels(self.at(index), self.stride)


def depth_unit(multiplier: Multiplier) -> int:
    """A product reads its operands up to a multiple of this many values."""
    return multiplier.depth * (_UNROLL if multiplier.in_registers else 1)


class Product(NamedTuple):
    multiplier: Multiplier
    tiling: Tiling
    of_values: bool  # it adds to its sums, and unless a matrix unit reads them A's squares are transposed

    def define(self, module: Module, name: str) -> Function:
        """A function of (*a, *b, *sums, rows, vectors, depth, streams). It rounds rows up to whole tiles."""
        multiplier, width = self.multiplier, self.multiplier.isa.vector_bytes
        with module.function(name, *(PTR, I64) * 3, I64, I64, I64, PTR, attributes="noinline") as function:
            a, b, sums = (Panels(*function.arguments[index : index + 2]) for index in (0, 2, 4))
            rows, vectors, depth, streams = function.arguments[6:]

            def multiply(count: int) -> None:
                panels = [b.at(vector) for vector in range(count)]
                with loop(0, rows, self.tiling.rows) as row:
                    for stream in streams_at(streams):
                        stream.advance()
                    first = a.at(in_units(row, multiplier.lanes))
                    places = [sums.at(vector) + row * width for vector in range(count)]
                    if isinstance(multiplier, TileProducts):
                        multiplier.multiply_panels(
                            [first, first + a.stride], panels, places, depth, self.of_values
                        )
                    else:
                        within = (row & (multiplier.lanes - 1)) * (4 if self.of_values else width)
                        self._multiply_tile(first + within, panels, places, depth)

            switch(vectors, {count: partial(multiply, count) for count in range(1, self.tiling.vectors + 1)})
        return function

    def _multiply_tile(self, a: Value, b: Sequence[Value], places: Sequence[Value], depth: Value) -> None:
        multiplier, vector = self.multiplier, F32 * self.multiplier.lanes
        sums = [[Variable(constant(vector, 0)) for _ in b] for _ in range(self.tiling.rows)]
        words = in_units(padded(depth, depth_unit(multiplier)), multiplier.depth)
        with loop(0, words * vector.size, _UNROLL * vector.size, lands=True) as offset:
            of_a, starts = self._reader(a, offset), [panel + offset for panel in b]
            for step in range(_UNROLL):

                def of_b(index: int, step: int = step) -> Value:
                    words: Value = (starts[index] + step * vector.size).load(vector)
                    return words

                outer_product(sums, partial(of_a, step), of_b, multiplier.multiply_add)
        for row, totals in enumerate(sums):
            for panel, total in zip(places, totals, strict=True):
                place = panel + row * vector.size
                place.store(total.value + place.load(vector) if self.of_values else total.value)

    def _reader(self, a: Value, offset: Value) -> Callable[[int, int], Value]:
        """A's operand by step and row, in the pass whose B is `offset` bytes into its panels."""
        multiplier, rows = self.multiplier, self.tiling.rows
        read, per_word, width = multiplier.read_row, multiplier.depth, multiplier.isa.vector_bytes
        if self.of_values:
            steps = [read(a + offset + step * width, rows * per_word) for step in range(_UNROLL)]
            return lambda step, row: steps[step](row * per_word)
        square = width * multiplier.lanes
        start = a + ((offset & -square) + in_units(offset & (square - 1), multiplier.lanes))
        by_row = [read(start + row * width, _UNROLL * per_word) for row in range(rows)]
        return lambda step, row: by_row[row](step * per_word)
