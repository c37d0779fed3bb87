"""The accelerated linear and convolution layers."""

from typing import Any, NamedTuple

import torch
from torch import nn

import gemmsmith as gs
from gemmsmith.operators.embedding import convolution_of
from gemmsmith.torch.accelerated import Accelerated
from gemmsmith.torch.calls import Call, convolution_call
from gemmsmith.torch.packing import Precision
from gemmsmith.torch.state import has_channels_last

__all__ = ["Accelerated", "Conv2d", "Linear", "Precision"]  # pickles name them here


class Linear(Accelerated, nn.Linear):
    original = nn.Linear
    axes = (1, 0)


class Conv2d(Accelerated, nn.Conv2d):
    original = nn.Conv2d
    axes = (3, 2, 0, 1)
    device_types = ("cpu",)

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        return _convolution_objection(module) or super().objection(module)

    def _settings(self) -> Any:
        return self.original.forward, self.stride, self.padding, self.dilation, self.groups, self.padding_mode

    def _settings_objection(self) -> str | None:
        return _convolution_objection(self) or super()._settings_objection()

    def _geometry(self) -> "_Geometry":
        state, stride, dilation = self._gemmsmith, _pair(self.stride), _pair(self.dilation)
        filters, channels, height, width = state.shape
        spans = dilation[0] * (height - 1), dilation[1] * (width - 1)
        if isinstance(self.padding, str):
            padding = [(span // 2, span - span // 2) if self.padding == "same" else (0, 0) for span in spans]
        else:
            padding = [(size, size) for size in _pair(self.padding)]
        margins = sum(padding[0]) - spans[0] - 1, sum(padding[1]) - spans[1] - 1
        return _Geometry(filters, channels, stride, dilation, padding, margins, state.channels_last)

    def _result_layout(self, x: torch.Tensor) -> tuple[list[int], bool] | None:
        if x.ndim != 3:
            return self._geometry().result_layout(x)
        layout = self._geometry().result_layout(x[None])
        return layout and (layout[0][1:], False)

    def _bind(self, packed: gs.Packed, options: dict[str, Any], like: torch.Tensor) -> Call:
        geometry, (_, _, height, width) = self._geometry(), self._gemmsmith.shape
        layer = convolution_of(
            packed, (height, width), geometry.stride, geometry.padding, geometry.dilation, **options
        )
        # Unless the filter is pointwise, row pointers need each pixel's channels side by side.
        is_pointwise = (height, width) == (1, 1) and geometry.padding == [(0, 0), (0, 0)]
        batched = convolution_call(layer, like, options["out_dtype"], geometry.result_layout, is_pointwise)

        def call(x: torch.Tensor) -> torch.Tensor | None:
            if x.ndim != 3:
                return batched(x)
            result = batched(x[None])
            return None if result is None else result[0].contiguous()

        return call


class _Geometry(NamedTuple):
    filters: int
    channels: int
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: list[tuple[int, int]]  # before and after each axis
    margins: tuple[int, int]  # add to the input's size for the last place where the filter fits
    channels_last: bool

    def result_layout(self, x: torch.Tensor) -> tuple[list[int], bool] | None:
        if x.ndim != 4:
            return None
        images, channels, height, width = x.shape
        down, across = height + self.margins[0], width + self.margins[1]
        if channels != self.channels or images * height * width == 0 or down < 0 or across < 0:
            return None
        shape = [images, self.filters, down // self.stride[0] + 1, across // self.stride[1] + 1]
        # Like torch, keep the usual order unless asked: later code may call `.view`.
        return shape, self.channels_last or has_channels_last(x)


def _pair(setting: Any) -> tuple[int, ...]:
    """As torch reads one: a single number stands for both axes."""
    values = tuple(setting) if isinstance(setting, tuple | list) else (setting,)
    return values * 2 if len(values) == 1 else values


def _convolution_objection(module: Any) -> str | None:
    if module.groups != 1:
        return f"it has {module.groups} groups"
    if module.padding_mode != "zeros":
        return f"its padding mode is {module.padding_mode!r}"
    stride, dilation, padding = _pair(module.stride), _pair(module.dilation), module.padding
    if padding == "valid" or (padding == "same" and stride == (1, 1)):
        padding = 0
    for values, least in ((stride, 1), (dilation, 1), (_pair(padding), 0)):
        if len(values) != 2 or not all(hasattr(value, "__index__") and value >= least for value in values):
            return "its stride, padding or dilation is not valid"
    return None
