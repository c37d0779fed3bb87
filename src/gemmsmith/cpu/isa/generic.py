"""Any CPU: 128-bit vectors of plain LLVM operations."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64
from ..compiler.isa import Isa
from ..gemm import kernel as rows
from ..gemm.blocks import BlockProducts
from ..gemm.kernel import CpuKernel
from ..gemm.pairs import PairProducts
from ..host.machine import Cpu

GENERIC = Isa("generic", "", (), vector_bytes=16, registers=16)


def kernels(cpu: Cpu) -> Iterator[CpuKernel]:
    single, double = (rows.multiply_add(GENERIC, sums, cycles=1.0) for sums in (FLOAT32, FLOAT64))
    yield from rows.floats(single).kernels(
        {"hybrid": [(4, 2)], "interleaved": [(4, 2)], "gemv": [(1, 6)], "dot": [(2, 4)]}
    )
    yield from rows.floats(double).kernels({"hybrid": [(4, 2)]})
    for real in (single, double):
        yield from rows.complex_numbers(real).kernels({"hybrid": [(4, 2)]})
    for sums in (INT16, INT32, INT64):
        yield from rows.integers(GENERIC, sums).kernels({"hybrid": [(4, 2)]})
    for element in (FLOAT16, BFLOAT16):
        yield from rows.half_weights(single, element).kernels({"interleaved": [(4, 2)]})
    yield from rows.float8_weights(single).kernels({"interleaved": [(4, 2)]})
    for bits in (8, 4):
        layout = rows.narrow_layout(single.lanes, bits)
        pairs = PairProducts(GENERIC, INT32, INT16, INT16, depth=2, cycles=1.0)
        yield from rows.exact_products(pairs, layout).kernels({"hybrid": [(4, 2)]})
        yield from rows.quantized_weights(single, layout).kernels({"interleaved": [(4, 2)]})
        blocks = BlockProducts(GENERIC, FLOAT32, INT8, INT8, depth=4, cycles=4.0)
        yield from rows.block_products(blocks, layout).kernels({"hybrid": [(1, 2)]})
