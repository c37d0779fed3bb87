"""Passes over one operand, which put it in the form that a product reads."""

import triton
import triton.language as tl

from .addressing import address, locate, read_tile, wait_for_inputs, write_tile
from .emitter import nearest_integer
from .words import GROUP, encode_nibbles


@triton.jit
def _begin(work, rows: tl.constexpr, columns: tl.constexpr, overlapped: tl.constexpr):
    wait_for_inputs(overlapped)
    return locate(tl.program_id(0), work, rows, columns, 1)


@triton.jit
def _lifted_nibbles(values, lift: tl.constexpr):
    """0 to 15, from 4-bit values that have a byte each, whatever its high bits hold."""
    return (values.to(tl.int32) + lift) & 15


@triton.jit
def pack_nibbles(
    source,
    lift: tl.constexpr,
    words,
    work,
    rows: tl.constexpr,
    columns: tl.constexpr,
    overlapped: tl.constexpr,
):
    batch, row, column = _begin(work, rows, columns, overlapped)
    nibbles = _lifted_nibbles(read_tile(source, batch, row, column, rows, columns), lift)
    groups = column // GROUP + tl.arange(0, columns // GROUP)[None, :]
    pointers, inside = address(words, batch, row + tl.arange(0, rows)[:, None], groups)
    tl.store(pointers[:, :, None] + tl.arange(0, 4), encode_nibbles(nibbles), inside[:, :, None])


@triton.jit
def quantize_rows(
    source, levels, scales, work, rows: tl.constexpr, columns: tl.constexpr, overlapped: tl.constexpr
):
    batch, row, _ = _begin(work, rows, columns, overlapped)
    peaks = tl.zeros((rows, columns), tl.int32)
    for column in range(0, source.width, columns):
        peaks = tl.maximum(peaks, _magnitude_bits(read_tile(source, batch, row, column, rows, columns)))
    scale = _scale_for(tl.max(peaks, 1, keep_dims=True))
    write_tile(scales, batch, row, 0, scale)
    for column in range(0, levels.width, columns):
        write_tile(
            levels, batch, row, column, _steps(read_tile(source, batch, row, column, rows, columns), scale)
        )


@triton.jit
def quantize_groups(
    source, levels, scales, work, rows: tl.constexpr, columns: tl.constexpr, overlapped: tl.constexpr
):
    batch, row, column = _begin(work, rows, columns, overlapped)
    values = read_tile(source, batch, row, column, rows, columns).reshape(rows, columns // GROUP, GROUP)
    scale = _scale_for(tl.max(_magnitude_bits(values), 2))
    write_tile(scales, batch, row, column // GROUP, scale)
    write_tile(levels, batch, row, column, _steps(values, scale[:, :, None]).reshape(rows, columns))


@triton.jit
def _magnitude_bits(values):
    """Integers in the order of |values|, with NaN above all, where a float maximum would drop it."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale_for(peak_bits):
    return tl.div_rn(peak_bits.to(tl.float32, bitcast=True), 127.0)


@triton.jit
def _steps(values, scale):
    """Ties go to even. A scale that is not finite gives zeros, and itself carries NaN into the result."""
    quotients = tl.div_rn(values.to(tl.float32), scale)
    return nearest_integer(tl.clamp(tl.where(quotients == quotients, quotients, 0.0), -127.0, 127.0))
