"""The product with quantised weights, which are decoded in registers.

It is formed as Bᵀ·Aᵀ: tensor cores take only their left operand from registers, and need few columns on the
right, which suits an `a` with few rows. A group is 32 values along K; every block is a whole number of them.
"""

import triton
import triton.language as tl

from .addressing import address, locate, read, read_compact, read_tile, wait_for_inputs
from .compile_time import given
from .output import deliver
from .tiles import settled
from .words import GROUP, byte_order, decode_bytes, decode_nibbles


@triton.jit
def multiply_decoded(a, a_scales, weights, target, work, tiling, operand: tl.constexpr, overlapped: tl.constexpr):
    """With `tiling.per_group`, a step is one group, and `a_scales` may hold a value for each row and group."""
    plane, row, column = locate(tl.program_id(0), work, tiling.rows, tiling.columns)
    batch = plane // work.parts
    first = plane % work.parts * work.steps
    count: tl.constexpr = tiling.depth // GROUP
    total: tl.constexpr = tl.int32 if operand == tl.int8 else tl.float32
    rows = row + tl.arange(0, tiling.rows)
    columns = column + tl.arange(0, tiling.columns)[None, :]
    order = byte_order(tiling.depth) if weights.per_word == 4 else tl.arange(0, tiling.depth)
    sums = tl.zeros((tiling.columns, tiling.rows), total)
    if weights.per_word == 8 and overlapped and tiling.ahead:
        _prefetch(weights, batch, column, first * count, tiling.columns, tiling.ahead)
    wait_for_inputs(overlapped)
    for step in tl.range(first, tl.minimum(first + work.steps, work.all_steps), num_stages=tiling.stages):
        groups = step * count + tl.arange(0, count)[:, None]
        scales = None
        if given(weights.scales):
            scales = _read_padded(weights.scales, batch, columns, groups // weights.groups_per_block)
        right = read(a, batch, rows[:, None], step * tiling.depth + order[None, :]).to(operand).T
        if tiling.per_group:
            products = tl.dot(_read_weights(weights, batch, column, step, None, tiling, operand), right)
            if given(a_scales):
                products *= read(a_scales, batch, rows[None, :], groups)
            if given(scales):
                sums = tl.fma(products, tl.broadcast_to(scales.T, products.shape), sums)
            else:
                sums += products
        else:
            left = _read_weights(weights, batch, column, step, scales, tiling, operand)
            sums = settled(tl.dot(left, right, sums, input_precision=tiling.precision, out_dtype=total))
    deliver(sums.T, target, plane, row, column, target.slices)


@triton.jit
def _prefetch(weights, batch, column, group, columns: tl.constexpr, count: tl.constexpr):
    """Ask for the first weights while the kernel before this one finishes. A prefetch changes no value."""
    groups = tl.minimum(group + tl.arange(0, count)[:, None], weights.levels.width - 1)
    _prefetch_lines(weights.levels, batch, column + 8 * tl.arange(0, columns // 8)[None, :], groups)
    if given(weights.scales):
        _prefetch_lines(weights.scales, batch, column + 16 * tl.arange(0, columns // 16)[None, :], groups // weights.groups_per_block)


@triton.jit
def _prefetch_lines(matrix, batch, rows, columns):
    pointers, _ = address(matrix, batch, rows, columns)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def _read_padded(matrix, batch, rows, columns):
    """Panels are padded to whole tiles, since masks would add a fifth to the instructions of a step."""
    pointers, _ = address(matrix, batch, rows, columns)
    return tl.load(pointers)


@triton.jit
def _read_weights(weights, batch, column, step, scales, tiling, operand: tl.constexpr):
    """A tile of weights less their zero points, which any operand type holds exactly, times any `scales`."""
    count: tl.constexpr = tiling.depth // GROUP
    groups = step * count + tl.arange(0, count)[:, None]
    columns = column + tl.arange(0, tiling.columns)[None, :]
    zeros = None
    if given(weights.zeros):
        zeros = read_compact(weights.zeros, batch, columns, groups // weights.groups_per_block).to(tl.int32)
        zeros += tl.zeros((1, 1), tl.int32)
    if weights.per_word == 8:
        pointers, _ = address(weights.levels, batch, columns, groups)
        lifted = tl.full((1, 1), 8 * weights.signed, tl.int32)
        if given(zeros):
            lifted += zeros
        decoded = decode_nibbles(tl.load(pointers[:, :, None] + tl.arange(0, 4)), lifted, scales, operand)
    else:
        width: tl.constexpr = tiling.depth // weights.per_word
        decoded = read_tile(weights.levels, batch, column, step * width, tiling.columns, width)
        if given(zeros):
            zeros = _spread(zeros, GROUP // weights.per_word)
        if given(scales):
            scales = _spread(scales, GROUP // weights.per_word)
        if weights.per_word == 4:
            decoded = decode_bytes(decoded, weights.signed, zeros, scales, operand)
        else:
            decoded = decoded.to(operand)
            if given(zeros):
                decoded -= zeros
            if given(scales):
                decoded *= scales
    return decoded


@triton.jit
def _spread(values, repeats: tl.constexpr):
    """From (groups, columns) to something that broadcasts to (columns, groups · repeats)."""
    groups: tl.constexpr = values.shape[0]
    columns: tl.constexpr = values.shape[1]
    spread = values.T
    if groups > 1:
        spread = tl.broadcast_to(spread[:, :, None], (columns, groups, repeats)).reshape(columns, groups * repeats)
    return spread
