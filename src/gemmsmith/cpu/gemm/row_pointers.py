"""Row pointers: the one way that A and the result are addressed.

They give 3-D views, padded planes, edge rows, picked rows and a convolution's input from one mechanism.
"""

from __future__ import annotations

from ..compiler.ir import (
    I64,
    PTR,
    Value,
    Variable,
    branch,
    call,
    constant,
    forever,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from ..runtime.walks import Walk
from .records import Extent, Work, row_in


def fill_rows(table: Value, start: Value, walk: Walk, order: Value, first: Value, count: Value) -> None:
    """`order` lists the rows' numbers, unless it is null."""
    with branch((walk.inner_count == 0) & (order == 0)) as (regular, general):
        with regular:
            fill_evenly(table, start + first * walk.stride, walk.stride, count)
        with general, loop(0, count) as row:
            (table + row * 8).store(start + walk.offset(row_in(order, first + row)))


def fill_evenly(table: Value, start: Value, stride: Value, count: Value) -> None:
    """It may write a few entries past `count`."""
    pointers = Variable(start.to(I64) + stride * constant(I64 * 4, range(4)))
    with loop(0, count, 4) as row:
        (table + row * 8).store(pointers.value)
        pointers.add(stride * 4)


def fill_window(work: Work, table: Value, first: Value, count: Value) -> None:
    """A pointer for each segment and output pixel. Along a line of the output they are evenly spaced."""
    job = work.job
    down, across = job.window.vertical, job.window.horizontal
    patch = Variable(work.address + job.scratch.patches_at)
    group = job.a.start + work.batch * job.a.batch.stride
    with loop(first // across.outputs, (first + count - 1) // across.outputs + 1) as line:
        line_start = line * across.outputs
        start, stop = maximum(first - line_start, 0), minimum(first + count - line_start, across.outputs)
        image = group + line // down.outputs * job.window.image_stride
        entries, y = Variable(table + (line_start - first) * 8), line % down.outputs
        with loop(0, down.taps) as tap_y, loop(0, across.taps, job.window.merged_taps) as tap_x:
            source = _input_at(down, y, tap_y)
            inside = (source >= 0) & (source < down.inputs)
            pixels = image + source * down.step
            pixel = select(inside, pixels + _input_at(across, start, tap_x) * across.step, job.window.padding)
            fill_evenly(
                entries.value + start * 8, pixel, select(inside, across.stride * across.step, 0), stop - start
            )
            with when(inside):
                _mend_edges(work, entries.value, pixels, tap_x, start, stop, patch)
            entries.add(job.scratch.table_stride)


def _mend_edges(
    work: Work, entries: Value, pixels: Value, tap: Value, start: Value, stop: Value, patch: Variable
) -> None:
    """Point segments that leave the image sideways at the padding row, or at a patch of both."""
    job = work.job
    across, padding, run_bytes = job.window.horizontal, job.window.padding, job.run * job.a_itemsize
    x, direction, left_to_see = Variable(start), Variable(1), Variable(stop - start)
    with forever() as leave_if:
        leave_if(left_to_see.value == 0)
        left = _input_at(across, x.value, tap)
        begin, end = maximum(left, 0), minimum(left + job.window.merged_taps, across.inputs)
        with branch(end - begin == job.window.merged_taps) as (whole, cut):
            with whole:  # so is everything up to the other edge: start again from there, or finish
                leave_if(direction.value < 0)
                x.set(stop - 1)
                direction.set(-1)
            with cut:
                (entries + x.value * 8).store(select(end > begin, patch.value, padding))
                with when(end > begin):
                    call("memcpy", PTR, patch.value, padding, run_bytes)
                    target = patch.value + (begin - left) * across.step
                    call("memcpy", PTR, target, pixels + begin * across.step, (end - begin) * across.step)
                    patch.add(run_bytes)
                x.add(direction.value)
                left_to_see.add(-1)


def _input_at(extent: Extent, output: Value, tap: Value) -> Value:
    position: Value = output * extent.stride + tap * extent.dilation - extent.before
    return position
