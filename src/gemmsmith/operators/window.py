"""A convolution's geometry: its arguments, and the window that they make over one input size."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from ..core.arrays import Spec
from ..core.geometry import Window
from ..core.quantized import Scaling
from ..core.sizes import ceil_div, largest

Pair = tuple[int, int]
_LARGEST = 1 << 24  # keeps every offset that a kernel derives from the geometry far inside int64


class Convolution(NamedTuple):
    taps: Pair
    stride: Pair
    dilation: Pair
    padding: tuple[Pair, Pair] | None  # None stands for "same"
    groups: int = 1
    winograd: bool = False

    @staticmethod
    def read(
        taps: Pair, stride: Any, padding: Any, dilation: Any, groups: Any = 1, winograd: Any = False
    ) -> Convolution:
        if min(taps) < 1:
            raise ValueError(f"w has {taps[0]}×{taps[1]} taps; a filter needs at least one")
        return Convolution(
            taps,
            _read_pair(stride, "stride", 1),
            _read_pair(dilation, "dilation", 1),
            _read_padding(padding),
            _read_groups(groups),
            bool(winograd),
        )

    def is_pointwise(self, scaling: Scaling | None) -> bool:
        """Whether it is a plain product of the pixels that it visits."""
        unpadded = self.padding in (None, ((0, 0), (0, 0)))
        uniform = scaling is None or scaling.scale.size == scaling.zero_point.size == 1
        return self.taps == (1, 1) and self.groups == 1 and unpadded and (self.stride == (1, 1) or uniform)

    def over(self, x: Spec, scaling: Scaling | None) -> tuple[Spec, Window | None]:
        """The input as the product sees it, and the window through which it is read."""
        window = self.window(x.shape[1:3])
        if not self.is_pointwise(scaling):
            return x, window
        (images, _, _, channels), (outer, down, across, inner) = x.shape, x.strides
        strides = outer, down * self.stride[0], across * self.stride[1], inner
        return x._replace(shape=(images, *window.output, channels), strides=strides), None

    def window(self, size: tuple[int, ...]) -> Window:
        (top, height), (left, width) = (self._along(axis, size[axis]) for axis in (0, 1))
        return Window(
            self.taps, self.stride, self.dilation, (top, left), (height, width), self.groups, self.winograd
        )

    def sizes_with_one_output(self, axis: int) -> Pair:
        """The least and the greatest. No smaller input holds the filter."""
        least = 1 if self.padding is None else self._reach(axis) - sum(self.padding[axis])
        return max(least, 1), least + self.stride[axis] - 1

    def _reach(self, axis: int) -> int:
        return (self.taps[axis] - 1) * self.dilation[axis] + 1

    def _along(self, axis: int, size: int) -> Pair:
        """The padding before the input, and the number of outputs."""
        reach, stride = self._reach(axis), self.stride[axis]
        if self.padding is None:
            outputs = ceil_div(size, stride)
            return largest((outputs - 1) * stride + reach - size, 0) // 2, outputs
        padded = size + sum(self.padding[axis])
        if padded < reach:
            raise ValueError(
                f"x is {padded} {('high', 'wide')[axis]} with its padding, but the dilated filter spans "
                f"{reach}; x must be NHWC, and at least as large as the filter"
            )
        return self.padding[axis][0], (padded - reach) // stride + 1


def _both(value: Any) -> Any:
    """A single value stands for both axes, or for both sides."""
    return value if hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0 else (value, value)


def _read_pair(value: Any, argument: str, least: int) -> Pair:
    try:
        parts = [operator.index(part) for part in _both(value)]
    except TypeError:
        raise TypeError(f"{argument} is {value!r}; give an integer or a pair of them") from None
    if len(parts) != 2 or min(parts) < least or max(parts) > _LARGEST:
        raise ValueError(f"{argument} is {value!r}; give an integer or a pair, from {least} to {_LARGEST}")
    return parts[0], parts[1]


def _read_groups(groups: Any) -> int:
    try:
        count = operator.index(groups)
    except TypeError:
        raise TypeError(f"groups is {groups!r}; give an integer") from None
    if count < 1:
        raise ValueError(f"groups is {count}; give 1 or more")
    return count


def _read_padding(padding: Any) -> tuple[Pair, Pair] | None:
    if isinstance(padding, str):
        name = padding.strip().lower()
        if name not in ("same", "valid"):
            raise ValueError(f"padding is {padding!r}; use 'same', 'valid', an integer, a pair, or two pairs")
        return None if name == "same" else ((0, 0), (0, 0))
    axes = _both(padding)
    if len(axes) != 2:
        raise ValueError(
            f"padding is {padding!r}; give an integer, a pair, or ((top, bottom), (left, right))"
        )
    return _read_pair(axes[0], "padding", 0), _read_pair(axes[1], "padding", 0)
