"""From a tile of sums to memory."""

import triton
import triton.language as tl

from .addressing import address, locate, read_compact, wait_for_inputs, write_tile
from .compile_time import given
from .emitter import finish_tile

_PARTS_AT_ONCE = tl.constexpr(8)  # their loads are in flight together


@triton.jit
def deliver(sums, target, plane, row, column, slices: tl.constexpr):
    rows: tl.constexpr = sums.shape[0]
    columns: tl.constexpr = sums.shape[1]
    if slices > 1:
        left, right = sums.reshape(rows, 2, columns // 2).permute(0, 2, 1).split()
        deliver(left, target, plane, row, column, slices // 2)
        deliver(right, target, plane, row, column + columns // 2, slices // 2)
    else:
        if given(target.formula):
            down = row + tl.arange(0, rows)[:, None]
            across = column + tl.arange(0, columns)[None, :]
            terms = [read_compact(term, plane, down, across) for term in target.terms]
            sums = finish_tile(target.formula, sums, terms, target.scalars)
        write_tile(target.out, plane, row, column, sums)


@triton.jit
def add_parts(
    parts,
    target,
    work,
    rows: tl.constexpr,
    columns: tl.constexpr,
    total: tl.constexpr,
    overlapped: tl.constexpr,
):
    """Finish a product that was cut along K. Parts are added in order, so every run gives the same bits."""
    batch, row, column = locate(tl.program_id(0), work, rows, columns)
    wait_for_inputs(overlapped)
    sums = tl.zeros((rows, columns), total)
    down = row + tl.arange(0, rows)[:, None]
    across = column + tl.arange(0, columns)[None, :]
    for first in range(0, work.parts, _PARTS_AT_ONCE):
        for part in tl.static_range(_PARTS_AT_ONCE):
            pointers, inside = address(parts, batch * work.parts + first + part, down, across)
            sums += tl.load(pointers, inside & (first + part < work.parts), other=0.0).to(total)
    deliver(sums, target, batch, row, column, 1)
