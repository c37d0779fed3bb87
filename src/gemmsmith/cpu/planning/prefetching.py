"""What each method fetches ahead, and the numbers in a `job.Job` that say so."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from ...core.problem import Problem
from ...core.sizes import ceil_div
from ..gemm.kernel import CpuKernel
from ..host.memory import PAGE
from .blocking import Blocking
from .route import placement_of_b
from .schedule import Split

_MOST_PARTS = 8
_SHORT_RUN = 2048  # bytes of a row, too few for the hardware to start prefetching
_SHORT_PANEL = 5000  # bytes; where long runs need no help, shorter panels are fetched a tile ahead


def prefetch_style(kernel: CpuKernel) -> Literal["shared", "streams"] | None:
    if kernel.method in ("hybrid", "interleaved", "direct"):
        return "shared"
    helped = kernel.layout.element.bits <= 8 or kernel.multiplier.isa.stream_distance
    return "streams" if helped and kernel.multiplier.in_registers else None


def prefetch_fields(blocking: Blocking, split: Split, addressing: Mapping[str, int]) -> dict[str, int]:
    multiplier, weights = blocking.route.multiplier, blocking.route.multiplied
    pass_depth = multiplier.depth_unit(weights) * multiplier.unroll(weights)
    if not multiplier.in_registers:
        return _for_a_tile_unit(blocking, split, addressing, pass_depth)
    if prefetch_style(blocking.kernel) == "shared":
        return _next_block_of_b(blocking, addressing, pass_depth) | _rows(blocking, split, pass_depth)
    return _streams_of_b(blocking, split, addressing)


def _for_a_tile_unit(
    blocking: Blocking, split: Split, addressing: Mapping[str, int], pass_depth: int
) -> dict[str, int]:
    """It has no time to spare, so it spreads the result's rows out, and fetches only a distant B in runs."""
    problem = blocking.problem
    fields = {"prefetch_out_rows": ceil_div(blocking.tile_rows * pass_depth, blocking.depth)}
    in_runs = problem.packed or placement_of_b(problem.b, problem.n) != "rows"
    distant = _bytes_of_b(problem) > split.threads * blocking.caches.l2 // 2
    if in_runs and distant and prefetch_style(blocking.kernel) == "shared":
        fields |= _next_block_of_b(blocking, addressing, pass_depth)
    return fields


def _bytes_of_b(problem: Problem) -> int:
    return problem.batches * problem.k * problem.n * problem.b.dtype.itemsize


def _next_block_of_b(blocking: Blocking, addressing: Mapping[str, int], pass_depth: int) -> dict[str, int]:
    """A tile fetches its panels in the next block; if B is not packed, its columns or the rows of a pass."""
    problem, kernel, per_k = blocking.problem, blocking.kernel, addressing["b_bytes_per_k"]
    if kernel.reads_b_in_place:
        return {}
    if problem.packed:
        streams, stride = kernel.vectors, addressing["panel_stride"]
    elif placement_of_b(problem.b, problem.n) == "rows":
        streams, stride = pass_depth, per_k
    else:
        streams, stride = blocking.tile_columns, problem.b.access.step
    return {
        "prefetch_streams": streams,
        "prefetch_stream_stride": stride,
        "prefetch_parts": _MOST_PARTS if problem.packed else 1,
        "prefetch_step": pass_depth * per_k,
    }


def _rows(blocking: Blocking, split: Split, pass_depth: int) -> dict[str, int]:
    """The result's lines, and the next rows of A if they lie close enough to be fetched as one run."""
    problem, stride = blocking.problem, blocking.problem.a.access.rows.stride
    columns, size = min(blocking.chunk, ceil_div(problem.n, split.column_tasks)), problem.out.dtype.itemsize
    large = problem.batches * problem.m * problem.n * size > 2 * blocking.caches.l1
    fields = {"prefetch_out": int(large and problem.out.contiguous and columns * size <= _SHORT_RUN)}
    # The hardware follows one run in each page, so it needs no help with rows that long.
    dense = 0 < stride < min(2 * problem.k * problem.a.dtype.itemsize, PAGE)
    if problem.window or not (dense and problem.a.contiguous) or blocking.blocks > 1:
        return fields
    passes, tiles = max(1, blocking.depth // pass_depth), ceil_div(columns, blocking.tile_columns)
    step = ceil_div(blocking.tile_rows * stride, passes * tiles)
    return fields | {
        "prefetch_a_distance": blocking.tile_rows * stride,
        "prefetch_a_step": step,
        "prefetch_a_stride": step * passes // blocking.kernel.vectors,
    }


def _streams_of_b(blocking: Blocking, split: Split, addressing: Mapping[str, int]) -> dict[str, int]:
    """The hardware follows a long run by itself, but loses time at the start of each short one."""
    problem, kernel, caches = blocking.problem, blocking.kernel, blocking.caches
    # Under one row, prefetches only slow a B that is in L3. More rows leave the hardware too little ahead.
    b_bytes = _bytes_of_b(problem)
    distant = b_bytes > (caches.l3 // 2 if problem.m == 1 else caches.l2)
    if kernel.method == "gemv_direct":
        run, per_k = problem.n * problem.b.access.step // split.column_tasks, addressing["b_bytes_per_k"]
        wanted = distant or run <= min(_SHORT_RUN, per_k // 2)
        return {"prefetch_distance": blocking.depth_block * per_k * wanted}
    short_columns = b_bytes > caches.l2 and problem.k * problem.b.dtype.itemsize < _SHORT_RUN
    if kernel.method == "dot" and not (distant or short_columns):
        return {}
    distance = blocking.route.multiplier.isa.stream_distance
    if kernel.method == "gemv" and distance and not blocking.near_l3:
        # These cores follow panels in cache by themselves, and from memory need every line asked for.
        # Weights in blocks are a language model's, so they come from memory however small they are.
        distance *= 2 * bool(problem.block or b_bytes > caches.l3 // 2)
        return _along_panels(distance) | {"prefetch_every_line": 1}
    tile_bytes = blocking.tile_columns * problem.k * kernel.layout.element.bits // 8
    short = tile_bytes <= (caches.l2 // 4 if distance else kernel.vectors * _SHORT_PANEL)
    if short and not blocking.route.pack_b:
        panels = kernel.vectors * max(1, 2 * PAGE // max(tile_bytes, 1))  # whole tiles
        return {
            "prefetch_distance": panels * addressing["panel_stride"],
            "parameter_distance": panels * addressing["parameter_stride"],
        }
    return _along_panels(distance)


def _along_panels(distance: int) -> dict[str, int]:
    return {"prefetch_distance": distance, "parameter_distance": distance // 4}
