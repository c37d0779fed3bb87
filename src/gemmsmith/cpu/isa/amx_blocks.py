"""AMX for weights in blocks. The matrix unit sums each block, and the vector pipes scale the sums."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from ...core.dtypes import FLOAT32, INT8
from ...core.formats import BLOCK_UNIT
from ...core.kernel import Requirement
from ...core.problem import Problem
from ...core.sizes import round_up
from ..compiler.ir import F32, I32, I64, Module, Value, Variable, constant, loop, stack, switch, when
from ..gemm import kernel as rows
from ..gemm.blocks import BLOCK_BYTES, BlockProducts, Scaler
from ..gemm.kernel import CpuKernel
from ..gemm.layout import Format
from ..gemm.parameters import Parameters
from ..gemm.records import entry_of
from ..gemm.tile import Sums, Tile
from ..host.machine import Cpu
from ..host.memory import CACHE_LINE
from .amx import AMX, define_configuration, tile_call
from .avx512 import AVX512_VNNI

_ROWS, _ROW_BYTES = 16, 64
_SQUARE_BYTES = _ROWS * _ROW_BYTES
_A_BYTES, _B_BYTES = _ROWS * BLOCK_BYTES, BLOCK_UNIT * 16  # of one block
_RING = 8  # squares of sums on their way from the matrix unit to the vector pipes
_LEAD = 4  # blocks by which the matrix unit runs ahead, since its sums are slow to reach memory
_PREFETCH_DISTANCE = 3 * _B_BYTES
# The rows and bytes of the tile registers: four of sums, two of A and two of B.
SHAPES = [(_ROWS, _ROW_BYTES)] * 4 + [(_ROWS, BLOCK_UNIT)] * 2 + [(BLOCK_UNIT // 4, _ROW_BYTES)] * 2


@dataclass(frozen=True)
class TileBlocks(BlockProducts):
    """The tile is a row of 16 × 16 squares, and one square at a time keeps its float sums in registers."""

    row_unit: ClassVar[int] = _ROWS
    in_registers: ClassVar[bool] = False
    exports: ClassVar[tuple[str, ...]] = ("enter", "leave")

    def lift(self, weights: Format) -> int:
        return min(127 - weights.extremes[1], 0)

    def step_cycles(self, rows: int, vectors: int) -> float:
        return round_up(rows, _ROWS) * vectors * self.cycles

    def define_exports(self, module: Module) -> None:
        define_configuration(module, SHAPES)

    def multiply_tile(self, tile: Tile) -> Sums:
        work, weights, type = tile.work, tile.reading.weights, F32 * self.lanes
        assert tile.rows == _ROWS
        unit = _MatrixUnit(tile)
        with loop(0, _LEAD):
            unit.advance()
        with loop(0, tile.vectors) as vector:
            parameters = None
            if weights.record_bytes and weights.expanded:
                parameters = Parameters.after(self.isa, work, weights, unit.panel_of(vector))
            elif weights.record_bytes:
                parameters = Parameters.of_columns(self.isa, work, weights, tile.column + vector * self.lanes)
            scaler, block = Scaler(self, weights, parameters), Variable(unit.rows)
            totals = [Variable(constant(type, 0)) for _ in range(_ROWS)]
            with when(work.resume != 0):
                for row, total in enumerate(totals):
                    total.set(tile.kept(row, vector, type).load(type))
            with loop(0, work.depth, BLOCK_UNIT) as k:
                with when(vector == 0):
                    tile.prefetch(k, BLOCK_UNIT)
                sums = unit.sums(_LEAD)
                unit.advance()
                for row, total in enumerate(totals):
                    exact = (sums + row * _ROW_BYTES).load(I32 * self.lanes)
                    exact += scaler.correction(block.value, 0, row=row)
                    real = scaler.real(exact, block.value, 0, row=row)
                    total.set(scaler.add(total.value, real, block.value, row))
                block.add(_A_BYTES)
                if parameters:
                    parameters.advance()
            for row, total in enumerate(totals):
                tile.kept(row, vector, type).store(total.value)
        return []


class _MatrixUnit:
    """It goes through every block of one square, then of the next. Tile registers take turns."""

    def __init__(self, tile: Tile) -> None:
        self._tile, self._ring = tile, stack(_RING * _SQUARE_BYTES)
        self.rows: Value = entry_of(tile.work.a_rows, 0) + tile.work.a_offset * _ROWS
        self._count, self._square, self._k = Variable(0), Variable(0), Variable(0)
        self._a, self._b = Variable(self.rows), Variable(tile.panels[0])

    def panel_of(self, square: Value) -> Value:
        panel: Value = self._tile.panels[0] + square * self._tile.work.b_stride
        return panel

    def sums(self, earlier: int) -> Value:
        """Where the sums lie of the block that was started so many calls of `advance` ago."""
        address: Value = self._ring + ((self._count.value - earlier) & (_RING - 1)) * _SQUARE_BYTES
        return address

    def advance(self) -> None:
        """Start one block, and store the one before."""
        switch(self._count.value & 3, {turn: functools.partial(self._take_turn, turn) for turn in range(4)})
        for line in range(0, _B_BYTES, CACHE_LINE):
            (self._b.value + (_PREFETCH_DISTANCE + line)).prefetch(1)
        self._count.add(1)
        self._k.add(BLOCK_UNIT)
        self._a.add(_A_BYTES)
        self._b.add(_B_BYTES)
        with when(self._k.value >= self._tile.work.depth):
            self._k.set(0)
            self._square.add(1)
            self._a.set(self.rows)
            self._b.set(self.panel_of(self._square.value))

    def _take_turn(self, turn: int) -> None:
        a, b, dense = 4 + turn % 2, 6 + turn % 2, constant(I64, _ROW_BYTES)
        with when((self._square.value < self._tile.vectors) & (self._tile.work.depth > 0)):
            tile_call("tileloadd64", a, self._a.value, constant(I64, BLOCK_UNIT))
            tile_call("tileloadd64", b, self._b.value, dense)
            tile_call("tilezero", turn)
            tile_call("tdpbssd", turn, a, b)
        tile_call("tilestored64", (turn - 1) % 4, self.sums(1), dense)


def _suits(problem: Problem) -> bool:
    row = problem.format
    return row is not None and row.step_block == BLOCK_UNIT and not (row.fractional and row.bits == 8)


def kernels(cpu: Cpu) -> Iterator[CpuKernel]:
    requirement = Requirement(f"blocks of {BLOCK_UNIT} or more, and 8-bit zero points that are whole", _suits)
    # As measured: scaling and storing each block's sums takes several times as long as multiplying it.
    blocks = TileBlocks(AMX, FLOAT32, INT8, INT8, depth=4, cycles=0.52)
    for bits in (8, 4):
        family = rows.block_products(blocks, rows.narrow_layout(blocks.lanes, bits))
        kernel = family.kernel("interleaved", _ROWS, 4)
        yield replace(
            kernel,
            requirements=(*kernel.requirements, requirement),
            arithmetic=f"{AVX512_VNNI.name} {family.arithmetic}",  # the very same, for any number of rows
        )
