"""Winograd's 3×3 convolution as one step. A task takes a block of tiles through one span of columns:

transform the tiles' inputs               unless this thread's last task did
for each position in a tile               multiply tiles × channels by channels × span
transform the products, and finish them

So the transformed inputs and their products never leave the thread's own cache.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...core.dtypes import FLOAT32, FLOATS, DType
from ...core.kernel import Capability, Requirement, Types
from ...core.problem import Problem
from ...core.quantized import Operand
from ...core.rules import Mode
from ...core.scope import top
from ...core.sizes import ceil_div, round_up, smallest
from ..compiler import jit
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
from ..gemm.kernel import CpuKernel
from ..host.machine import Cpu
from ..host.memory import CACHE_LINE
from ..planning.cost import CLOCK
from ..runtime.program import Step
from . import tiles
from .pixels import Grid, useful_threads
from .rows import CAPABILITIES, EVEN_LINES, Arranged, WindowKernel
from .tiles import Finishing, Inputs, Outputs, fill_padding
from .transforms import F2, F4, Transform, on_both_axes

_KC = 64  # channels that lie side by side in a transformed tile, and are summed before they join the rest
_UNROLL = 4
_MOST_CHANNELS = 8192  # so that a block fits scratch
_PADDING_AT, _PRODUCTS_AT, _INPUTS_AT = CACHE_LINE, 64 << 10, 1 << 20  # bytes into scratch
_INPUTS_BUDGET = 12 << 20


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
class _TransformInputs:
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

                block = scratch + _INPUTS_AT + round_down(channel, _KC) // _KC * job.block_stride
                target = block + (tile * _KC + (channel & (_KC - 1))) * 4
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
class _Multiply:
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
                    scratch + _INPUTS_AT + position * job.input_stride + row * (_KC * 4),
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
        sums = [[Variable(constant(vector, 0)) for _ in panels] for _ in range(rows)]
        with loop(0, job.depth, _KC) as first:
            with loop(0, minimum(job.depth - first, _KC), _UNROLL, lands=True) as k:
                for panel, line in itertools.product(panels, range(0, _UNROLL * size, 2 * CACHE_LINE)):
                    (ahead.value + panel + line).prefetch(2)
                for index in range(_UNROLL):
                    weights = [(b.value + panel + index * size).load(vector) for panel in panels]
                    for row, totals in enumerate(sums):
                        x = (a.value + k * 4 + (row * _KC + index) * 4).load(F32).splat(vector)
                        for total, weight in zip(totals, weights, strict=True):
                            total.set(intrinsic("fmuladd", x, weight, total.value))
                b.add(_UNROLL * size)
                ahead.add(strip.step)
            a.add(job.block_stride)
        for index, total in enumerate(itertools.chain.from_iterable(sums)):
            (strip.products + index * size).store(total.value)


class _Strip(NamedTuple):
    inputs: Value
    weights: Value
    panel_stride: Value
    products: Value
    ahead: Value
    step: Value


@dataclass(frozen=True)
class _Task:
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


class _Split(NamedTuple):
    cycles: float  # on the slowest thread
    threads: int
    rows: int  # of a register tile
    vectors: int
    most_tiles: int  # in a block
    regions: int  # the number of blocks is a multiple of this


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Winograd(WindowKernel):
    transform: Transform

    def arrangement(self, problem: Problem) -> Hashable:
        return self.name

    def arrange(self, problem: Problem, filters: Operand) -> Arranged:
        """[vector of columns][position][channel][lane], padded with zeros to whole spans."""
        lanes, size, matrix = self.isa.lanes(FLOAT32), self.transform.inputs, filters.array.numpy()
        taps = matrix.reshape(3, 3, len(matrix) // 9, problem.n)
        vectors = max(round_up(ceil_div(problem.n, lanes), count) for _, count in self._register_tiles())
        shape = vectors + 1, size, size, round_up(taps.shape[2], lanes), lanes
        arranged = Arranged.zeros(shape, np.dtype(np.float32), self.name)
        with np.errstate(all="ignore"):
            for panel, column in zip(arranged.data, range(0, problem.n, lanes), strict=False):
                across = self.transform.of_filters(taps[..., column : column + lanes].swapaxes(0, 1))
                both = self.transform.of_filters(across.swapaxes(0, 1))
                panel[:, :, : both.shape[2], : both.shape[3]] = both
        return arranged

    def _register_tiles(self) -> tuple[tuple[int, int], ...]:
        return ((6, 4), (12, 2), (16, 1)) if self.isa.registers > 16 else ((6, 2), (12, 1))

    def _grid(self, problem: Problem) -> Grid:
        assert problem.window and problem.image
        side = self.transform.outputs
        return Grid.over(problem.image.shape[0], problem.window.output, (side, side))

    def _split(self, problem: Problem, threads: int) -> _Split:
        lanes, positions = self.isa.lanes(FLOAT32), self.transform.inputs**2
        count, depth = top(self._grid(problem).tiles), round_up(problem.k // 9, lanes)
        most_tiles = min(_TILES, _INPUTS_BUDGET // (positions * round_up(depth, _KC) * 4))
        threads = useful_threads(
            count * positions * depth * ceil_div(problem.n, lanes) * self.cycles, threads
        )

        def split(rows: int, vectors: int, regions: int) -> _Split:
            blocks = min(round_up(ceil_div(count, most_tiles), regions), count)
            height, spans = ceil_div(count, blocks), ceil_div(problem.n, vectors * lanes)
            strips = ceil_div(height, rows)
            # For one channel: the multiplications, their latency, the loads, and the weights' way from L3.
            loads = (height + strips * vectors) * 0.6
            busy = max(height * vectors * self.cycles, 4 * strips, loads)
            fetching = vectors * self.isa.vector_bytes / _BYTES_PER_CYCLE
            task = positions * (
                depth * (max(busy, fetching) + 0.3 * min(busy, fetching)) + height * vectors * 5
            )
            tasks = ceil_div(blocks * spans, threads)
            transforms = ceil_div(tasks, spans) + bool(tasks % spans and spans % tasks)
            cycles = tasks * task + transforms * positions * height * depth // lanes * 5
            return _Split(cycles, threads, rows, vectors, most_tiles, regions)

        regions = [parts for parts in range(1, threads + 1) if threads % parts == 0]
        return min(split(*tile, parts) for tile in self._register_tiles() for parts in regions)

    def estimate(self, problem: Problem, threads: int) -> float:
        return self._split(problem, threads).cycles / CLOCK

    def step(self, problem: Problem, places: Mapping[str, Any], threads: int) -> Step:
        split, grid, lanes = self._split(problem, threads), self._grid(problem), self.isa.lanes(FLOAT32)
        blocks = smallest(round_up(ceil_div(grid.tiles, split.most_tiles), split.regions), grid.tiles)
        height = smallest(ceil_div(grid.tiles, blocks), split.most_tiles)
        spans, depth = ceil_div(problem.n, split.vectors * lanes), round_up(problem.k // 9, lanes)
        job = Job.of(
            common=tiles.Job.encode(problem, grid.shares(blocks, spans, spans), places),
            **jit.load(_TransformInputs(self.isa, self.transform, problem.a.dtype)),
            **jit.load(_Multiply(self.isa, split.rows, split.vectors)),
            depth=depth,
            block_stride=height * _KC * 4,
            # Odd numbers of lines, so that a tile's positions fall in different cache sets.
            input_stride=ceil_div(depth, _KC) * height * _KC * 4 + CACHE_LINE,
            product_stride=round_up(height * split.vectors * lanes * 4, 2 * CACHE_LINE) + CACHE_LINE,
            vectors=split.vectors,
        )
        code = jit.load(_Task(self.isa, self.transform, problem.n % lanes != 0, Finishing.of(problem)))
        return Step(code, job, blocks * spans, split.threads, split.cycles / CLOCK)


_TILES = 30
_BYTES_PER_CYCLE = 8


def winograd_kernels(cpu: Cpu, like: CpuKernel) -> Iterator[Winograd]:
    isa = like.multiplier.isa
    for transform in (F4, F2):
        name = f"{isa.name}_winograd_f32_{transform.outputs}x{transform.outputs}"
        yield Winograd(
            name=name,
            types=(Types(Mode.FLOAT, FLOATS, FLOATS, frozenset({FLOAT32})),),
            capabilities=CAPABILITIES - {Capability.BATCHES},
            requirements=(_ALLOWED, _PLAIN_3X3, EVEN_LINES),
            arithmetic=name,
            tile=(transform.outputs, isa.lanes(FLOAT32), isa.lanes(FLOAT32)),
            isa=isa,
            cpu=cpu,
            cycles=like.multiplier.cycles,
            transform=transform,
        )


_ALLOWED = Requirement(
    "a convolution with winograd=True", lambda problem: bool(problem.window and problem.window.winograd)
)
_PLAIN_3X3 = Requirement(
    f"a 3×3 filter without stride or dilation, over 1 to {_MOST_CHANNELS:,} channels",
    lambda problem: (
        problem.window is not None
        and problem.window[:3] == ((3, 3), (1, 1), (1, 1))
        and 0 < problem.k <= 9 * _MOST_CHANNELS
    ),
)
