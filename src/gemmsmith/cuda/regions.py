"""Where a batch of matrices lies in a buffer, and the kernel argument that says so."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..core.dtypes import DType
from ..core.geometry import Access, Walk
from ..core.images import Images
from ..core.sizes import round_up
from .images import copy_engine_takes, image_descriptor, patches
from .launch import LARGEST_NARROW, VECTOR_BYTES, Descriptor, Integer, Matrix, Pointer, extent

_PITCH_BYTES = 128  # one cache line
_LARGEST_BOX_STRIDE = 1 << 40


class Region(NamedTuple):
    buffer: str
    dtype: DType
    access: Access
    batches: int
    height: int
    width: int
    aligned: bool = True
    offset: int = 0
    fixed: bool = False  # a layout of our own, whose inner axes never change and so are compiled in
    images: Images | None = None  # if set, the rows are its patches

    @staticmethod
    def pitched(buffer: str, dtype: DType, batches: int, height: int, width: int) -> Region:
        """Rows that start on cache lines, widened to whole vectors."""
        size = dtype.itemsize
        pitch = round_up(width * size, _PITCH_BYTES if width * size >= _PITCH_BYTES else VECTOR_BYTES)
        access = Access(Walk.over([(batches, height * pitch)]), Walk.over([(height, pitch)]), size)
        return Region(buffer, dtype, access, batches, height, round_up(width, VECTOR_BYTES // size))

    @staticmethod
    def column(buffer: str, dtype: DType, batches: int, height: int) -> Region:
        """One value for each row."""
        size = dtype.itemsize
        access = Access(Walk.over([(batches, height * size)]), Walk.over([(height, size)]))
        return Region(buffer, dtype, access, batches, height, 1)

    @property
    def nbytes(self) -> int:
        """From the first element to the end of the last, where no stride is negative."""
        batch, rows, step = self.access
        reach = sum((size - 1) * stride for size, stride in (*batch.axes, *rows.axes, (self.width, step)))
        return reach + self.dtype.itemsize if self.batches * self.height * self.width else 0

    def transposed(self) -> Region:
        """For a region whose rows follow one axis."""
        batch, rows, step = self.access
        step_down = rows.stride if self.height > 1 else self.dtype.itemsize
        access = Access(batch, Walk.over([(self.width, step)]), step_down)
        return self._replace(access=access, height=self.width, width=self.height)

    def across_batches(self) -> Region:
        """One matrix whose columns are those of every batch in turn, for a region in which they follow on."""
        batch, rows, step = self.access
        step = batch.stride if self.width == 1 else step
        return self._replace(access=Access(Walk(), rows, step), batches=1, width=self.batches * self.width)

    @property
    def has_vector_rows(self) -> bool:
        """Whether every row is contiguous and starts at a multiple of 16 bytes."""
        batch, rows, step = self.access
        strides = (stride for _, stride in (*batch.axes, *rows.axes))
        return self.aligned and step == self.dtype.itemsize and not any(s % VECTOR_BYTES for s in strides)

    @property
    def has_whole_vectors(self) -> bool:
        return self.has_vector_rows and self.width * self.dtype.itemsize % VECTOR_BYTES == 0

    @property
    def fits_a_descriptor(self) -> bool:
        if self.images:
            return self.aligned and copy_engine_takes(self.images)
        batch, rows, _ = self.access
        walks = (batch, rows) if batch.varies else (rows,)
        strides = [stride for walk in walks for _, stride in walk.axes]
        return (
            self.has_vector_rows
            and all(len(walk.axes) <= 1 for walk in walks)
            and all(self.width * self.dtype.itemsize <= stride < _LARGEST_BOX_STRIDE for stride in strides)
            and max(self.batches, self.height, self.width) < LARGEST_NARROW
        )

    def matrix(self) -> Matrix:
        """The argument for access by pointers."""
        batch, rows, step = self.access
        size = self.dtype.itemsize
        lanes = VECTOR_BYTES // size

        def stride(distance: int) -> Integer | int:
            # Only a stride that is compiled in as 1 lets neighbours share one load.
            return (
                1
                if distance == size
                else Integer(distance // size, True, extent(distance // size, lanes).multiple)
            )

        def axes(walk: Walk) -> tuple[Any, ...]:
            if not walk.varies:
                return ()
            (_, outermost), *inner = walk.axes
            known = [
                (count, apart // size) if self.fixed else (extent(count), stride(apart))
                for count, apart in reversed(inner)
            ]
            return (*known, (0, stride(outermost)))

        return Matrix(
            Pointer(self.buffer, self.offset, self.dtype, self.aligned),
            axes(batch),
            axes(rows),
            (step // size if self.fixed else stride(step)) if step else None,
            extent(self.height, lanes if rows.stride == size else 1),
            extent(self.width, lanes if step == size else 1),
            patches=self.images and patches(self.images),
        )

    def boxed(self, rows: int, columns: int) -> Matrix:
        """The argument for the copy engine, where this region or its transpose fits a descriptor."""
        if self.images:
            return Matrix(
                descriptor=image_descriptor(self.images, self.buffer, rows, columns),
                patches=patches(self.images),
            )
        transposed = not self.fits_a_descriptor
        stored = self.transposed() if transposed else self
        size, batched = self.dtype.itemsize, self.access.batch.varies
        pitch = stored.access.rows.stride or round_up(stored.width * size, VECTOR_BYTES)
        first = 0 if batched else 1
        descriptor = Descriptor(
            self.buffer,
            self.offset,
            self.dtype,
            shape=(self.batches, stored.height, stored.width)[first:],
            strides=(self.access.batch.stride // size, pitch // size, 1)[first:],
            box=((1, columns, rows) if transposed else (1, rows, columns))[first:],
        )
        return Matrix(descriptor=descriptor, batched=batched, transposed=transposed)
