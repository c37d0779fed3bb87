"""Winograd's 3×3 convolution. As one step, a task takes a block of tiles through one span of columns:

transform the tiles' inputs               unless this thread's last task did
for each position in a tile               multiply tiles × channels by channels × span
transform the products, and finish them

So the transformed inputs and their products never leave the thread's own cache. But a small image has too
few tiles for many threads, which would each transform them all or read all the filters. There the three
lines are steps of their own, and the second shares out the positions.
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
    Function,
    Module,
    Nested,
    Record,
    Value,
    Variable,
    call,
    constant,
    intrinsic,
    loop,
    minimum,
    stack,
    switch,
    when,
)
from ..compiler.isa import Isa
from ..compiler.vectors import convert, load_lanes, round_down, storage_type, store_lanes
from ..host.memory import CACHE_LINE
from ..runtime.tasks import task_function
from . import tiles
from .tiles import Finishing, Inputs, Outputs, fill_padding
from .transforms import Transform, on_both_axes

KC = 64  # channels that lie side by side in a transformed tile, and are summed before they join the rest
_UNROLL = 4
_PADDING_AT, _PRODUCTS_AT, _INPUTS_AT = CACHE_LINE, 64 << 10, 1 << 20  # bytes into scratch
INPUTS_BUDGET = 12 << 20


class Job(Record):
    """Inputs lie as [position][block of KC][tile][KC], and products as [position][tile][column]."""

    fixed = True
    common = Nested(tiles.Job)
    transform_inputs = Field(PTR)
    multiply = Field(PTR)
    depth = Field()  # the channels, in whole vectors
    block_stride = Field()
    input_stride = Field()  # between positions
    product_stride = Field()
    product_tile_stride = Field()
    panel_stride = Field()
    vectors = Field()  # in a span
    inputs = Field(PTR)  # in the arena, if steps hand them on; otherwise they are in scratch
    products = Field(PTR)


@dataclass(frozen=True)
class TransformInputs:
    isa: Isa
    transform: Transform
    a: DType
    exports: ClassVar[tuple[str, ...]] = ("transform_inputs",)

    def build(self, module: Module) -> None:
        size, lanes = self.transform.inputs, self.isa.lanes(FLOAT32)
        inputs = Inputs(range(size), range(size))
        with module.function(
            "transform_inputs", PTR, PTR, PTR, I64, I64, I64, I64, exported=True
        ) as function:
            job = Job(function.arguments[0], hoisted=True)
            padding, transformed, first, stop, first_channel, stop_channel = function.arguments[1:]
            image, table = job.common.image, stack(inputs.table_bytes)

            def transform(tile: Value, channel: Value, live: Value | None) -> None:
                def pixel(row: int, column: int) -> Value:
                    address = inputs.pixel(table, row, column) + channel * self.a.itemsize
                    stored = load_lanes(self.isa, address, storage_type(self.a) * lanes, live)
                    return convert(self.isa, stored, self.a, FLOAT32)

                block = transformed + round_down(channel, KC) // KC * job.block_stride
                target = block + (tile * KC + (channel & (KC - 1))) * 4
                stride = job.address_of("input_stride").load(I64, again=True)  # so that no offset is hoisted
                for value in itertools.chain.from_iterable(
                    on_both_axes(self.transform.of_inputs, pixel, size)
                ):
                    store_lanes(self.isa, target, value, None)
                    target += stride

            with job.common.shares.each_tile(first, stop) as place:
                corner = place.y * self.transform.outputs, place.x * self.transform.outputs
                inputs.fill(table, image, place.image, corner, padding)
                whole = round_down(stop_channel, lanes)
                with loop(first_channel, whole, lanes) as channel:
                    transform(place.number, channel, None)
                with when(whole < stop_channel):
                    transform(place.number, whole, stop_channel - whole)


@dataclass(frozen=True)
class Multiply:
    isa: Isa
    rows: int
    vectors: int
    exports: ClassVar[tuple[str, ...]] = ("multiply",)

    def build(self, module: Module) -> None:
        with module.function("multiply", PTR, PTR, PTR, PTR, I64, PTR, exported=True) as function:
            job = Job(function.arguments[0], hoisted=True)
            inputs, weights, products, count, next_weights = function.arguments[1:]
            strips = (count + (self.rows - 1)) // self.rows
            height, taller = count // strips, count % strips
            # The strips that reuse one position's weights share out fetching the next's.
            step = constant(I64, _UNROLL * self.isa.vector_bytes) // strips
            with loop(0, strips) as strip:
                row = strip * height + minimum(strip, taller)
                operands = _Strip(
                    inputs + row * (KC * 4),
                    weights,
                    products + row * job.product_tile_stride,
                    next_weights + strip * step * (job.depth // _UNROLL),
                    step,
                )
                cases = {
                    rows: functools.partial(self._multiply, job, operands, rows)
                    for rows in range(1, self.rows + 1)
                }
                switch(height + (strip < taller).to(I64), cases)

    def _multiply(self, job: Job, strip: _Strip, rows: int) -> None:
        vector, size = F32 * self.isa.lanes(FLOAT32), self.isa.vector_bytes
        panels = [job.panel_stride * index for index in range(self.vectors)]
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
            places = [
                (strip.products + job.product_tile_stride * row + index * size, total)
                for row, totals in enumerate(sums)
                for index, total in enumerate(totals)
            ]
            with when(first > 0):
                for place, total in places:
                    total.add(place.load(vector))
            for place, total in places:
                store_lanes(self.isa, place, total.value, None)


class _Strip(NamedTuple):
    inputs: Value
    weights: Value
    products: Value
    ahead: Value
    step: Value


@dataclass(frozen=True)
class Tasks:
    """`task` is the one step's, and the others are those of the three."""

    isa: Isa
    transform: Transform
    ragged: bool  # the columns do not fill their last vector
    finishing: Finishing
    exports: ClassVar[tuple[str, ...]] = ("begin", "task", "inputs_task", "products_task", "outputs_task")

    def build(self, module: Module) -> None:
        lanes = self.isa.lanes(FLOAT32)
        with module.function("begin", PTR, PTR, exported=True) as function:
            job, scratch = Job(function.arguments[0]), function.arguments[1]
            fill_padding(job.common, scratch + _PADDING_AT, FLOAT32, False, lanes)
            scratch.store(constant(I64, -1))  # the first of the tiles whose inputs scratch holds
        with module.function("finish", PTR, PTR, I64, I64, I64, I64, attributes="noinline") as finish:
            self._finish(Job(finish.arguments[0], hoisted=True), *finish.arguments[1:])
        with task_function(module, Job) as (job, scratch, task, _):
            self._whole_task(job, scratch, task, finish)
        with task_function(module, Job, "inputs_task") as (job, scratch, task, _):
            (first, stop), units = job.common.shares.tiles_of(task), job.common.shares.units_of(task)
            channels = units[0] * lanes, minimum(units[1] * lanes, job.common.image.channels)
            places = scratch + _PADDING_AT, job.inputs + first * (KC * 4)
            call(job.transform_inputs, VOID, job.address, *places, first, stop, *channels)
        with task_function(module, Job, "products_task") as (job, _, task, _):
            self._products_task(job, task)
        with task_function(module, Job, "outputs_task") as (job, _, task, _):
            (first, stop), units = job.common.shares.tiles_of(task), job.common.shares.units_of(task)
            products = job.products + first * job.product_tile_stride + units[0] * (lanes * 4)
            finish(job.address, products, first, stop, units[0] * lanes, units[1] * lanes)

    def _weights(self, job: Job, span: Value, position: Value) -> Value:
        matrix = position * job.depth * self.isa.vector_bytes
        address: Value = job.common.weights + span * job.vectors * job.panel_stride + matrix
        return address

    def _whole_task(self, job: Job, scratch: Value, task: Value, finish: Function) -> None:
        (first, stop), (span, _) = job.common.shares.tiles_of(task), job.common.shares.units_of(task)
        inputs, products = scratch + _INPUTS_AT, scratch + _PRODUCTS_AT
        with when(scratch.load(I64) != first):
            scratch.store(first)
            channels = constant(I64, 0), job.common.image.channels
            call(
                job.transform_inputs, VOID, job.address, scratch + _PADDING_AT, inputs, first, stop, *channels
            )
        with loop(0, self.transform.inputs**2) as position:
            a, b = inputs + position * job.input_stride, self._weights(job, span, position)
            sums, ahead = products + position * job.product_stride, self._weights(job, span, position + 1)
            call(job.multiply, VOID, job.address, a, b, sums, stop - first, ahead)
        width = job.vectors * self.isa.lanes(FLOAT32)
        finish(job.address, products, first, stop, span * width, (span + 1) * width)

    def _products_task(self, job: Job, task: Value) -> None:
        """All the tiles, at one position and for one span."""
        tiles, spans = job.common.shares.tiles, job.common.shares.units
        position, span = task // spans, task % spans
        inputs = job.inputs + position * job.input_stride
        # Other cores wrote the inputs, and a strip would wait for each line in turn.
        share = (job.input_stride // spans + CACHE_LINE) & -CACHE_LINE
        with loop(0, share, CACHE_LINE) as offset:
            (inputs + job.input_stride + span * share + offset).prefetch(2)
        products = job.products + position * job.product_stride + span * job.vectors * self.isa.vector_bytes
        ahead = self._weights(job, (task + 1) % spans, (task + 1) // spans)
        call(
            job.multiply,
            VOID,
            job.address,
            inputs,
            self._weights(job, span, position),
            products,
            tiles,
            ahead,
        )

    def _finish(
        self, job: Job, products: Value, first: Value, stop: Value, column: Value, end: Value
    ) -> None:
        """`products` is that of the first tile and column."""
        lanes, size, side = self.isa.lanes(FLOAT32), self.transform.inputs, self.transform.outputs
        outputs = Outputs(self.isa, job.common, self.finishing, (side, side), lanes)
        columns = minimum(job.common.columns, end) - column

        def finish(tile: Value, offset: Value, live: Value | None) -> None:
            start = products + tile * job.product_tile_stride + offset * 4
            stride = job.address_of("product_stride").load(I64, again=True)

            def product(row: int, column: int) -> Value:
                value: Value = (start + stride * column + stride * size * row).load(F32 * lanes)
                return value

            outputs.aim_at_columns(column + offset, live)
            outputs.store(list(on_both_axes(self.transform.of_products, product, size)))

        with job.common.shares.each_tile(first, stop) as place:
            outputs.aim_at_tile(place)
            whole = round_down(columns, lanes)
            with loop(0, whole, lanes) as offset:
                finish(place.number, offset, None)
            if self.ragged:
                with when(whole < columns):
                    finish(place.number, whole, columns - whole)
