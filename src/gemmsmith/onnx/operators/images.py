"""Convolution, pooling and resizing. ONNX's images are channels-first, and the graph's channels-last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.dtypes import BYTES, FLOATS, DType
from ...core.sizes import Int, ceil_div
from ...graph.arithmetic import apply, mean, reduce
from ...graph.composites import pad
from ...graph.ir import Declined, Node, evaluate, sizes_of
from ...graph.products import convolve
from ...graph.resampling import resample
from ...graph.views import axis_of, reshape, take_slice, transpose
from ...graph.windows import Pooling, Resizing, pool, resize
from ...operators.window import Convolution
from .products import fused_activation
from .table import MICROSOFT, Context, padded, reads

Pair = tuple[Int, Int]
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


def channels_last(x: Node) -> Node:
    """A signal becomes an image of height 1."""
    if x.rank not in (3, 4):
        raise (
            Declined("it has three spatial axes")
            if x.rank > 4
            else ValueError(f"its input has shape {x.shape}, which is no image")
        )
    x = transpose(x, (0, *range(2, x.rank), 1))
    return x if x.rank == 4 else reshape(x, (x.shape[0], 1, *x.shape[1:]))


def channels_first(x: Node, rank: int) -> Node:
    x = x if rank == 4 else reshape(x, (x.shape[0], *x.shape[2:]))
    return transpose(x, (0, rank - 1, *range(1, rank - 1)))


def _pair(values: Sequence[Int] | None, absent: int = 1) -> Pair:
    height, width = (absent, absent) if not values else values if len(values) != 1 else (absent, *values)
    return height, width


def _padding(
    image: Node, taps: Pair, stride: Pair, dilation: Pair, auto_pad: str, pads: Any
) -> tuple[Pair, Pair]:
    if auto_pad in ("NOTSET", "", "VALID"):
        half = len(pads) // 2 if pads and auto_pad != "VALID" else 0
        (top, left), (bottom, right) = (
            _pair(pads[start : start + half] if half else None, 0) for start in (0, half)
        )
        return (top, bottom), (left, right)
    sides = []
    for size, count, step, gap in zip(image.shape[1:3], taps, stride, dilation, strict=True):
        total = int(max((ceil_div(size, step) - 1) * step + (count - 1) * gap + 1 - size, 0))
        sides.append((total // 2, total - total // 2)[:: {"SAME_UPPER": 1, "SAME_LOWER": -1}[auto_pad]])
    return sides[0], sides[1]  # type: ignore[return-value]


def convolution(
    x: Node,
    w: Node,
    bias: Node | None,
    attributes: dict[str, Any],
    dtype: DType | None = None,
    **parameters: Node | None,
) -> Node:
    """`attributes` are those of Conv."""
    if w.rank != x.rank:
        raise ValueError(f"its input has shape {x.shape} but its filters have {w.shape}")
    image = channels_last(x)
    filters = transpose(reshape(w, (*w.shape[:2], *_pair(w.shape[2:]))), (2, 3, 1, 0))
    taps, stride, dilation = (
        filters.shape[:2],
        *(_pair(attributes.get(name)) for name in ("strides", "dilations")),
    )
    padding = _padding(image, taps, stride, dilation, attributes.get("auto_pad", ""), attributes.get("pads"))
    geometry = Convolution.read(taps, stride, padding, dilation, attributes.get("group", 1))
    result = convolve(image, filters, geometry, dtype, **parameters)
    return channels_first(apply("add", result, reshape(bias, w.shape[:1])) if bias else result, x.rank)


CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


@reads("Conv", constants=[1], attributes=CONV_ATTRIBUTES)
def _conv(_: Context, x: Node, w: Node, bias: Node | None = None, **attributes: Any) -> Node:
    return convolution(x, w, bias, attributes)


@reads("FusedConv", domain=MICROSOFT, constants=[1], attributes=CONV_ATTRIBUTES)
def _fused_conv(
    _: Context,
    x: Node,
    w: Node,
    bias: Node | None = None,
    residual: Node | None = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    **attributes: Any,
) -> Node:
    result = convolution(x, w, bias, attributes)
    return fused_activation(
        apply("add", result, residual) if residual else result, activation, activation_params
    )


@reads("ConvTranspose", constants=[1], attributes=("kernel_shape",))
def _conv_transpose(
    _: Context,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
    **_ignored: Any,
) -> Node:
    """A convolution with the mirrored filter, over the image with zeros between its pixels."""
    image, taps, stride, dilation = channels_last(x), _pair(w.shape[2:]), _pair(strides), _pair(dilations)
    images, height, width, channels = image.shape
    gaps = [(0, 0), (0, 0), (0, stride[0] - 1), (0, 0), (0, stride[1] - 1), (0, 0)]
    spread = pad(reshape(image, (images, height, 1, width, 1, channels)), gaps)
    spread = reshape(spread, (images, height * stride[0], width * stride[1], channels))
    margins, cuts = (
        [],
        _padding(image, taps, stride, dilation, "VALID" if "SAME" in auto_pad else auto_pad, pads),
    )
    for axis, (before, after) in enumerate(cuts):
        size, step, reach = image.shape[1 + axis], stride[axis], (taps[axis] - 1) * dilation[axis]
        extra = _pair(output_padding, 0)[axis]
        if output_shape or "SAME" in auto_pad:
            wanted = _pair(output_shape[2 - x.rank :])[axis] if output_shape else size * step
            total = (size - 1) * step + reach + 1 + extra - wanted
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        margins.append((reach - before, reach - after + extra - step + 1))
    filters = transpose(reshape(w, (group, w.shape[0] // group, w.shape[1], *taps)), (3, 4, 1, 0, 2))
    for axis in (0, 1):
        filters = take_slice(filters, axis, -1, -taps[axis] - 1, -1)
    filters = reshape(filters, (*filters.shape[:3], group * w.shape[1]))
    result = convolve(
        pad(spread, [(0, 0), *margins, (0, 0)]), filters, Convolution.read(taps, 1, 0, dilation, group)
    )
    return channels_first(apply("add", result, bias) if bias else result, x.rank)


@reads("MaxPool", "AveragePool")
def pooling(
    context: Context,
    x: Node,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Node:
    image, taps, stride, dilation = channels_last(x), _pair(kernel_shape), _pair(strides), _pair(dilations)
    padding = _padding(image, taps, stride, dilation, auto_pad, pads)
    Convolution.read(taps, stride, padding, dilation)  # for its checks
    kind: Any = "max" if context.node.op_type == "MaxPool" else "average"
    rounds_up = bool(ceil_mode) and not auto_pad.startswith(("SAME", "VALID"))
    how = Pooling(kind, taps, stride, dilation, padding, rounds_up, bool(count_include_pad))
    return channels_first(pool(image, how), x.rank)


@reads("GlobalAveragePool")
def _global_average(_: Context, x: Node) -> Node:
    return mean(x, range(2, x.rank))


@reads("GlobalMaxPool")
def _global_max(_: Context, x: Node) -> Node:
    return reduce("reduce_max", x, range(2, x.rank))


@reads("Resize", "Upsample", constants=[1, 2, 3])
def _resize(
    context: Context,
    x: Node,
    *given: Node | None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    axes: Any = None,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Node:
    coordinates: Any = coordinate_transformation_mode
    if context.node.version < 11:
        given, coordinates, nearest_mode = (None, *given), "asymmetric", "floor"
    if (
        antialias
        or exclude_outside
        or keep_aspect_ratio_policy != "stretch"
        or coordinates not in _COORDINATES
    ):
        raise Declined("it resizes in a rare way")
    scales, sizes = padded([each if each and each.shape != (0,) else None for each in given], 3)[1:]
    axes = [axis_of(axis, x.rank) for axis in axes or range(x.rank)]
    shape, factors = list(x.shape), [1.0] * x.rank
    for axis, value in zip(axes, sizes_of(sizes) if sizes else evaluate(scales).tolist(), strict=True):
        factors[axis] = 1.0 if sizes else value
        shape[axis] = value if sizes else _scaled(shape[axis], value)
    rounding: Any = nearest_mode if mode == "nearest" else mode
    changed = [axis for axis in range(x.rank) if factors[axis] != 1 or shape[axis] != x.shape[axis]]
    is_image = x.rank in (3, 4) and min(changed, default=2) >= 2 and not x.static
    if is_image and mode != "cubic" and x.dtype in FLOATS | (BYTES if mode == "nearest" else FLOATS):
        how = Resizing(rounding, coordinates, None if sizes else _pair(factors[2:]))
        return channels_first(resize(channels_last(x), how, _pair(shape[2:])), x.rank)
    for axis in changed:
        x = resample(
            x, axis, int(shape[axis]), rounding, coordinates, None if sizes else factors[axis], cubic_coeff_a
        )
    return x


def _scaled(size: Int, scale: float) -> Int:
    if not 0 < scale < math.inf:
        raise ValueError(f"a scale is {scale}; it must be positive")
    top, bottom = scale.as_integer_ratio()
    return size * top // bottom if bottom <= 256 else int(np.float32(scale) * np.float32(int(size)))
