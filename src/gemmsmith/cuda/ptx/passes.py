"""Copying an operand and summing its rows, for any card. These compile in a tenth of Triton's time."""

from __future__ import annotations

from typing import Any

from ...core.dtypes import INT32, INT64, DType
from ..launch import VECTOR_BYTES
from .addressing import Cursor, has_runs, walk
from .builder import Ptx, Value, at, memory_suffix, vector

THREADS = 128
_READS_IN_FLIGHT = 4


def copy(
    ptx: Ptx, source: Any, zeros: Any, target: Any, batches: Value, across: bool, overlapped: bool
) -> None:
    """Copy `source` less any `zeros`, a vector for each thread. Columns that only `target` has become 0.

    If `across`, neighbouring elements of the source are in different rows, and so are neighbouring threads.
    """
    dtype = target.pointer.dtype
    lanes = VECTOR_BYTES // dtype.itemsize
    index = ptx.special("%ctaid.x").to(INT64) * THREADS + ptx.special("%tid.x").to(INT64)
    height, vectors = target.height.to(INT64), target.width.to(INT64) // lanes
    if across:  # in pairs, which write whole sectors of the cache
        line, row = (index >> 1) // height, (index >> 1) % height
        pairs = (vectors + 1) >> 1
        batch, column = line // pairs, (line % pairs * 2 + (index & 1)) * lanes
    else:
        line, column = index // vectors, index % vectors * lanes
        batch, row = line // height, line % height
    _await_inputs(ptx, overlapped)
    with ptx.when(inside := batch < batches):
        if source.pointer.dtype is dtype and has_runs(source, lanes):
            words = _read_vector(ptx, source, batch, row, column)
        else:
            values = _read_run(ptx, source, batch, row, column, lanes)
            if zeros:
                zero = Cursor(ptx, zeros, batch, [row], ptx.variable(0)).read(0, 0)
                remaining = source.width.to(INT64) - column
                values = [
                    ptx.compute("selp.b32", INT32, value - zero, 0, remaining > i)
                    for i, value in enumerate(values)
                ]
            words = _packed(ptx, [value.to(dtype) for value in values], dtype)
        Cursor(ptx, target, batch, [row], column).write_vector(0, 0, words, inside)


def sum_rows(
    ptx: Ptx, source: Any, lift: int | None, sums: Any, batches: Value, lines: int, overlapped: bool
) -> None:
    """A block takes `lines` rows: 4 if they are contiguous, else 32. `lift` is for 4-bit values."""
    ptx.shared_bytes = 8 * THREADS
    thread, slices = ptx.special("%tid.x"), THREADS // lines
    line, share = (thread >> 5, thread & 31) if slices == 32 else (thread & 31, thread >> 5)
    number, height = ptx.special("%ctaid.x").to(INT64) * lines + line.to(INT64), source.height.to(INT64)
    batch, row = ptx.minimum(number // height, batches - 1), number % height
    vectors = lift is None and has_runs(source, VECTOR_BYTES)
    run = VECTOR_BYTES if vectors else _READS_IN_FLIGHT
    total = ptx.variable(0, INT64)
    _await_inputs(ptx, overlapped)
    with ptx.loop(ptx.variable(0, INT64), source.width.to(INT64), _READS_IN_FLIGHT * slices * run) as first:
        columns = [first + ((share + index * slices) * run).to(INT64) for index in range(_READS_IN_FLIGHT)]
        subtotal = ptx.variable(0)
        if vectors:
            sign = source.pointer.dtype.tag[0]
            for word in [
                word for column in columns for word in _read_vector(ptx, source, batch, row, column)
            ]:
                subtotal = ptx.compute(f"dp4a.{sign}32.{sign}32", INT32, word, 0x01010101, subtotal)
        else:
            for value in [
                value for column in columns for value in _read_run(ptx, source, batch, row, column, run)
            ]:
                # A 4-bit value has a byte to itself, whose high bits may hold anything.
                subtotal = subtotal + (value if lift is None else (value + lift & 15) - lift)
        total.set(total + subtotal.to(INT64))
    partial = ptx.special("shared") + line * (8 * slices)
    ptx.emit("st.shared.b64", at(partial + share * 8), total)
    ptx.emit("bar.sync", 0)
    with ptx.when(wanted := (share == 0) & (number // height < batches)):
        first, *others = (
            ptx.compute("ld.shared.b64", INT64, at(partial, 8 * index)) for index in range(slices)
        )
        cursor = Cursor(ptx, sums, batch, [row], ptx.variable(0))
        cursor.write(0, 0, sum(others, first).to(cursor.dtype), wanted)


def _await_inputs(ptx: Ptx, overlapped: bool) -> None:
    """On Hopper a kernel starts while the one before it still runs. It waits here, then frees the next."""
    if overlapped:
        ptx.emit("griddepcontrol.wait")
        ptx.emit("griddepcontrol.launch_dependents")


def _packed(ptx: Ptx, values: list[Value], dtype: DType) -> list[Value]:
    if dtype.itemsize == 4:
        return values
    if dtype.itemsize == 2:
        return [
            ptx.compute("mov.b32", INT32, vector(pair))
            for pair in zip(values[::2], values[1::2], strict=True)
        ]
    fours = (values[start : start + 4] for start in range(0, len(values), 4))
    return [
        sum(((value.retyped(INT32) & 255) << 8 * index for index, value in enumerate(four)), ptx.variable(0))
        for four in fours
    ]


def _read_vector(ptx: Ptx, matrix: Any, batch: Value, row: Value, column: Value) -> list[Value]:
    if not matrix.patches:
        return Cursor(ptx, matrix, batch, [row], column).read_vector(0, 0)
    place, seen, padding = _find_in_patch(ptx, matrix, batch, row, column)
    words = [ptx.variable((padding & 255) * 0x01010101) for _ in range(4)]
    ptx.emit("ld.global.v4.b32", vector(words), place, when=seen)
    return words


def _read_run(ptx: Ptx, matrix: Any, batch: Value, row: Value, column: Value, count: int) -> list[Value]:
    if not matrix.patches:
        cursor = Cursor(ptx, matrix, batch, [row], column)
        return [cursor.read(0, index) for index in range(count)]
    dtype, values = matrix.pointer.dtype, []
    for index in range(count):
        place, seen, padding = _find_in_patch(ptx, matrix, batch, row, column + index)
        values.append(ptx.variable(0 if dtype.is_float else padding, dtype))
        ptx.emit(f"ld.global.{memory_suffix(dtype)}", values[-1], place, when=seen)
    return values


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
