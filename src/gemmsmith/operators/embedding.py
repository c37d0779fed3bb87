"""The interface for frameworks that hold our layers, and bring their own threads and memory."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from typing import Any
from weakref import WeakSet

from numpy.typing import NDArray

from ..core import fork
from ..core.arrays import host_array
from ..core.backend import is_host
from ..core.dtypes import as_dtype
from ..core.plan_cache import PlanCache
from ..core.quantized import read_block as read_block
from ..core.terms import ELEMENTWISE
from .calibration import Gram as Gram
from .convolution import Conv2d
from .layers import Gemm
from .packed import Packed
from .product import Site
from .saving import save_beside as save_beside
from .tensor_file import TensorFile as TensorFile
from .tensor_file import check_mappable as check_mappable
from .window import Convolution

_CLASSES_KEPT = 512


class Embedded:
    """A CPU layer that runs on torch's OpenMP threads, which would otherwise spin while ours work.

    Its arrays hold the bits of `input_dtype` and `result_dtype`. They may have any shape and strides, and a
    shape that is new costs no more than a repeated one.
    """

    def __init__(self, layer: Gemm | Conv2d, input_dtype: Any, result_dtype: Any) -> None:
        backend = layer.weights._backend
        if not is_host(backend):
            raise ValueError(f"x is on the CPU but the layer is on {backend.device}; move x there")
        self._layer, self._backend = layer, backend
        self._dtypes = as_dtype(input_dtype, "x"), as_dtype(result_dtype, "out")
        self._classify, self._functions = backend.classifier(), PlanCache(_CLASSES_KEPT)
        _LIVE.add(self)

    def run(self, x: NDArray[Any], out: NDArray[Any], threads: int) -> None:
        """`out` must be writeable and apart from `x`; a repeated call does not check that."""
        key = self._classify(x, out), threads
        for function in self._functions.get(key, ()):
            if function(x, out) is not None:
                return
        self._plan_and_run(key, x, out, threads, {})

    def run_with(self, x: NDArray[Any], out: NDArray[Any], threads: int, **extras: NDArray[Any]) -> None:
        """`run` with a layer's `experts`, `rows`, `residual` or `gate`.

        The last two may hold the bits of `result_dtype`, and are either `out` itself or apart from it.
        """
        key = self._classify(x, out, *extras.values()), threads, *extras
        for function in self._functions.get(key, ()):
            if function(x, out, *extras.values()) is not None:
                return
        self._plan_and_run(key, x, out, threads, extras)

    def _plan_and_run(
        self, key: Hashable, x: NDArray[Any], out: NDArray[Any], threads: int, extras: dict[str, NDArray[Any]]
    ) -> None:
        a, result = (host_array(*pair) for pair in zip((x, out), self._dtypes, strict=True))
        described = {
            name: host_array(
                values, result.spec.dtype if name in ELEMENTWISE and values.dtype == out.dtype else None
            )
            for name, values in extras.items()
        }
        call = self._layer._read_call(a, result, False, self._backend.on_openmp_threads(threads))
        site = Site(constant=True)  # a new one, so that its only shortcut is this call's
        site.run(call._replace(extras=described), out, {"a": x, "out": out, **extras}, None)
        for (shortcut,) in site.shortcuts.values():
            self._functions.add(key, inspect.unwrap(shortcut))


_LIVE: WeakSet[Embedded] = WeakSet()


def _forget_functions() -> None:
    """They name OpenMP's threads, which a forked child does not have."""
    for embedded in _LIVE:
        embedded._functions.clear()


fork.in_child(_forget_functions)


def convolution_of(
    filters: Packed,
    taps: tuple[int, int],
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int = 1,
    winograd: bool = False,
    **options: Any,
) -> Conv2d:
    """A convolution that shares a filter already packed as a (KH·KW·C / groups, N) matrix.

    `options` are `Gemm`'s.
    """
    layer = Conv2d.__new__(Conv2d)
    layer._hold(filters, Gemm(filters, **options)._options)
    layer._slide(Convolution.read(taps, stride, padding, dilation, groups, winograd))
    return layer
