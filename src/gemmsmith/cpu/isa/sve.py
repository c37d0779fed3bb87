"""SVE, compiled for the CPU's own vector length. Edges are predicated."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...core.dtypes import FLOAT32, INT8, INT32
from .. import kernel as rows
from ..codegen.blocks import BlockProducts
from ..codegen.multipliers import DotProducts, MultiplyAdd
from ..ir import I8, I32, Type, Value, call, constant
from ..ir.scalable import every_lane, scalable, to_fixed, to_scalable, vscale_range
from ..kernel import CpuKernel
from ..machine import Cpu
from .arm import NEON, REGISTER_BYTES, Arm, ByLane

SVE = replace(NEON, name="sve", features=(*NEON.features, "sve"), masked_bits=(8, 16, 32, 64))


def at_length(isa: Arm, vector_bytes: int) -> Arm:
    return replace(isa, scalable_bytes=vector_bytes, attributes=vscale_range(vector_bytes))


def load_in_every_segment(address: Value, element: Type) -> Value:
    """16 bytes, repeated across a register, which is where multiplication by lane looks for them."""
    type = scalable(element)
    return call(f"llvm.aarch64.sve.ld1rq.{type.suffix}", type, every_lane(type), address)


class _Lane(Value):
    """One lane of each segment of a register."""

    __slots__ = ("index",)

    def __init__(self, segments: Value, index: int) -> None:
        super().__init__(segments.type, segments.name)
        self.index = constant(I32, index)


@dataclass(frozen=True)
class _SveByLane(ByLane):
    def load_segment(self, address: Value, type: Type) -> Value:
        assert type.size == REGISTER_BYTES
        return load_in_every_segment(address, type.element)

    def lane_of(self, segment: Value, index: int) -> Value:
        return _Lane(segment, index)

    def apply(self, instruction: str, element: Type, total: Value, a: Value, b: Value) -> Value:
        sums, *operands = to_scalable(total), *(to_scalable(x).view(element) for x in (b, a))
        if isinstance(a, _Lane):
            instruction, operands = f"{instruction}.lane", [*operands, a.index]
        result = call(f"llvm.aarch64.sve.{instruction}.{sums.type.suffix}", sums.type, sums, *operands)
        return to_fixed(result, self.lanes)


@dataclass(frozen=True)
class SveMultiplyAdd(_SveByLane, MultiplyAdd):
    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        if isinstance(a, _Lane):
            return self.apply("fmla", total.type.element, total, a, b)
        return super().multiply_add(total, a, b)


@dataclass(frozen=True)
class SveDots(_SveByLane, DotProducts):
    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        return self.apply("sdot", I8, total, a, b)


@dataclass(frozen=True)
class SveBlocks(_SveByLane, BlockProducts):
    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        return self.apply("sdot", I8, total, a, b)


def kernels(cpu: Cpu) -> Iterator[CpuKernel]:
    isa = at_length(SVE, cpu.scalable_bytes)
    # Neoverse V1, the one core with 256 bits, joins pairs of its NEON pipes and so gains no rate.
    cycles = 0.95 if cpu.scalable_bytes == 32 else 0.5
    single = SveMultiplyAdd(isa, FLOAT32, FLOAT32, FLOAT32, cycles=cycles)
    yield from rows.floats(single).kernels({"hybrid": [(6, 4), (8, 1)], "gemv": [(1, 8)], "direct": [(6, 4)]})
    octets = rows.narrow_layout(single.lanes, 8)
    dots = SveDots(isa, INT32, INT8, INT8, depth=4, cycles=cycles)
    yield from rows.exact_products(dots, octets).kernels({"hybrid": [(6, 4)], "gemv": [(1, 8)]})
    yield from rows.quantized_weights(single, octets).kernels({"interleaved": [(6, 4)], "gemv": [(1, 4)]})
    blocks = SveBlocks(isa, FLOAT32, INT8, INT8, depth=4, cycles=1.3 * cycles)
    yield from rows.block_products(blocks, octets).kernels({"hybrid": [(4, 2)]})
