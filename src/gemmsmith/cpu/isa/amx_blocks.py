"""AMX for weights in blocks. The matrix unit sums each block, and the vector pipes scale the sums."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from ...core.dtypes import FLOAT32, INT8
from ...core.epilogue import ROUNDER, ROUNDER_BITS
from ...core.formats import BLOCK_UNIT, SHORT_BLOCK
from ...core.kernel import Requirement
from ...core.sizes import round_up
from ..compiler.ir import F32, I32, I64, Module, Value, Variable, constant, intrinsic, loop, stack, when
from ..gemm import kernel as rows
from ..gemm.blocks import BLOCK_BYTES, BlockProducts, Scaler
from ..gemm.kernel import CpuKernel
from ..gemm.layout import Format
from ..gemm.records import entry_of
from ..gemm.tile import Sums, Tile
from ..host.machine import Cpu
from ..host.memory import CACHE_LINE
from .amx import AMX, define_configuration, tile_call
from .avx512 import AVX512_VNNI

_ROWS, _ROW_BYTES = 16, 64
_SQUARE_BYTES = _ROWS * _ROW_BYTES
_A_BYTES, _B_BYTES = _ROWS * BLOCK_BYTES, BLOCK_UNIT * 16  # of one block
_TURNS = 4  # tile registers for sums, and blocks of sums on their way to the vector pipes
_PASS = _TURNS * BLOCK_UNIT  # values of k
_LEAD = 3  # blocks by which the matrix unit runs ahead, since its sums are slow to reach memory
_PREFETCH_DISTANCE = 3 * _B_BYTES


def shapes(length: int) -> list[tuple[int, int]]:
    """The rows and bytes of the tile registers: four of sums, two of A and two of B."""
    return [(_ROWS, _ROW_BYTES)] * _TURNS + [(_ROWS, length)] * 2 + [(length // 4, _ROW_BYTES)] * 2


@dataclass(frozen=True)
class TileBlocks(BlockProducts):
    """The tile is a row of 16 × 16 squares, and one square at a time keeps its float sums in registers.

    While tile instructions run, only one vector pipe multiplies or converts floats, and that is the limit.
    """

    length: int = BLOCK_UNIT  # values of k in one tile instruction

    row_unit: ClassVar[int] = _ROWS
    in_registers: ClassVar[bool] = False
    exports: ClassVar[tuple[str, ...]] = ("enter", "leave")

    def lift(self, weights: Format) -> int:
        return min(127 - weights.extremes[1], 0)

    def step_cycles(self, rows: int, vectors: int) -> float:
        return round_up(rows, _ROWS) * vectors * self.cycles

    def define_exports(self, module: Module) -> None:
        define_configuration(module, shapes(self.length))

    def scale(self, exact: Value, scales: Value, weights: Format) -> Value:
        """The other pipe converts by an integer addition. Short scales times `ROUNDER` are exact."""
        if not weights.short_scales:
            return super().scale(exact, scales, weights)
        return intrinsic("fma", (exact + ROUNDER_BITS).view(F32), scales, scales * -ROUNDER)

    def multiply_tile(self, tile: Tile) -> Sums:
        work, type = tile.work, F32 * self.lanes
        assert tile.rows == _ROWS
        unit = _MatrixUnit(tile, self.length)
        for turn, part in itertools.product(range(_LEAD), unit.parts):
            unit.advance(turn, part)
        with loop(0, tile.vectors) as square:
            parameters = tile.parameters_from(unit.panel_of(square), tile.column + square * self.lanes)
            scaler, blocks = Scaler(self, tile.reading.weights, parameters), Variable(unit.rows)
            totals = [Variable(constant(type, 0)) for _ in range(_ROWS)]
            with when(work.resume != 0):
                for row, total in enumerate(totals):
                    total.set(tile.kept(row, square, type).load(type))
            with loop(0, work.depth, _PASS) as k:
                with when(square == 0):
                    for _ in range(_TURNS):
                        tile.prefetch(k, BLOCK_UNIT)
                for turn in range(_TURNS):
                    for part in unit.parts:
                        unit.advance((turn + _LEAD) % _TURNS, part)
                    with when(k + turn * BLOCK_UNIT < work.depth):
                        block = blocks.value + turn * _A_BYTES
                        for row, total in enumerate(totals):
                            total.set(
                                scaler.add(
                                    total.value, self._real(scaler, unit, turn, block, row), block, row
                                )
                            )
                        if parameters:
                            parameters.advance()
                blocks.add(_TURNS * _A_BYTES)
            for row, total in enumerate(totals):
                tile.kept(row, square, type).store(total.value)
        return []

    def _real(self, scaler: Scaler, unit: _MatrixUnit, turn: int, block: Value, row: int) -> Value:
        real = None
        for part in unit.parts:
            exact = (unit.sums(turn, part) + row * _ROW_BYTES).load(I32 * self.lanes)
            exact += scaler.correction(block, 0, part * self.length, row)
            real = scaler.real(exact, block, 0, part * self.length, real, row)
        assert real is not None
        return real


class _MatrixUnit:
    """It goes through every block of one square, then of the next. A square takes whole passes of turns."""

    def __init__(self, tile: Tile, length: int) -> None:
        self._tile, self._length, self.parts = tile, length, range(BLOCK_UNIT // length)
        self._ring = stack(_TURNS * len(self.parts) * _SQUARE_BYTES)
        self.rows: Value = entry_of(tile.work.a_rows, 0) + tile.work.a_offset * _ROWS
        self._square, self._left = Variable(0), Variable(tile.work.depth)
        self._a, self._b = Variable(self.rows), Variable(tile.panels[0])

    def panel_of(self, square: Value) -> Value:
        panel: Value = self._tile.panels[0] + square * self._tile.work.b_stride
        return panel

    def sums(self, turn: int, part: int) -> Value:
        count = len(self.parts)
        address: Value = self._ring + (turn * count + part) % (_TURNS * count) * _SQUARE_BYTES
        return address

    def advance(self, turn: int, part: int) -> None:
        """Start one part of a block, and store the part before."""
        index, dense = turn * len(self.parts) + part, constant(I64, _ROW_BYTES)
        sums, a, b, size = index % _TURNS, 4 + index % 2, 6 + index % 2, _B_BYTES // len(self.parts)
        with when(self._left.value > turn * BLOCK_UNIT):
            values = self._a.value + (turn * _A_BYTES + part * self._length)
            tile_call("tileloadd64", a, values, constant(I64, BLOCK_UNIT))
            tile_call("tileloadd64", b, self._b.value + index * size, dense)
            tile_call("tilezero", sums)
            tile_call("tdpbssd", sums, a, b)
            for line in range(0, size, CACHE_LINE):
                (self._b.value + (index * size + _PREFETCH_DISTANCE + line)).prefetch(1)
        tile_call("tilestored64", (index - 1) % _TURNS, self.sums(turn, part - 1), dense)
        if (turn, part) == (_TURNS - 1, self.parts[-1]):
            self._end_pass()

    def _end_pass(self) -> None:
        self._left.add(-_PASS)
        self._a.add(_TURNS * _A_BYTES)
        self._b.add(_TURNS * _B_BYTES)
        with when((self._left.value <= 0) & (self._square.value < self._tile.vectors - 1)):
            self._square.add(1)
            self._left.set(self._tile.work.depth)
            self._a.set(self.rows)
            self._b.set(self.panel_of(self._square.value))


_WHOLE_ZEROS = Requirement(
    "8-bit zero points that are whole",
    lambda p: not (p.format and p.format.fractional and p.format.bits == 8),
)


def kernels(cpu: Cpu) -> Iterator[CpuKernel]:
    # As measured: scaling each block's sums takes several times as long as multiplying it.
    for bits, length, cycles in ((8, BLOCK_UNIT, 0.47), (4, BLOCK_UNIT, 0.47), (4, SHORT_BLOCK, 0.66)):
        blocks = TileBlocks(AMX, FLOAT32, INT8, INT8, depth=4, cycles=cycles, length=length)
        family = rows.block_products(blocks, rows.narrow_layout(blocks.lanes, bits)).for_blocks_of(length)
        kernel = family.kernel("interleaved", _ROWS, 4, "" if length == BLOCK_UNIT else f"16x64x{length}")
        yield replace(
            kernel,
            requirements=(*kernel.requirements, _WHOLE_ZEROS),
            arithmetic=f"{AVX512_VNNI.name} {family.arithmetic}",  # the very same, for any number of rows
        )
