"""AMX: eight tile registers of 16 rows by 64 bytes, and an instruction that multiplies two into a third."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ...core.dtypes import BFLOAT16, BYTES, FLOAT32, INT8, INT32, UINT8, DType
from ..compiler.ir import (
    I8,
    I64,
    PTR,
    U8,
    VOID,
    Module,
    Value,
    Variable,
    branch,
    call,
    constant,
    loop,
    minimum,
    select,
    stack,
)
from ..gemm import kernel as rows
from ..gemm.kernel import CpuKernel
from ..gemm.layout import Format, PanelLayout
from ..gemm.multipliers import Multiplier
from ..gemm.pieces import HALF
from ..gemm.prefetcher import prefetch_elementwise
from ..gemm.records import entry_of
from ..gemm.tile import Sums, Tile
from ..host.machine import Cpu
from .avx512 import AVX512_BF16

AMX = replace(AVX512_BF16, name="amx", features=(*AVX512_BF16.features, "amx-tile", "amx-int8", "amx-bf16"))

_ROWS, _ROW_BYTES = 16, 64
_INSTRUCTIONS = {INT8: "tdpbssd", UINT8: "tdpbusd", BFLOAT16: "tdpbf16ps", FLOAT32: "tdpbf16ps"}


def tile_call(name: str, *arguments: int | Value) -> None:
    call(f"llvm.x86.{name}", VOID, *(constant(I8, x) if isinstance(x, int) else x for x in arguments))


def define_configuration(module: Module, shapes: Sequence[tuple[int, int]]) -> None:
    """`shapes` has the rows of each tile register, and the bytes of each row."""
    with module.function("enter", PTR, exported=True):
        widths = [byte for _, width in shapes for byte in (width, 0)]
        heights = [height for height, _ in shapes]
        configuration = stack(64)
        configuration.store(constant(U8 * 64, [1, *[0] * 15, *widths, *[0] * 16, *heights, *[0] * 8]))
        tile_call("ldtilecfg", configuration)
    with module.function("leave", PTR, exported=True):
        tile_call("tilerelease")


@dataclass(frozen=True)
class TileProducts(Multiplier):
    """Tiles 0 to 3 hold sums, and the rest take turns with A and B. A panel's 16 steps of K are one tile."""

    a_in_place: ClassVar[bool] = False  # a tile load needs evenly spaced rows, padded to 64 bytes
    borrows_a: ClassVar[bool] = True
    row_unit: ClassVar[int] = _ROWS
    saturating_rows: ClassVar[int] = 4 * _ROWS
    in_registers: ClassVar[bool] = False
    exports: ClassVar[tuple[str, ...]] = ("enter", "leave")

    @property
    def native(self) -> PanelLayout:
        return PanelLayout(self.b, self.lanes, 4 // self.b.itemsize)

    def for_input(self, dtype: DType) -> Multiplier:
        return replace(self, a=dtype) if self.a in BYTES and dtype in BYTES else self

    def unroll(self, weights: Format) -> int:
        return 1

    def define_exports(self, module: Module) -> None:
        define_configuration(module, [(_ROWS, _ROW_BYTES)] * 8)

    def saturate(self, memory: Value, passes: Value) -> None:
        for number in range(4, 8):
            tile_call("tileloadd64", number, memory, constant(I64, _ROW_BYTES))
        with loop(0, passes):
            for number in range(4):
                tile_call(_INSTRUCTIONS[self.a], number, 4 + number // 2, 6 + number % 2)

    def multiply_panels(
        self, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value], depth: Value, resume: bool
    ) -> None:
        """Two panels of A by one or two of B. A panel is a run of dense tiles, as is each of `sums`."""
        dense = constant(I64, _ROW_BYTES)
        places = {
            2 * vector + row: column + row * _ROWS * _ROW_BYTES
            for vector, column in enumerate(sums)
            for row in (0, 1)
        }
        for number, place in places.items():
            if resume:
                tile_call("tileloadd64", number, place, dense)
            else:
                tile_call("tilezero", number)
        with loop(0, depth * self.native.bytes_per_k, _ROWS * _ROW_BYTES) as offset:
            for number in places:
                vector, row = divmod(number, 2)
                if row == 0:
                    tile_call("tileloadd64", 6 + vector, b[vector] + offset, dense)
                if vector == 0:
                    tile_call("tileloadd64", 4 + row, a[row] + offset, dense)
                tile_call(_INSTRUCTIONS[self.a], number, 4 + row, 6 + vector)
        for number, place in places.items():
            tile_call("tilestored64", number, place, dense)

    def multiply_tile(self, tile: Tile) -> Sums:
        job, heights, vectors = tile.work.job, tile.rows // _ROWS, tile.vectors
        first, second = (tile.row_entry(tile.work.a_rows, row).to(I64) for row in (0, 1))
        a_stride, sums_stride = second - first, job.scratch.sums_stride
        places = {
            row * vectors + vector: tile.sums + sums_stride * (row * _ROWS) + vector * _ROW_BYTES
            for row in range(heights)
            for vector in range(vectors)
        }
        with branch(tile.work.resume != 0) as (resuming, starting):
            with resuming:
                for number, place in places.items():
                    tile_call("tileloadd64", number, place, sums_stride)
            with starting:
                for number in places:
                    tile_call("tilezero", number)

        work, fetched = tile.work, Variable(0)
        out_offset = tile.column * job.out.step
        out_reach = vectors * self.lanes * job.out.step - 1
        row_step = select(work.last != 0, job.prefetch.out_rows, 0)

        def prefetch() -> None:
            """The matrix unit outruns the stores of its results, unless their lines are on the way."""
            stop = minimum(fetched.value + row_step, work.rows)
            prefetch_elementwise(work, fetched.value, stop, tile.column, vectors * self.lanes)
            with loop(fetched.value, stop) as index:
                start = entry_of(work.out_rows, index) + out_offset
                self.isa.claim(start)
                self.isa.claim(start + out_reach)
            fetched.add(row_step)

        def multiply_step(k: Value) -> None:
            prefetch()
            self.multiply_step(tile, k, a_stride)

        tile.along_k(self.depth, 1, multiply_step)
        for number, place in places.items():
            tile_call("tilestored64", number, place, sums_stride)
        return []

    def multiply_step(self, tile: Tile, k: Value, a_stride: Value) -> None:
        self.multiply_tiles(tile, tile.a(0) + k * self.a.itemsize, a_stride, k)

    def multiply_tiles(self, tile: Tile, a: Value | None, a_stride: Value, k: Value | None) -> None:
        """A from the address `a`, by B from `k` on. None keeps what the registers hold."""
        for vector in range(tile.vectors):
            b = 6 + vector % 2
            if k is not None:  # the hint keeps B, which is not read again soon, from pushing A out of L1
                tile_call("tileloaddt164", b, tile.b(vector, k), constant(I64, _ROW_BYTES))
            for row in range(tile.rows // _ROWS):
                if vector == 0 and a is not None:
                    tile_call("tileloadd64", 4 + row, a + a_stride * (row * _ROWS), a_stride)
                tile_call(_INSTRUCTIONS[self.a], row * tile.vectors + vector, 4 + row, b)


@dataclass(frozen=True)
class SplitProducts(TileProducts):
    """High by low, high by high, then low by high, so that each keeps one operand of the last."""

    splits: ClassVar[bool] = True
    borrows_a: ClassVar[bool] = False

    def expansion(self, weights: Format) -> Format:
        return Format(self.native._replace(depth_unit=self.depth), self.b)

    def widening_cycles(self, weights: Format) -> float:
        return 0.0 if weights.layout.depth_unit == self.depth else 200.0  # for a whole tile of each piece

    def multiply_step(self, tile: Tile, k: Value, a_stride: Value) -> None:
        high = tile.a(0) + k * self.a.itemsize
        self.multiply_tiles(tile, high, a_stride, k + HALF)
        self.multiply_tiles(tile, None, a_stride, k)
        self.multiply_tiles(tile, high + _ROW_BYTES, a_stride, None)


def kernels(cpu: Cpu) -> Iterator[CpuKernel]:
    octets = TileProducts(AMX, INT32, INT8, INT8, depth=64, cycles=1.1)
    halves = TileProducts(AMX, FLOAT32, BFLOAT16, BFLOAT16, depth=32, cycles=1.1)
    yield from rows.exact_products(octets, octets.native).kernels(
        {"interleaved": [(32, 2)], "gemv": [(16, 4)]}
    )
    # Unlike an integer, a float read from the next panel could be NaN, so K is padded to a whole tile.
    layout = halves.native._replace(depth_unit=halves.depth)
    yield from rows.bfloat16_products(halves, layout).kernels({"interleaved": [(32, 2)], "gemv": [(16, 4)]})
    pieces = SplitProducts(AMX, FLOAT32, FLOAT32, FLOAT32, depth=2 * HALF, cycles=4.5)
    yield from rows.split_products(pieces).kernels({"interleaved": [(32, 2)]})
