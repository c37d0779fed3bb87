"""Row pointers: the one way that A and the result are addressed.

They give 3-D views, padded planes, clamped edge rows and a convolution's input from a single mechanism.
"""

from __future__ import annotations

from ..ir import I64, U8, Value, Variable, branch, constant, loop, select, when
from ..job import Extent, Walk, Work


def fill_rows(table: Value, start: Value, walk: Walk, first: Value, count: Value) -> None:
    with branch(walk.inner_count == 0) as (regular, general):
        with regular:
            fill_evenly(table, start + first * walk.stride, walk.stride, count)
        with general, loop(0, count) as row:
            (table + row * 8).store(start + walk.offset(first + row))


def fill_evenly(table: Value, start: Value, stride: Value, count: Value) -> None:
    """It may write a few entries past `count`."""
    pointers = Variable(start.to(I64) + stride * constant(I64 * 4, range(4)))
    with loop(0, count, 4) as row:
        (table + row * 8).store(pointers.value)
        pointers.add(stride * 4)


def fill_window(work: Work, table: Value, first: Value, count: Value) -> None:
    """A pointer for each output pixel and segment: into the image, to the padding row, or to a patch of both."""
    job = work.job
    down, across, merged = job.vertical, job.horizontal, job.merged_taps
    padding, run_bytes, table_stride = work.operand("padding"), job.run * job.a_itemsize, job.table_stride
    patch = Variable(work.address + job.patches_at)
    x, lines = Variable(first % across.outputs), first // across.outputs
    y, image = (
        Variable(lines % down.outputs),
        Variable(work.operand("a") + lines // down.outputs * job.image_stride),
    )
    with loop(0, count) as row:
        entry = Variable(table + row * 8)
        with loop(0, down.taps) as tap_y, loop(0, across.taps, merged) as tap_x:
            line, left = _input_at(down, y.value, tap_y), _input_at(across, x.value, tap_x)
            pixel = image.value + line * down.step + left * across.step
            touches = (line >= 0) & (line < down.inputs) & (left + merged > 0) & (left < across.inputs)
            entry.value.store(select(touches, pixel, padding))
            with when(touches & ((left < 0) | (left + merged > across.inputs))):
                with loop(0, run_bytes) as byte:
                    inside = (byte >= (0 - left) * across.step) & (
                        byte < (across.inputs - left) * across.step
                    )
                    (patch.value + byte).store((select(inside, pixel, padding) + byte).load(U8))
                entry.value.store(patch.value)
                patch.add(run_bytes)
            entry.add(table_stride)
        x.add(1)
        with when(x.value == across.outputs):
            x.set(0)
            y.add(1)
            with when(y.value == down.outputs):
                y.set(0)
                image.add(job.image_stride)


def _input_at(extent: Extent, output: Value, tap: Value) -> Value:
    position: Value = output * extent.stride + tap * extent.dilation - extent.before
    return position
