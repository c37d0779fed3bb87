"""Convolution and pooling. ONNX's images are channels-first, and the graph's channels-last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ...core.dtypes import INT64, DType
from ...core.sizes import Int, ceil_div
from ...graph import images, volumes
from ...graph.arithmetic import add_all, apply, cast, is_nan, mean, reduce, widened
from ...graph.composites import clamp
from ...graph.images import Pair, by_channel, channels_first, channels_last
from ...graph.indexing import counter, gather
from ...graph.ir import Node
from ...graph.views import expand, reshape, without_axes
from ...graph.windows import Pooling, pool
from ...operators.window import Convolution
from .products import fused_activation
from .table import MICROSOFT, Context, reads

CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
POOL_ATTRIBUTES = (
    "auto_pad",
    "ceil_mode",
    "count_include_pad",
    "dilations",
    "kernel_shape",
    "pads",
    "strides",
)


class _Axis(NamedTuple):
    """A window along one spatial axis."""

    size: Int
    taps: int
    step: int
    gap: int
    padding: Pair
    extra: int  # a transposed convolution's `output_padding`

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.gap + 1


def _axes(x: Node, taps: Sequence[int], attributes: dict[str, Any]) -> list[_Axis]:
    """The depth, if any, the height and the width, with the padding as given. A signal has height 1."""
    count = x.rank - 2
    if count < 1 or len(taps) != count:
        raise ValueError(f"its input has shape {x.shape}, which does not suit a window of {tuple(taps)}")
    steps, gaps = (attributes.get(name) or [1] * count for name in ("strides", "dilations"))
    pads = (attributes.get("auto_pad") != "VALID" and attributes.get("pads")) or [0] * 2 * count
    extras = attributes.get("output_padding") or [0] * count
    if {len(steps), len(gaps), len(extras), len(pads) / 2} != {count} or min(*taps, *steps, *gaps) < 1:
        raise ValueError(
            f"the window {tuple(taps)}, strides {steps}, dilations {gaps} and pads {pads} "
            f"do not suit an input of shape {x.shape}"
        )
    axes = map(_Axis, x.shape[2:], taps, steps, gaps, zip(pads, pads[count:], strict=False), extras)
    return [*[_Axis(1, 1, 1, 1, (0, 0), 0)] * (count == 1), *axes]


def _padding(axis: _Axis, attributes: dict[str, Any]) -> Pair:
    if (auto_pad := attributes.get("auto_pad", "")) in ("NOTSET", "", "VALID"):
        return axis.padding
    total = int(max((ceil_div(axis.size, axis.step) - 1) * axis.step + axis.reach - axis.size, 0))
    before = {"SAME_UPPER": total // 2, "SAME_LOWER": total - total // 2}[auto_pad]
    return before, total - before


def _window(axes: Sequence[_Axis], attributes: dict[str, Any]) -> tuple[Pair, Any, Pair]:
    """The stride, padding and dilation of an image."""
    down, across = axes
    padding = _padding(down, attributes), _padding(across, attributes)
    return (down.step, across.step), padding, (down.gap, across.gap)


def convolution(
    x: Node,
    w: Node,
    bias: Node | None,
    attributes: dict[str, Any],
    dtype: DType | None = None,
    **parameters: Node | None,
) -> Node:
    """`attributes` are those of Conv."""
    axes = _axes(x, list(map(int, w.shape[2:])), attributes)
    if x.rank == 5:
        depth, flat = axes[0], _without_depth(attributes)

        def convolve(x: Node, w: Node) -> Node:
            return convolution(x, w, None, flat, dtype, **parameters)

        along = depth.step, depth.gap, _padding(depth, attributes)
        return _with_bias(volumes.convolve_volumes(convolve, x, w, *along, parameters.get("a_zero")), bias)
    geometry = *_window(axes[-2:], attributes), attributes.get("group", 1)
    if not w.constant and dtype is None:
        return _with_bias(images.convolution_by_product(x, w, geometry), bias)
    return images.convolution(x, w, bias, geometry, dtype, **parameters)


def _with_bias(x: Node, bias: Node | None) -> Node:
    return apply("add", x, by_channel(bias, x)) if bias else x


@reads("Conv", attributes=CONV_ATTRIBUTES)
def _conv(_: Context, x: Node, w: Node, bias: Node | None = None, **attributes: Any) -> Node:
    return convolution(x, w, bias, attributes)


@reads("FusedConv", domain=MICROSOFT, attributes=CONV_ATTRIBUTES)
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


def _cuts(axis: _Axis, wanted: Int | None, auto_pad: str) -> Pair:
    """How much of a transposed convolution's whole result goes, before and after."""
    before, after = axis.padding
    if wanted is not None or "SAME" in auto_pad:
        whole = (axis.size - 1) * axis.step + axis.reach + axis.extra
        total = whole - (axis.size * axis.step if wanted is None else wanted)
        before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
        after = total - before
    return before, after - axis.extra


@reads("ConvTranspose", constants=[1], attributes=(*CONV_ATTRIBUTES, "output_padding", "output_shape"))
def _conv_transpose(context: Context, x: Node, w: Node, bias: Node | None = None, **attributes: Any) -> Node:
    axes = _axes(x, list(map(int, w.shape[2:])), attributes)
    wanted = [*[None] * len(axes), *attributes.get("output_shape", [])[2 - x.rank :]][-len(axes) :]
    cuts = [_cuts(*each, attributes.get("auto_pad", "")) for each in zip(axes, wanted, strict=True)]
    if x.rank == 5:
        convolve = partial(_conv_transpose, context, **_without_depth(attributes))
        return _with_bias(volumes.spread_volumes(convolve, x, w, axes[0].step, axes[0].gap, cuts[0]), bias)
    stride, _, dilation = _window(axes[-2:], {})
    return images.transposed_convolution(x, w, bias, stride, cuts, dilation, attributes.get("group", 1))


@reads("AveragePool", attributes=POOL_ATTRIBUTES)
def pooling(context: Context, x: Node, **attributes: Any) -> Node:
    axes = _axes(x, attributes.get("kernel_shape", ()), attributes)
    kind: Any = "max" if context.node.op_type == "MaxPool" else "average"
    rounds_up, counts_padding = _rounds_up(attributes), bool(attributes.get("count_include_pad"))

    def pooled(image: Node, axes: Sequence[_Axis] = axes[-2:]) -> Node:
        taps, (stride, padding, dilation) = (axes[0].taps, axes[1].taps), _window(axes, attributes)
        Convolution.read(taps, stride, padding, dilation)  # for its checks
        how = Pooling(kind, taps, stride, dilation, padding, rounds_up, counts_padding)
        return channels_first(pool(channels_last(image), how), image.rank)

    if x.rank == 5 and rounds_up and counts_padding and any(axis.gap > 1 for axis in axes):
        # ONNX's own case for it counts what lies past the padding, which no other does.
        return cast(apply("div", _sums(x, attributes), math.prod(axis.taps for axis in axes)), x.dtype)
    if x.rank > 5 or x.dtype.bits > 32:  # the step takes neither, and `onnx.reference` misplaces windows
        if kind == "max":
            return _maxima(x, attributes)[0]
        counts = _sums(expand(x.graph.constant(1, x.dtype), (1, 1, *x.shape[2:])), attributes, counts_padding)
        return cast(apply("div", _sums(x, attributes), counts), x.dtype)
    if x.rank != 5:
        return pooled(x)
    # Each image first, and then the depth, with all of an image's pixels as one row.
    x = volumes.depth_first(volumes.each_image(pooled, volumes.depth_first(x)))
    row = _Axis(math.prod(x.shape[3:]), 1, 1, 1, (0, 0), 0)
    result = pooled(reshape(x, (*x.shape[:3], row.size)), [axes[0], row])
    return reshape(result, (*result.shape[:3], *x.shape[3:]))


@reads("LpPool", attributes=POOL_ATTRIBUTES)
def _lp_pool(_: Context, x: Node, *, p: float = 2, **attributes: Any) -> Node:
    """`onnx.reference` takes the padding for more of the image's values."""
    sums = _sums(apply("pow", apply("abs", widened(x)), p), attributes)
    return cast(apply("pow", sums, 1 / p), x.dtype)


@reads("MaxPool", attributes=POOL_ATTRIBUTES)
def _max_pool(context: Context, x: Node, *, storage_order: int = 0, **attributes: Any) -> list[Node]:
    peaks = pooling(context, x, **attributes)
    if len(context.node.outputs) == 1:
        return [peaks]
    # `onnx.reference` gives wrong indices at a stride of 1.
    places, sizes = _maxima(x, attributes)[1], x.shape[2:]
    if storage_order:  # the first spatial axis is then the innermost
        places = add_all(
            apply(
                "mul", apply("mod", apply("div", places, math.prod(sizes[i + 1 :])), n), math.prod(sizes[:i])
            )
            for i, n in enumerate(sizes)
        )
    planes = reshape(counter(x.graph, math.prod(x.shape[:2])), (*x.shape[:2], *(1,) * len(sizes)))
    return [peaks, apply("add", apply("mul", planes, math.prod(sizes)), places)]


def _rounds_up(attributes: dict[str, Any]) -> bool:
    automatic = attributes.get("auto_pad", "").startswith(("SAME", "VALID"))
    return bool(attributes.get("ceil_mode")) and not automatic


def _starts(x: Node, axis: _Axis, attributes: dict[str, Any]) -> Node:
    """Where each window of a pooling starts."""
    padding = _padding(axis, attributes)
    geometry = (1, axis.taps), (1, axis.step), (1, axis.gap), ((0, 0), padding)
    count = Pooling("max", *geometry, _rounds_up(attributes)).outputs((1, axis.size))[1]
    if count < 0:
        raise ValueError(f"its input has shape {x.shape}, which is smaller than its window")
    return counter(x.graph, count, -padding[0], axis.step)


def _is_within(places: Node, start: Int, stop: Int) -> Node:
    return apply("and", apply("le", start, places), apply("lt", places, stop))


def _sums(x: Node, attributes: dict[str, Any], repeats_edge: bool = False) -> Node:
    """The sum of each window, an axis at a time. The padding holds zeros, unless it `repeats_edge`."""
    x = widened(x)
    for index, axis in enumerate(_axes(x, attributes.get("kernel_shape", ()), attributes)[2 - x.rank :], 2):
        taps = reshape(counter(x.graph, axis.taps, 0, axis.gap), (axis.taps, 1))
        places = apply("add", taps, _starts(x, axis, attributes))
        before, after = _padding(axis, attributes) if repeats_edge else (0, 0)
        inside = _is_within(places, -before, axis.size + after)
        inside = reshape(inside, (*inside.shape, *(1,) * (x.rank - 1 - index)))
        values = apply("select", inside, gather(x, clamp(places, 0, axis.size - 1), index), 0)
        x = without_axes(reduce("reduce_sum", values, [index]), [index])
    return x


def _maxima(x: Node, attributes: dict[str, Any]) -> tuple[Node, Node]:
    """The maximum of each window, and where in its plane it first lies."""
    graph, rank, area = x.graph, x.rank - 2, math.prod(x.shape[2:])
    places, inside = graph.constant(0, INT64), graph.constant(True)  # by each axis's tap, then its window
    for index, axis in enumerate(_axes(x, attributes["kernel_shape"], attributes)[-rank:]):
        ones = (1,) * (rank - 1 - index)
        taps = reshape(counter(graph, axis.taps, 0, axis.gap), (axis.taps, *ones, *(1,) * rank))
        starts = _starts(x, axis, attributes)
        along = apply("add", taps, reshape(starts, (*starts.shape, *ones)))
        inside = apply("and", inside, _is_within(along, 0, axis.size))
        places = apply("add", apply("mul", places, axis.size), along)
    shape = (*x.shape[:2], *places.shape[rank:])
    windows = (math.prod(places.shape[:rank]), *shape[2:])
    places = reshape(apply("select", inside, places, area), windows)
    values = gather(reshape(x, (*x.shape[:2], area)), apply("min", places, area - 1), 2)
    least = -math.inf if x.dtype.is_float else x.dtype.lowest
    peaks = reduce("reduce_max", apply("select", apply("lt", places, area), values, least), [2])
    found = apply("select", apply("or", apply("eq", values, peaks), is_nan(values)), places, area)
    return reshape(peaks, shape), reshape(reduce("reduce_min", found, [2]), shape)


@reads("GlobalAveragePool")
def _global_average(_: Context, x: Node) -> Node:
    return mean(x, range(2, x.rank))


@reads("GlobalMaxPool")
def _global_max(_: Context, x: Node) -> Node:
    return reduce("reduce_max", x, range(2, x.rank))


def _without_depth(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes for each image."""
    lists = {name: value for name, value in attributes.items() if isinstance(value, list) and value}
    flat = {name: value[-2:] for name, value in lists.items()}
    return attributes | flat | ({"pads": lists["pads"][1:3] + flat["pads"]} if "pads" in lists else {})
