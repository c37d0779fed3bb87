"""The accelerated linear and convolution layers."""

from typing import Any

import torch
from torch import nn

import gemmsmith as gs
from gemmsmith.operators.window import Convolution
from gemmsmith.torch import threads
from gemmsmith.torch.accelerated import Accelerated
from gemmsmith.torch.packing import Precision
from gemmsmith.torch.state import Call, Operator, has_channels_last

__all__ = ["Accelerated", "Conv2d", "Linear", "Precision"]  # pickles name them here


class Linear(Accelerated, nn.Linear):
    original = nn.Linear
    axes = (1, 0)

    def _fits(self, x: torch.Tensor) -> bool:
        return x.shape[-1:] == self._gemmsmith.shape[1:]

    def _result_layout(self, x: torch.Tensor) -> tuple[list[int], bool]:
        return [*x.shape[:-1], self._gemmsmith.shape[0]], False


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

    def _padding(self) -> list[tuple[int, int]]:
        """Before and after each axis."""
        if not isinstance(self.padding, str):
            return [(size, size) for size in _pair(self.padding)]
        spans = [
            step * (taps - 1)
            for step, taps in zip(_pair(self.dilation), self._gemmsmith.shape[2:], strict=True)
        ]
        return [(span // 2, span - span // 2) if self.padding == "same" else (0, 0) for span in spans]

    def _fits(self, x: torch.Tensor) -> bool:
        if x.ndim not in (3, 4) or x.shape[-3] != self._gemmsmith.shape[1] or not x.numel():
            return False
        return min(self._result_layout(x)[0]) > 0

    def _result_layout(self, x: torch.Tensor) -> tuple[list[int], bool]:
        (filters, _, *window), channels_last = self._gemmsmith.shape, self._gemmsmith.channels_last
        axes = zip(
            x.shape[-2:], self._padding(), window, _pair(self.stride), _pair(self.dilation), strict=True
        )
        sizes = [
            (size + before + after - dilation * (taps - 1) - 1) // stride + 1
            for size, (before, after), taps, stride, dilation in axes
        ]
        # Like torch, keep the usual order unless asked: later code may call `.view`.
        return [*x.shape[:-3], filters, *sizes], x.ndim == 4 and (channels_last or has_channels_last(x))

    def _operator(self, packed: gs.Packed, **options: Any) -> Operator:
        _, _, height, width = self._gemmsmith.shape
        product = gs.Gemm(packed, **options)
        # The constructor would pack the filter again, for each activation.
        layer = gs.Conv2d.__new__(gs.Conv2d)
        layer._convolution = Convolution.read(
            (height, width), _pair(self.stride), self._padding(), _pair(self.dilation)
        )
        layer._hold(product.weights, product._options)
        return layer

    def _bind(self, operator: Operator, x: torch.Tensor, dtype: torch.dtype) -> Call:
        shape, channels_last = self._result_layout(x)
        if x.ndim == 3:
            batched = self._bind(operator, x[None], dtype)
            return lambda x: batched(x[None])[0].contiguous()
        layout = torch.channels_last if channels_last else torch.contiguous_format
        like = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
        # A pointwise filter reads any layout in place. Others need each pixel's channels side by side.
        is_pointwise = self._gemmsmith.shape[2:] == (1, 1) and self._padding() == [(0, 0), (0, 0)]
        if is_pointwise or x.is_contiguous(memory_format=torch.channels_last):
            return threads.bind(operator, x, like)
        convolve = threads.bind(operator, torch.empty_like(x, memory_format=torch.channels_last), like)
        return lambda x: convolve(x.contiguous(memory_format=torch.channels_last))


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
