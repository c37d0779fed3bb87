"""Few rows against quantised weights, on any card. The time goes on reading the weights once.

A block takes one panel of columns. With g = lane / 4 and t = lane % 4, a lane reads vectors of columns g and
g + 8, and each t of each warp is a slice of K. The slices' sums meet in shared memory.
"""

from __future__ import annotations

from typing import Any

from ...core.dtypes import FLOAT32
from ...core.quantized import BLOCK_UNIT
from ..formula import apply_formula, divides_exactly
from ..launch import Tiling
from .addressing import Cursor
from .builder import Ptx, Value, at
from .decoding import Vectors, vector_depth
from .maths import PtxMath
from .passes import await_inputs
from .runs import Place, read_run, write_run


def multiply_rows(
    ptx: Ptx, a: Any, a_scales: Any, weights: Any, target: Any, work: Any, tiling: Tiling, overlapped: bool
) -> None:
    """Weights are fetched into L2 `tiling.stages` trips ahead, at first under the kernel before this one."""
    slices, depth, math = 4 * tiling.warps, vector_depth(weights), PtxMath(ptx)
    ptx.threads, ptx.shared_bytes = 32 * tiling.warps, 4 * tiling.rows * tiling.columns * slices
    thread, index = ptx.special("%tid.x"), ptx.special("%ctaid.x")
    panel, top = index // work.row_tiles, index % work.row_tiles * tiling.rows
    batch, left = panel // work.column_tiles, panel % work.column_tiles * tiling.columns
    own, share = thread >> 2 & 7, (thread >> 5) * 4 + (thread & 3)
    columns = [left + own + first for first in range(0, tiling.columns, 8)]

    for trip in range(tiling.stages):
        Vectors(ptx, weights, batch, columns, (share + trip * slices) * depth).prefetch()
    await_inputs(ptx, overlapped)
    sums = [[ptx.variable(0, FLOAT32) for _ in columns] for _ in range(tiling.rows)]
    with ptx.loop(0, a.width, slices * depth) as first:
        k = first + share * depth
        vectors = Vectors(ptx, weights, batch, columns, k)
        decoded = [(vectors.scale(column), [*vectors.levels(column)]) for column in range(len(columns))]
        Vectors(ptx, weights, batch, columns, k + tiling.stages * slices * depth).prefetch()
        for row, totals in enumerate(sums):
            values = [value.to(FLOAT32) for value in read_run(ptx, a, (batch, top + row, k), depth)]
            a_scale = read_run(ptx, a_scales, (batch, top + row, k // BLOCK_UNIT), 1)[0] if a_scales else 1
            for total, (scale, levels) in zip(totals, decoded, strict=True):
                unscaled = ptx.constant(0.0)
                for value, level in zip(values, levels, strict=True):
                    unscaled = math.fma(value, level, unscaled)
                total.set(math.fma(unscaled * a_scale, scale, total), when=k < a.width)

    shared, results = ptx.special("shared"), tiling.rows * tiling.columns
    for number, total in enumerate(total for totals in sums for total in totals):
        ptx.emit("st.shared.b32", at(shared + (share * results + own) * 4, 32 * number), total)
    ptx.emit("bar.sync", 0)
    row, column = top + thread // tiling.columns, left + thread % tiling.columns
    with ptx.when((thread < results) & (row < target.out.height)):
        start = shared + thread * 4
        part, *parts = (
            ptx.compute("ld.shared.b32", FLOAT32, at(start, 4 * results * i)) for i in range(slices)
        )
        _finish(ptx, target, (batch, row, column), sum(parts, part))


def _finish(ptx: Ptx, target: Any, place: Place, total: Value) -> None:
    batch, row, column = place
    ptx.exact_division = divides_exactly(target.formula)
    terms = [Cursor(ptx, term, batch, [row], column).read(0, 0) for term in target.terms]
    result = apply_formula(PtxMath(ptx), target.formula, total, [*terms, *target.scalars])
    write_run(ptx, target.out, place, [result])
