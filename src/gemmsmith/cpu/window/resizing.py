"""Resizing an image, by its nearest pixels or by linear interpolation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from ...core.arrays import Spec
from ...core.geometry import Window
from ..compiler.ir import (
    F32,
    F64,
    I64,
    Field,
    Module,
    Record,
    Value,
    intrinsic,
    maximum,
    minimum,
    select,
)
from ..compiler.isa import Isa
from ..gemm.records import Extent
from ..planning.table import CpuTable
from ..runtime.program import Program
from ..runtime.tasks import task_function
from .mapping import Form, Job, Reader, add_mapping, map_channels
from .pixels import Levels

TIE = 1e-6  # ONNX Runtime takes a position this near the middle of two pixels to be exactly there


class Resizing(NamedTuple):
    """In the words of ONNX's Resize. Any `mode` but "linear" says how to round to the nearest pixel."""

    mode: Literal["linear", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
    coordinates: Literal["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"] = "half_pixel"
    scales: tuple[float, float] | None = None  # None stands for the ratios of the sizes
    # Positions are float32, and their rounding can decide which pixel is nearest. ONNX Runtime divides by the
    # scale, and torch multiplies by its inverse.
    multiplies: bool = False


def add_resizing(
    program: Program,
    table: CpuTable,
    resizing: Resizing,
    x: Spec,
    out: Spec,
    places: Mapping[str, Any],
    levels: Levels = Levels(),  # noqa: B008
) -> None:
    """Append the step. `x` and `out` are NHWC with any strides, and `places` has their addresses."""
    if 0 in x.shape[1:3] and 0 not in out.shape:
        raise ValueError(f"an image of shape {x.shape} has no pixels to resize")
    vertical, horizontal = resizing.scales or (0.0, 0.0)
    window = Window((1, 1), (1, 1), (1, 1), (0, 0), (out.shape[1], out.shape[2]))
    isa = table.vector_isa
    generator = _Resize(isa, resizing._replace(scales=None), Form.of(x, out, levels))
    scales = _Scales.of(vertical=vertical, horizontal=horizontal)
    add_mapping(
        program, generator, scales, window, (x, out), places, levels, 4 if resizing.mode == "linear" else 1
    )


class _Scales(Record):
    """Zero stands for the ratio of the sizes."""

    fixed = True
    vertical = Field(F64)
    horizontal = Field(F64)


@dataclass(frozen=True)
class _Resize:
    isa: Isa
    resizing: Resizing
    form: Form
    exports: ClassVar[tuple[str, ...]] = ("task",)

    def build(self, module: Module) -> None:
        with task_function(module, Job) as (job, _, task, _):
            image, scales, units = job.image, _Scales(job.own), job.shares.units_of(task)
            with job.shares.each_tile(*job.shares.tiles_of(task)) as place:
                start = image.start + place.image * image.image_stride
                lines, down = self._neighbours(image.vertical, place.y, scales.vertical)
                columns, across = self._neighbours(image.horizontal, place.x, scales.horizontal)

                def pixel(read: Reader, lanes: int) -> Value:
                    near = [[read(start + line + column) for column in columns] for line in lines]
                    return _between([_between(pair, across) for pair in near], down)

                map_channels(self.isa, job, self.form, place, units, pixel)

    def _neighbours(self, extent: Extent, output: Value, scale: Value) -> tuple[list[Value], Value]:
        """The offsets of the one or two pixels that an output comes from, and the second's weight."""
        last, mode = extent.inputs - 1, self.resizing.mode
        position = self._position(extent, output.to(F32), scale)
        position = minimum(select(position > 0.0, position, 0.0), last.to(F32))
        below = position.to(I64)
        beyond = position - below.to(F32)
        moves: dict[str, list[Value | int]] = {
            "linear": [0, 1],
            "floor": [0],
            "ceil": [(beyond > 0.0).to(I64)],
            "round_prefer_floor": [(beyond - 0.5 > TIE).to(I64)],
            "round_prefer_ceil": [(beyond - 0.5 >= -TIE).to(I64)],
        }
        return [minimum(below + move, last) * extent.step for move in moves[mode]], beyond

    def _position(self, extent: Extent, output: Value, scale: Value) -> Value:
        coordinates, multiplies = self.resizing.coordinates, self.resizing.multiplies
        inputs, outputs = extent.inputs.to(F32), extent.outputs.to(F32)
        if coordinates == "align_corners":
            span, steps = inputs - 1.0, maximum(outputs - 1.0, 1.0)
            position: Value = output * (span / steps) if multiplies else output * span / steps
            return position
        centre = 0.0 if coordinates == "asymmetric" else 0.5
        if multiplies:
            position = (output + centre) * select(
                scale == 0.0, inputs / outputs, (1.0 / scale).to(F32)
            ) - centre
        else:
            position = (output + centre) / select(scale == 0.0, outputs / inputs, scale.to(F32)) - centre
        return select(outputs > 1.0, position, 0.0) if coordinates == "pytorch_half_pixel" else position


def _between(ends: list[Value], weight: Value) -> Value:
    return ends[0] if len(ends) == 1 else intrinsic("fmuladd", ends[1], weight, ends[0] * (1.0 - weight))
