"""The loop nest, compiled once for every kernel. A task is a range of batches, rows and columns:

for each group of columns                   usually just NC of them
  for each KC values of k
    for each NC columns of the group        pack or widen this block of B, if needed; it stays in L2
      for each MR rows                      stage them, the first time
        for each span of the NC columns     multiply tile by tile, then finish from L1
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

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
    give,
    loop,
    minimum,
    select,
    when,
)
from ..compiler.isa import Isa
from .prefetcher import Prefetcher
from .records import Job, Region, Work, entry_of
from .row_pointers import fill_evenly, fill_rows, fill_window


@dataclass(frozen=True)
class Nest:
    """The product as a kind of step, whose record is a `Job`."""

    isa: Isa
    exports: ClassVar[tuple[str, ...]] = ("begin", "task", "end")

    def build(self, module: Module) -> None:
        with module.function("block", PTR, I64, I64, I64, I64, I64) as block:
            _multiply_block(Work(block.arguments[0]), *block.arguments[1:])
        with module.function("region", PTR, I64, I64, I64, I64, I64) as region:
            _multiply_region(block, Work(region.arguments[0]), *region.arguments[1:])
        with module.function("begin", PTR, PTR, exported=True) as function:
            work = Work(function.arguments[1])
            work.job_address, work.tabled, work.staged_b = function.arguments[0], -1, -1
            _call_if_set(work.job.code.enter, work)
        with module.function("task", PTR, PTR, I64, I64, result=I64, exported=True) as function:
            work = Work(function.arguments[1])
            with branch(work.job.regions != 0) as (listed, regular):
                with listed:
                    _multiply_listed(region, work, *function.arguments[2:])
                with regular:
                    _multiply_task(region, work, *function.arguments[2:])
            give(constant(I64, 0))
        with module.function("end", PTR, PTR, exported=True) as function:
            work = Work(function.arguments[1])
            _call_if_set(work.job.code.leave, work)


@dataclass(frozen=True)
class Staging:
    """Staging all of A into `shared_a`, as a kind of step. A task is MR rows of one block of K."""

    isa: Isa
    exports: ClassVar[tuple[str, ...]] = ("task",)

    def build(self, module: Module) -> None:
        with module.function("task", PTR, PTR, I64, I64, result=I64, exported=True) as function:
            work, index = Work(function.arguments[1]), function.arguments[2]
            work.job_address, work.batch = function.arguments[0], 0
            job = work.job
            blocks = (job.k + job.blocks.kc - 1) // job.blocks.kc
            row = index // blocks * job.blocks.mr
            rows = minimum(job.blocks.mr, job.m - row)
            _fill_tables(work, row, rows)
            _aim_at_rows(work, work.address + job.scratch.staged_table_at, row, constant(I64, 0), rows)
            work.source_rows = work.address + job.scratch.source_table_at
            block = index % blocks
            _aim_at_block(work, block * job.blocks.kc, block * job.scratch.staged_block_stride)
            call(job.code.stage_a, VOID, work.address)
            give(constant(I64, 0))


@dataclass(frozen=True)
class Packing:
    """Packing all of B into `out`, as a kind of step. A task is a range of one matrix's panels."""

    isa: Isa
    exports: ClassVar[tuple[str, ...]] = ("task",)

    def build(self, module: Module) -> None:
        with module.function("task", PTR, PTR, I64, I64, result=I64, exported=True) as function:
            work, index = Work(function.arguments[1]), function.arguments[2]
            work.job_address = function.arguments[0]
            job = work.job
            parts, panel_stride = job.split.column_tasks, job.weights.panel_stride
            batch = index // parts
            column, column_end = _share(index % parts, parts, job.n, 1 << job.weights.panel_shift)
            work.k, work.depth, work.columns = 0, job.k, column_end - column
            work.b_source = job.b.start + job.b.batch.offset(batch) + column * job.b.step
            matrix = job.out.start + batch * job.out.batch.stride
            work.b, work.b_stride = matrix + (column >> job.weights.panel_shift) * panel_stride, panel_stride
            work.column_sums = job.weights.column_sums + batch * job.weights.sums_batch_stride + column * 8
            call(job.code.pack_b, VOID, work.address)
            give(constant(I64, 0))


def _call_if_set(function: Value, work: Work) -> None:
    with when(function != 0):
        call(function, VOID, work.address)


def _multiply_listed(region: Function, work: Work, index: Value, followed: Value) -> None:
    task = Region(work.job.regions + index * Region.size)
    work.batch, horizon = task.batch, select(followed != 0, work.job.n, task.column_end)
    region(work.address, task.row, task.row_end - task.row, task.column, task.column_end, horizon)


def _multiply_task(region: Function, work: Work, index: Value, followed: Value) -> None:
    job = work.job
    split, rows_first = job.split, job.split.rows_first != 0
    inner = select(rows_first, split.row_tasks, split.column_tasks)
    outer = select(rows_first, split.column_tasks, split.row_tasks)
    fast, slow, group = (Variable(0) for _ in range(3))
    with when(index > 0):
        fast.set(index % inner)
        slow.set(index // inner % outer)
        group.set(index // inner // outer)
    row, row_end = _share(select(rows_first, fast.value, slow.value), split.row_tasks, job.m, job.blocks.mr)
    column, column_end = _share(
        select(rows_first, slow.value, fast.value), split.column_tasks, job.n, job.blocks.nr
    )
    # B is prefetched up to this column: past the task's own, if the thread's next task continues there.
    horizon = select((followed != 0) & ~rows_first, job.n, column_end)
    first_batch = group.value * split.task_batches
    last_batch = minimum(first_batch + split.task_batches, job.batches)
    repeats = split.tiny_batches != 0
    with loop(first_batch, select(repeats, first_batch + 1, last_batch)) as batch:
        work.batch = batch
        region(work.address, row, row_end - row, column, column_end, horizon)
    with when(repeats):
        _repeat_strips(work, row, row_end - row, first_batch + 1, last_batch)


def _repeat_strips(work: Work, first_row: Value, rows: Value, first_batch: Value, last_batch: Value) -> None:
    """Move the last batch's pointers on to the next, since the nest costs more than so small a product."""
    job, scratch = work.job, work.address
    out_table = scratch + job.scratch.out_table_at
    out = Variable(entry_of(out_table, 0))
    work.tabled = -1
    with loop(first_batch, last_batch) as batch:
        work.batch = batch
        work.a_offset, work.b = work.a_offset + job.a.batch.stride, work.b + job.b.batch.stride
        out.add(job.out.batch.stride)
        fill_evenly(out_table, out.value, job.out.rows.stride, rows)
        with loop(0, rows, job.blocks.mr) as row:
            work.a_rows, work.out_rows = scratch + job.scratch.source_table_at + row * 8, out_table + row * 8
            work.row, work.rows = first_row + row, minimum(job.blocks.mr, rows - row)
            call(job.code.multiply, VOID, work.address)


def _share(index: Value, parts: Value, total: Value, unit: Value) -> tuple[Value, Value]:
    """One of `parts` nearly equal ranges of whole units."""
    start, stop = Variable(0), Variable(total)
    with when(parts > 1):
        units = (total + unit - 1) // unit
        start.set(index * units // parts * unit)
        stop.set(minimum((index + 1) * units // parts * unit, total))
    return start.value, stop.value


def _multiply_region(
    block: Function, work: Work, row: Value, rows: Value, column: Value, column_end: Value, horizon: Value
) -> None:
    job, batch = work.job, work.batch
    column_end = _up_to_diagonal(job, row + rows, column_end)
    with when(column >= column_end):
        give()
    identity = batch * job.m + row
    needs_staging = Variable((work.tabled != identity).to(I64))
    with when(needs_staging.value != 0):
        work.tabled = identity
        _fill_tables(work, row, rows)
    matrix = job.b.start + job.b.batch.offset(batch)

    def panels_at(column: Value) -> Value:
        address: Value = matrix + (column >> job.weights.panel_shift) * job.weights.panel_stride
        return address

    width = _group_width(job, column_end - column)
    with loop(column, column_end, width) as group:
        group_end = minimum(group + width, column_end)
        with _blocks_of_k(work) as k:
            depth, sums = k * job.weights.bytes_per_k, Variable(work.address + job.scratch.sums_at)
            next_group = select(group_end < horizon, panels_at(group_end), constant(PTR, 0))
            next_block = panels_at(group) + depth + job.blocks.kc * job.weights.bytes_per_k
            stale = needs_staging.value | (job.scratch.staged_block_stride == 0).to(I64)
            with loop(group, group_end, job.blocks.nc) as first:
                stop = minimum(first + job.blocks.nc, group_end)
                _prepare_b(work, panels_at(first) + depth, first, stop - first)
                after = select(work.last != 0, next_group, next_block)
                work.ahead, work.sums = select(stop < group_end, panels_at(stop) + depth, after), sums.value
                stages = (job.code.stage_a != 0) & (job.shared_a == 0) & (first == group)
                block(work.address, row, rows, first, stop - first, select(stages, stale, 0))
                sums.add(job.scratch.group_advance)
        needs_staging.set(0)


def _group_width(job: Job, columns: Value) -> Value:
    """Blocks of B are of even width, since each prefetches only as much of the next as it has itself."""
    width, nc, nr = Variable(job.blocks.group), job.blocks.nc, job.blocks.nr
    with when((columns > nc) & (width.value == nc)):
        blocks = (columns + nc - 1) // nc
        width.set((columns + blocks * nr - 1) // (blocks * nr) * nr)
    return width.value


def _up_to_diagonal(job: Job, row_end: Value, column_end: Value) -> Value:
    """Where the tiles end that some rows need; of a symmetric result, those up to the diagonal."""
    end = Variable(column_end)
    with when(job.diagonal != 0):
        nr = job.blocks.nr
        end.set(minimum((row_end * job.diagonal + nr - 1) // nr * nr, column_end))
    return end.value


def _fill_tables(work: Work, row: Value, rows: Value) -> None:
    job, scratch = work.job, work.address
    with branch(job.window.merged_taps != 0) as (convolution, plain):
        with convolution:
            fill_window(work, scratch + job.scratch.source_table_at, row, rows)
        with plain:
            a = job.a.start + job.a.batch.offset(work.batch)
            fill_rows(scratch + job.scratch.source_table_at, a, job.a.rows, job.a_order, row, rows)
    out = job.out.start + job.out.batch.offset(work.batch)
    fill_rows(scratch + job.scratch.out_table_at, out, job.out.rows, job.out_order, row, rows)
    with when(job.code.stage_a != 0):
        stride = job.scratch.staged_stride
        first = select(job.shared_a != 0, job.shared_a + row * stride, scratch + job.scratch.staged_at)
        fill_evenly(scratch + job.scratch.staged_table_at, first, stride, rows)


@contextmanager
def _blocks_of_k(work: Work) -> Iterator[Value]:
    """At least one block, since the epilogue applies when K is 0 too."""
    job, k, staged = work.job, Variable(0), Variable(0)
    with forever() as leave_if:
        last = _aim_at_block(work, k.value, staged.value)
        yield k.value
        leave_if(last)
        k.add(job.blocks.kc)
        staged.add(job.scratch.staged_block_stride)


def _aim_at_block(work: Work, k: Value, staged_offset: Value) -> Value:
    """Gives whether the block of K that starts at `k` is the last."""
    job = work.job
    end = job.k - select(work.batch == job.batches - 1, job.shortfall, 0)
    last: Value = k + job.blocks.kc >= end
    work.k, work.depth, work.last = k, minimum(job.blocks.kc, end - k), last.to(I64)
    work.resume = ((k > 0) & (job.blocks.wide == 0)).to(I64)
    work.fuse = (last & (job.code.finish == 0)).to(I64)
    work.a_offset = select(job.code.stage_a != 0, staged_offset, k * job.a_itemsize)
    return last


def _prepare_b(work: Work, source: Value, first_column: Value, columns: Value) -> None:
    """Point `work.b` at this block's panels, packing and widening them unless scratch still holds them."""
    job, scratch = work.job, work.address
    work.b, work.b_stride = source, job.weights.panel_stride
    work.column_sums = job.weights.column_sums + work.batch * job.weights.sums_batch_stride + first_column * 8
    with when((job.code.pack_b != 0) | (job.code.expand_b != 0)):
        identity = work.batch * job.n + first_column
        # Under a diagonal, the rows before may have needed fewer of these columns.
        stale = (work.staged_b != identity) | (job.blocks.kc < job.k) | (job.diagonal != 0)
        work.staged_b, work.column, work.columns = identity, first_column, columns
        with when(job.code.pack_b != 0):
            work.column_sums = scratch + job.scratch.column_sums_at
        for step, place, stride in (
            (job.code.pack_b, job.scratch.packed_at, job.scratch.packed_stride),
            (job.code.expand_b, job.scratch.expanded_at, job.scratch.expanded_stride),
        ):
            with when(step != 0):
                work.b_source, work.b_source_stride = work.b, work.b_stride
                work.b, work.b_stride = scratch + place, stride
                with when(stale):
                    call(step, VOID, work.address)


def _multiply_block(
    work: Work, first_row: Value, rows: Value, first_column: Value, columns: Value, stage: Value
) -> None:
    job, scratch = work.job, work.address
    panels, column_sums, sums = work.b, work.column_sums, Variable(work.sums)
    a_table = Variable(
        scratch + select(job.code.stage_a != 0, job.scratch.staged_table_at, job.scratch.source_table_at)
    )
    with when((job.segments > 1) & (job.code.stage_a == 0)):
        a_table.add(work.k // job.run * job.scratch.table_stride)
        work.a_offset = work.k % job.run * job.a_itemsize
    prefetcher = Prefetcher(work, rows, (job.code.stage_a == 0) | (stage != 0))
    finishing = (job.code.finish != 0) & ((work.last | job.blocks.wide) != 0)
    row, staged = Variable(0), Variable(select(stage != 0, 0, rows))
    with forever() as leave_if:
        left = rows - row.value
        # Two tiles of middling height are quicker than a full one and a sliver.
        halved = ((left >> 1) + (left & 1) + job.blocks.row_unit - 1) & (0 - job.blocks.row_unit)
        most = job.blocks.strip_rows
        height = select(left <= most, left, select(left < job.blocks.halving, halved, most))
        with when(row.value + height > staged.value):
            count = minimum(job.blocks.stage_rows, rows - staged.value)
            _aim_at_rows(work, a_table.value, first_row, staged.value, count)
            work.source_rows = scratch + job.scratch.source_table_at + staged.value * 8
            call(job.code.stage_a, VOID, work.address)
            staged.add(count)
        _aim_at_rows(work, a_table.value, first_row, row.value, height)
        ahead = prefetcher.next_share(row.value)
        wanted = _up_to_diagonal(job, first_row + row.value + height, first_column + columns) - first_column
        with loop(0, wanted, job.blocks.span) as offset:
            panel = offset >> job.weights.panel_shift
            work.column, work.columns = first_column + offset, minimum(job.blocks.span, wanted - offset)
            work.b, work.ahead = panels + panel * work.b_stride, ahead + panel * work.ahead_stride
            work.sums, work.column_sums = sums.value, column_sums + offset * 8
            call(job.code.multiply, VOID, work.address)
            with when(finishing):
                call(job.code.finish, VOID, work.address)
            sums.add(job.scratch.sums_advance)
        row.add(height)
        leave_if(row.value >= rows)


def _aim_at_rows(work: Work, a_table: Value, first_row: Value, row: Value, count: Value) -> None:
    job, scratch = work.job, work.address
    work.row, work.rows = first_row + row, count
    work.a_rows, work.out_rows = a_table + row * 8, scratch + job.scratch.out_table_at + row * 8
    work.row_sums, work.row_scales = (
        scratch + job.scratch.row_sums_at + row * 8,
        scratch + job.scratch.row_scales_at + row * 4,
    )
