"""Arrays on one card, each allocated by the library that the caller uses."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from ..core.arrays import Array, Kind, Spec, dense_strides, host_array
from .gpu import Gpu
from .libraries import CuPy, Library, Torch, address_of

_LIBRARIES: dict[Kind, Callable[[int], Library]] = {"torch": Torch, "cupy": CuPy}
_SPECS_KEPT = 256


class Memory:
    def __init__(self, gpu: Gpu, home: Kind = "torch") -> None:
        """`home` is the library for work that involves none of the caller's device arrays."""
        self.gpu, self._home = gpu, home
        self._device = gpu.card.device
        self._libraries: dict[Kind, Library] = {}
        self._uploads: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._captured: dict[int, Any] = {}

    def library(self, kind: Kind) -> Library:
        if kind not in self._libraries:
            self._libraries[kind] = _LIBRARIES[kind](self.gpu.card.ordinal)
        return self._libraries[kind]

    def empty(self, spec: Spec, like: Array | None) -> Array:
        kind = self._home if like is None else like.kind
        return Array(self.library(kind).empty(spec.shape, spec.dtype), _dense(spec, self._device), kind)

    def copy(self, array: Array, like: Array | None) -> Array:
        if not array.on_host:
            return Array(
                self.library(array.kind).dense_copy(array.handle),
                _dense(array.spec, self._device),
                array.kind,
            )
        values = array.handle
        dense = values.astype(values.dtype.newbyteorder("="), "C", copy=False)
        copy = self.empty(array.spec, like)
        if dense.size:
            self.gpu.upload(address_of(copy), dense, self.library(copy.kind).stream())
        self._uploads[id(copy.handle)] = copy.handle
        return copy

    def upload_all(self, buffers: Mapping[str, NDArray[Any]], like: Array | None) -> dict[str, Array]:
        return {name: self.copy(host_array(values), like) for name, values in buffers.items()}

    def keep_uploads(self, arrays: Iterable[Array]) -> None:
        """A graph holds bare addresses for as long as it likes, and its owner cannot reach our copies."""
        self._captured.update(
            (id(array.handle), array.handle) for array in arrays if id(array.handle) in self._uploads
        )

    def overlaps(self, first: Array, second: Array) -> bool:
        (first_start, first_end), (second_start, second_end) = _reach(first.spec), _reach(second.spec)
        return first_start - second_end < address_of(second) - address_of(first) < first_end - second_start


@functools.lru_cache(_SPECS_KEPT)
def _dense(spec: Spec, device: str) -> Spec:
    return Spec(spec.shape, dense_strides(spec.shape, spec.dtype.itemsize), spec.dtype, False, device)


@functools.lru_cache(_SPECS_KEPT)
def _reach(spec: Spec) -> tuple[int, int]:
    """From an array's address to its lowest byte, and to just past its highest."""
    if 0 in spec.shape:
        return 0, 0
    spans = [(size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + spec.dtype.itemsize
