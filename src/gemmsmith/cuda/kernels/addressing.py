"""Reading and writing a `Matrix`, and finding a program's tile."""

import triton
import triton.language as tl

from .compile_time import given


@triton.jit
def wait_for_inputs(overlapped: tl.constexpr):
    """On Hopper a kernel starts while the one before it still runs. It waits here, then frees the next."""
    if overlapped:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def locate(index, work, rows: tl.constexpr, columns: tl.constexpr, band: tl.constexpr = 8):
    """The plane, first row and first column of a tile.

    Tiles run down a band of rows before they move right, so that those in flight share operands in L2.
    """
    per_plane = work.row_tiles * work.column_tiles
    per_band = band * work.column_tiles
    within = index % per_plane
    top = within // per_band * band
    height = tl.minimum(work.row_tiles - top, band)
    within = within % per_band
    return index // per_plane, (top + within % height) * rows, within // height * columns


@triton.jit
def _walk(axes, index):
    offset = index.to(tl.int64) * 0
    for axis in tl.static_range(len(axes)):
        if axis == len(axes) - 1:
            offset += index.to(tl.int64) * axes[axis][1]
        else:
            offset += (index % axes[axis][0]).to(tl.int64) * axes[axis][1]
            index = index // axes[axis][0]
    return offset


@triton.jit
def address(matrix, batch, rows, columns):
    """Pointers and a mask, in the shape to which the indices `rows` and `columns` broadcast."""
    pointers = matrix.pointer + _walk(matrix.batch, batch) + _walk(matrix.rows, rows)
    if not given(matrix.step):
        pointers += columns * 0
    else:
        pointers += columns.to(tl.int64) * matrix.step
    return pointers, (rows < matrix.height) & (columns < matrix.width)


@triton.jit
def read(matrix, batch, rows, columns):
    if given(matrix.patches):
        values = _read_patches(matrix, batch, rows, columns)
    else:
        pointers, inside = address(matrix, batch, rows, columns)
        values = tl.load(pointers, inside, other=0.0)
    return values


@triton.jit
def _read_patches(matrix, batch, rows, columns):
    tap, channel = columns // matrix.patches.channels, columns % matrix.patches.channels
    pointers = matrix.pointer + _walk(matrix.batch, batch) + channel.to(tl.int64) * matrix.step
    return read_tap(matrix.patches, pointers, rows, tap, (rows < matrix.height) & (columns < matrix.width))


@triton.jit
def read_tap(patches, pointers, pixels, tap, wanted):
    """What one tap sees from some `pixels` of the result. `pointers` lead to channels of the first pixel."""
    line = pixels // patches.output_width
    top = line % patches.output_height * patches.stride_down - patches.top
    left = pixels % patches.output_width * patches.stride_across - patches.left
    down = tap // patches.taps_across * patches.dilation_down
    across = tap % patches.taps_across * patches.dilation_across
    y, x = top + down, left + across
    seen = (y >= 0) & (y < patches.height) & (x >= 0) & (x < patches.width)
    # The two are summed apart, so that the first can leave a loop over taps.
    corner = (
        line // patches.output_height * patches.strides[0]
        + top * patches.strides[1]
        + left * patches.strides[2]
    )
    values = tl.load(
        pointers + corner + (down * patches.strides[1] + across * patches.strides[2]),
        wanted & seen,
        other=0.0,
    )
    if given(patches.fill):
        values = tl.where(wanted & ~seen, tl.load(patches.fill).to(values.dtype), values)
    return values


@triton.jit
def read_compact(matrix, batch, rows, columns):
    """The same without repeats: the result only broadcasts to the indices' shape."""
    if len(matrix.rows) == 0:
        rows = tl.zeros((), tl.int32)
    if not given(matrix.step):
        columns = tl.zeros((), tl.int32)
    return read(matrix, batch, rows, columns)


@triton.jit
def read_tile(matrix, batch, row, column, rows: tl.constexpr, columns: tl.constexpr):
    if not given(matrix.descriptor):
        tile = read(matrix, batch, row + tl.arange(0, rows)[:, None], column + tl.arange(0, columns)[None, :])
    elif matrix.transposed:
        tile = _read_box(matrix, batch, column, row, columns, rows).T
    else:
        tile = _read_box(matrix, batch, row, column, rows, columns)
    return tile


@triton.jit
def _read_box(matrix, batch, row, column, rows: tl.constexpr, columns: tl.constexpr):
    if matrix.batched:
        tile = matrix.descriptor.load([batch, row, column]).reshape(rows, columns)
    else:
        tile = matrix.descriptor.load([row, column])
    return tile


@triton.jit
def write_tile(matrix, batch, row, column, tile):
    rows: tl.constexpr = tile.shape[0]
    columns: tl.constexpr = tile.shape[1]
    if not given(matrix.descriptor):
        pointers, inside = address(
            matrix, batch, row + tl.arange(0, rows)[:, None], column + tl.arange(0, columns)[None, :]
        )
        tl.store(pointers, tile, inside)
    elif matrix.batched:
        matrix.descriptor.store([batch, row, column], tile.reshape(1, rows, columns))
    else:
        matrix.descriptor.store([row, column], tile)
