"""The interface for frameworks that hold our layers, and bring their own threads and memory."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from ..core.arrays import host_array
from ..core.backend import is_host
from ..core.dtypes import as_dtype
from .convolution import Conv2d
from .layers import Gemm
from .packed import Packed
from .product import Site
from .window import Convolution


class Embedded:
    """A CPU layer that runs on torch's OpenMP threads, which would otherwise spin while ours work.

    Its arrays hold the bits of `input_dtype` and `result_dtype`. They may have any shape and strides, and a
    shape that is new costs no more than a repeated one.
    """

    def __init__(self, layer: Gemm | Conv2d, input_dtype: Any, result_dtype: Any) -> None:
        backend = layer.weights._backend
        if not is_host(backend):
            raise ValueError(f"x is on the CPU but the layer is on {backend.device}; move x there")
        self._layer, self._backend, self._site = layer, backend, Site(constant=True)
        self._dtypes = as_dtype(input_dtype, "x"), as_dtype(result_dtype, "out")

    def __call__(self, x: NDArray[Any], out: NDArray[Any], threads: int) -> None:
        backend = self._backend.on_openmp_threads(threads)
        given, settings = {"a": x, "out": out}, (threads, backend.revision())
        if self._site.repeat(given, settings) is None:
            a, result = (host_array(*pair) for pair in zip((x, out), self._dtypes, strict=True))
            self._site.run(self._layer._read_call(a, result, False, backend), out, given, settings)


def convolution_of(
    filters: Packed, taps: tuple[int, int], stride: Any, padding: Any, dilation: Any, **options: Any
) -> Conv2d:
    """A convolution that shares a filter already packed as a (KH·KW·C, N) matrix. `options` are `Gemm`'s."""
    layer = Conv2d.__new__(Conv2d)
    layer._convolution = Convolution.read(taps, stride, padding, dilation)
    layer._hold(filters, Gemm(filters, **options)._options)
    return layer
