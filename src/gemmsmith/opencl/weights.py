"""Weights on the device: reshaped once, with their column sums or block parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ..core.arrays import Spec, host_array
from ..core.dtypes import FLOAT32, INT8, UINT8, DType
from ..core.geometry import Access, Frame, Walk
from ..core.passes import packs_column_sums
from ..core.quantized import Operand, Scaling
from ..core.sizes import ceil_div
from . import memory
from .layout import ROWS, Layout
from .preparation import Extent, Levels, Steps
from .profile import Profile
from .runtime import Place, Runtime
from .step import Matrix, by_columns


def byte_type(dtype: DType) -> DType:
    """The 8-bit type that holds a quantised one."""
    return INT8 if dtype.kind == "signed" else UINT8


def extent_of(shape: tuple[int, ...]) -> Extent:
    *batches, k, n = (*shape, 1) if len(shape) == 1 else shape
    return Extent(math.prod(batches), n, k)


def block_levels(extent: Extent, dtype: DType, block: int, shifted: bool) -> Levels:
    """Where `upload_blocks` puts the parameters: batches × blocks × N."""

    def dense(name: str, element: DType) -> Matrix:
        row = extent.lines * element.itemsize
        batch = Walk.over([(extent.batches, ceil_div(extent.k, block) * row)])
        return Matrix(f"block_{name}", element, Access(batch, Walk(((extent.lines, element.itemsize),)), row))

    types = {"scales": FLOAT32} | ({"zeros": byte_type(dtype)} if shifted else {})
    return Levels({name: dense(name, element) for name, element in types.items()}, block)


def _blocks_shape(shape: tuple[int, ...], block: int) -> tuple[int, ...]:
    return (*shape[:-2], ceil_div(shape[-2], block), shape[-1])


def upload_blocks(runtime: Runtime, b: Operand) -> dict[str, Place]:
    if b.scaling is None or b.scaling.block is None:
        return {}
    parameters: dict[str, NDArray[Any]] = {"block_scales": b.scaling.scale}
    if b.scaling.shifted:
        parameters["block_zeros"] = b.scaling.zero_point.astype(byte_type(b.spec.dtype).numpy)
    shape = _blocks_shape(b.spec.shape, b.scaling.block)
    return {
        name: (memory.upload_bytes(runtime, np.broadcast_to(values, shape)), 0)
        for name, values in parameters.items()
    }


@dataclass(frozen=True, eq=False)
class Weights:
    """The core's `Storage`."""

    runtime: Runtime
    spec: Spec
    layout: Layout
    block: int | None
    places: dict[str, Place]

    @property
    def nbytes(self) -> int:
        return sum(held.size for held, _ in self.places.values())

    def unpack(self) -> Operand:
        shape, dtype = self.spec.shape, self.spec.dtype
        batches, n, k = extent = extent_of(shape)
        plain = dtype if dtype.is_float else byte_type(dtype)
        stored = Matrix("b", dtype, self.layout.access(dtype, *extent), self.layout)
        pitch = ROWS.panel_bytes(plain, k)

        def add_steps(steps: Steps) -> None:
            steps.plain_rows("columns", stored, extent, plain)

        places = _run_to_end(self.runtime, add_steps, self.runtime.queue, dict(self.places), [])
        columns = self._download(places["columns"], (batches, n, pitch // plain.itemsize), plain)
        values = columns[..., :k].swapaxes(1, 2).astype(dtype.numpy, order="C").reshape(shape)
        if self.block is None:
            return Operand(host_array(values))
        blocks = _blocks_shape(shape, self.block)
        zeros = np.zeros((), np.int32)
        if "block_zeros" in self.places:
            zeros = self._download(self.places["block_zeros"], blocks, plain).astype(np.int32)
        scales = self._download(self.places["block_scales"], blocks, FLOAT32)
        return Operand(host_array(values), Scaling.of(scales, zeros, self.block))

    def _download(self, place: Place, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
        values = np.empty(shape, dtype.carrier)
        if values.size:
            cl.enqueue_copy(self.runtime.queue, values, place[0])
        return values.view(dtype.numpy)


def pack(runtime: Runtime, b: Operand, layout: Layout) -> Weights:
    array = b.array
    if array.on_host:
        array = memory.upload(runtime, array, None)
    elif not memory.readable(array.spec):
        array = memory.duplicate(runtime, array, None)
    spec, block = array.spec, b.scaling.block if b.scaling else None
    extent = extent_of(spec.shape)
    access = Frame((extent.k,), spec.shape).of_b(spec)
    source = Matrix("plain", spec.dtype, by_columns(access, extent.lines))

    def add_steps(steps: Steps) -> None:
        steps.reshape("b", source, extent, spec.dtype, layout)
        if packs_column_sums(spec.dtype, block):
            steps.sum_lines("column_sums", source, extent)

    given = {"plain": memory.place_of(array, "b")}
    places = _run_to_end(
        runtime, add_steps, memory.queue_of(runtime, array), given, memory.events_of([array])
    )
    return Weights(runtime, spec, layout, block, places | upload_blocks(runtime, b))


def _run_to_end(
    runtime: Runtime,
    add_steps: Callable[[Steps], None],
    queue: cl.CommandQueue,
    given: dict[str, Place],
    after: list[cl.Event],
) -> dict[str, Place]:
    """Run some steps into new memory, and wait, so that any queue may read it and the input may change."""

    def make(profile: Profile) -> Steps:
        add_steps(steps := Steps(profile))
        return steps

    routine = runtime.compile(make)
    written = {name: (runtime.allocate(need), 0) for name, need in routine.scratch.items()}
    for event in runtime.run(routine, queue, given | written, after):
        event.wait()
    return written
