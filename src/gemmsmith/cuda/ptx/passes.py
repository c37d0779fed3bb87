"""Passes that put an operand in the form that a product reads, on any card.

In most, a thread writes one run of the target. If `across`, neighbouring threads take neighbouring rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import islice
from typing import Any

from ...core.dtypes import FLOAT32, INT8, INT32, INT64
from ...core.quantized import BLOCK_UNIT
from ..launch import VECTOR_BYTES
from .addressing import Cursor, has_runs
from .builder import Ptx, Value, at
from .decoding import Vectors
from .maths import PtxMath
from .runs import Place, read_run, read_vector, write_run

THREADS = 128
EXPANDED_RUN = 8
_READS_IN_FLIGHT = 4


def await_inputs(ptx: Ptx, overlapped: bool) -> None:
    """On Hopper a kernel starts while the one before it still runs. It waits here, then frees the next."""
    if overlapped:
        ptx.emit("griddepcontrol.wait")
        ptx.emit("griddepcontrol.launch_dependents")


def _split(index: Value, size: Value, reciprocal: Value | None) -> tuple[Value, Value]:
    """The quotient and the remainder. A true division takes longer than all the rest of a pass."""
    quotient = index // size if reciprocal is None else index.times_reciprocal(reciprocal).to(INT64)
    return quotient, index - quotient * size


@contextmanager
def _own_run(
    ptx: Ptx,
    target: Any,
    batches: Value,
    per_row: Any,
    per_run: Any,
    run: int,
    across: bool,
    overlapped: bool,
) -> Iterator[Place]:
    """`per_row` and `per_run` are reciprocals of the rows, and of the runs or their pairs, or else None."""
    index = ptx.special("%ctaid.x").to(INT64) * THREADS + ptx.special("%tid.x").to(INT64)
    height, runs = target.height.to(INT64), (target.width.to(INT64) + (run - 1)) // run
    if across:  # in pairs, which write whole sectors of the cache
        line, row = _split(index >> 1, height, per_row)
        batch, pair = _split(line, (runs + 1) >> 1, per_run)
        column = (pair * 2 + (index & 1)) * run
    else:
        line, number = _split(index, runs, per_run)
        batch, row = _split(line, height, per_row)
        column = number * run
    await_inputs(ptx, overlapped)
    with ptx.when(batch < batches):
        yield batch, row, column


def copy(ptx: Ptx, source: Any, zeros: Any, target: Any, *grid: Any) -> None:
    """Copy `source` less any `zeros`. Columns that only `target` has become 0."""
    dtype = target.pointer.dtype
    lanes = VECTOR_BYTES // dtype.itemsize
    with _own_run(ptx, target, *grid) as place:
        batch, row, column = place
        if source.pointer.dtype is dtype and has_runs(source, lanes):
            Cursor(ptx, target, batch, [row], column).write_vector(0, 0, read_vector(ptx, source, place))
            return
        values = read_run(ptx, source, place, lanes)
        if zeros:
            [zero] = read_run(ptx, zeros, (batch, row, ptx.variable(0)), 1)
            remaining = source.width.to(INT64) - column
            values = [
                ptx.select(remaining > i, value.retyped(INT32) - zero, 0) for i, value in enumerate(values)
            ]
        write_run(ptx, target, place, values)


def pack_nibbles(ptx: Ptx, source: Any, lift: int, words: Any, *grid: Any) -> None:
    """Of a group's four words, nibble i + 4j of word t is value 8i + 2t + j."""
    with _own_run(ptx, words, *grid) as (batch, row, group):
        packed = [ptx.variable(0) for _ in range(4)]
        for k, value in enumerate(read_run(ptx, source, (batch, row, group * BLOCK_UNIT), BLOCK_UNIT)):
            packed[k % 8 // 2] += _lifted(value, lift) << 4 * (k // 8) + 16 * (k % 2)
        Cursor(ptx, words, batch, [row], group).write_vector(0, 0, packed)


def _lifted(nibble: Value, lift: int) -> Value:
    """0 to 15. A 4-bit value has a byte to itself, whose high bits may hold anything."""
    lifted: Value = nibble.retyped(INT32) + lift & 15
    return lifted


def expand_weights(ptx: Ptx, weights: Any, target: Any, *grid: Any) -> None:
    """Decode once into memory, where there are so many rows that each weight would be decoded often."""
    with _own_run(ptx, target, *grid) as place:
        batch, column, k = place
        vectors = Vectors(ptx, weights, batch, [column], k)
        scale, levels = vectors.scale(0), islice(vectors.levels_from_k(0), EXPANDED_RUN)
        write_run(ptx, target, place, [level * scale for level in levels])


def quantize_groups(ptx: Ptx, source: Any, scales: Any, levels: Any, *grid: Any) -> None:
    with _own_run(ptx, levels, *grid) as place:
        batch, row, column = place
        values = read_run(ptx, source, place, BLOCK_UNIT)
        scale = _scale_for(_peak(ptx, values))
        write_run(ptx, scales, (batch, row, column // BLOCK_UNIT), [scale])
        write_run(ptx, levels, place, _steps(ptx, values, scale))


def quantize_rows(ptx: Ptx, source: Any, scales: Any, levels: Any, overlapped: bool) -> None:
    """A block takes a row, and reads it twice."""
    ptx.shared_bytes = THREADS // 8
    thread, number, shared = ptx.special("%tid.x"), ptx.special("%ctaid.x").to(INT64), ptx.special("shared")
    batch, row = number // levels.height, number % levels.height

    @contextmanager
    def each_run() -> Iterator[tuple[Place, list[Value]]]:
        with ptx.loop(ptx.variable(0, INT64), levels.width, THREADS * VECTOR_BYTES) as first:
            place = batch, row, first + thread * VECTOR_BYTES
            yield place, read_run(ptx, source, place, VECTOR_BYTES)

    peak = ptx.variable(0)
    await_inputs(ptx, overlapped)
    with each_run() as (_, values):
        peak.set(ptx.maximum(peak, _peak(ptx, values)))
    of_warp = ptx.compute("redux.sync.max.s32", INT32, peak, -1)
    ptx.emit("st.shared.b32", at(shared + (thread >> 5) * 4), of_warp, when=thread & 31 == 0)
    ptx.emit("bar.sync", 0)
    peaks = (ptx.compute("ld.shared.b32", INT32, at(shared, 4 * warp)) for warp in range(THREADS // 32))
    scale = _scale_for(reduce(ptx.maximum, peaks))
    write_run(ptx, scales, (batch, row, thread), [scale])
    with each_run() as (place, values):
        write_run(ptx, levels, place, _steps(ptx, values, scale))


def _peak(ptx: Ptx, values: list[Value]) -> Value:
    """The bits of the largest size. As integers, they put NaN above all, where a float maximum drops it."""
    return reduce(ptx.maximum, (value.to(FLOAT32).retyped(INT32) & INT32.highest for value in values))


def _scale_for(peak: Value) -> Value:
    return peak.retyped(FLOAT32) / float(INT8.highest)


def _steps(ptx: Ptx, values: list[Value], scale: Value) -> list[Value]:
    """Ties go to even. A scale that is not finite gives zeros, and itself carries NaN into the result."""
    math, quotients = PtxMath(ptx), (value.to(FLOAT32) / scale for value in values)
    return [math.round(math.clamp(ptx.select(x == x, x, 0), -INT8.highest, INT8.highest)) for x in quotients]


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
    await_inputs(ptx, overlapped)
    with ptx.loop(ptx.variable(0, INT64), source.width, _READS_IN_FLIGHT * slices * run) as first:
        places = [(batch, row, first + (share + index * slices) * run) for index in range(_READS_IN_FLIGHT)]
        subtotal = ptx.variable(0)
        if vectors:
            sign = source.pointer.dtype.tag[0]
            for word in [word for place in places for word in read_vector(ptx, source, place)]:
                subtotal = ptx.compute(f"dp4a.{sign}32.{sign}32", INT32, word, 0x01010101, subtotal)
        else:
            for value in [value for place in places for value in read_run(ptx, source, place, run)]:
                subtotal += value if lift is None else _lifted(value, lift) - lift
        total.set(total + subtotal)
    partial = ptx.special("shared") + line * (8 * slices)
    ptx.emit("st.shared.b64", at(partial + share * 8), total)
    ptx.emit("bar.sync", 0)
    with ptx.when((share == 0) & (number // height < batches)):
        first, *others = (ptx.compute("ld.shared.b64", INT64, at(partial, 8 * i)) for i in range(slices))
        write_run(ptx, sums, (batch, row, ptx.variable(0)), [sum(others, first)])
