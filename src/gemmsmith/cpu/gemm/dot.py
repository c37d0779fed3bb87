"""The microkernel for a B whose columns are contiguous: vectors run along K, and are reduced at the end."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

from ...core.dtypes import DType
from ..compiler.ir import (
    I64,
    PTR,
    Function,
    Module,
    Type,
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
from ..compiler.isa import Isa
from ..compiler.vectors import (
    add_lanes,
    convert,
    first_lanes,
    load_lanes,
    load_masked,
    round_down,
    storage_type,
)
from ..host.memory import CACHE_LINE
from .multipliers import Multiplier, outer_product
from .records import Work, entry_of

_FEWEST_ALIGNED_STEPS = 16  # that repay the extra one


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
            work = Work(function.arguments[0], hoisted=True)
            rows = [entry_of(work.a_rows, row) + work.a_offset for row in range(height)]
            offsets = [Variable(work.b_stride * i) for i in range(self.columns)]
            with loop(0, work.columns, self.columns) as first:
                # Columns past the edge repeat the last, and their sums are never read.
                with when(first + self.columns > work.columns):
                    for i, offset in enumerate(offsets):
                        offset.set(minimum(i, work.columns - 1 - first) * work.b_stride)
                columns = [work.b + first * work.b_stride + offset.value for offset in offsets]
                totals = add_lanes(self._sum_along_k(work, rows, columns))
                size, lanes = self.multiplier.sums.itemsize, self.multiplier.lanes
                for row in range(height):
                    start = row * self.columns
                    source = start // lanes
                    pair = totals[source], totals[min(source + 1, len(totals) - 1)]
                    value = shuffle(*pair, range(start % lanes, start % lanes + self.columns))
                    target = work.sums + (work.job.scratch.sums_stride * row + first * size)
                    # Adding zero also clears a zero's sign, which could depend on the alignment.
                    target.store(value + select(work.resume != 0, target.load(value.type), 0.0))
        return function

    def _sum_along_k(self, work: Work, rows: list[Value], columns: list[Value]) -> list[Value]:
        multiplier, lanes = self.multiplier, self.multiplier.lanes
        vector = type_of(multiplier.sums) * lanes
        sums = [[Variable(constant(vector, 0)) for _ in columns] for _ in rows]

        def step(k: Value, load: Callable[[Value, Type], Value] = Value.load) -> None:
            def a(row: int) -> Value:
                return load(rows[row] + k * vector.element.size, vector)

            def b(column: int) -> Value:
                stored = load(columns[column] + k * self.element.itemsize, storage_type(self.element) * lanes)
                return convert(self.isa, stored, self.element, multiplier.sums)

            outer_product(sums, a, b, multiplier.multiply_add)

        depth, head = work.depth, constant(I64, 0)
        if self.element.bits in self.isa.masked_bits:
            head = self._unaligned_head(work, rows[0], columns[0])
            with when(head > 0):
                step(head - lanes, functools.partial(load_masked, mask=~first_lanes(lanes - head, lanes)))
        per_line, distance = max(lanes, CACHE_LINE // self.element.itemsize), work.job.prefetch.distance
        lines, vectors = (head + round_down(depth - head, unit) for unit in (per_line, lanes))
        with loop(head, lines, per_line) as k:
            with when(distance != 0) if self.isa.switches_prefetches else nullcontext():
                for column in columns:
                    (column + k * self.element.itemsize + distance).prefetch(2)
            for offset in range(0, per_line, lanes):
                step(k + offset)
        if per_line > lanes:
            with loop(lines, vectors, lanes) as k:
                step(k)
        with when(vectors < depth):
            step(vectors, functools.partial(load_lanes, self.isa, count=depth - vectors))
        return [total.value for row in sums for total in row]

    def _unaligned_head(self, work: Work, row: Value, column: Value) -> Value:
        """The values of k before the larger operand's vectors are aligned, which NumPy's seldom are at once.

        Taking them in a vector's last lanes rotates all the lanes, and `add_lanes` gives the same bits.
        """
        lanes = self.multiplier.lanes
        start = select(
            work.job.m > work.job.n,
            row.to(I64) // self.multiplier.sums.itemsize,
            column.to(I64) // self.element.itemsize,
        )
        return select(work.depth >= _FEWEST_ALIGNED_STEPS * lanes, (0 - start) & (lanes - 1), 0)
