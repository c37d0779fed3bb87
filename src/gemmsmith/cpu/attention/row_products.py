"""The dot method's products: a few float32 rows in scratch, times a block of the caller's cache in place."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from ..compiler.ir import F32, Value, Variable, constant, loop, minimum, select, when
from ..compiler.vectors import add_lanes, part
from ..gemm.multipliers import Multiplier
from ..host.memory import CACHE_LINE
from .records import Form
from .vectors import HIDDEN, Row, Span, spans

WIDEST = 8  # rows or vectors of the matrix in a tile


class Matrix(NamedTuple):
    first: Row
    stride: Value
    rows: Value
    columns: Value

    def row(self, index: Value) -> Row:
        return self.first._replace(start=self.first.start + index * self.stride)

    def transposed(self) -> Matrix:
        """Of one whose columns are contiguous."""
        first = self.first._replace(form=Form(self.first.form.dtype), step=self.stride)
        return Matrix(first, self.first.step, self.columns, self.rows)


class Hiding(NamedTuple):
    """If `wanted`, a hidden key must add nothing, rather than zero times its value."""

    wanted: Value
    scores: Sequence[Value]  # for each row


class RowProducts:
    """Each adds to `sums`, and runs its vectors along whichever of the matrix's axes is contiguous."""

    def __init__(self, multiplier: Multiplier, height: int, block: int) -> None:
        self._multiply_add, self._vector, self._block = multiplier.multiply_add, F32 * multiplier.lanes, block
        self._width = min(WIDEST, 1 << (multiplier.isa.registers * 5 // 8 // height).bit_length() - 1)

    def times(self, rows: Sequence[Value], matrix: Matrix, sums: Sequence[Value], hiding: Hiding) -> None:
        if matrix.first.form.transposed:
            self._dots(rows, matrix.transposed(), sums, self._ahead(matrix), hiding)
        else:
            self._combinations(rows, matrix, sums, self._ahead(matrix), hiding)

    def times_transpose(self, rows: Sequence[Value], matrix: Matrix, sums: Sequence[Value]) -> None:
        if matrix.first.form.transposed:
            self._combinations(rows, matrix.transposed(), sums, self._ahead(matrix), None)
        else:
            self._dots(rows, matrix, sums, self._ahead(matrix), None)

    def _ahead(self, matrix: Matrix) -> Value:
        """Every load prefetches its place in the next block, which doubles Zen 4's rate on a long cache."""
        distance: Value = matrix.stride * self._block
        return distance

    def _zeros(self, rows: int, columns: int) -> list[list[Variable]]:
        return [[Variable(constant(self._vector, 0)) for _ in range(columns)] for _ in range(rows)]

    def _dots(
        self,
        rows: Sequence[Value],
        matrix: Matrix,
        sums: Sequence[Value],
        ahead: Value,
        hiding: Hiding | None,
    ) -> None:
        """Each row with each of the matrix's. The last of those is repeated to fill a tile."""
        vector, width = self._vector, self._width
        with loop(0, matrix.rows, width) as first:
            others = [matrix.row(minimum(first + index, matrix.rows - 1)) for index in range(width)]
            totals = self._zeros(len(rows), width)
            for span in spans(matrix.columns, vector.lanes):
                held = [(row + span.start * 4).load(vector) for row in rows]
                hidden = [
                    (row + span.start * 4).load(vector) == HIDDEN for row in (hiding.scores if hiding else ())
                ]
                for index, other in enumerate(others):
                    values = other.read(span)
                    (other.address(span.start) + ahead).prefetch(2)
                    for member, own in enumerate(held):
                        total, seen = (
                            totals[member][index],
                            select(hidden[member], 0.0, values) if hiding else values,
                        )
                        total.set(self._multiply_add(total.value, own, seen))
            packed, run = (
                add_lanes([total.value for row in totals for total in row]),
                min(width, vector.lanes),
            )
            for start in range(0, len(rows) * width, run):
                dots = part(packed[start // vector.lanes], start % vector.lanes, run)
                _add_to(sums[start // width] + (first + start % width) * 4, dots)

    def _combinations(
        self,
        rows: Sequence[Value],
        matrix: Matrix,
        sums: Sequence[Value],
        ahead: Value,
        hiding: Hiding | None,
    ) -> None:
        """Of the matrix's rows, with each row's values as the factors. Only the narrowest tile can hide."""
        vector, lanes, done = self._vector, self._vector.lanes, Variable(0)

        def add_tile(columns: list[Span], scores: Sequence[Value] = ()) -> None:
            totals = self._zeros(len(rows), len(columns))
            with loop(0, matrix.rows) as index:
                other = matrix.row(index)
                loaded = [other.read(span) for span in columns]
                for span in columns[:: CACHE_LINE // (lanes * other.form.dtype.itemsize)]:
                    (other.address(span.start) + ahead).prefetch(2)
                for member, row in enumerate(rows):
                    factor = (row + index * 4).load(F32).splat(vector)
                    for total, values in zip(totals[member], loaded, strict=True):
                        if scores:
                            values = select(
                                (scores[member] + index * 4).load(F32).splat(vector) == HIDDEN, 0.0, values
                            )
                        total.set(self._multiply_add(total.value, factor, values))
            for start, row_totals in zip(sums, totals, strict=True):
                for total, span in zip(row_totals, columns, strict=True):
                    _add_to(start + span.start * 4, total.value)

        with when(~hiding.wanted) if hiding else nullcontext():
            for vectors in (count for count in (8, 4, 2) if count <= self._width):
                with loop(done.value, matrix.columns - (vectors * lanes - 1), vectors * lanes) as column:
                    add_tile([Span(column + index * lanes) for index in range(vectors)])
                    done.set(column + vectors * lanes)
        for span in spans(matrix.columns - done.value, lanes):
            add_tile([span._replace(start=done.value + span.start)], hiding.scores if hiding else ())


def _add_to(place: Value, values: Value) -> None:
    place.store(place.load(values.type) + values)
