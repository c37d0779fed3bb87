"""Pooling and resizing, of NHWC images."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..core.dtypes import BYTES, FLOAT32, FLOATS
from ..core.sizes import Int
from ..cpu.runtime.program import Program
from ..cpu.window.pooling import Pooling, add_pooling
from ..cpu.window.resizing import Resizing, add_resizing
from .ir import OPS, Declined, Node, Op, is_one
from .lowering import Lowering
from .views import reshape, swap_last, transpose

__all__ = ["Pooling", "Resizing", "pool", "resize"]

_WIDE = 5  # from this many taps a side, a sliding maximum is quicker across and then down
_FEW_CHANNELS = 3  # the steps' vectors lie along the channels, and these would leave them mostly idle


def pool(x: Node, pooling: Pooling) -> Node:
    if _is_planar(x):

        def along(lines: Node, axis: int) -> Node:
            taps, stride, dilation = (
                (each[axis], 1) for each in (pooling.taps, pooling.stride, pooling.dilation)
            )
            padding = pooling.padding[axis], (0, 0)
            return pool(lines, pooling._replace(taps=taps, stride=stride, dilation=dilation, padding=padding))

        return _axis_by_axis(x, along)
    is_wide = all(type(taps) is int and taps >= _WIDE for taps in pooling.taps)
    if pooling.kind == "max" and is_wide and pooling.stride == (1, 1):
        (height, width), (down, across) = pooling.taps, pooling.padding
        rows = pool(x, pooling._replace(taps=(1, width), padding=((0, 0), across)))
        return pool(rows, pooling._replace(taps=(height, 1), padding=(down, (0, 0))))
    return _window("pooling", x, pooling, pooling.outputs(x.shape[1:3]))


def resize(x: Node, resizing: Resizing, size: tuple[Int, Int]) -> Node:
    def along(lines: Node, axis: int) -> Node:
        scales = resizing.scales and (resizing.scales[axis], 1.0)
        return resize(lines, resizing._replace(scales=scales), (size[axis], 1))

    return _axis_by_axis(x, along) if _is_planar(x) else _window("resizing", x, resizing, size)


def _is_planar(x: Node) -> bool:
    """Whether to take its planes apart. A narrower type would be rounded twice."""
    has_few = type(x.shape[3]) is int and 0 < x.shape[3] <= _FEW_CHANNELS
    return has_few and x.dtype is FLOAT32 and not any(map(is_one, x.shape[1:3]))


def _axis_by_axis(x: Node, along: Callable[[Node, int], Node]) -> Node:
    """`along` works down each axis of the planes in turn, while the other stands in for the channels."""
    planes = transpose(x, (0, 3, 1, 2))
    for axis in range(2):
        images, channels, length, width = planes.shape
        lines = along(reshape(planes, (images * channels, length, 1, width)), axis)
        planes = swap_last(reshape(lines, (images, channels, lines.shape[1], width)))
    return transpose(planes, (0, 2, 3, 1))


def _window(op: str, x: Node, how: Any, size: tuple[Int, Int]) -> Node:
    if x.dtype not in FLOATS | BYTES:
        raise Declined(f"there is no {op} of {x.dtype}")
    return x.graph.add(op, [x], (x.shape[0], *size, x.shape[3]), x.dtype, how=how)


def _lower(add: Callable[..., Any], lowering: Lowering, node: Node) -> None:
    (x,), how = node.inputs, node.attributes["how"]
    lowering.new(node)
    if any(size == 0 for size in lowering.shape(node)):
        return
    lowering.make_rows_contiguous(x)
    specs = lowering.spec(x), lowering.spec(node)

    def build(program: Program, places: dict[str, Any]) -> str:
        add(program, lowering.backend, how, *specs, places)
        return f"{lowering.backend.vector_isa.name}_{node.op}"

    places = {"x": lowering.place(x).address, "out": lowering.place(node).address}
    lowering.emit(node.op, node.names, specs[1].shape, (node.op, how, specs), build, places)


OPS.update(pooling=Op(lower=partial(_lower, add_pooling)), resizing=Op(lower=partial(_lower, add_resizing)))
