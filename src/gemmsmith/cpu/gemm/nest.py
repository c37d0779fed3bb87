"""The loop nest, compiled once for every kernel. A task is a range of batches, rows and columns:

for each chunk of columns                 its B stays in L2
  for each block of K                     pack or widen B, if needed
    for each tile of rows                 stage A, the first time
      for each span of the chunk          multiply, then finish from L1
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..compiler.ir import (
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Value,
    Variable,
    branch,
    call,
    constant,
    forever,
    loop,
    minimum,
    select,
    when,
)
from .prefetcher import Prefetcher
from .records import Work, entry_of
from .row_pointers import fill_evenly, fill_rows, fill_window


def define_task(module: Module) -> Function:
    """`task(work, index, followed)`; `followed` says that this thread expects to run the next index too."""
    with module.function("block", PTR, I64, I64, I64, I64, I64) as block:
        _multiply_block(Work(block.arguments[0]), *block.arguments[1:])
    with module.function("region", PTR, I64, I64, I64, I64, I64) as region:
        _multiply_region(block, Work(region.arguments[0]), *region.arguments[1:])
    with module.function("task", PTR, I64, I64) as task:
        work, index, followed = Work(task.arguments[0]), *task.arguments[1:]
        job = work.job
        rows_first = job.rows_first != 0
        inner = select(rows_first, job.row_tasks, job.column_tasks)
        outer = select(rows_first, job.column_tasks, job.row_tasks)
        fast, slow, group = (Variable(0) for _ in range(3))
        with when(index > 0):
            fast.set(index % inner)
            slow.set(index // inner % outer)
            group.set(index // inner // outer)
        row, row_end = _share(select(rows_first, fast.value, slow.value), job.row_tasks, job.m, job.tile_rows)
        column, column_end = _share(
            select(rows_first, slow.value, fast.value), job.column_tasks, job.n, job.tile_columns
        )
        horizon = select((followed != 0) & ~rows_first, job.n, column_end)
        first_batch = group.value * job.task_batches
        last_batch = minimum(first_batch + job.task_batches, job.batches)
        repeats = (job.tiny_batches != 0) & (job.shortfall == 0)
        with loop(first_batch, select(repeats, first_batch + 1, last_batch)) as batch:
            work.batch = batch
            with branch(job.multiply == 0) as (packing, multiplying):
                with packing:
                    _pack_weights(work, column, column_end)
                with multiplying:
                    region(work.address, row, row_end - row, column, column_end, horizon)
        with when(repeats):
            _repeat_strips(work, row_end - row, first_batch + 1, last_batch)
    return task


def _repeat_strips(work: Work, rows: Value, first_batch: Value, last_batch: Value) -> None:
    """Move the last batch's pointers on to the next, since the nest costs more than so small a product."""
    job, scratch = work.job, work.address
    out_table = scratch + job.out_table_at
    out = Variable(entry_of(out_table, 0))
    work.tabled = -1
    with loop(first_batch, last_batch):
        work.a_offset, work.b = work.a_offset + job.a.batch.stride, work.b + job.b.batch.stride
        out.add(job.out.batch.stride)
        fill_evenly(out_table, out.value, job.out.rows.stride, rows)
        with loop(0, rows, job.tile_rows) as row:
            work.a_rows, work.out_rows = scratch + job.source_table_at + row * 8, out_table + row * 8
            work.rows = minimum(job.tile_rows, rows - row)
            call(job.multiply, VOID, work.address)


def _share(index: Value, parts: Value, total: Value, unit: Value) -> tuple[Value, Value]:
    """One of `parts` nearly equal ranges of whole units."""
    start, stop = Variable(0), Variable(total)
    with when(parts > 1):
        units = (total + unit - 1) // unit
        start.set(index * units // parts * unit)
        stop.set(minimum((index + 1) * units // parts * unit, total))
    return start.value, stop.value


def _pack_weights(work: Work, column: Value, column_end: Value) -> None:
    job = work.job
    work.k, work.depth, work.columns = 0, job.k, column_end - column
    work.b_source = work.operand("b") + job.b.batch.offset(work.batch) + column * job.b.step
    work.b = (
        work.operand("out")
        + work.batch * job.out.batch.stride
        + (column >> job.panel_shift) * job.packed_stride
    )
    work.b_stride = job.packed_stride
    work.column_sums = work.operand("column_sums") + work.batch * job.sums_batch_stride + column * 8
    call(job.pack_b, VOID, work.address)


def _multiply_region(
    block: Function, work: Work, row: Value, rows: Value, column: Value, column_end: Value, horizon: Value
) -> None:
    job, batch = work.job, work.batch
    identity = batch * job.m + row
    needs_staging = Variable((work.tabled != identity).to(I64))
    with when(needs_staging.value != 0):
        work.tabled = identity
        _fill_tables(work, row, rows)
    matrix = work.operand("b") + job.b.batch.offset(batch)
    with loop(column, column_end, job.chunk) as chunk:
        columns = minimum(job.chunk, column_end - chunk)
        first_panel = matrix + (chunk >> job.panel_shift) * job.panel_stride
        next_chunk = first_panel + (job.chunk >> job.panel_shift) * job.panel_stride
        with _blocks_of_k(work) as k:
            source = first_panel + k * job.b_bytes_per_k
            _prepare_b(work, source, chunk, columns)
            following = select(chunk + columns < horizon, next_chunk, constant(PTR, 0))
            work.ahead = select(work.last != 0, following, source + job.depth_block * job.b_bytes_per_k)
            stale = needs_staging.value | (job.staged_block_stride == 0).to(I64)
            block(work.address, row, rows, chunk, columns, select(job.stage_a != 0, stale, 0))
        needs_staging.set(0)


def _fill_tables(work: Work, row: Value, rows: Value) -> None:
    job, scratch = work.job, work.address
    with branch(job.merged_taps != 0) as (convolution, plain):
        with convolution:
            fill_window(work, scratch + job.source_table_at, row, rows)
        with plain:
            a = work.operand("a") + job.a.batch.offset(work.batch)
            fill_rows(scratch + job.source_table_at, a, job.a.rows, row, rows)
    out = work.operand("out") + job.out.batch.offset(work.batch)
    fill_rows(scratch + job.out_table_at, out, job.out.rows, row, rows)
    with when(job.stage_a != 0):
        fill_evenly(scratch + job.staged_table_at, scratch + job.staged_at, job.staged_stride, rows)


@contextmanager
def _blocks_of_k(work: Work) -> Iterator[Value]:
    """At least one block, since the epilogue applies when K is 0 too."""
    job, k, staged = work.job, Variable(0), Variable(0)
    end = job.k - select(work.batch == job.batches - 1, job.shortfall, 0)
    with forever() as leave_if:
        last = k.value + job.depth_block >= end
        work.k, work.depth, work.last = k.value, minimum(job.depth_block, end - k.value), last.to(I64)
        work.resume = ((k.value > 0) & (job.wide == 0)).to(I64)
        work.fuse = (last & (job.finish == 0)).to(I64)
        work.a_offset = select(job.stage_a != 0, staged.value, k.value * job.a_itemsize)
        yield k.value
        leave_if(last)
        k.add(job.depth_block)
        staged.add(job.staged_block_stride)


def _prepare_b(work: Work, source: Value, chunk: Value, columns: Value) -> None:
    """Point `work.b` at this block's panels, packing and widening them unless scratch still holds them."""
    job, scratch = work.job, work.address
    work.b, work.b_stride = source, job.panel_stride
    work.column_sums = work.operand("column_sums") + work.batch * job.sums_batch_stride + chunk * 8
    with when((job.pack_b != 0) | (job.expand_b != 0)):
        identity = work.batch * job.n + chunk
        stale = (work.staged_b != identity) | (job.depth_block < job.k)
        work.staged_b, work.column, work.columns = identity, chunk, columns
        with when(job.pack_b != 0):
            work.column_sums = scratch + job.column_sums_at
        for step, place, stride in (
            (job.pack_b, job.packed_at, job.packed_stride),
            (job.expand_b, job.expanded_at, job.expanded_stride),
        ):
            with when(step != 0):
                work.b_source, work.b_source_stride = work.b, work.b_stride
                work.b, work.b_stride = scratch + place, stride
                with when(stale):
                    call(step, VOID, work.address)


def _multiply_block(
    work: Work, first_row: Value, rows: Value, chunk: Value, columns: Value, stage: Value
) -> None:
    job, scratch = work.job, work.address
    panels, column_sums, sums = work.b, work.column_sums, Variable(scratch + job.sums_at)
    a_table = Variable(scratch + select(job.stage_a != 0, job.staged_table_at, job.source_table_at))
    with when((job.segments > 1) & (job.stage_a == 0)):
        a_table.add(work.k // job.run * job.table_stride)
        work.a_offset = work.k % job.run * job.a_itemsize
    prefetcher = Prefetcher(work, rows, (job.stage_a == 0) | (stage != 0))
    finishing = (job.finish != 0) & ((work.last | job.wide) != 0)
    row, staged = Variable(0), Variable(select(stage != 0, 0, rows))
    with forever() as leave_if:
        left = rows - row.value
        # Two tiles of middling height are quicker than a full one and a sliver.
        halved = ((left >> 1) + (left & 1) + job.row_unit - 1) & (0 - job.row_unit)
        height = select(left <= job.tile_rows, left, select(left < 2 * job.tile_rows, halved, job.tile_rows))
        with when(row.value + height > staged.value):
            count = minimum(job.stage_rows, rows - staged.value)
            _aim_at_rows(work, a_table.value, first_row, staged.value, count)
            work.source_rows = scratch + job.source_table_at + staged.value * 8
            call(job.stage_a, VOID, work.address)
            staged.add(count)
        _aim_at_rows(work, a_table.value, first_row, row.value, height)
        ahead = prefetcher.next_share(row.value)
        with loop(0, columns, job.span) as offset:
            panel = offset >> job.panel_shift
            work.column, work.columns = chunk + offset, minimum(job.span, columns - offset)
            work.b, work.ahead = panels + panel * work.b_stride, ahead + panel * work.ahead_stride
            work.sums, work.column_sums = sums.value, column_sums + offset * 8
            call(job.multiply, VOID, work.address)
            with when(finishing):
                call(job.finish, VOID, work.address)
            sums.add(job.sums_advance)
        row.add(height)
        leave_if(row.value >= rows)


def _aim_at_rows(work: Work, a_table: Value, first_row: Value, row: Value, count: Value) -> None:
    job, scratch = work.job, work.address
    work.row, work.rows = first_row + row, count
    work.a_rows, work.out_rows = a_table + row * 8, scratch + job.out_table_at + row * 8
    work.row_sums, work.row_scales = (
        scratch + job.row_sums_at + row * 8,
        scratch + job.row_scales_at + row * 4,
    )
