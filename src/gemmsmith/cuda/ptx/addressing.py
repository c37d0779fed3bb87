"""Reading and writing a `Matrix` through its pointer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...core.dtypes import INT32, INT64, DType
from ..launch import VECTOR_BYTES
from .builder import Predicate, Ptx, Value, at, memory_suffix, vector

Pair = Callable[[], tuple[Value, Value]]  # two neighbours, unpacked only when they are used


def walk(axes: tuple[Any, ...], index: Value, size: int) -> Any:
    """The offset in bytes of an index that runs through `axes`."""
    offset: Any = 0
    for position, (count, stride) in enumerate(axes, 1):
        along = index if position == len(axes) else index % count
        offset = along.to(INT64) * stride * size + offset
        if position < len(axes):
            index = index // count
    return offset


def is_contiguous(matrix: Any) -> bool:
    return isinstance(matrix.step, int) and matrix.step == 1


def has_runs(matrix: Any, count: int) -> bool:
    """Whether its rows are whole, aligned runs of `count` elements."""
    numbers = [matrix.width, *(stride for _, stride in (*matrix.batch, *matrix.rows))]
    if matrix.patches:
        numbers += [matrix.patches.channels, *matrix.patches.strides]
    whole = all((number if isinstance(number, int) else number.multiple) % count == 0 for number in numbers)
    return whole and is_contiguous(matrix) and matrix.pointer.aligned


class Cursor:
    """A lane's way into some rows, from one column on. Rows past the edge are clamped, and columns masked."""

    def __init__(self, ptx: Ptx, matrix: Any, batch: Value, rows: list[Value], column: Value) -> None:
        self._ptx, self._matrix = ptx, matrix
        self.dtype: DType = matrix.pointer.dtype
        size = self.dtype.itemsize
        start = matrix.pointer.address + walk(matrix.batch, batch, size)
        if matrix.step is not None:
            start = start + column.to(INT64) * matrix.step * size
        clamped = [ptx.minimum(row, matrix.height.to(row.dtype) - 1) for row in rows] if matrix.rows else []
        self._starts = [start + walk(matrix.rows, row, size) for row in clamped] or [start] * len(rows)
        self._columns = matrix.width.to(column.dtype) - column
        self._kind, self._paired = memory_suffix(self.dtype), has_runs(matrix, 2)

    def has(self, column: int, also: Predicate | None = None) -> Predicate:
        inside: Predicate = self._columns > column
        return inside & also if also else inside

    def prefetch(self, row: int, column: int, cache: str, when: Predicate | None = None) -> None:
        self._ptx.emit(f"prefetch.global.{cache}", self._place(row, column), when=self.has(column, when))

    def read(self, row: int, column: int) -> Value:
        """0 past the last column."""
        value = self._ptx.variable(0, self.dtype)
        self._ptx.emit(f"ld.global.{self._kind}", value, self._place(row, column), when=self.has(column))
        return value

    def read_pair(self, row: int, column: int) -> Pair:
        ptx, dtype = self._ptx, self.dtype
        if self._matrix.step is None:
            value = ptx.compute(f"ld.global.{self._kind}", dtype, at(self._starts[row]))
            return lambda: (value, value)
        if self._paired and dtype.is_float and dtype.bits == 16:
            word = ptx.variable(0)
            ptx.emit("ld.global.b32", word, self._place(row, column), when=self.has(column))
            return lambda: ptx.halves(word, dtype)
        if self._paired:
            first, second = (ptx.variable(0, dtype) for _ in range(2))
            ptx.emit(
                f"ld.global.v2.{self._kind}",
                vector([first, second]),
                self._place(row, column),
                when=self.has(column),
            )
        else:
            first, second = self.read(row, column), self.read(row, column + 1)
        return lambda: (first, second)

    def read_vector(self, row: int, column: int) -> list[Value]:
        """16 bytes as words, of a matrix that has such runs."""
        words = [self._ptx.variable(0, INT32) for _ in range(VECTOR_BYTES // 4)]
        self._ptx.emit("ld.global.v4.b32", vector(words), self._place(row, column), when=self.has(column))
        return words

    def write(self, row: int, column: int, value: Value, when: Predicate | None = None) -> None:
        self._ptx.emit(
            f"st.global.{self._kind}", self._place(row, column), value, when=self.has(column, when)
        )

    def write_pair(self, row: int, column: int, pair: list[Value], when: Predicate) -> None:
        if self._paired:
            self._ptx.emit(
                f"st.global.v2.{self._kind}",
                self._place(row, column),
                vector(pair),
                when=self.has(column, when),
            )
        else:
            for index, value in enumerate(pair, column):
                self.write(row, index, value, when)

    def write_vector(self, row: int, column: int, words: list[Value]) -> None:
        self._ptx.emit("st.global.v4.b32", self._place(row, column), vector(words), when=self.has(column))

    def _place(self, row: int, column: int) -> str:
        distance = (0 if self._matrix.step is None else self._matrix.step) * (column * self.dtype.itemsize)
        start = self._starts[row]
        return at(start, distance) if isinstance(distance, int) else at(start + distance)
