"""SVE, compiled for the CPU's own vector length. Edges are predicated."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...core.dtypes import FLOAT32, INT8, INT32
from ..compiler.ir import BOOL, I32, Type, Value, Variable, call, constant, type_of
from ..compiler.ir.scalable import scalable, to_fixed, to_scalable, vscale_range
from ..gemm import kernel as rows
from ..gemm.blocks import BlockProducts
from ..gemm.kernel import CpuKernel
from ..gemm.multipliers import DotProducts, Multiplier, MultiplyAdd
from ..gemm.tile import Sums, Tile
from ..host.machine import Cpu
from .arm import NEON, Arm

SVE = replace(NEON, name="sve", features=(*NEON.features, "sve"), masked_bits=(8, 16, 32, 64))

_LARGEST_POWER_OF_TWO = 0  # a pattern of lanes


def at_length(isa: Arm, vector_bytes: int) -> Arm:
    return replace(isa, scalable_bytes=vector_bytes, attributes=vscale_range(vector_bytes))


def broadcast_word(address: Value) -> Value:
    return address.load(I32).splat(scalable(I32))


@dataclass(frozen=True)
class _Scalable(Multiplier):
    """A is broadcast as it is loaded. Multiplying by lane would confine it to eight registers, and spill."""

    def broadcast(self, address: Value) -> Value:
        return broadcast_word(address)

    def zeros(self, tile: Tile, element: Type | None = None) -> Sums:
        zero = constant(scalable(type_of(self.sums)), 0)
        return [[Variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]

    def multiply_tile(self, tile: Tile) -> Sums:
        sums = super().multiply_tile(tile)
        return [[Variable(to_fixed(total.value, self.lanes)) for total in row] for row in sums]

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        sums, operands = to_scalable(total), [to_scalable(x).view(type_of(self.b)) for x in (a, b)]
        if sums.type.is_float:
            # This is every lane, but LLVM cannot tell. If it could, it would move the sums between registers.
            mask = BOOL.like(sums.type)
            lanes = call(f"llvm.aarch64.sve.ptrue.{mask.suffix}", mask, constant(I32, _LARGEST_POWER_OF_TWO))
            result = call("llvm.aarch64.sve.fmla.nxv4f32", sums.type, lanes, sums, *operands)
        else:
            result = call("llvm.aarch64.sve.sdot.nxv4i32", sums.type, sums, *operands)
        return result if total.type.scalable else to_fixed(result, self.lanes)


@dataclass(frozen=True)
class SveMultiplyAdd(_Scalable, MultiplyAdd):
    """fmla."""


@dataclass(frozen=True)
class SveDots(_Scalable, DotProducts):
    """sdot."""


@dataclass(frozen=True)
class SveBlocks(_Scalable, BlockProducts):
    """sdot, a block at a time."""


def kernels(cpu: Cpu) -> Iterator[CpuKernel]:
    isa = at_length(SVE, cpu.scalable_bytes)
    # Neoverse V1, the one core with 256 bits, joins pairs of its NEON pipes and so gains no rate.
    cycles = 0.95 if cpu.scalable_bytes == 32 else 0.5
    single = SveMultiplyAdd(isa, FLOAT32, FLOAT32, FLOAT32, cycles=cycles)
    yield from rows.floats(single).kernels({"hybrid": [(5, 4), (8, 1)], "gemv": [(1, 8)], "direct": [(5, 4)]})
    octets = rows.narrow_layout(single.lanes, 8)
    dots = SveDots(isa, INT32, INT8, INT8, depth=4, cycles=cycles)
    yield from rows.exact_products(dots, octets).kernels({"hybrid": [(5, 4)], "gemv": [(1, 8)]})
    yield from rows.quantized_weights(single, octets).kernels({"interleaved": [(5, 4)], "gemv": [(1, 2)]})
    blocks = SveBlocks(isa, FLOAT32, INT8, INT8, depth=4, cycles=1.3 * cycles)
    yield from rows.block_products(blocks, octets).kernels({"hybrid": [(4, 2)]})
