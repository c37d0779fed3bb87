"""Winograd's rows of the kernel table: their filters, their estimates and their tasks."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import FLOAT32, FLOATS
from ...core.kernel import Capability, Requirement, Types
from ...core.problem import Problem
from ...core.quantized import Operand
from ...core.rules import Mode
from ...core.scope import top
from ...core.sizes import Int, ceil_div, round_up, smallest
from ..compiler import jit
from ..compiler.ir import Contents
from ..compiler.isa import Isa
from ..host.memory import CACHE_LINE
from ..planning.cost import CLOCK
from ..runtime.program import Program, Step
from . import tiles
from .pixels import Grid, useful_threads
from .rows import CAPABILITIES, EVEN_LINES, Arranged, WindowKernel
from .tiles import Finishing
from .transforms import F2, F4, Transform
from .winograd_code import INPUTS_BUDGET, KC, Job, Multiply, Tasks, TransformInputs

_MOST_CHANNELS = 8192  # so that a block fits scratch
_MOST_TILES = 30  # in a block, whose inputs and products should stay in L2
_MOST_SHARED = 8 << 20  # bytes of transformed inputs and products that steps may hand on
# Cycles for one vector at one position: to transform it, and to fetch it from another core.
_TRANSFORMING, _HANDING_ON = 5, 12
_STEP = 6000  # cycles


class _Split(NamedTuple):
    cycles: float  # on the slowest thread
    threads: int
    rows: int  # of a register tile
    vectors: int
    most_tiles: int  # in a block
    regions: int  # the number of blocks is a multiple of this; 0 stands for three steps


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Winograd(WindowKernel):
    transform: Transform
    bytes_per_cycle: float  # of weights, which in a network come from L3 or memory

    def arrangement(self, problem: Problem) -> Hashable:
        return self.name

    def arrange(self, problem: Problem, filters: Operand) -> Arranged:
        """[vector of columns][position][channel][lane], padded with zeros to whole spans."""
        lanes, size, matrix = self.isa.lanes(FLOAT32), self.transform.inputs, filters.array.numpy()
        taps = matrix.reshape(3, 3, len(matrix) // 9, problem.n)
        vectors = max(round_up(ceil_div(problem.n, lanes), count) for _, count in self._register_tiles())
        shape = vectors + 1, size, size, round_up(taps.shape[2], lanes), lanes
        arranged = Arranged.zeros(shape, np.dtype(np.float32), self.name)
        across = np.empty((3, *shape[2:]), np.float32)
        with np.errstate(all="ignore"):
            for panel, column in zip(arranged.data, range(0, problem.n, lanes), strict=False):
                part = taps[..., column : column + lanes]
                padded = np.zeros((3, 3, *shape[3:]), np.float32)
                padded[:, :, : part.shape[2], : part.shape[3]] = part
                self.transform.of_filters(padded.swapaxes(0, 1), across.swapaxes(0, 1))
                self.transform.of_filters(across, panel)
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
        most_tiles = min(_MOST_TILES, INPUTS_BUDGET // (positions * round_up(depth, KC) * 4))
        threads = useful_threads(
            count * positions * depth * ceil_div(problem.n, lanes) * self.cycles, threads
        )

        channels, columns = depth // lanes, ceil_div(problem.n, lanes)

        def multiplying(height: int, rows: int, vectors: int) -> float:
            """One position and span."""
            strips = ceil_div(height, rows)
            # For one channel: the multiplications, their latency, the loads, and the weights' way from L3.
            busy = max(height * vectors * self.cycles, 4 * strips, (height + strips * vectors) * 0.6)
            fetching = vectors * self.isa.vector_bytes / self.bytes_per_cycle
            return depth * (max(busy, fetching) + 0.3 * min(busy, fetching))

        def in_one_step(rows: int, vectors: int, regions: int) -> _Split:
            blocks = min(round_up(ceil_div(count, most_tiles), regions), count)
            height, spans = ceil_div(count, blocks), ceil_div(columns, vectors)
            tasks = ceil_div(blocks * spans, threads)
            task = multiplying(height, rows, vectors) + height * vectors * _TRANSFORMING
            transforms = ceil_div(tasks, spans) + bool(tasks % spans and spans % tasks)
            cycles = positions * (tasks * task + transforms * height * channels * _TRANSFORMING)
            # Threads that share tiles each fetch those pixels from the others.
            cycles += (regions < threads) * height * self.transform.outputs**2 * channels * _HANDING_ON
            return _Split(cycles, threads, rows, vectors, most_tiles, regions)

        def in_three_steps(rows: int, vectors: int) -> _Split:
            tasks = ceil_div(positions * ceil_div(columns, vectors), threads)
            around = count * positions * (channels + columns) * (_TRANSFORMING + _HANDING_ON) / threads
            cycles = tasks * multiplying(count, rows, vectors) + around + 2 * _STEP
            return _Split(cycles, threads, rows, vectors, count, 0)

        regions = [parts for parts in range(1, threads + 1) if threads % parts == 0]
        splits = [in_one_step(*tile, parts) for tile in self._register_tiles() for parts in regions]
        if count * positions * (channels + columns) * self.isa.vector_bytes <= _MOST_SHARED:
            splits += [in_three_steps(*tile) for tile in self._register_tiles()]
        return min(splits)

    def estimate(self, problem: Problem, threads: int) -> float:
        return self._split(problem, threads).cycles / CLOCK

    def add(self, program: Program, problem: Problem, places: Mapping[str, Any]) -> None:
        split, grid = self._split(problem, program.threads.count), self._grid(problem)
        lanes, positions = self.isa.lanes(FLOAT32), self.transform.inputs**2
        spans, depth = ceil_div(problem.n, split.vectors * lanes), round_up(problem.k // 9, lanes)
        blocks: Int = 1
        if split.regions:
            blocks = smallest(round_up(ceil_div(grid.tiles, split.most_tiles), split.regions), grid.tiles)
        height = smallest(ceil_div(grid.tiles, blocks), split.most_tiles)
        tile_stride = (1 if split.regions else spans) * split.vectors * lanes * 4
        # Odd numbers of lines, so that a tile's positions fall in different cache sets.
        input_stride = ceil_div(depth, KC) * height * KC * 4 + CACHE_LINE
        product_stride = round_up(height * tile_stride, 2 * CACHE_LINE) + CACHE_LINE
        code = jit.load(Tasks(self.isa, self.transform, problem.n % lanes != 0, Finishing.of(problem)))

        def add_step(task: str, shares: Contents, tasks: Int, threads: int, *rooms: Any) -> None:
            job = Job.of(
                common=tiles.Job.encode(problem, shares, places),
                **jit.load(TransformInputs(self.isa, self.transform, problem.a.dtype)),
                **jit.load(Multiply(self.isa, split.rows, split.vectors)),
                depth=depth,
                block_stride=height * KC * 4,
                input_stride=input_stride,
                product_stride=product_stride,
                product_tile_stride=tile_stride,
                panel_stride=positions * depth * self.isa.vector_bytes,
                vectors=split.vectors,
                inputs=rooms[0],
                products=rooms[1],
            )
            seconds = split.cycles / CLOCK / (1 if split.regions else 3)
            program.add(Step({"begin": code["begin"], "task": code[task]}, job, tasks, threads, seconds))

        if split.regions:
            add_step("task", grid.shares(blocks, spans, spans), blocks * spans, split.threads, 0, 0)
            return
        rooms = [program.reserve(positions * stride) for stride in (input_stride, product_stride)]

        def transforming(vectors: int) -> tuple[Contents, Int, int]:
            cycles = top(grid.tiles) * positions * vectors * (_TRANSFORMING + _HANDING_ON)
            return grid.share_out(vectors, self.isa.vector_bytes, cycles, split.threads)

        add_step("inputs_task", *transforming(depth // lanes), *rooms)
        add_step("products_task", grid.shares(1, spans, spans), positions * spans, split.threads, *rooms)
        add_step("outputs_task", *transforming(ceil_div(problem.n, lanes)), *rooms)
        program.release(rooms[0])


def winograd_kernels(isa: Isa, cycles: float, near_l3: bool) -> Iterator[Winograd]:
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
            cycles=cycles,
            transform=transform,
            bytes_per_cycle=8 if near_l3 else 4.5,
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
