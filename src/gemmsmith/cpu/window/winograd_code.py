"""Winograd's 3×3 convolution as one step. A task takes a block of tiles through one span of columns:

transform the tiles' inputs               unless this thread's last task did
for each position in a tile               multiply tiles × channels by channels × span
transform the products, and finish them

So the transformed inputs and their products never leave the thread's own cache.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ...core.dtypes import FLOAT32, DType
from ..compiler.ir import (
    F32,
    I64,
    PTR,
    VOID,
    Field,
    Module,
    Nested,
    Record,
    Value,
    Variable,
    call,
    constant,
    give,
    intrinsic,
    loop,
    minimum,
    stack,
    switch,
    when,
)
from ..compiler.isa import Isa
from ..compiler.vectors import convert, load_lanes, round_down, storage_type
from ..host.memory import CACHE_LINE
from . import tiles
from .tiles import Finishing, Inputs, Outputs, fill_padding
from .transforms import Transform, on_both_axes

KC = 64  # channels that lie side by side in a transformed tile, and are summed before they join the rest
_UNROLL = 4
_PADDING_AT, _PRODUCTS_AT, _INPUTS_AT = CACHE_LINE, 64 << 10, 1 << 20  # bytes into scratch
INPUTS_BUDGET = 12 << 20


class Job(Record):
    """In scratch, inputs lie as [position][block of KC][tile][KC], products as [position][tile][span]."""

    fixed = True
    common = Nested(tiles.Job)
    transform_inputs = Field(PTR)
    multiply = Field(PTR)
    depth = Field()  # the channels, in whole vectors
    block_stride = Field()
    input_stride = Field()  # between positions
    product_stride = Field()
    vectors = Field()  # in a span


@dataclass(frozen=True)
class TransformInputs:
    isa: Isa
    transform: Transform
    a: DType
    exports: ClassVar[tuple[str, ...]] = ("transform_inputs",)

    def build(self, module: Module) -> None:
        size, lanes = self.transform.inputs, self.isa.lanes(FLOAT32)
        inputs = Inputs(range(size), range(size))
        with module.function("transform_inputs", PTR, PTR, I64, I64, exported=True) as function:
            job, (scratch, first, stop) = Job(function.arguments[0], hoisted=True), function.arguments[1:]
            image, table = job.common.image, stack(inputs.table_bytes)

            def transform(tile: Value, channel: Value, live: Value | None) -> None:
                def pixel(row: int, column: int) -> Value:
                    address = inputs.pixel(table, row, column) + channel * self.a.itemsize
                    stored = load_lanes(self.isa, address, storage_type(self.a) * lanes, live)
                    return convert(self.isa, stored, self.a, FLOAT32)

                block = scratch + _INPUTS_AT + round_down(channel, KC) // KC * job.block_stride
                target = block + (tile * KC + (channel & (KC - 1))) * 4
                stride = job.address_of("input_stride").load(I64, again=True)  # so that no offset is hoisted
                for value in itertools.chain.from_iterable(
                    on_both_axes(self.transform.of_inputs, pixel, size)
                ):
                    target.store(value)
                    target += stride

            with job.common.shares.each_tile(first, stop) as place:
                corner = place.y * self.transform.outputs, place.x * self.transform.outputs
                inputs.fill(table, image, place.image, corner, scratch + _PADDING_AT)
                whole = round_down(image.channels, lanes)
                with loop(0, whole, lanes) as channel:
                    transform(place.number, channel, None)
                with when(whole < image.channels):
                    transform(place.number, whole, image.channels - whole)


@dataclass(frozen=True)
class Multiply:
    isa: Isa
    rows: int
    vectors: int
    exports: ClassVar[tuple[str, ...]] = ("multiply",)

    def build(self, module: Module) -> None:
        with module.function("multiply", PTR, PTR, PTR, I64, I64, exported=True) as function:
            job = Job(function.arguments[0], hoisted=True)
            scratch, weights, count, positions = function.arguments[1:]
            size = self.isa.vector_bytes
            strips, matrix_bytes = (count + (self.rows - 1)) // self.rows, job.depth * size
            height, taller = count // strips, count % strips
            # The strips that reuse one position's weights share out fetching the next's.
            step = constant(I64, _UNROLL * size) // strips
            with loop(0, positions) as position, loop(0, strips) as strip:
                row, matrix = strip * height + minimum(strip, taller), weights + position * matrix_bytes
                operands = _Strip(
                    scratch + _INPUTS_AT + position * job.input_stride + row * (KC * 4),
                    matrix,
                    positions * matrix_bytes,
                    scratch + _PRODUCTS_AT + position * job.product_stride + row * (self.vectors * size),
                    matrix + matrix_bytes + strip * step * (job.depth // _UNROLL),
                    step,
                )
                cases = {
                    rows: functools.partial(self._multiply, job, operands, rows)
                    for rows in range(1, self.rows + 1)
                }
                switch(height + (strip < taller).to(I64), cases)

    def _multiply(self, job: Job, strip: _Strip, rows: int) -> None:
        vector, size = F32 * self.isa.lanes(FLOAT32), self.isa.vector_bytes
        panels = [strip.panel_stride * index for index in range(self.vectors)]
        a, b, ahead = Variable(strip.inputs), Variable(strip.weights), Variable(strip.ahead)
        with loop(0, job.depth, KC) as first:
            sums = [[Variable(constant(vector, 0)) for _ in panels] for _ in range(rows)]
            with loop(0, minimum(job.depth - first, KC), _UNROLL, lands=True) as k:
                for panel, line in itertools.product(panels, range(0, _UNROLL * size, 2 * CACHE_LINE)):
                    (ahead.value + panel + line).prefetch(2)
                for index in range(_UNROLL):
                    weights = [(b.value + panel + index * size).load(vector) for panel in panels]
                    for row, totals in enumerate(sums):
                        x = (a.value + k * 4 + (row * KC + index) * 4).load(F32).splat(vector)
                        for total, weight in zip(totals, weights, strict=True):
                            total.set(intrinsic("fmuladd", x, weight, total.value))
                b.add(_UNROLL * size)
                ahead.add(strip.step)
            a.add(job.block_stride)
            # The output's transform magnifies rounding errors, which short sums keep small.
            places = [(strip.products + i * size, total) for i, total in enumerate(itertools.chain(*sums))]
            with when(first > 0):
                for place, total in places:
                    total.add(place.load(vector))
            for place, total in places:
                place.store(total.value)


class _Strip(NamedTuple):
    inputs: Value
    weights: Value
    panel_stride: Value
    products: Value
    ahead: Value
    step: Value


@dataclass(frozen=True)
class Task:
    isa: Isa
    transform: Transform
    ragged: bool  # the columns do not fill their last vector
    finishing: Finishing
    exports: ClassVar[tuple[str, ...]] = ("begin", "task")

    def build(self, module: Module) -> None:
        lanes, positions = self.isa.lanes(FLOAT32), constant(I64, self.transform.inputs**2)
        with module.function("begin", PTR, PTR, exported=True) as function:
            job, scratch = Job(function.arguments[0]), function.arguments[1]
            fill_padding(job.common, scratch + _PADDING_AT, FLOAT32, False, lanes)
            scratch.store(constant(I64, -1))  # the first of the tiles whose inputs scratch holds
        with module.function("task", PTR, PTR, I64, I64, result=I64, exported=True) as function:
            job, (scratch, task) = Job(function.arguments[0], hoisted=True), function.arguments[1:3]
            (first, stop), (span, _) = job.common.shares.tiles_of(task), job.common.shares.units_of(task)
            with when(scratch.load(I64) != first):
                scratch.store(first)
                call(job.transform_inputs, VOID, job.address, scratch, first, stop)
            column = span * job.vectors * lanes
            weights = job.common.weights + column * positions * job.depth * 4
            call(job.multiply, VOID, job.address, scratch, weights, stop - first, positions)
            self._finish(job, scratch, (first, stop), column)
            give(constant(I64, 0))

    def _finish(self, job: Job, scratch: Value, block: tuple[Value, Value], column: Value) -> None:
        lanes, size, side = self.isa.lanes(FLOAT32), self.transform.inputs, self.transform.outputs
        outputs = Outputs(self.isa, job.common, self.finishing, (side, side), lanes)
        span = job.vectors * lanes
        columns = minimum(job.common.columns - column, span)

        def finish(tile: Value, offset: Value, live: Value | None) -> None:
            start = scratch + _PRODUCTS_AT + (tile * span + offset) * 4
            stride = job.address_of("product_stride").load(I64, again=True)

            def product(row: int, column: int) -> Value:
                value: Value = (start + stride * column + stride * size * row).load(F32 * lanes)
                return value

            outputs.aim_at_columns(column + offset, live)
            outputs.store(list(on_both_axes(self.transform.of_products, product, size)))

        with job.common.shares.each_tile(*block) as place:
            outputs.aim_at_tile(place)
            whole = round_down(columns, lanes)
            with loop(0, whole, lanes) as offset:
                finish(place.number, offset, None)
            if self.ragged:
                with when(whole < columns):
                    finish(place.number, whole, columns - whole)
