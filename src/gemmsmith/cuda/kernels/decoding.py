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
from .words import GROUP, byte_order, decode_bytes, decode_nibbles, low_half, widen_float8


@triton.jit
def multiply_decoded(
    a, a_scales, weights, target, work, tiling, operand: tl.constexpr, overlapped: tl.constexpr
):
    """With `tiling.per_group`, a step is one group, and `a_scales` may have a value for each row in each."""
    plane, row, column = locate(tl.program_id(0), work, tiling.rows, tiling.columns)
    batch = plane // work.parts
    first = plane % work.parts * work.steps
    total: tl.constexpr = tl.int32 if operand == tl.int8 else tl.float32
    rows = row + tl.arange(0, tiling.rows)
    order = byte_order(tiling.depth) if weights.per_word == 4 else tl.arange(0, tiling.depth)
    sums = tl.zeros((tiling.columns, tiling.rows), total)
    wait_for_inputs(overlapped)
    for step in tl.range(first, tl.minimum(first + work.steps, work.all_steps), num_stages=tiling.stages):
        right = read(a, batch, rows[:, None], step * tiling.depth + order[None, :]).to(operand).T
        left = _read_weights(weights, batch, column, step, tiling, operand)
        if tiling.per_group:
            products = tl.dot(left, right)
            if given(a_scales):
                products *= read(a_scales, batch, rows[None, :], _indices(column, step, tiling)[1])
            if given(weights.scales):
                scales = _read_scales(weights, batch, column, step, tiling)
                sums = tl.fma(products, tl.broadcast_to(scales.T, products.shape), sums)
            else:
                sums += products
        else:
            sums = settled(tl.dot(left, right, sums, input_precision=tiling.precision, out_dtype=total))
    deliver(sums.T, target, plane, row, column, target.slices)


@triton.jit
def _indices(column, step, tiling):
    """The columns and the groups of one step, as a row and as a column."""
    count: tl.constexpr = tiling.depth // GROUP
    return column + tl.arange(0, tiling.columns)[None, :], tl.arange(0, count)[:, None] + step * count


@triton.jit
def _read_scales(weights, batch, column, step, tiling):
    """Panels are padded to whole tiles, since masks would add a fifth to the instructions of a step."""
    columns, groups = _indices(column, step, tiling)
    pointers, _ = address(weights.scales, batch, columns, groups // weights.groups_per_block)
    return tl.load(pointers)


@triton.jit
def _read_weights(weights, batch, column, step, tiling, operand: tl.constexpr):
    """A tile of weights less their zero points, which is exact; then scaled, unless the sums will be."""
    columns, groups = _indices(column, step, tiling)
    scales = None
    if given(weights.scales) and not tiling.per_group:
        scales = _read_scales(weights, batch, column, step, tiling)
    zeros = None
    if given(weights.zeros):
        zeros = read_compact(weights.zeros, batch, columns, groups // weights.groups_per_block).to(tl.int32)
        zeros += tl.zeros((1, 1), tl.int32)
    if weights.per_word == 8:
        pointers, _ = address(weights.levels, batch, columns, groups)
        lifted = tl.full((1, 1), 8 * (weights.kind == "signed"), tl.int32)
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
            decoded = decode_bytes(decoded, weights.kind, zeros, scales, operand)
        else:
            if weights.kind == "float":
                decoded = low_half(widen_float8(decoded.to(tl.int32)), tl.float16).to(tl.float32)
            decoded = decoded.to(operand)
            if given(zeros):
                decoded -= zeros.to(tl.float32).to(operand)
            if given(scales):
                decoded *= scales.to(operand)
    return decoded


@triton.jit
def _spread(values, repeats: tl.constexpr):
    """From (groups, columns) to something that broadcasts to (columns, groups · repeats)."""
    groups: tl.constexpr = values.shape[0]
    columns: tl.constexpr = values.shape[1]
    spread = values.T
    if groups > 1:
        spread = tl.broadcast_to(spread[:, :, None], (columns, groups, repeats)).reshape(
            columns, groups * repeats
        )
    return spread
