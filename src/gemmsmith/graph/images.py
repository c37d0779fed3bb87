"""Images and signals as ONNX and torch hold them, channels first. The graph keeps channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..core.dtypes import DType
from ..core.sizes import Int
from ..operators.window import Convolution as Convolution
from .arithmetic import apply, cast, widened
from .composites import affine, normalize, pad
from .ir import Declined, Node
from .products import convolve
from .views import flip, reshape, transpose

Pair = tuple[Int, Int]


def channels_last(x: Node) -> Node:
    """A signal becomes an image of height 1."""
    if x.rank > 4:
        raise Declined("it has three spatial axes")
    if x.rank < 3:
        raise ValueError(f"its input has shape {x.shape}, which is no image")
    x = transpose(x, (0, *range(2, x.rank), 1))
    return x if x.rank == 4 else reshape(x, (x.shape[0], 1, *x.shape[1:]))


def channels_first(x: Node, rank: int) -> Node:
    x = x if rank == 4 else reshape(x, (x.shape[0], *x.shape[2:]))
    return transpose(x, (0, rank - 1, *range(1, rank - 1)))


def pair(values: Sequence[Int] | None, absent: int = 1) -> Pair:
    """For the height and the width, from one value for each spatial axis."""
    height, width = (absent, absent) if not values else values if len(values) != 1 else (absent, *values)
    return height, width


def convolution(
    x: Node,
    w: Node,
    bias: Node | None,
    geometry: tuple[Pair, Any, Pair, int],
    dtype: DType | None = None,
    **parameters: Node | None,
) -> Node:
    """`w` is (N, C / groups, …). `geometry` is the stride, padding, dilation and groups."""
    if w.rank != x.rank:
        raise ValueError(f"its input has shape {x.shape} but its filters have {w.shape}")
    image, taps = channels_last(x), pair(w.shape[2:])
    filters = transpose(reshape(w, (*w.shape[:2], *taps)), (2, 3, 1, 0))
    result = convolve(image, filters, Convolution.read(taps, *geometry), dtype, **parameters)
    return channels_first(apply("add", result, reshape(bias, w.shape[:1])) if bias else result, x.rank)


def transposed_convolution(
    x: Node, w: Node, bias: Node | None, stride: Pair, cuts: Sequence[Pair], dilation: Pair, groups: int
) -> Node:
    """A convolution with the mirrored filter, over the image with zeros between its pixels.

    `w` is (C, N / groups, …). `cuts` says how much of the whole result goes, before and after each axis.
    """
    image, taps = channels_last(x), pair(w.shape[2:])
    images, height, width, channels = image.shape
    gaps = [(0, 0), (0, 0), (0, stride[0] - 1), (0, 0), (0, stride[1] - 1), (0, 0)]
    spread = pad(reshape(image, (images, height, 1, width, 1, channels)), gaps)
    spread = reshape(spread, (images, height * stride[0], width * stride[1], channels))
    margins = [
        ((count - 1) * gap - before, (count - 1) * gap - after - step + 1)
        for count, step, gap, (before, after) in zip(taps, stride, dilation, cuts, strict=True)
    ]
    filters = transpose(reshape(w, (groups, w.shape[0] // groups, w.shape[1], *taps)), (3, 4, 1, 0, 2))
    filters = reshape(flip(flip(filters, 0), 1), (*filters.shape[:3], groups * w.shape[1]))
    geometry = Convolution.read(taps, 1, 0, dilation, groups)
    result = convolve(pad(spread, [(0, 0), *margins, (0, 0)]), filters, geometry)
    return channels_first(apply("add", result, bias) if bias else result, x.rank)


def by_channel(row: Node, x: Node) -> Node:
    return reshape(row, (x.shape[1], *(1,) * (x.rank - 2))) if x.rank > 1 and row.rank else row


def batch_norm(x: Node, scale: Node, bias: Node, mean: Node, variance: Node, epsilon: float) -> Node:
    """As one factor and one shift, which a convolution before it can take in."""
    scale, bias, mean, variance = (cast(row, widened(x).dtype) for row in (scale, bias, mean, variance))
    factor = apply("div", scale, apply("sqrt", apply("add", variance, epsilon)))
    shift = apply("sub", bias, apply("mul", mean, factor))
    return affine(widened(x), by_channel(factor, x), by_channel(shift, x), x.dtype)


def group_norm(x: Node, groups: int, scale: Node | None, bias: Node | None, epsilon: float) -> Node:
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:])))
    values = reshape(normalize(grouped, [2], epsilon)[0], x.shape)
    return affine(values, scale and by_channel(scale, x), bias and by_channel(bias, x), x.dtype)
