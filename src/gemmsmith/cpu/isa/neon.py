"""NEON as in Armv8.0, then with the 8-bit dot product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, DType
from ..compiler.ir import I8, I16, I32, U8, U32, Value, call, shuffle
from ..compiler.isa import Isa
from ..compiler.vectors import part
from ..gemm import kernel as rows
from ..gemm.blocks import BlockProducts
from ..gemm.kernel import CpuKernel, Tiles
from ..gemm.layout import Format, PanelLayout
from ..gemm.multipliers import BlockwiseMultiplyAdd, DotProducts, MultiplyAdd
from ..host.machine import Cpu
from .arm import NEON, ByLane, by_register, half

NEON_DOT = replace(NEON, name="neondot", features=(*NEON.features, "dotprod"))


@dataclass(frozen=True)
class LaneMultiplyAdd(ByLane, MultiplyAdd):
    """fmla by lane."""


@dataclass(frozen=True)
class LaneBlockwiseMultiplyAdd(ByLane, BlockwiseMultiplyAdd):
    """fmla by lane, scaling each block's sums."""


def _long_products(a: Value, b: Value) -> Value:
    """smull of two 64-bit vectors."""
    result = (I16 if a.type.bits == 8 else I32).like(a.type)
    return call(f"llvm.aarch64.neon.smull.{result.suffix}", result, a, b)


def _add_pairs(low: Value, high: Value) -> Value:
    return call(f"llvm.aarch64.neon.addp.{low.type.suffix}", low.type, low, high)


def _add_pairs_long(halves: Value) -> Value:
    return call("llvm.aarch64.neon.saddlp.v4i32.v8i16", I32 * 4, halves)


def _byte_products(a: Value, b: Value) -> list[Value]:
    return [_long_products(half(a.view(I8), side), half(b.view(I8), side)) for side in (0, 1)]


@dataclass(frozen=True)
class LongProducts(ByLane):
    """smlal by lane, on 8-bit values widened to int16. For many rows, which share the cost of widening."""

    def widening_cycles(self, weights: Format) -> float:
        return 0.0 if weights.layout.element is INT16 else 2 * self.cycles

    def widen(self, units: Value, weights: Format, part: int, zeros: Value | None) -> Value:
        if weights.layout.element is INT16:
            return units
        if weights.layout.element.bits == 4:
            field: Value = (units.view(U32) >> (part % 4 * 8 + part // 4 * 4)) & 0xF
            return field.to(I16)
        return shuffle(units.view(I8), None, range(part, 4 * self.lanes, 4)).to(I16)

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        result: Value = total + _long_products(*(part(x.view(I16), 0, self.lanes) for x in (b, a)))
        return result


@dataclass(frozen=True)
class LongDots(DotProducts):
    """A dot product without the instruction. Two products of −128 overflow int16, so pairs are added long."""

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        result: Value = total + _add_pairs(*map(_add_pairs_long, _byte_products(a, b)))
        return result


@dataclass(frozen=True)
class LongBlocks(BlockProducts):
    """A is never −128 here, so a pair of products fits int16."""

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        result: Value = total + _add_pairs_long(_add_pairs(*_byte_products(a, b)))
        return result


def _dot(instruction: str, total: Value, a: Value, b: Value) -> Value:
    def in_one_register(total: Value, a: Value, b: Value) -> Value:
        return call(f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", total.type, total, b.view(U8), a.view(U8))

    return by_register(in_one_register, total, a, b)


@dataclass(frozen=True)
class LaneDots(ByLane, DotProducts):
    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        return _dot(self.instruction, total, a, b)


@dataclass(frozen=True)
class LaneBlocks(ByLane, BlockProducts):
    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        return _dot("sdot", total, a, b)


def fmla(isa: Isa, sums: DType = FLOAT32, cycles: float = 0.5) -> LaneMultiplyAdd:
    return LaneMultiplyAdd(isa, sums, sums, sums, cycles=cycles)


def blockwise_fmla(isa: Isa, cycles: float = 0.5) -> LaneBlockwiseMultiplyAdd:
    return LaneBlockwiseMultiplyAdd(isa, FLOAT32, FLOAT32, FLOAT32, cycles=cycles)


def block_sdot(isa: Isa, cycles: float = 0.65) -> LaneBlocks:
    return LaneBlocks(isa, FLOAT32, INT8, INT8, depth=4, cycles=cycles)


def float_input_kernels(isa: Isa, layout: PanelLayout) -> Iterator[CpuKernel]:
    """Rows that widen 8- or 4-bit weights to float32. Widening fills the pipes, so a narrow GEMV will do."""
    yield from rows.quantized_weights(fmla(isa), layout).kernels({"interleaved": [(6, 4)], "gemv": [(1, 2)]})
    yield from rows.quantized_weights(blockwise_fmla(isa), layout).kernels({"gemv": [(1, 3)]})


HALF_TILES: Tiles = {"interleaved": [(6, 4)], "gemv": [(1, 4)]}
BLOCK_TILES: Tiles = {"hybrid": [(4, 2)], "gemv": [(1, 4)]}
_FLOAT32: Tiles = {
    "hybrid": [(6, 4), (8, 2)],
    "gemv": [(1, 8)],
    "direct": [(6, 4)],
    "gemv_direct": [(1, 8)],
    "dot": [(1, 8), (4, 4)],
}


def kernels(cpu: Cpu) -> Iterator[CpuKernel]:
    single = fmla(NEON)
    yield from rows.floats(single).kernels(_FLOAT32)
    yield from rows.floats(fmla(NEON, FLOAT64)).kernels({"hybrid": [(4, 4)]})
    yield from rows.complex_numbers(single).kernels({"hybrid": [(6, 4)]})
    yield from rows.complex_numbers(fmla(NEON, FLOAT64)).kernels({"hybrid": [(4, 4)]})
    for sums in (INT16, INT32, INT64):
        # NEON has no 64-bit multiply, so that tile must leave room in the general registers.
        yield from rows.integers(NEON, sums).kernels({"hybrid": [(2, 1) if sums is INT64 else (4, 2)]})
    for element in (FLOAT16, BFLOAT16):
        yield from rows.half_weights(single, element).kernels(HALF_TILES)
    yield from rows.float8_weights(single).kernels({"interleaved": [(6, 4)], "gemv": [(1, 2)]})
    for bits in (8, 4):
        layout = rows.narrow_layout(single.lanes, bits)
        products = LongProducts(NEON, INT32, INT16, INT16)
        yield from rows.exact_products(products, layout).kernels({"interleaved": [(5, 4)]})
        dots = LongDots(NEON, INT32, INT8, INT8, depth=4, cycles=3.0)
        yield from rows.exact_products(dots, layout).kernels({"gemv": [(1, 4)]})
        yield from float_input_kernels(NEON, layout)
        blocks = LongBlocks(NEON, FLOAT32, INT8, INT8, depth=4, cycles=2.2)
        yield from rows.block_products(blocks, layout).kernels({"hybrid": [(2, 2)]})


def dot_kernels(cpu: Cpu) -> Iterator[CpuKernel]:
    signed = LaneDots(NEON_DOT, INT32, INT8, INT8, depth=4, instruction="sdot")
    octets, nibbles = (rows.narrow_layout(signed.lanes, bits) for bits in (8, 4))
    yield from rows.exact_products(signed, octets).kernels({"hybrid": [(6, 4)], "gemv": [(1, 8)]})
    yield from rows.exact_products(signed, nibbles).kernels({"interleaved": [(6, 4)], "gemv": [(1, 4)]})
    for layout in (octets, nibbles):
        yield from rows.block_products(block_sdot(NEON_DOT), layout).kernels(BLOCK_TILES)
    # Layers keep to the signed layout. This row spares a one-off unsigned product the change of sign.
    unsigned = replace(signed, a=UINT8, b=UINT8, instruction="udot")
    family = rows.exact_products(unsigned, unsigned.native)
    yield from family._replace(tag="u8").kernels({"hybrid": [(6, 4)]})
