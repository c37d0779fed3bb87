"""Convolutions, whose settings are read as torch reads them. One of one axis has a filter of height 1."""

from typing import Any, NamedTuple

from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith.operators.embedding import convolution_of
from gemmsmith.torch.accelerated import Accelerated
from gemmsmith.torch.calls import Call, convolution_call
from gemmsmith.torch.state import has_channels_last


class _Geometry(NamedTuple):
    filters: int
    channels: int
    taps: tuple[int, int]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: list[tuple[int, int]]  # before and after each axis
    margins: tuple[int, int]  # add to the input's size for the last place where the filter fits
    channels_last: bool | None  # of the filter; None if results never have them so

    def result_layout(self, x: Tensor) -> tuple[list[int], bool] | None:
        images, channels, height, width = x.shape
        down, across = height + self.margins[0], width + self.margins[1]
        if channels != self.channels or images * height * width == 0 or down < 0 or across < 0:
            return None
        shape = [images, self.filters, down // self.stride[0] + 1, across // self.stride[1] + 1]
        # Like torch, keep the usual order unless asked: later code may call `.view`.
        return shape, self.channels_last is not None and (self.channels_last or has_channels_last(x))


class Convolution(Accelerated):
    device_types = ("cpu",)
    stride: Any
    padding: Any
    dilation: Any
    groups: int

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        return _convolution_objection(module, len(cls.axes) - 2) or super().objection(module)

    def _settings(self) -> Any:
        code = self.original.forward, self.original._conv_forward, "_conv_forward" in self.__dict__
        return code, self.stride, self.padding, self.dilation, self.groups, self.padding_mode

    def _settings_objection(self) -> str | None:
        if objection := _convolution_objection(self, len(self.axes) - 2):
            return objection
        return (
            "its groups do not divide its filters"
            if self._gemmsmith.shape[0] % self.groups
            else super()._settings_objection()
        )

    def _geometry(self) -> _Geometry:
        state, rank = self._gemmsmith, len(self.axes) - 2
        stride, dilation = ((1, *_per_axis(setting, rank))[-2:] for setting in (self.stride, self.dilation))
        height, width = (1, *state.shape[2:])[-2:]
        spans = dilation[0] * (height - 1), dilation[1] * (width - 1)
        if isinstance(self.padding, str):
            padding = [(span // 2, span - span // 2) if self.padding == "same" else (0, 0) for span in spans]
        else:
            padding = [(size, size) for size in (0, *_per_axis(self.padding, rank))[-2:]]
        margins = sum(padding[0]) - spans[0] - 1, sum(padding[1]) - spans[1] - 1
        filters, channels = state.shape[0], state.shape[1] * self.groups
        channels_last = state.channels_last if rank == 2 else None
        return _Geometry(
            filters, channels, (height, width), stride, dilation, padding, margins, channels_last
        )

    def _result_layout(self, x: Tensor) -> tuple[list[int], bool] | None:
        images = _as_images(x, len(self.axes))
        layout = None if images is None else self._geometry().result_layout(images)
        return layout and (_own_shape(layout[0], x, len(self.axes)), layout[1] and x.ndim == 4)

    def _bind(self, packed: gs.Packed, options: dict[str, Any], like: Tensor) -> Call:
        geometry, rank = self._geometry(), len(self.axes)
        window = geometry.taps, geometry.stride, geometry.padding, geometry.dilation
        layer = convolution_of(packed, *window, self.groups, self._gemmsmith.precision.winograd, **options)
        convolve = convolution_call(layer, like, options["out_dtype"], geometry.result_layout)

        def call(x: Tensor) -> Tensor | None:
            if x.ndim == rank == 4:
                return convolve(x)
            images = _as_images(x, rank)
            result = None if images is None else convolve(images)
            return None if result is None else result.contiguous().view(_own_shape(result.shape, x, rank))

        return call


def _as_images(x: Tensor, rank: int) -> Tensor | None:
    """`x` with four axes, for a filter of `rank` axes."""
    if rank - x.ndim not in (0, 1):
        return None
    batch = x if x.ndim == rank else x.unsqueeze(0)
    return batch if rank == 4 else batch.unsqueeze(2)


def _own_shape(shape: Any, x: Tensor, rank: int) -> list[int]:
    """That of a result, without the axes that `_as_images` added to `x`."""
    return (list(shape) if rank == 4 else [shape[0], shape[1], shape[3]])[-x.ndim :]


def _per_axis(setting: Any, rank: int) -> tuple[int, ...]:
    """A single number stands for every axis."""
    values = tuple(setting) if isinstance(setting, tuple | list) else (setting,)
    return values * rank if len(values) == 1 else values


def _convolution_objection(module: Any, rank: int) -> str | None:
    # Code that tiles images seamlessly, for one, replaces this method.
    if "_conv_forward" in vars(module) or type(module)._conv_forward.__module__ != nn.Conv2d.__module__:
        return "its _conv_forward is replaced"
    if module.padding_mode != "zeros":
        return f"its padding mode is {module.padding_mode!r}"
    padding = module.padding
    if padding == "valid" or (padding == "same" and _per_axis(module.stride, rank) == (1,) * rank):
        padding = 0
    for setting, least in ((module.stride, 1), (module.dilation, 1), (padding, 0), (module.groups, 1)):
        values = _per_axis(setting, rank)
        if len(values) != rank or not all(hasattr(value, "__index__") and value >= least for value in values):
            return "its stride, padding, dilation or groups are not valid"
    return None
