"""The microkernel for a B whose columns are contiguous: vectors run along K, and are reduced at the end."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar

from ...core.dtypes import DType
from ..ir import (
    PTR,
    Function,
    Module,
    Value,
    Variable,
    constant,
    loop,
    minimum,
    select,
    shuffle,
    switch,
    type_of,
    when,
)
from ..isa.base import Isa
from ..job import Work, entry_of
from ..layout import CACHE_LINE
from .multipliers import Multiplier, outer_product
from .vectors import convert, load_lanes, round_down, storage_type


@dataclass(frozen=True)
class Dots:
    multiplier: Multiplier
    rows: int
    columns: int
    element: DType  # of B
    exports: ClassVar[tuple[str, ...]] = ("multiply",)

    @property
    def isa(self) -> Isa:
        return self.multiplier.isa

    def build(self, module: Module) -> None:
        heights = {rows: self._define(module, rows) for rows in range(1, self.rows + 1)}
        with module.function("multiply", PTR, exported=True) as function:
            work = Work(function.arguments[0])
            switch(work.rows, {rows: functools.partial(run, work.address) for rows, run in heights.items()})

    def _define(self, module: Module, height: int) -> Function:
        with module.function(f"dots_{height}", PTR, attributes="noinline") as function:
            work = Work(function.arguments[0])
            rows = [entry_of(work.a_rows, row) + work.a_offset for row in range(height)]
            with loop(0, work.columns, self.columns) as first:
                # Columns past the edge repeat the last, and their sums are never read.
                columns = [
                    work.b + minimum(first + i, work.columns - 1) * work.b_stride for i in range(self.columns)
                ]
                totals = _add_lanes(self._sum_along_k(work, rows, columns))
                size, lanes = self.multiplier.sums.itemsize, self.multiplier.lanes
                for row in range(height):
                    start = row * self.columns
                    source = start // lanes
                    pair = totals[source], totals[min(source + 1, len(totals) - 1)]
                    value = shuffle(*pair, range(start % lanes, start % lanes + self.columns))
                    target = work.sums + (work.job.sums_stride * row + first * size)
                    target.store(select(work.resume != 0, value + target.load(value.type), value))
        return function

    def _sum_along_k(self, work: Work, rows: list[Value], columns: list[Value]) -> list[Value]:
        multiplier, lanes = self.multiplier, self.multiplier.lanes
        vector = type_of(multiplier.sums) * lanes
        sums = [[Variable(constant(vector, 0)) for _ in columns] for _ in rows]

        def step(k: Value, count: Value | None) -> None:
            def a(row: int) -> Value:
                return load_lanes(self.isa, rows[row] + k * vector.element.size, vector, count)

            def b(column: int) -> Value:
                address = columns[column] + k * self.element.itemsize
                stored = load_lanes(self.isa, address, storage_type(self.element) * lanes, count)
                return convert(self.isa, stored, self.element, multiplier.sums)

            outer_product(sums, a, b, multiplier.multiply_add)

        depth, per_line = work.depth, max(lanes, CACHE_LINE // self.element.itemsize)
        lines, vectors = round_down(depth, per_line), round_down(depth, lanes)
        distance = work.job.prefetch_distance
        with loop(0, lines, per_line) as k:
            with when(distance != 0):
                for column in columns:
                    (column + k * self.element.itemsize + distance).prefetch(2)
            for offset in range(0, per_line, lanes):
                step(k + offset, None)
        if per_line > lanes:
            with loop(lines, vectors, lanes) as k:
                step(k, None)
        with when(vectors < depth):
            step(vectors, depth - vectors)
        return [total.value for row in sums for total in row]


def _add_lanes(vectors: list[Value]) -> list[Value]:
    """Each vector's sum, packed in order into as few vectors as hold them.

    Every sum is formed by adding halves, whatever it is packed with, so its bits do not depend on the tile.
    """
    lanes = vectors[0].type.lanes
    width = lanes
    while width > 1:
        half = width // 2
        low = [start + lane for start in range(0, 2 * lanes, width) for lane in range(half)]
        pairs = [(vectors[i], vectors[min(i + 1, len(vectors) - 1)]) for i in range(0, len(vectors), 2)]
        vectors = [shuffle(*pair, low) + shuffle(*pair, (lane + half for lane in low)) for pair in pairs]
        width = half
    return vectors
