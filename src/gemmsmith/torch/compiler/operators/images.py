"""Convolution, pooling and resizing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from gemmsmith.core.dtypes import DType
from gemmsmith.graph.arithmetic import apply, cast, mean, reduce, widened
from gemmsmith.graph.images import channels_first, channels_last, convolution, pair, transposed_convolution
from gemmsmith.graph.indexing import counter, gather
from gemmsmith.graph.ir import Declined, Node
from gemmsmith.graph.resampling import sample_grid
from gemmsmith.graph.views import reshape, with_rank, without_axes
from gemmsmith.graph.volumes import convolve_volumes, spread_volumes
from gemmsmith.graph.windows import Pooling, Resizing, pool, resize
from gemmsmith.torch.compiler.operators.table import Context, reads
from gemmsmith.torch.compiler.values import is_view


def filters_of(graph: fx.Graph) -> set[fx.Node]:
    """Whatever they are to torch, the kernels need these packed."""
    filters = set()
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        source = node.args[1]
        while is_view(source):
            source = source.args[0]
        filters.add(source)
    return filters


@reads("convolution")
def _convolution(
    _: Context,
    x: Node,
    w: Node,
    bias: Node | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Node:
    axes = x.rank - 2
    stride, padding, dilation, extra = (
        [int(value) for value in each] * (axes if len(each) == 1 else 1)
        for each in (stride, padding, dilation, output_padding)
    )
    steps, gaps = pair(stride[-2:]), pair(dilation[-2:])
    sides = [(amount, amount - more * transposed) for amount, more in zip(padding, extra, strict=True)]
    flat = [(0, 0), *sides][-2:]

    def on_images(images: Node, w: Node, bias: Node | None = None, dtype: DType | None = None) -> Node:
        if transposed:
            return transposed_convolution(images, w, bias, steps, flat, gaps, int(groups))
        return convolution(images, w, bias, (steps, pair(padding[-2:], 0), gaps, int(groups)), dtype)

    if axes < 3:
        return on_images(x, w, bias)
    wide, along = partial(on_images, dtype=widened(x).dtype), (stride[0], dilation[0], sides[0])
    y = spread_volumes(wide, x, w, *along) if transposed else convolve_volumes(wide, x, w, *along, None)
    return cast(apply("add", y, cast(reshape(bias, (y.shape[1], 1, 1, 1)), y.dtype)) if bias else y, x.dtype)


def _on_pixels(x: Node, function: Callable[[Node], Node]) -> Node:
    """Torch also takes one image, without an axis for the batch."""
    result = channels_first(function(channels_last(with_rank(x, 4))), 4)
    return reshape(result, result.shape[-x.rank :])


def _pool(kind: Any, x: Node, taps: Any, stride: Any, padding: Any, dilation: Any, *flags: bool) -> Node:
    taps, stride, (down, across), dilation = (
        pair([each] * 2 if isinstance(each, int) else [*map(int, each)] * (2 // len(each)))
        for each in (taps, stride or taps, padding, dilation)
    )
    how = Pooling(kind, taps, stride, dilation, ((down, down), (across, across)), *flags)
    return _on_pixels(x, lambda image: pool(image, how))


@reads("max_pool2d_with_indices")
def _max_pool(
    _: Context,
    x: Node,
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    return _pool("max", x, taps, stride, padding, dilation, ceil_mode), None


@reads("avg_pool2d")
def _average_pool(
    _: Context,
    x: Node,
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts: bool = True,
) -> Node:
    return _pool("average", x, taps, stride, padding, 1, ceil_mode, counts)


def _adaptive(kind: str, x: Node, size: Any) -> Node:
    olds, news = x.shape[-2:], [int(each) for each in size]
    if news == [1, 1]:
        return mean(x, [-2, -1]) if kind == "average" else reduce("reduce_max", x, [-2, -1])
    if all(type(old) is int and old % new == 0 for old, new in zip(olds, news, strict=True)):
        taps = [old // new for old, new in zip(olds, news, strict=True)]
        return _pool(kind, x, taps, taps, 0, 1)

    def pooled(image: Node) -> Node:
        for axis, new in enumerate(news, 1):
            image = _uneven_windows(kind, image, axis, new)
        return image

    return cast(_on_pixels(widened(x), pooled), x.dtype)


def _uneven_windows(kind: str, x: Node, axis: int, count: int) -> Node:
    """Window i runs from ⌊i · size / count⌋ to ⌈(i + 1) · size / count⌉."""
    size, window = x.shape[axis], reshape(counter(x.graph, count), (count, 1))
    start = apply("div", apply("mul", window, size), count)
    stop = apply("div", apply("add", apply("mul", window, size), size + count - 1), count)
    places = apply("add", start, counter(x.graph, size // count + 2))
    values = gather(x, apply("min", places, apply("sub", stop, 1)), axis)
    taps, after = [axis + 1], (1,) * (x.rank - 1 - axis)
    if kind == "max":
        return without_axes(reduce("reduce_max", values, taps), taps)
    places, start, stop = (reshape(each, each.shape + after) for each in (places, start, stop))
    total = reduce("reduce_sum", apply("select", apply("lt", places, stop), values, 0), taps)
    return without_axes(apply("div", total, cast(apply("sub", stop, start), x.dtype)), taps)


reads("_adaptive_avg_pool2d")(lambda _, x, size: _adaptive("average", x, size))
reads("adaptive_max_pool2d")(lambda _, x, size: (_adaptive("max", x, size), None))


def _upsample(mode: Any, coordinates: Any, x: Node, size: Any, scales: Sequence[float | None]) -> Node:
    if any(scales) and not (all(scales) and len(scales) == len(size)):
        raise Declined("it has a scale for one axis only")
    factors: Any = pair(scales) if any(scales) and coordinates != "align_corners" else None
    how = Resizing(mode, coordinates, factors, multiplies=True)
    return channels_first(resize(channels_last(x), how, pair(size)), x.rank)


@reads("upsample_nearest1d.", "upsample_nearest2d.")
def _nearest(_: Context, x: Node, size: Any, *scales: Any) -> Node:
    return _upsample("floor", "asymmetric", x, size, scales)


@reads("upsample_linear1d.", "upsample_bilinear2d.")
def _linear(_: Context, x: Node, size: Any, align_corners: bool, *scales: Any) -> Node:
    if not x.dtype.is_float:
        raise Declined("it interpolates integers")
    return _upsample("linear", "align_corners" if align_corners else "half_pixel", x, size, scales)


@reads("grid_sampler_2d", "grid_sampler_3d")
def _sample(_: Context, x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return sample_grid(x, grid, modes[mode], paddings[padding], align_corners)
