"""Where a case's arrays lie: in a chosen layout, among canaries, against an unmapped page."""

import mmap
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gemmsmith.cpu.host import system
from gemmsmith.reference.expected import Array

# NaN in every float type, so that a gap read into a sum shows.
_CANARY = 0xFF
_MARGIN = 256
_PITCH = 64  # "pitched" rows start at multiples of this, which some kernels require


@dataclass(frozen=True)
class View:
    """An array's place in a buffer of bytes. `strides` and `offset` count bytes."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, buffer: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, buffer, self.offset, self.strides)


class Memory:
    """Host arrays, which every device accepts.

    A subclass for a device's own arrays uploads each buffer whole and cuts the view there, since
    uploading a view could make it dense.
    """

    def can_hold(self, view: View) -> bool:
        """Whether this kind of array can express `view`; if not, a dense one stands in."""
        return True

    def upload(self, buffer: Array, edge: str) -> Any:
        """A copy of a 1-D uint8 array, with its "start" or "end" at an unmapped page if that can be."""
        copy = guarded(buffer.size, edge)
        copy[:] = buffer
        return copy

    def cut(self, buffer: Any, view: View) -> Any:
        """The array that `view` describes, inside what `upload` returned."""
        return view.of(buffer)

    def download(self, array: Any) -> Array:
        """A dense array of this kind (a whole buffer, or a new result) on the host."""
        return np.asarray(array)


def guarded(size: int, edge: str = "end") -> Array:
    """`size` bytes whose "start" or "end" touches a page that faults."""
    page = mmap.PAGESIZE
    usable = -(-size // page) * page
    whole = np.frombuffer(system.running().private_pages(usable + 2 * page, page), np.uint8)
    for offset in (0, page + usable):
        system.running().forbid_access(whole.ctypes.data + offset, page)
    start = page if edge == "start" else page + usable - size
    return whole[start : start + size]


class Placed:
    """`values` laid out in some `Memory`, as `array`."""

    def __init__(self, values: Array, layout: str = "dense", edge: str = "end", memory: Memory | None = None):
        self._memory = memory or Memory()
        # An unaligned layout shows in the offset only at the start; at the end it shifts the buffer.
        held = self._memory.can_hold(_arrange(values, layout, "start")[0])
        self._view, size = _arrange(values, layout if held else "dense", edge)
        if not self._memory.can_hold(self._view):
            self._memory = Memory()
        self._before = np.full(size, _CANARY, np.uint8)
        self._view.of(self._before)[...] = values
        self._buffer = self._memory.upload(self._before, edge)
        self.array = self._memory.cut(self._buffer, self._view)

    @property
    def transposed(self) -> Any:
        """`array` with its last two axes swapped, in the same memory."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self._view.shape, self._view.strides))
        return self._memory.cut(self._buffer, replace(self._view, shape=shape, strides=strides))

    @property
    def original(self) -> Array:
        return self._view.of(self._before).astype(self._view.dtype.newbyteorder("="))

    @property
    def current(self) -> Array:
        return self._view.of(self._memory.download(self._buffer))

    def changed(self) -> bool:
        return not np.array_equal(self._memory.download(self._buffer), self._before)

    def changed_outside(self) -> bool:
        """Whether any byte that belongs to no element has changed."""
        after = self._memory.download(self._buffer).copy()
        self._view.of(after)[...] = self._view.of(self._before)
        return not np.array_equal(after, self._before)


def _arrange(values: Array, layout: str, edge: str) -> tuple[View, int]:
    """A view for `values`, and the size of its buffer, which has canaries at the end away from `edge`."""
    shape, item = values.shape, values.itemsize
    pitch = _PITCH if layout.startswith("pitched") else 1
    axes = list(reversed(range(values.ndim)))
    if layout.endswith("transposed"):
        axes[:2] = reversed(axes[:2])
    strides, step = [0] * values.ndim, item * (2 if layout == "strided" else 1)
    for order, axis in enumerate(axes):
        strides[axis] = -step if layout == "reversed" else step
        # A different odd gap after each row, plane and batch, so that no stride can stand in for another.
        step = step * shape[axis] + (item * (3 + 2 * order) if layout == "padded" else 0)
        step += -step % pitch
    if layout == "broadcast" and values.ndim:
        strides[axes[:2][-1]] = 0

    reach = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)] if values.size else []
    span = sum(map(abs, reach)) + item
    slip = int(layout == "unaligned")
    offset = (_MARGIN if edge == "end" else slip) - sum(min(distance, 0) for distance in reach)
    swap = layout == "swapped" and values.dtype.kind in "fiuc" and values.dtype.isbuiltin == 1
    dtype = values.dtype.newbyteorder() if swap else values.dtype
    return View(dtype, shape, tuple(strides), offset), span + -span % pitch + _MARGIN + slip
