"""The walk that every window step shares. A task is a range of tiles of pixels, by a range of channels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...core.arrays import Spec
from ...core.geometry import Window
from ...core.problem import Problem
from ...core.scope import top
from ...core.sizes import Int, ceil_div, largest, smallest
from ..compiler.ir import PTR, Contents, Field, Nested, Record, Value, loop, maximum, minimum, when
from ..gemm.records import Extent

_SHORTEST_PIECE, _LONG_PIECE = 256, 1024  # bytes of a pixel
_LEAST_PER_THREAD = 3000  # cycles of work that repay another thread
_BALANCED_TASK = 40_000  # cycles; tasks of this size let a thread that is late or slow give work away
_LONGEST_TASK = 100_000_000  # so that Ctrl-C is noticed between tasks


class Levels(NamedTuple):
    """How 8-bit pixels are rescaled: (x − x_zero) · factor + out_zero."""

    factor: float = 1.0
    x_zero: int = 0
    out_zero: int = 0


class Image(Record):
    """An NHWC input, and the window that slides over it."""

    fixed = True
    start = Field(PTR)
    image_stride = Field()
    vertical = Nested(Extent)
    horizontal = Nested(Extent)
    channels = Field()
    step = Field()  # bytes between channels

    @staticmethod
    def encode(x: Spec, window: Window, start: Any) -> Contents:
        return Image.of(
            start=start,
            image_stride=x.strides[0],
            vertical=Extent.encode(x, window, 0),
            horizontal=Extent.encode(x, window, 1),
            channels=x.shape[3],
            step=x.strides[3],
        )


def whole_image(problem: Problem) -> Spec:
    """A convolution's input, with the channels of all its groups."""
    assert problem.image
    *pixels, channels = problem.image.shape
    return problem.image._replace(shape=(*pixels, problem.batches * channels))


class Shares(Record):
    """How the result is cut into tasks. Consecutive tasks share their tiles."""

    fixed = True
    tiles = Field()  # in all the images
    down = Field()  # tiles along each side of one image
    across = Field()
    tile_tasks = Field()
    units = Field()  # of channels
    unit_tasks = Field()

    def tiles_of(self, task: Value) -> tuple[Value, Value]:
        return _part(task // self.unit_tasks, self.tile_tasks, self.tiles)

    def units_of(self, task: Value) -> tuple[Value, Value]:
        return _part(task % self.unit_tasks, self.unit_tasks, self.units)

    @contextmanager
    def each_tile(self, first: Value, stop: Value) -> Iterator[Place]:
        with when(first < stop), loop(first // self.across, (stop - 1) // self.across + 1) as line:
            image, y, start = line // self.down, line % self.down, line * self.across
            with loop(maximum(first - start, 0), minimum(stop - start, self.across)) as x:
                yield Place(image, y, x, start + x - first)


class Place(NamedTuple):
    """Where a tile lies, counted in tiles."""

    image: Value
    y: Value
    x: Value
    number: Value  # within its task


def _part(index: Value, parts: Value, total: Value) -> tuple[Value, Value]:
    return index * total // parts, (index + 1) * total // parts


class Grid(NamedTuple):
    """The tiles that cover a result."""

    images: Int
    down: Int
    across: Int

    @staticmethod
    def over(images: Int, outputs: tuple[Int, Int], tile: tuple[int, int] = (1, 1)) -> Grid:
        return Grid(images, ceil_div(outputs[0], tile[0]), ceil_div(outputs[1], tile[1]))

    @property
    def tiles(self) -> Int:
        return self.images * self.down * self.across

    def shares(self, tile_tasks: Int, units: Int, unit_tasks: Int) -> Contents:
        return Shares.of(
            tiles=self.tiles,
            down=self.down,
            across=self.across,
            tile_tasks=tile_tasks,
            units=units,
            unit_tasks=unit_tasks,
        )

    def share_out(
        self, units: Int, unit_bytes: int, cycles: float, threads: int
    ) -> tuple[Contents, Int, int]:
        """The `Shares` of work that takes `cycles` alone, and the numbers of its tasks and threads.

        Pixels are shared out before channels, as a product's rows are, so that they stay in one core's cache.
        Cores that each write a short piece of the same pixels take each other's cache lines.
        """
        threads = useful_threads(cycles, threads)
        balancing = min(4, int(cycles / threads / _BALANCED_TASK)) if threads > 1 else 1
        wanted = threads * max(1, balancing, int(cycles / threads / _LONGEST_TASK))
        pixel_bytes = top(units) * unit_bytes
        if top(self.tiles) < 4 * threads and pixel_bytes >= threads * _LONG_PIECE:
            unit_tasks = threads
        else:
            unit_tasks = smallest(wanted // largest(self.tiles, 1), pixel_bytes // _SHORTEST_PIECE)
        unit_tasks = largest(smallest(unit_tasks, units), 1)
        tile_tasks = smallest(ceil_div(wanted, unit_tasks), self.tiles)
        return self.shares(tile_tasks, units, unit_tasks), tile_tasks * unit_tasks, threads


def useful_threads(cycles: float, threads: int) -> int:
    return max(1, min(threads, int(cycles / _LEAST_PER_THREAD)))
