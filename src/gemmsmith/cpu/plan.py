"""A problem and a kernel made into a job for the native loop nest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Array
from ..core.backend import Storage
from ..core.dtypes import INT64
from ..core.errors import UnsupportedError
from ..core.problem import Placed, Problem
from ..core.quantized import Operand
from ..core.rules import Mode
from ..core.terms import TERM_NAMES
from . import jit
from .codegen.blocks import BlockProducts
from .codegen.dot import Dots
from .codegen.output import Output, Source
from .codegen.pack_b import ExpandB, PackB
from .codegen.stage_a import StageA
from .codegen.strip import Strip
from .codegen.tile import Reading
from .job import Work
from .kernel import CpuKernel
from .launch import Launcher, Team
from .layout import CACHE_LINE, SLACK, Layout, round_up
from .memory import result_maker
from .route import Route, placement_of_a, placement_of_b
from .runtime.pool import USABLE_SCRATCH
from .schedule import CLOCK, Schedule, Split, ceil_div
from .weights import Panels, parameter_records

_MOST_PREFETCH_PARTS = 8


class Units(NamedTuple):
    """The generated modules that one problem needs, by the name of the function that each exports."""

    multiply: jit.Unit
    finish: jit.Unit | None
    stage_a: jit.Unit | None
    pack_b: jit.Unit | None
    expand_b: jit.Unit | None


def units_for(problem: Problem, kernel: CpuKernel, chosen: Route) -> Units:
    multiplier, isa = chosen.multiplier, chosen.multiplier.isa
    multiply: jit.Unit = Dots(multiplier, kernel.rows, kernel.vectors, kernel.layout.element)
    if kernel.method != "dot":
        reading = Reading(
            chosen.multiplied,
            direct=kernel.reads_b_in_place,
            indirect=chosen.segments > 1 and not chosen.stage_a,
            prefetch=_prefetch_style(kernel),
            prefetched_bits=kernel.layout.element.bits if chosen.expand_b else 0,
        )
        multiply = Strip(multiplier, kernel.rows, kernel.vectors, reading)
    ignored = () if problem.mode is Mode.EXACT else ("a_zero", "b_zero")
    terms = tuple((name, _source(term)) for name, term in problem.terms.items() if name not in ignored)
    out = _source(problem.out)._replace(
        by_row=True, columns="contiguous" if problem.out.contiguous else "strided"
    )
    stage_a = StageA(
        isa,
        problem.a.dtype,
        problem.a.swapped,
        placement_of_a(problem),
        multiplier.a,
        multiplier.depth_unit(chosen.weights),
        multiplier.a_order,
        problem.quantize_input,
        multiplier.a_in_blocks,
        multiplier.sum_factor(chosen.weights) if isinstance(multiplier, BlockProducts) else 0,
        multiplier if multiplier.trailers else None,
        chosen.row_sums,
        subtract_zero=problem.mode is Mode.BLOCKS and "a_zero" in problem.terms,
        interleaving=multiplier.a_interleaving,
    )
    b = problem.b
    pack_b = PackB(isa, b.dtype, b.swapped, placement_of_b(b, problem.n), kernel.layout, chosen.column_sums)
    return Units(
        multiply,
        None if chosen.fused else Output(isa, problem.epilogue, problem.sums, out, terms, chosen.shifts),
        stage_a if chosen.stage_a else None,
        pack_b if chosen.pack_b else None,
        ExpandB(multiplier, chosen.weights) if chosen.expand_b else None,
    )


def _prefetch_style(kernel: CpuKernel) -> Literal["shared", "streams"] | None:
    if kernel.method in ("hybrid", "interleaved"):
        return "shared"
    narrow = kernel.layout.element.bits <= 8
    return "streams" if kernel.method == "gemv" and narrow and kernel.multiplier.in_registers else None


def _source(term: Placed) -> Source:
    step = term.access.step
    columns = "same" if step == 0 else "contiguous" if term.contiguous else "strided"
    return Source(term.dtype, term.swapped, term.access.rows.varies, columns)  # type: ignore[arg-type]


class CpuPlan:
    def __init__(self, schedule: Schedule, team: Team) -> None:
        problem, chosen = schedule.problem, schedule.route
        self._problem, self._weights, self._run = problem, chosen.weights, chosen.run
        split = schedule.split(team.threads)
        fields: dict[str, Any] = {}
        for unit in units_for(problem, schedule.kernel, chosen):
            fields |= jit.load(unit) if unit else {}
        fields |= (
            _nest(schedule, split)
            | _b_addressing(schedule)
            | _scratch(schedule, split)
            | _window(problem, chosen)
        )
        fields |= problem.scalars._asdict()
        fields |= {
            "fused_scale": problem.scalars.alpha != 1,
            "fused_bias": problem.epilogue.bias is not None,
            "fused_clamp": problem.epilogue.activation is not None,
        }
        accesses = {"a": problem.a.access, "b": problem.b.access, "out": problem.out.access}
        if isinstance(problem.layout, Layout):
            matrix = ceil_div(problem.n, problem.layout.width) * problem.layout.panel_bytes(problem.k)
            batch = problem.b.access.batch
            accesses["b"] = accesses["b"]._replace(
                batch=batch.over((size, stride * matrix) for size, stride in batch.axes)
            )
        terms = {name: term.access for name, term in problem.terms.items()}
        self._launch = Launcher(team, split.threads, split.cycles / CLOCK, fields, accesses, terms).launch
        self._term_names = TERM_NAMES[: max((TERM_NAMES.index(name) + 1 for name in terms), default=0)]

    def __call__(self, a: Array, b: Operand | Storage, out: Array, terms: Mapping[str, Array]) -> None:
        matrix, *rest = self._constants(b, terms)
        self._launch(a.handle, matrix, out.handle, *rest)

    def bind(self, b: Storage | None, terms: Mapping[str, Array]) -> Callable[..., Any]:
        launch, new_result = (
            self._launch,
            result_maker(self._problem.result.shape, self._problem.out.dtype.numpy),
        )
        matrix, *rest = self._constants(b, terms)

        def with_packed_b(a: NDArray[Any]) -> NDArray[Any]:
            out = new_result()
            launch(a, matrix, out, *rest)
            return out

        def with_plain_b(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
            out = new_result()
            launch(a, b, out)
            return out

        return with_plain_b if b is None else with_packed_b

    def _constants(
        self, b: Operand | Storage | None, terms: Mapping[str, Array]
    ) -> list[NDArray[Any] | None]:
        """The operands other than `a` and `out`, in the order of `job.OPERANDS`."""
        problem, matrix, padding, column_sums, parameters = self._problem, None, None, None, None
        if isinstance(b, Panels):
            matrix, column_sums, parameters = b.data, b.column_sums, b.parameters
        elif isinstance(b, Operand):
            matrix = b.array.handle
            if self._weights.record_bytes and b.scaling:
                parameters = parameter_records(self._weights, b.scaling, b.spec.shape)
        if problem.window:
            zero_point = terms["a_zero"].handle.item() if "a_zero" in terms else 0
            padding = np.full(self._run, zero_point, problem.a.dtype.carrier)
        named = [terms[name].handle if name in terms else None for name in self._term_names]
        return [matrix, None, padding, column_sums, parameters, *named]


def _nest(schedule: Schedule, split: Split) -> dict[str, Any]:
    problem, chosen = schedule.problem, schedule.route
    transposing = chosen.stage_a and not problem.a.contiguous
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
        "tile_rows": schedule.tile_rows,
        "row_unit": chosen.multiplier.row_unit,
        "tile_columns": schedule.tile_columns,
        "depth_block": schedule.depth_block,
        "chunk": schedule.chunk,
        "span": schedule.span,
        # A transposed A is staged many rows at a time, so that each of its cache lines is read once.
        "stage_rows": round_up(96 if transposing else 1, schedule.tile_rows),
        "wide": problem.epilogue.total is INT64 and problem.mode is Mode.EXACT,
        "a_itemsize": problem.a.dtype.itemsize,
    }


def _b_addressing(schedule: Schedule) -> dict[str, Any]:
    problem, kernel, chosen = schedule.problem, schedule.kernel, schedule.route
    layout, multiplier, access = kernel.layout, chosen.multiplier, problem.b.access
    panels = ceil_div(problem.n, layout.width)
    if isinstance(problem.layout, Layout):
        panel_stride, per_k = problem.layout.panel_bytes(problem.k), layout.bytes_per_k
    else:
        panel_stride, per_k = access.step * layout.width, access.rows.stride
    depth_per_pass = multiplier.depth_unit(chosen.multiplied) * multiplier.unroll(chosen.multiplied)
    # A tile's share of the next block is its panels; if B is not packed yet, its columns or one row in each pass.
    streams, stream_stride = kernel.vectors, panel_stride
    if not problem.packed:
        by_rows = placement_of_b(problem.b, problem.n) == "rows"
        streams, stream_stride = (depth_per_pass, per_k) if by_rows else (schedule.tile_columns, access.step)
    # The hardware keeps up with long panels, but loses time at the start of each short one.
    distance = kernel.vectors * panel_stride
    if _prefetch_style(kernel) != "streams" or not problem.packed or distance > schedule.l1:
        distance = 0
    block = problem.block or round_up(problem.k + 1, 1024)
    record_stride = (
        ceil_div(problem.k, block) * chosen.weights.record_bytes
        if problem.block
        else chosen.weights.record_bytes
    )
    return {
        "panel_shift": layout.width.bit_length() - 1,
        "panel_stride": panel_stride,
        "b_bytes_per_k": per_k,
        "block": block,
        "parameter_stride": record_stride,
        "parameter_batch_stride": panels * record_stride,
        "sums_batch_stride": panels * layout.width * 8,
        "prefetch_streams": streams if kernel.method in ("hybrid", "interleaved") else 0,
        "prefetch_stream_stride": stream_stride,
        "prefetch_parts": _MOST_PREFETCH_PARTS if problem.packed else 1,
        "prefetch_step": depth_per_pass * per_k * (kernel.vectors if distance else 1),
        "prefetch_distance": distance,
        "prefetch_out_rows": ceil_div(
            schedule.tile_rows * depth_per_pass, max(min(problem.k, schedule.depth_block), 1)
        ),
    }


def _scratch(schedule: Schedule, split: Split) -> dict[str, Any]:
    """Where each buffer lies in a thread's scratch."""
    problem, chosen, tile_rows = schedule.problem, schedule.route, schedule.tile_rows
    rows = ceil_div(ceil_div(problem.m, tile_rows), split.row_tasks) * tile_rows
    chunk = min(schedule.chunk, round_up(problem.n, schedule.tile_columns))
    span, depth = min(schedule.span, chunk), min(schedule.depth_block, round_up(problem.k, 64))
    layout = schedule.kernel.layout
    panels = ceil_div(chunk, layout.width)
    table_stride = (rows + 4) * 8
    sums_stride = round_up(span * problem.sums.itemsize, CACHE_LINE) | CACHE_LINE
    sums_advance = sums_stride * tile_rows if schedule.blocks > 1 else 0
    sums_bytes = max(sums_advance * (rows // tile_rows) * ceil_div(chunk, span), sums_stride * tile_rows)
    staged_stride = schedule.staged_stride(schedule.blocks if schedule.a_stays_staged else 1)
    packed_stride, expanded_stride = (
        layout.panel_bytes(depth),
        chosen.multiplied.layout.panel_bytes(depth + 2 * chosen.multiplier.trailers),
    )
    sizes = {
        "source_table_at": table_stride * chosen.segments,
        "staged_table_at": table_stride,
        "out_table_at": table_stride,
        "row_sums_at": rows * 8,
        "row_scales_at": rows * 4,
        "column_sums_at": (chunk + 64) * 8,
        "patches_at": rows
        * chosen.segments
        * chosen.run
        * problem.a.dtype.itemsize
        * (chosen.merged_taps > 1),
        "sums_at": sums_bytes + CACHE_LINE,
        "wide_at": 2 * (sums_bytes + CACHE_LINE) * (problem.epilogue.total.bits > problem.sums.bits),
        "packed_at": (panels * packed_stride + SLACK) * chosen.pack_b,
        "expanded_at": (panels * expanded_stride + SLACK) * chosen.expand_b,
        # A tile unit reads a whole tile of rows, even from the last row on.
        "staged_at": (rows + tile_rows) * staged_stride * chosen.stage_a,
    }
    fields = {
        "table_stride": table_stride,
        "sums_stride": sums_stride,
        "sums_advance": sums_advance,
        "staged_stride": staged_stride,
        "staged_block_stride": round_up(schedule.staged_block_bytes, CACHE_LINE) * schedule.a_stays_staged,
        "packed_stride": packed_stride,
        "expanded_stride": expanded_stride,
    }
    end = round_up(Work.size, CACHE_LINE)
    for name, size in sizes.items():
        fields[name] = end
        end += round_up(size, CACHE_LINE)
    if end > USABLE_SCRATCH:
        raise UnsupportedError(
            f"{problem} needs {end >> 20} MiB of scratch for each thread; use a smaller filter"
        )
    return fields


def _window(problem: Problem, chosen: Route) -> dict[str, Any]:
    fields: dict[str, Any] = {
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
