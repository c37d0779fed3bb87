"""A thread's run of neighbouring values in one row of a matrix, or of a convolution's patches."""

from __future__ import annotations

from typing import Any

from ...core.dtypes import INT32, DType
from ..launch import VECTOR_BYTES
from .addressing import Cursor, has_runs, walk
from .builder import Ptx, Value, at, memory_suffix, vector

Place = tuple[Value, Value, Value]  # a batch, a row and a column


def read_run(ptx: Ptx, matrix: Any, place: Place, count: int) -> list[Value]:
    """Values past the last column are 0. The column must be a multiple of `count`."""
    batch, row, column = place
    dtype = matrix.pointer.dtype
    lanes = VECTOR_BYTES // dtype.itemsize
    if count % lanes == 0 and has_runs(matrix, lanes):
        vectors = (read_vector(ptx, matrix, (batch, row, column + first)) for first in range(0, count, lanes))
        return [value for words in vectors for word in words for value in _unpacked(ptx, word, dtype)]
    if not matrix.patches:
        cursor = Cursor(ptx, matrix, batch, [row], column)
        return [cursor.read(0, index) for index in range(count)]
    values = []
    for index in range(count):
        address, seen, padding = _find_in_patch(ptx, matrix, batch, row, column + index)
        values.append(ptx.variable(0 if dtype.is_float else padding, dtype))
        ptx.emit(f"ld.global.{memory_suffix(dtype)}", values[-1], address, when=seen)
    return values


def read_vector(ptx: Ptx, matrix: Any, place: Place) -> list[Value]:
    batch, row, column = place
    if not matrix.patches:
        return Cursor(ptx, matrix, batch, [row], column).read_vector(0, 0)
    address, seen, padding = _find_in_patch(ptx, matrix, batch, row, column)
    words = [ptx.variable((padding & 255) * 0x01010101) for _ in range(4)]
    ptx.emit("ld.global.v4.b32", vector(words), address, when=seen)
    return words


def write_run(ptx: Ptx, matrix: Any, place: Place, values: list[Value]) -> None:
    """As the matrix's type, and up to its last column."""
    batch, row, column = place
    cursor = Cursor(ptx, matrix, batch, [row], column)
    values, lanes = [value.to(cursor.dtype) for value in values], VECTOR_BYTES // cursor.dtype.itemsize
    if len(values) % lanes == 0 and has_runs(matrix, lanes):
        for first in range(0, len(values), lanes):
            cursor.write_vector(0, first, _packed(ptx, values[first : first + lanes], cursor.dtype))
    else:
        for index, value in enumerate(values):
            cursor.write(0, index, value)


def _unpacked(ptx: Ptx, word: Value, dtype: DType) -> list[Value]:
    if dtype.itemsize == 4:
        return [word.retyped(dtype)]
    if dtype.itemsize == 2:
        return [*ptx.halves(word, dtype)]
    signed = dtype.kind == "signed"
    return [
        (word << 24 - low >> 24 if signed else word >> low & 255).retyped(dtype) for low in (0, 8, 16, 24)
    ]


def _packed(ptx: Ptx, values: list[Value], dtype: DType) -> list[Value]:
    if dtype.itemsize == 4:
        return values
    if dtype.itemsize == 2:
        pairs = zip(values[::2], values[1::2], strict=True)
        return [ptx.compute("mov.b32", INT32, vector(pair)) for pair in pairs]
    fours = (values[start : start + 4] for start in range(0, len(values), 4))
    return [
        sum(((value.retyped(INT32) & 255) << 8 * index for index, value in enumerate(four)), ptx.variable(0))
        for four in fours
    ]


def _find_in_patch(ptx: Ptx, matrix: Any, batch: Value, row: Value, column: Value) -> tuple[str, Any, Value]:
    """An element's address, whether it is in the image, and what it reads as otherwise."""
    patches, size = matrix.patches, matrix.pointer.dtype.itemsize
    line, tap = row // patches.output_width, column // patches.channels
    y = (
        line % patches.output_height * patches.stride_down
        - patches.top
        + tap // patches.taps_across * patches.dilation_down
    )
    x = (
        row % patches.output_width * patches.stride_across
        - patches.left
        + tap % patches.taps_across * patches.dilation_across
    )
    wanted = column < matrix.width
    seen = wanted & (y >= 0) & (y < patches.height) & (x >= 0) & (x < patches.width)
    places = zip((line // patches.output_height, y, x), patches.strides, strict=True)
    offset = sum((place * stride for place, stride in places), column % patches.channels)
    padding = ptx.variable(0)
    if patches.fill:
        ptx.emit("ld.global.s32", padding, at(patches.fill.address), when=wanted)
    return at(matrix.pointer.address + walk(matrix.batch, batch, size) + offset * size), seen, padding
