"""Images and signals as ONNX and torch hold them, channels first. The graph keeps channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from ..core.dtypes import DType
from ..core.sizes import Int, ceil_div
from ..operators.window import Convolution as Convolution
from .arithmetic import add_all, apply, cast, widened
from .composites import affine, normalize, pad
from .indexing import counter, gather
from .ir import Declined, Node
from .products import convolve, matmul
from .views import concat, flip, narrow, reshape, tile, transpose

Pair = tuple[Int, Int]
_MOST_PHASES = 1 << 12  # of a transposed convolution
_MOST_TAPS = 1 << 8  # of a filter that is spelled out, tap by tap


def channels_last(x: Node) -> Node:
    """A signal becomes an image of height 1."""
    if x.rank > 4:
        raise Declined("it has more than two spatial axes")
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


def convolution_by_product(x: Node, w: Node, geometry: tuple[Pair, Any, Pair, int]) -> Node:
    """For filters that only a call provides, and so cannot be packed: the windows are copied into rows."""
    image, taps, (stride, padding, dilation, groups) = channels_last(x), pair(w.shape[2:]), geometry
    sizes = Convolution.read(pair(list(map(int, taps))), *geometry).window(image.shape[1:3]).output
    if x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise ValueError(f"its input {x.shape} does not suit filters {w.shape} in {groups} groups")
    image = pad(image, [(0, 0), *padding, (0, 0)])
    if w.shape[:2] == (groups, 1) and math.prod(taps) <= _MOST_TAPS:
        return channels_first(_sum_of_taps(image, w, sizes, stride, dilation), x.rank)
    for axis in (1, 0):
        starts = reshape(counter(x.graph, sizes[axis], 0, stride[axis]), (sizes[axis], 1))
        image = gather(image, apply("add", starts, counter(x.graph, taps[axis], 0, dilation[axis])), 1 + axis)
    rows = transpose(reshape(image, (*image.shape[:5], groups, w.shape[1])), (5, 0, 1, 3, 2, 4, 6))
    rows = reshape(rows, (groups, x.shape[0] * math.prod(sizes), math.prod(w.shape[1:])))
    filters = transpose(reshape(w, (groups, w.shape[0] // groups, w.shape[1], *taps)), (0, 3, 4, 2, 1))
    result = transpose(matmul(rows, reshape(filters, (groups, rows.shape[2], filters.shape[4]))), (1, 0, 2))
    return channels_first(reshape(result, (x.shape[0], *sizes, w.shape[0])), x.rank)


def _sum_of_taps(image: Node, w: Node, sizes: Pair, stride: Any, dilation: Any) -> Node:
    """A depthwise filter would read each copied pixel only once, so shifted views are scaled instead."""
    taps = [int(count) for count in pair(w.shape[2:])]
    filters = transpose(reshape(w, (w.shape[0], *taps)), (1, 2, 0))

    def term(*tap: int) -> Node:
        pixels, factors = widened(image), widened(filters)
        for axis, index in enumerate(tap):
            pixels = narrow(pixels, 1 + axis, index * dilation[axis], sizes[axis], stride[axis])
            factors = narrow(factors, axis, index, 1)
        return apply("mul", pixels, factors)

    return cast(add_all(term(*tap) for tap in product(*map(range, taps))), image.dtype)


def transposed_convolution(
    x: Node, w: Node, bias: Node | None, stride: Pair, cuts: Sequence[Pair], dilation: Pair, groups: int
) -> Node:
    """Pixels whose positions are equal modulo the stride, a *phase*, come from one plain convolution.

    `w` is (C, N / groups, …). `cuts` says how much of the whole result goes, before and after each axis.
    """
    if w.rank != x.rank or w.shape[0] != x.shape[1] or groups < 1 or w.shape[0] % groups:
        raise ValueError(f"its input {x.shape} does not suit filters {w.shape} in {groups} groups")
    image, taps, columns = channels_last(x), pair(w.shape[2:]), groups * w.shape[1]
    Convolution.read(taps, stride, 0, dilation, groups)  # for its checks
    if stride[0] * stride[1] > _MOST_PHASES:
        raise Declined(f"its stride is {stride}")
    filters = transpose(reshape(w, (groups, w.shape[0] // groups, w.shape[1], *taps)), (3, 4, 1, 0, 2))
    filters, down = _by_phase(filters, 0, stride[0], dilation[0], cuts[0])
    filters, across = _by_phase(filters, 2, stride[1], dilation[1], cuts[1])

    def phases(row: int, first: int, count: int) -> Node:
        """Neighbouring phases of a row lie side by side, like more channels."""
        taps = down.taps(row), across.taps(first)
        chosen = narrow(narrow(filters, 1, row, 1), 3, first, count)
        chosen = flip(flip(narrow(narrow(chosen, 0, 0, taps[0]), 2, 0, taps[1]), 0), 2)
        chosen = reshape(transpose(chosen, (0, 1, 2, 4, 3, 5, 6)), (*taps, chosen.shape[4], count * columns))
        padding = down.padding(taps[0]), across.padding(taps[1])
        result = convolve(image, chosen, Convolution.read(taps, 1, padding, (down.gap, across.gap), groups))
        result = apply("add", result, tile(reshape(bias, (columns,)), [count])) if bias else result
        return reshape(result, (*result.shape[:2], 1, result.shape[2], count, columns))

    bands = [(first, 1) for first in range(stride[1])] if groups > 1 else across.bands()
    whole = concat([concat([phases(row, *band) for band in bands], 4) for row in range(stride[0])], 2)
    whole = reshape(whole, (x.shape[0], whole.shape[1] * stride[0], whole.shape[3] * stride[1], columns))
    for axis, (before, after) in enumerate(cuts):
        size = (image.shape[1 + axis] - 1) * stride[axis] + (taps[axis] - 1) * dilation[axis] + 1
        whole = narrow(whole, 1 + axis, before, size - before - after)
    return channels_first(whole, x.rank)


class _Phases(NamedTuple):
    """Along one axis of a transposed convolution."""

    stride: int
    length: int  # of the filter
    gap: int  # the dilation of each phase's convolution
    margin: int  # by how much each phase is longer than the input

    def taps(self, phase: int) -> int:
        return max(ceil_div(self.length - phase, self.stride), 1)

    def padding(self, taps: int) -> Pair:
        return (taps - 1) * self.gap, self.margin

    def bands(self) -> list[Pair]:
        """The first and the number of the phases that have each number of taps."""
        longer = self.length % self.stride
        return [(0, longer), (longer, self.stride - longer)] if longer else [(0, self.stride)]


def _by_phase(filters: Node, axis: int, stride: int, dilation: int, cuts: Pair) -> tuple[Node, _Phases]:
    """With `axis` split in two: the taps of a phase, and the phase."""
    before, after, length = filters.shape[:axis], filters.shape[axis + 1 :], filters.shape[axis]
    reach, unpadded = (length - 1) * dilation + 1, [(0, 0)] * axis
    if stride > 1 and dilation > 1:  # the filter gets zeros between its taps
        spaced = reshape(filters, (*before, length, 1, math.prod(after)))
        spaced = pad(spaced, [*unpadded, (0, 0), (0, dilation - 1), (0, 0)])
        filters, length = narrow(reshape(spaced, (*before, length * dilation, *after)), axis, 0, reach), reach
    filters = pad(filters, [*unpadded, (0, -length % stride), *[(0, 0)] * len(after)])
    margin = ceil_div(reach - min(int(cuts[1]), 0), stride) - 1
    phases = _Phases(stride, length, dilation if stride == 1 else 1, margin)
    return reshape(filters, (*before, ceil_div(length, stride), stride, *after)), phases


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
