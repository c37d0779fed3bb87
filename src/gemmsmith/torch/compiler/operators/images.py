"""Convolution, pooling and resizing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from gemmsmith.graph.arithmetic import apply, cast, mean, reduce, widened
from gemmsmith.graph.images import channels_first, channels_last, convolution, pair, transposed_convolution
from gemmsmith.graph.indexing import counter, gather
from gemmsmith.graph.ir import Declined, Node
from gemmsmith.graph.views import reshape, swap_last, with_rank, without_axes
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


def _per_axis(values: Sequence[Any], rank: int, absent: int = 1) -> tuple[int, int]:
    return pair([int(value) for value in values] * (rank if len(values) == 1 else 1), absent)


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
    if x.rank > 4:
        raise Declined("it has three spatial axes")
    stride, dilation = (_per_axis(each, x.rank - 2) for each in (stride, dilation))
    padding, extra = (_per_axis(each, x.rank - 2, 0) for each in (padding, output_padding))
    if not transposed:
        return convolution(x, w, bias, (stride, padding, dilation, int(groups)))
    cuts = [(amount, amount - more) for amount, more in zip(padding, extra, strict=True)]
    return transposed_convolution(x, w, bias, stride, cuts, dilation, int(groups))


def _on_pixels(x: Node, function: Callable[[Node], Node]) -> Node:
    """Torch also takes one image, without an axis for the batch."""
    result = channels_first(function(channels_last(with_rank(x, 4))), 4)
    return reshape(result, result.shape[-x.rank :])


def _pool(kind: Any, x: Node, taps: Any, stride: Any, padding: Any, dilation: Any, *flags: bool) -> Node:
    taps, stride, (down, across), dilation = (
        _per_axis([each] if isinstance(each, int) else each, 2)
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
    result = widened(x)
    for new in reversed(news):
        result = swap_last(_uneven_windows(kind, result, new))
    return cast(result, x.dtype)


def _uneven_windows(kind: str, x: Node, count: int) -> Node:
    """Along the last axis. Window i runs from ⌊i · size / count⌋ to ⌈(i + 1) · size / count⌉."""
    size, window = x.shape[-1], reshape(counter(x.graph, count), (count, 1))
    start = apply("div", apply("mul", window, size), count)
    stop = apply("div", apply("add", apply("mul", window, size), size + count - 1), count)
    places = apply("add", start, counter(x.graph, size // count + 2))
    values = gather(x, apply("min", places, apply("sub", stop, 1)), -1)
    if kind == "max":
        return without_axes(reduce("reduce_max", values, [-1]), [-1])
    total = reduce("reduce_sum", apply("select", apply("lt", places, stop), values, 0), [-1])
    return without_axes(apply("div", total, cast(apply("sub", stop, start), x.dtype)), [-1])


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
