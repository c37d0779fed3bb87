"""`Conv2d`: a convolution as a layer."""

from __future__ import annotations

from typing import Any, Self

from numpy.typing import NDArray

from ..core.activation import Activation
from ..core.arrays import Spec, host_array, native_copy
from ..core.backend import Backend, State
from ..core.fast_math import FastMath
from ..core.options import read_options
from ..core.quantized import Operand, as_operand
from ..core.requantize import Requantize
from ..core.scope import class_tops
from ..core.sizes import ceil_div
from .call import Call, read_input, read_out
from .devices import find_backend
from .layers import _Layer
from .packed import Packed, as_matrix, pack_operand
from .window import Convolution

_NARROW = 50  # outputs in a line; up to here a depthwise kernel's tile depends on their exact number


def _is_readable(x: Spec, device: str) -> bool:
    """Kernels need each pixel's channels side by side. The CPU's plans gather them."""
    adjacent = x.shape[3:] in ((0,), (1,)) or x.strides[3:] == (x.dtype.itemsize,)
    return not x.swapped and (adjacent or device == "cpu")


class Conv2d(_Layer):
    """A 2-D convolution of NHWC input with a (KH, KW, C / groups, N) filter.

    `weights` holds the filter as a (KH·KW·C / groups, N) matrix. `winograd` lets a float 3×3 filter use
    Winograd's transform where that is faster, for an error of up to 10⁻⁵ of the largest output.
    """

    __module__ = "gemmsmith"

    def __init__(
        self,
        w: Any,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        winograd: bool = False,
        bias: Any = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        activation: str | Activation | None = None,
        out_dtype: Any = None,
        requantize: Requantize | None = None,
        fast_math: FastMath = False,
        quantize_input: str | None = None,
        kernel: str | None = None,
        device: Any = None,
    ) -> None:
        options = read_options(
            bias, alpha, beta, activation, out_dtype, requantize, fast_math, quantize_input, kernel
        )
        filters = w._operand() if isinstance(w, Packed) else as_operand(w, "w")
        shape = filters.spec.shape
        if len(shape) != 4:
            raise ValueError(f"w has shape {shape}; it must be (KH, KW, C, N), or (KH, KW, C / groups, N)")
        convolution = Convolution.read((shape[0], shape[1]), stride, padding, dilation, groups, winograd)
        backend = find_backend(device, {"w": filters.array})
        self._hold(pack_operand(as_matrix(filters), backend, options.fast_math, kernel), options)
        self._slide(convolution)

    def _slide(self, convolution: Convolution) -> None:
        """Adopt a geometry, once it is sure to suit the weights."""
        (height, width), shape = convolution.taps, self._weights.shape
        if len(shape) != 2 or shape[0] % (height * width):
            raise ValueError(f"weights of shape {shape} do not hold a {height}×{width} filter")
        if shape[1] % convolution.groups:
            raise ValueError(
                f"groups is {convolution.groups}, which does not divide w's N = {shape[1]} filters"
            )
        if convolution.groups > 1 and (scaling := self._weights._side.scaling) and scaling.block:
            raise ValueError("w has block scales, which groups cannot share; give a scale for each filter")
        self._convolution = convolution

    def __call__(  # type: ignore[override]
        self, x: Any, *, out: Any = None, accumulate: bool = False, residual: Any = None, gate: Any = None
    ) -> Any:
        return super().__call__(x, out=out, accumulate=accumulate, residual=residual, gate=gate)

    def _sizes_up_to(self, size: int, axis: int) -> list[int]:
        tops = super()._sizes_up_to(size, axis)
        if axis < -2:
            return tops
        convolution = self._convolution
        (least, most), stride = convolution.sizes_with_one_output(axis + 2), convolution.stride[axis + 2]
        # The result's sizes have classes too, which need not end where the input's do.
        outputs = class_tops(ceil_div(max(size - most, 0), stride) + 1)
        if axis == -1 and convolution.groups > 1:
            outputs += range(1, _NARROW)
        tops += [most + (count - 1) * stride for count in outputs]
        if convolution.taps == (1, 1) and stride > 1:  # pixels lie evenly only if the stride divides the size
            tops += [each for top in tops for each in (top - 1, top - top % stride)]
        return sorted({each for each in tops if least <= each <= size})

    def _read_call(self, a: Any, out: Any, accumulate: bool, backend: Backend | None = None) -> Call:
        array, scaling = read_input(a, "x", self._weights._side)
        convolution, spec = self._convolution, array.spec
        channels = self._weights.shape[0] // (convolution.taps[0] * convolution.taps[1])
        groups = convolution.groups
        if len(spec.shape) != 4 or spec.shape[3] != groups * channels:
            reason = "as in w" if groups == 1 else f"for groups = {groups} of w's {channels}"
            raise ValueError(
                f"x has shape {spec.shape}; it must be NHWC, with C = {groups * channels} {reason}"
            )
        copied = not (_is_readable(spec, self._weights.device) or convolution.is_pointwise(scaling))
        if copied and array.on_host:
            array = host_array(native_copy(array.handle), spec.dtype, array.kind)
        elif copied:
            array = find_backend(None, {"x": array}).copy(array, array)
        x = Operand(array, scaling)
        return Call(
            x, self._weights, read_out(out), bool(accumulate), self._options, backend, convolution, copied
        )

    def _state(self) -> State:
        about, arrays = super()._state()
        geometry = self._convolution._asdict() | {"padding": self._convolution.padding or "same"}
        return {**about, "convolution": geometry}, arrays

    @classmethod
    def _restore(cls, about: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Self:
        layer = super()._restore(about, arrays)
        geometry = about["convolution"]
        height, width = taps = geometry["taps"]
        if type(height) is not int or type(width) is not int:
            raise ValueError(f"the filter's size {taps} is not a pair of integers")
        convolution = Convolution.read(
            (height, width),
            geometry["stride"],
            geometry["padding"],
            geometry["dilation"],
            geometry.get("groups", 1),
            geometry.get("winograd", False),
        )
        layer._slide(convolution)
        return layer
