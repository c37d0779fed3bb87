"""The product of operands that the tensor cores take as they are, or after a cast."""

import triton
import triton.language as tl

from .addressing import let_next_start, locate, read_tile, wait_for_inputs
from .output import deliver


@triton.jit
def multiply_tiles(a, b, target, work, tiling, operand: tl.constexpr, overlapped: tl.constexpr):
    """`a` is M×K and `b` is N×K; both are multiplied as the type `operand`."""
    wait_for_inputs(overlapped)
    let_next_start(overlapped and tiling.early == 1)
    if tiling.resident:
        # Flattening lets the next tile's loads run under this tile's epilogue.
        for index in tl.range(tl.program_id(0), work.count, tl.num_programs(0), flatten=True):
            _multiply_tile(index, a, b, target, work, tiling, operand, False)
    else:
        _multiply_tile(tl.program_id(0), a, b, target, work, tiling, operand, overlapped and tiling.early == 2)


@triton.jit
def _multiply_tile(index, a, b, target, work, tiling, operand: tl.constexpr, release: tl.constexpr):
    plane, row, column = locate(index, work, tiling.rows, tiling.columns, tiling.band)
    batch = plane // work.parts
    first = plane % work.parts * work.steps
    total: tl.constexpr = tl.int32 if operand == tl.int8 else tl.float32
    sums = tl.zeros((tiling.rows, tiling.columns), total)
    for step in range(work.steps):
        k = (first + step) * tiling.depth
        left = read_tile(a, batch, row, k, tiling.rows, tiling.depth).to(operand)
        right = read_tile(b, batch, column, k, tiling.columns, tiling.depth).to(operand)
        sums = tl.dot(left, right.T, sums, input_precision=tiling.precision, out_dtype=total)
    let_next_start(release)
    deliver(sums, target, plane, row, column, target.slices)
