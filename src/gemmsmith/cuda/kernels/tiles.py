"""The product of operands that the tensor cores take as they are, or after a cast."""

import triton
import triton.language as tl

from .addressing import locate, read_tile, wait_for_inputs
from .compile_time import assemble
from .output import deliver


@triton.jit
def multiply_tiles(a, b, target, work, tiling, operand: tl.constexpr, overlapped: tl.constexpr):
    """`a` is M×K and `b` is N×K; both are multiplied as the type `operand`."""
    wait_for_inputs(overlapped)
    if tiling.resident:
        # Flattening lets the next tile's loads run under this tile's epilogue.
        for index in tl.range(tl.program_id(0), work.tiles, tl.num_programs(0), flatten=True):
            _multiply_tile(index, a, b, target, work, tiling, operand)
    else:
        _multiply_tile(tl.program_id(0), a, b, target, work, tiling, operand)


@triton.jit
def _multiply_tile(index, a, b, target, work, tiling, operand: tl.constexpr):
    plane, row, column = locate(index, work, tiling.rows, tiling.columns)
    batch = plane // work.parts
    first = plane % work.parts * work.steps
    total: tl.constexpr = tl.int32 if operand == tl.int8 else tl.float32
    sums = tl.zeros((tiling.rows, tiling.columns), total)
    # If the loop might not run at all, ptxas makes every Hopper product wait for the one before.
    tl.assume(work.steps > 0)
    for step in range(work.steps):
        k = (first + step) * tiling.depth
        left = read_tile(a, batch, row, k, tiling.rows, tiling.depth)
        right = read_tile(b, batch, column, k, tiling.columns, tiling.depth).to(operand)
        sums = tl.dot(left.to(operand), right.T, sums, input_precision=tiling.precision, out_dtype=total)
        if left.dtype.primitive_bitwidth != operand.primitive_bitwidth:
            sums = settled(sums)
    deliver(sums, target, plane, row, column, target.slices)


@triton.jit
def settled(sums):
    """Wait for a product whose left operand is in registers.

    Otherwise Triton 3.6 lets it run on into the next step, which overwrites those registers.
    """
    return assemble("mov.b32 $0, $1;", sums.dtype, sums)
