"""Arrays on one card, each allocated by the library that the caller uses."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from ..core.arrays import Array, Kind, Spec, dense_strides, host_array
from .gpu import Gpu
from .libraries import CuPy, Library, Torch, address_of

_LIBRARIES: dict[Kind, Callable[[int], Library]] = {"torch": Torch, "cupy": CuPy}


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
        return Array(self.library(kind).empty(spec.shape, spec.dtype), self._dense(spec), kind)

    def copy(self, array: Array, like: Array | None) -> Array:
        if not array.on_host:
            return Array(self.library(array.kind).dense_copy(array.handle), self._dense(array.spec), array.kind)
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
        self._captured.update((id(array.handle), array.handle) for array in arrays if id(array.handle) in self._uploads)

    def overlaps(self, first: Array, second: Array) -> bool:
        (first_start, first_end), (second_start, second_end) = _bounds(first), _bounds(second)
        return first_start < second_end and second_start < first_end

    def _dense(self, spec: Spec) -> Spec:
        return Spec(spec.shape, dense_strides(spec.shape, spec.dtype.itemsize), spec.dtype, False, self._device)


def _bounds(array: Array) -> tuple[int, int]:
    start = address_of(array)
    end = start + array.spec.dtype.itemsize
    for size, stride in zip(array.spec.shape, array.spec.strides, strict=True):
        if stride < 0:
            start += (size - 1) * stride
        else:
            end += (size - 1) * stride
    return start, end
