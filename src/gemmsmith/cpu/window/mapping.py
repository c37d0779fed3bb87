"""What pooling and resizing share: each channel of an output comes from that channel of a few inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...core.arrays import Spec
from ...core.dtypes import BYTES, FLOAT32, FLOATS, DType
from ...core.errors import UnsupportedError
from ...core.geometry import Window
from ...core.scope import top
from ...core.sizes import Int, ceil_div
from ..compiler import jit
from ..compiler.ir import (
    F32,
    F64,
    I32,
    PTR,
    Contents,
    Field,
    Nested,
    Record,
    Table,
    Value,
    loop,
    minimum,
    select,
)
from ..compiler.isa import Isa
from ..compiler.maths import VectorMath
from ..compiler.vectors import convert, in_order, load_lanes, round_down, storage_type, store_lanes
from ..planning.cost import CLOCK
from ..runtime.program import Program, Step
from .pixels import Grid, Image, Levels, Place, Shares

_VECTORS = 4  # of channels at a time, which hides the latency of their sums


class Job(Record):
    fixed = True
    image = Nested(Image)
    shares = Nested(Shares)
    out = Field(PTR)
    out_image_stride = Field()
    out_line_stride = Field()
    out_pixel_stride = Field()
    out_step = Field()
    factor = Field(F64)
    x_zero = Field()
    out_zero = Field()
    own = Table()  # a record of the step's own kind

    @staticmethod
    def encode(
        window: Window,
        specs: tuple[Spec, Spec],
        places: tuple[Any, Any],
        shares: Contents,
        levels: Levels,
        own: list[Contents],
    ) -> Contents:
        x, out = specs
        return Job.of(
            image=Image.encode(x, window, places[0]),
            shares=shares,
            out=places[1],
            out_image_stride=out.strides[0],
            out_line_stride=out.strides[1],
            out_pixel_stride=out.strides[2],
            out_step=out.strides[3],
            own=own,
            **levels._asdict(),
        )

    def out_pixel(self, place: Place) -> Value:
        line = self.out + place.image * self.out_image_stride + place.y * self.out_line_stride
        pixel: Value = line + place.x * self.out_pixel_stride
        return pixel


class Storage(NamedTuple):
    """What generated code knows of an image."""

    dtype: DType
    swapped: bool
    contiguous: bool

    @staticmethod
    def of(spec: Spec) -> Storage:
        if spec.dtype not in FLOATS | BYTES:
            raise UnsupportedError(
                f"pooling and resizing take 16- and 32-bit floats and bytes, not {spec.dtype}"
            )
        contiguous = spec.shape[3] == 1 or spec.strides[3] == spec.dtype.itemsize
        return Storage(spec.dtype, spec.swapped, contiguous)


class Form(NamedTuple):
    x: Storage
    out: Storage
    rescales: bool

    @staticmethod
    def of(x: Spec, out: Spec, levels: Levels) -> Form:
        return Form(Storage.of(x), Storage.of(out), levels != Levels())


Reader = Callable[[Value], Value]  # from a pixel's address to the current channels, as float32


def map_channels(
    isa: Isa,
    job: Job,
    form: Form,
    place: Place,
    units: tuple[Value, Value],
    pixel: Callable[[Reader, int], Value],
) -> None:
    """Store `pixel(read, lanes)` for each run of the channels in `units`, which count vectors."""
    lanes, image = isa.lanes(FLOAT32), job.image
    out = job.out_pixel(place)

    def at(start: Value, channel: Value, storage: Storage, step: Value) -> tuple[Value, Value | None]:
        if storage.contiguous:
            return start + channel * storage.dtype.itemsize, None
        return start + channel * step, step

    def emit(channel: Value, width: int, live: Value | None) -> None:
        def read(start: Value) -> Value:
            address, step = at(start, channel, form.x, image.step)
            stored = load_lanes(isa, address, storage_type(form.x.dtype) * width, live, step)
            x = convert(isa, in_order(stored, form.x.swapped), form.x.dtype, FLOAT32)
            return x - job.x_zero.to(F32) if form.rescales else x

        y = _stored(isa, job, form, pixel(read, width))
        address, step = at(out, channel, form.out, job.out_step)
        store_lanes(isa, address, in_order(y, form.out.swapped), live, step)

    first, stop = units[0] * lanes, minimum(units[1] * lanes, image.channels)
    start = first
    for width in (_VECTORS * lanes, lanes):
        end = first + round_down(stop - first, width)
        with loop(start, end, width) as channel:
            emit(channel, width, None)
        start = end
    with loop(start, stop, lanes) as channel:
        emit(channel, lanes, stop - channel)


def _stored(isa: Isa, job: Job, form: Form, y: Value) -> Value:
    math, dtype, zero = VectorMath(isa), form.out.dtype, job.out_zero.to(I32)
    if form.rescales:
        y = y * job.factor.to(F32)
    if dtype.is_float:
        return math.cast(y, dtype)
    low, high = ((bound - zero).to(F32) for bound in (dtype.lowest, dtype.highest))
    return math.cast(math.round(math.clamp(select(y == y, y, 0.0), low, high)) + zero, dtype)


def add_mapping(
    program: Program,
    generator: jit.Generator,
    own: Contents,
    window: Window,
    specs: tuple[Spec, Spec],
    places: Mapping[str, Any],
    levels: Levels,
    reads: Int,
) -> None:
    """Append a step that takes `reads` input pixels for each output pixel."""
    _, out = specs
    grid = Grid.over(out.shape[0], window.output)
    vectors = ceil_div(out.shape[3], generator.isa.lanes(FLOAT32))
    cycles = top(grid.tiles) * (top(vectors) * (5 * top(reads) + 4) + 20)
    unit_bytes = generator.isa.lanes(FLOAT32) * out.dtype.itemsize
    shares, tasks, threads = grid.share_out(vectors, unit_bytes, cycles, program.threads.count)
    job = Job.encode(window, specs, (places["x"], places["out"]), shares, levels, [own])
    program.add(Step(jit.load(generator), job, tasks, threads, cycles / threads / CLOCK))
