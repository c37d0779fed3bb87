"""The product with quantised weights, which are decoded in registers.

It is formed as Bᵀ·Aᵀ: tensor cores take only their left operand from registers, and need only 8 columns on
the right, which suits an `a` with few rows. Tiles of weights have the shape (group, column of b, 32 values).
"""

import triton
import triton.language as tl

from .addressing import address, let_next_start, locate, read, read_compact, read_tile, wait_for_inputs
from .compile_time import assemble, given
from .output import deliver

GROUP = tl.constexpr(32)


@triton.jit
def multiply_decoded(a, a_scales, weights, target, work, tiling, operand: tl.constexpr, overlapped: tl.constexpr):
    """`a_scales`, if given, has a value for each row of `a` and group."""
    plane, row, column = locate(tl.program_id(0), work, tiling.rows, tiling.columns)
    batch = plane // work.parts
    first = plane % work.parts * work.steps
    count: tl.constexpr = tiling.depth // GROUP
    total: tl.constexpr = tl.int32 if operand == tl.int8 else tl.float32
    rows = row + tl.arange(0, tiling.rows)
    columns = column + tl.arange(0, tiling.columns)
    if tiling.grouped:
        sums = tl.zeros((count, tiling.columns, tiling.rows), total)
    else:
        sums = tl.zeros((tiling.columns, tiling.rows), total)
    wait_for_inputs(overlapped)
    let_next_start(overlapped and tiling.early == 1)
    for step in tl.range(work.steps, num_stages=tiling.stages):
        groups = (first + step) * count + tl.arange(0, count)[:, None]
        scales = None
        if given(weights.scales):
            scales = read(weights.scales, batch, columns[None, :], groups // weights.groups_per_block)[:, :, None]
        if tiling.grouped:
            levels = _read_weights(weights, batch, groups, columns[None, :], None, operand)
            depths = groups[:, :, None] * GROUP + tl.arange(0, GROUP)[None, :, None]
            products = tl.dot(levels, read(a, batch, rows[None, None, :], depths))
            if given(a_scales):
                products *= read(a_scales, batch, rows[None, :], groups)[:, None, :]
            if given(weights.scales):
                sums = tl.fma(products, tl.broadcast_to(scales, products.shape), sums)
            else:
                sums += products
        else:
            decoded = _read_weights(weights, batch, groups, columns[None, :], scales, operand)
            left = decoded.permute(1, 0, 2).reshape(tiling.columns, tiling.depth)
            right = read_tile(a, batch, row, (first + step) * tiling.depth, tiling.rows, tiling.depth)
            sums = tl.dot(left, right.to(operand).T, sums, input_precision=tiling.precision, out_dtype=total)
    let_next_start(overlapped and tiling.early == 2)
    if tiling.grouped:
        sums = tl.sum(sums, 0)
    deliver(sums.T, target, plane, row, column, target.slices)


@triton.jit
def _read_weights(weights, batch, groups, columns, scales, operand: tl.constexpr):
    """The weights less their zero points, which every type of operand holds exactly, times any `scales`."""
    zeros = tl.zeros((1, 1), tl.int32)
    if given(weights.zeros):
        zeros += read_compact(weights.zeros, batch, columns, groups // weights.groups_per_block).to(tl.int32)
    zeros = zeros[:, :, None] + weights.lift
    if weights.nibbles:
        pointers, inside = address(weights.levels, batch, columns, groups)
        words = tl.load(pointers[:, :, None] + tl.arange(0, 4), inside[:, :, None], other=0)
        decoded = _decode_words(words, zeros, scales, operand)
    else:
        depths = groups[:, :, None] * GROUP + tl.arange(0, GROUP)
        decoded = _decode_bytes(read(weights.levels, batch, columns[:, :, None], depths), zeros, operand)
        if given(scales):
            decoded *= scales.to(operand)
    return decoded


@triton.jit
def _decode_bytes(values, zeros, operand: tl.constexpr):
    # Conversions are slow, so the integer is added into the low bits of a float whose last place is 1.
    if operand == tl.float16:
        lifted = (values.to(tl.int16) + 0x6600).to(tl.float16, bitcast=True)
        levels = lifted - (zeros + 0x6600).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        lifted = (values.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True)
        levels = (lifted - (zeros + 0x4B400000).to(tl.float32, bitcast=True)).to(operand)
    return levels


@triton.jit
def _decode_words(words, zeros, scales, operand: tl.constexpr):
    """Nibble i + 4j of word t is value 8i + 2t + j of its group, which is where tensor cores want it."""
    evens = tl.join(_decode_pair(words, zeros, scales, operand), _decode_pair(words >> 8, zeros, scales, operand))
    odds = tl.join(_decode_pair(words >> 4, zeros, scales, operand), _decode_pair(words >> 12, zeros, scales, operand))
    return tl.join(evens, odds).permute(0, 1, 4, 5, 2, 3).reshape(words.shape[0], words.shape[1], GROUP)


@triton.jit
def _decode_pair(words, zeros, scales, operand: tl.constexpr):
    """Nibbles 0 and 4 of each word, along a new last axis."""
    if operand.primitive_bitwidth == 16:
        # Each nibble lands in the low bits of a float whose last place is 1, and both are worked on at once.
        unit: tl.constexpr = 0x4300 if operand == tl.bfloat16 else 0x6400
        one: tl.constexpr = 0x3F80 if operand == tl.bfloat16 else 0x3C00
        pairs = assemble("lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;", tl.int32, words, unit * 0x10001)
        pairs = _fma_pairs(pairs, one * 0x10001, (zeros + (unit - 0x8000)) * 0x10001 + 0x10000, operand)
        if given(scales):
            both = assemble("cvt.rn.bf16x2.f32 $0, $1, $1;" if operand == tl.bfloat16 else "cvt.rn.f16x2.f32 $0, $1, $1;", tl.int32, scales)
            pairs = _fma_pairs(pairs, both, -0x7FFF8000, operand)
        low = assemble("{ .reg .b16 high; mov.b32 {$0, high}, $1; }", operand, pairs)
        high = assemble("{ .reg .b16 low; mov.b32 {low, $0}, $1; }", operand, pairs)
        decoded = tl.join(low, high)
    else:
        decoded = tl.join((words & 15) - zeros, (words >> 16 & 15) - zeros).to(operand)
        if given(scales):
            decoded *= scales[:, :, :, None]
    return decoded


@triton.jit
def _fma_pairs(x, y, z, half: tl.constexpr):
    return assemble("fma.rn.bf16x2 $0, $1, $2, $3;" if half == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;", tl.int32, x, y, z)
