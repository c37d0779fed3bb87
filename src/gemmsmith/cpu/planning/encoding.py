"""The numbers in a `job.Job`: how the loop nest steps, addresses B and lays out scratch."""

from __future__ import annotations

from typing import Any

from ...core.dtypes import INT64
from ...core.errors import UnsupportedError
from ...core.problem import Problem
from ...core.rules import Mode
from ...core.sizes import ceil_div, round_up
from ..gemm.layout import SLACK, Layout
from ..gemm.records import Work
from ..host.memory import CACHE_LINE
from ..runtime.pool import USABLE_SCRATCH
from .blocking import Blocking
from .prefetching import prefetch_fields
from .route import Route
from .schedule import Split

Fields = dict[str, Any]

_FEW_STRIPS = 4
_TRANSPOSED_ROWS = 96  # of a transposed A, staged together so that each of its cache lines is read once


def job_fields(blocking: Blocking, split: Split) -> Fields:
    problem = blocking.problem
    addressing = _addressing_of_b(blocking)
    return {
        **_nest(blocking, split),
        **addressing,
        **prefetch_fields(blocking, split, addressing),
        **_scratch(blocking, split),
        **_window(problem, blocking.route),
        **problem.scalars._asdict(),
        "fused_scale": problem.scalars.alpha != 1,
        "fused_bias": problem.epilogue.bias is not None,
        "fused_clamp": problem.epilogue.activation is not None,
    }


def _nest(blocking: Blocking, split: Split) -> Fields:
    problem = blocking.problem
    return {
        "tasks": ceil_div(problem.batches, split.task_batches) * split.row_tasks * split.column_tasks,
        "batches": problem.batches,
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "task_batches": split.task_batches,
        "row_tasks": split.row_tasks,
        "column_tasks": split.column_tasks,
        "rows_first": split.rows_first,
        "tile_rows": blocking.tile_rows,
        "row_unit": blocking.route.multiplier.row_unit,
        "tile_columns": blocking.tile_columns,
        "depth_block": blocking.depth_block,
        "chunk": blocking.chunk,
        "span": blocking.span,
        "stage_rows": round_up(1 if problem.a.contiguous else _TRANSPOSED_ROWS, blocking.tile_rows),
        "tiny_batches": _has_tiny_batches(blocking),
        "wide": problem.epilogue.total is INT64 and problem.mode is Mode.EXACT,
        "a_itemsize": problem.a.dtype.itemsize,
    }


def _has_tiny_batches(blocking: Blocking) -> bool:
    problem, chosen = blocking.problem, blocking.route
    if blocking.kernel.method != "direct" or chosen.stage_a or not chosen.fused or blocking.blocks > 1:
        return False
    walks = (problem.a.access.batch, problem.b.access.batch, *problem.out.access[:2])
    evenly_spaced = all(len(walk.axes) <= 1 for walk in walks)
    return evenly_spaced and problem.m <= _FEW_STRIPS * blocking.tile_rows and problem.n <= blocking.span


def _addressing_of_b(blocking: Blocking) -> Fields:
    problem, layout = blocking.problem, blocking.kernel.layout
    panels = ceil_div(problem.n, layout.width)
    if isinstance(problem.layout, Layout):
        panel_stride, per_k = problem.layout.panel_bytes(problem.k), layout.bytes_per_k
    else:
        panel_stride, per_k = problem.b.access.step * layout.width, problem.b.access.rows.stride
    records = ceil_div(problem.k, problem.block) if problem.block else 1
    parameter_stride = records * blocking.route.weights.record_bytes
    return {
        "panel_shift": layout.width.bit_length() - 1,
        "panel_stride": panel_stride,
        "b_bytes_per_k": per_k,
        "block": problem.block or round_up(problem.k + 1, 1024),
        "parameter_stride": parameter_stride,
        "parameter_batch_stride": panels * parameter_stride,
        "sums_batch_stride": panels * layout.width * 8,
    }


def _scratch(blocking: Blocking, split: Split) -> Fields:
    """Where each buffer lies in a thread's scratch."""
    problem, chosen, layout, tile_rows = (
        blocking.problem,
        blocking.route,
        blocking.kernel.layout,
        blocking.tile_rows,
    )
    strips = ceil_div(ceil_div(problem.m, tile_rows), split.row_tasks)
    rows, chunk = strips * tile_rows, min(blocking.chunk, round_up(problem.n, blocking.tile_columns))
    span, depth, panels = (
        min(blocking.span, chunk),
        round_up(blocking.depth, 64),
        ceil_div(chunk, layout.width),
    )
    table_stride = (rows + 4) * 8
    sums_stride = round_up(span * problem.sums.itemsize, CACHE_LINE) | CACHE_LINE
    sums_advance = sums_stride * tile_rows if blocking.blocks > 1 else 0
    sums_bytes = max(sums_advance * strips * ceil_div(chunk, span), sums_stride * tile_rows) + CACHE_LINE
    packed_stride = layout.panel_bytes(depth)
    expanded_stride = chosen.multiplied.layout.panel_bytes(depth + 2 * chosen.multiplier.trailers)
    sizes = {
        "source_table_at": table_stride * chosen.segments,
        "staged_table_at": table_stride,
        "out_table_at": table_stride,
        "row_sums_at": rows * 8,
        "row_scales_at": rows * 4,
        "column_sums_at": (chunk + 64) * 8,
        "patches_at": rows * blocking.patch_bytes,
        "sums_at": sums_bytes,
        "wide_at": 2 * sums_bytes * (problem.epilogue.total.bits > problem.sums.bits),
        "packed_at": (panels * packed_stride + SLACK) * chosen.pack_b,
        "expanded_at": (panels * expanded_stride + SLACK) * chosen.expand_b,
        # A tile unit reads a whole tile of rows, even from the last row on.
        "staged_at": (rows + tile_rows) * blocking.staged_stride * chosen.stage_a,
    }
    fields = {
        "table_stride": table_stride,
        "sums_stride": sums_stride,
        "sums_advance": sums_advance,
        "staged_stride": blocking.staged_stride,
        "staged_block_stride": blocking.staged_block_bytes * blocking.a_stays_staged,
        "packed_stride": packed_stride,
        "expanded_stride": expanded_stride,
    }
    end = round_up(Work.size, CACHE_LINE)
    for name, size in sizes.items():
        fields[name] = end
        end += round_up(size, CACHE_LINE)
    if end > USABLE_SCRATCH:
        raise UnsupportedError(f"{problem} needs {end >> 20} MiB of scratch a thread; use a smaller filter")
    return fields


def _window(problem: Problem, chosen: Route) -> Fields:
    fields: Fields = {
        "segments": chosen.segments,
        "run": chosen.run,
        "merged_taps": chosen.merged_taps,
    }
    window, image = problem.window, problem.image
    if window and image:
        fields["image_stride"] = image.strides[0]
        for axis, name in enumerate(("vertical", "horizontal")):
            taps, stride, dilation, before, outputs = (pair[axis] for pair in window)
            fields[name] = {
                "inputs": image.shape[1 + axis],
                "step": image.strides[1 + axis],
                "outputs": outputs,
                "taps": taps,
                "stride": stride,
                "dilation": dilation,
                "before": before,
            }
    return fields
