"""Narrow weights, read as 32-bit words and widened without any value moving to another thread.

Of each 8 values along K, a tensor core wants 2t and 2t + 1 from thread t of four. Conversions are slow, so
16-bit floats are made two at a time, by putting integers into the fractions of floats whose last place is 1.
"""

import triton
import triton.language as tl

from .compile_time import assemble, given

GROUP = tl.constexpr(32)
_MASK_THEN_SET = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0xEA;")
_TWICE = tl.constexpr(0x10001)


@triton.jit
def decode_nibbles(words, zeros, scales, operand: tl.constexpr):
    """From (groups, columns, 4) to (columns, K), less `zeros` and times any `scales` of each group."""
    evens = tl.join(
        _nibble_pair(words, 0, zeros, scales, operand), _nibble_pair(words, 2, zeros, scales, operand)
    )
    odds = tl.join(
        _nibble_pair(words, 1, zeros, scales, operand), _nibble_pair(words, 3, zeros, scales, operand)
    )
    return tl.join(evens, odds).permute(1, 0, 4, 5, 2, 3).reshape(words.shape[1], words.shape[0] * GROUP)


@triton.jit
def _nibble_pair(words, index: tl.constexpr, zeros, scales, operand: tl.constexpr):
    """Nibbles `index` and `index` + 4 of each word, along a new last axis."""
    if given(scales):
        scales = scales[:, :, None]
    if operand.primitive_bitwidth == 16:
        # float16's fraction has room for a nibble in two places, which saves every other shift.
        place: tl.constexpr = 4 * (index % 2) if operand == tl.float16 else 0
        base: tl.constexpr = 0x4300 if operand == tl.bfloat16 else 0x5400 if place else 0x6400
        pairs = assemble(
            _MASK_THEN_SET, tl.int32, words >> (4 * index - place), 0x000F000F << place, base * _TWICE
        )
        pairs = _subtract(pairs, ((zeros[:, :, None] << place) + base) * _TWICE, operand)
        decoded = _scale_and_split(pairs, scales, operand)
    else:
        shifted = words >> 4 * index
        decoded = (tl.join(shifted & 15, shifted >> 16 & 15) - zeros[:, :, None, None]).to(operand)
        if given(scales):
            decoded *= scales[:, :, :, None]
    return decoded


@triton.jit
def byte_order(depth: tl.constexpr):
    """The order along K in which `decode_bytes` gives its values, and so in which the other operand is read.

    Bytes are stored in their natural order, and each thread takes a run of them.
    """
    span: tl.constexpr = min(depth, 64)
    place = tl.arange(0, depth)
    pair = place // 2
    start = place // span * span + pair % 4 * (span // 4) + place % span // 8 * 2
    return tl.max_contiguous(tl.multiple_of(start + place % 2, 2), 2)


@triton.jit
def widen_float8(bits):
    """The two low bytes of each word, as a pair of float16."""
    return assemble("{ .reg .b16 low; cvt.u16.u32 low, $1; cvt.rn.f16x2.e4m3x2 $0, low; }", tl.int32, bits)


@triton.jit
def low_half(pairs, half: tl.constexpr):
    return assemble("{ .reg .b16 high; mov.b32 {$0, high}, $1; }", half, pairs)


@triton.jit
def decode_bytes(words, kind: tl.constexpr, zeros, scales, operand: tl.constexpr):
    """From (columns, K / 4) to (columns, K) in 16 bits; any `zeros` and `scales` broadcast to `words`."""
    columns: tl.constexpr = words.shape[0]
    depth: tl.constexpr = 4 * words.shape[1]
    span: tl.constexpr = min(depth, 64)
    if kind == "float":
        low, high = _float8_pair(words, scales, operand), _float8_pair(words >> 16, scales, operand)
    else:
        low = _byte_pair(words, 0x4140, kind == "signed", zeros, scales, operand)
        high = _byte_pair(words, 0x4342, kind == "signed", zeros, scales, operand)
    runs = tl.join(low, high).reshape(columns, depth // span, 4, span // 16, 2, 2)
    return runs.permute(0, 1, 3, 5, 2, 4).reshape(columns, depth)


@triton.jit
def _float8_pair(bits, scales, operand: tl.constexpr):
    pairs = widen_float8(bits)
    if operand == tl.bfloat16:
        low, high = (
            low_half(pairs, tl.float16).to(tl.float32),
            low_half(pairs >> 16, tl.float16).to(tl.float32),
        )
        pairs = assemble("cvt.rn.bf16x2.f32 $0, $2, $1;", tl.int32, low, high)
    return _scale_and_split(pairs, scales, operand)


@triton.jit
def _byte_pair(words, selector: tl.constexpr, signed: tl.constexpr, zeros, scales, operand: tl.constexpr):
    # float16 takes unsigned bytes. bfloat16 holds only seven bits, so there the sign bit is subtracted apart.
    flipped: tl.constexpr = signed == (operand == tl.float16)
    if flipped:
        words ^= 0x80808080 - (1 << 32)
    pairs = assemble("prmt.b32 $0, $1, $2, $3;", tl.int32, words, 0x64646464, selector)
    if operand == tl.float16:
        pairs = _subtract(pairs, (0x6480 if signed else 0x6400) * _TWICE, operand)
    else:
        sevens = assemble(_MASK_THEN_SET, tl.int32, pairs, 0x007F007F, 0x4300 * _TWICE)
        pairs = _subtract(
            sevens, assemble(_MASK_THEN_SET, tl.int32, pairs, 0x00800080, 0x4300 * _TWICE), operand
        )
        if flipped:
            pairs = _subtract(pairs, 0xC300C300 - (1 << 32), operand)
    if given(zeros):
        pairs = _subtract(pairs, _doubled(zeros.to(tl.float32), operand), operand)
    return _scale_and_split(pairs, scales, operand)


@triton.jit
def _scale_and_split(pairs, scales, half: tl.constexpr):
    if given(scales):
        negative_zeros: tl.constexpr = 0x80008000 - (1 << 32)
        pairs = _fma(pairs, _doubled(scales, half), negative_zeros, half)
    high = assemble("{ .reg .b16 low; mov.b32 {low, $0}, $1; }", half, pairs)
    return tl.join(low_half(pairs, half), high)


@triton.jit
def _doubled(values, half: tl.constexpr):
    text: tl.constexpr = (
        "cvt.rn.f16x2.f32 $0, $1, $1;" if half == tl.float16 else "cvt.rn.bf16x2.f32 $0, $1, $1;"
    )
    return assemble(text, tl.int32, values)


@triton.jit
def _subtract(x, y, half: tl.constexpr):
    minus_ones: tl.constexpr = (0xBC00BC00 if half == tl.float16 else 0xBF80BF80) - (1 << 32)
    return _fma(y, minus_ones, x, half)  # Ampere has no other arithmetic on pairs of bfloat16


@triton.jit
def _fma(x, y, z, half: tl.constexpr):
    text: tl.constexpr = (
        "fma.rn.f16x2 $0, $1, $2, $3;" if half == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
    )
    return assemble(text, tl.int32, x, y, z)
