"""Batches too thin for tensor cores, as a depthwise convolution's groups are. A tile runs across them."""

import triton
import triton.language as tl

from .addressing import address, locate, read, read_tap, wait_for_inputs
from .compile_time import given
from .output import deliver


@triton.jit
def convolve_groups(a, b, filters, target, work, tiling, operand: tl.constexpr, overlapped: tl.constexpr):
    """`b` has a row for each column of the result, and each group has `filters` of them."""
    plane, row, column = locate(tl.program_id(0), work, tiling.rows, tiling.columns, 1)
    pixels = row + tl.arange(0, tiling.rows)[:, None]
    columns = column + tl.arange(0, tiling.columns)[None, :]
    wanted = (pixels < a.height) & (columns < b.height)
    total: tl.constexpr = tl.int32 if operand == tl.int8 else tl.float32
    sums = tl.zeros((tiling.rows, tiling.columns), total)
    wait_for_inputs(overlapped)
    for step in range(a.width):
        k = tl.zeros((), a.width.dtype) + step
        if given(a.patches):
            channels = a.pointer + columns // filters * a.patches.channels + k % a.patches.channels
            values = read_tap(a.patches, channels, pixels, k // a.patches.channels, wanted)
        else:
            pointers, _ = address(a, columns // filters, pixels, k)
            values = tl.load(pointers, wanted, other=0.0)
        sums += values.to(total) * read(b, plane, columns, k).to(total)
    deliver(sums, target, plane, row, column, 1)
