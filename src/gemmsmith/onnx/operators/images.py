"""Convolution, pooling and resizing. ONNX's images are channels-first, and the graph's channels-last."""

from __future__ import annotations

import math
from functools import partial
from functools import reduce as fold
from typing import Any

import numpy as np

from ...core.dtypes import BYTES, FLOAT32, FLOATS, DType
from ...core.sizes import Int, ceil_div
from ...graph import images
from ...graph.arithmetic import apply, cast, mean, reduce
from ...graph.composites import clamp, pad
from ...graph.images import Pair, channels_first, channels_last, pair
from ...graph.ir import Declined, Node, evaluate, sizes_of
from ...graph.resampling import resample
from ...graph.views import axis_of, narrow, reshape, transpose, without_axes
from ...graph.windows import Pooling, Resizing, pool, resize
from ...operators.window import Convolution
from .products import fused_activation
from .table import MICROSOFT, Context, padded, reads

_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


def _padding(
    image: Node, taps: Pair, stride: Pair, dilation: Pair, auto_pad: str, pads: Any
) -> tuple[Pair, Pair]:
    if auto_pad in ("NOTSET", "", "VALID"):
        half = len(pads) // 2 if pads and auto_pad != "VALID" else 0
        (top, left), (bottom, right) = (
            pair(pads[start : start + half] if half else None, 0) for start in (0, half)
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
    image = channels_last(x)
    stride, dilation = (pair(attributes.get(name)) for name in ("strides", "dilations"))
    window = pair(w.shape[2:4]), stride, dilation
    padding = _padding(image, *window, attributes.get("auto_pad", ""), attributes.get("pads"))
    geometry = stride, padding, dilation, attributes.get("group", 1)
    return images.convolution(x, w, bias, geometry, dtype, **parameters)


CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


@reads("Conv", constants=[1], attributes=CONV_ATTRIBUTES)
def _conv(_: Context, x: Node, w: Node, bias: Node | None = None, **attributes: Any) -> Node:
    return (_of_volumes if x.rank == w.rank == 5 else convolution)(x, w, bias, attributes)


def _of_volumes(x: Node, w: Node, bias: Node | None, attributes: dict[str, Any]) -> Node:
    """A sum over the taps in depth, each of which convolves slices of the volumes as images."""
    (step, *strides), (gap, *gaps) = (attributes.get(name) or (1, 1, 1) for name in ("strides", "dilations"))
    front, top, left, back, bottom, right = attributes.get("pads") or (0,) * 6
    if attributes.get("auto_pad", "NOTSET") != "NOTSET":
        raise Declined("it pads a volume automatically")
    x = pad(transpose(x, (0, 2, 1, 3, 4)), [(0, 0), (front, back), (0, 0), (0, 0), (0, 0)])
    if min(step, gap, w.shape[2]) < 1 or (room := x.shape[1] - (w.shape[2] - 1) * gap) < 1:
        raise ValueError(
            f"filters {w.shape} with this stride and dilation do not fit a depth of {x.shape[1]}"
        )
    depth, terms = ceil_div(room, step), []
    flat = attributes | {"strides": strides, "dilations": gaps, "pads": (top, left, bottom, right)}
    for tap in range(w.shape[2]):
        slices = reshape(narrow(x, 1, tap * gap, depth, step), (x.shape[0] * depth, *x.shape[2:]))
        terms.append(
            convolution(slices, without_axes(narrow(w, 2, tap, 1), [2]), None if tap else bias, flat)
        )
    total = fold(partial(apply, "add"), terms)
    return transpose(reshape(total, (x.shape[0], depth, *total.shape[1:])), (0, 2, 1, 3, 4))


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
    image, taps, stride, dilation = channels_last(x), pair(w.shape[2:]), pair(strides), pair(dilations)
    cuts = list(_padding(image, taps, stride, dilation, "VALID" if "SAME" in auto_pad else auto_pad, pads))
    for axis, (before, after) in enumerate(cuts):
        size, step, reach = image.shape[1 + axis], stride[axis], (taps[axis] - 1) * dilation[axis]
        extra = pair(output_padding, 0)[axis]
        if output_shape or "SAME" in auto_pad:
            wanted = pair(output_shape[2 - x.rank :])[axis] if output_shape else size * step
            total = (size - 1) * step + reach + 1 + extra - wanted
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        cuts[axis] = before, after - extra
    return images.transposed_convolution(x, w, bias, stride, cuts, dilation, group)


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
    image, taps, stride, dilation = channels_last(x), pair(kernel_shape), pair(strides), pair(dilations)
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
    dtype, interpolates_bytes = x.dtype, x.dtype in BYTES and mode != "nearest"
    x = cast(x, FLOAT32) if interpolates_bytes else x
    is_image = x.rank in (3, 4) and min(changed, default=2) >= 2 and not x.static
    if is_image and mode != "cubic" and x.dtype in FLOATS | BYTES:
        how = Resizing(rounding, coordinates, None if sizes else pair(factors[2:]))
        x = channels_first(resize(channels_last(x), how, pair(shape[2:])), x.rank)
    else:
        for axis in changed:
            x = resample(
                x, axis, shape[axis], rounding, coordinates, None if sizes else factors[axis], cubic_coeff_a
            )
    return cast(clamp(apply("round", x), dtype.lowest, dtype.highest), dtype) if interpolates_bytes else x


def _scaled(size: Int, scale: float) -> Int:
    if not 0 < scale < math.inf:
        raise ValueError(f"a scale is {scale}; it must be positive")
    top, bottom = scale.as_integer_ratio()
    return size * top // bottom if bottom <= 256 else int(np.float32(scale) * np.float32(int(size)))
