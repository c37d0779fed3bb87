"""torch and CuPy as owners of memory and streams. Their allocators know about streams and graph capture."""

from __future__ import annotations

import functools
from typing import Any, Protocol

from ..core.arrays import Array
from ..core.dtypes import BY_NAME, NIBBLES, UINT8, DType
from ..core.errors import UnsupportedError


class Library(Protocol):
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any: ...
    def dense_copy(self, handle: Any) -> Any: ...

    def stream(self) -> int:
        """The caller's current stream."""


class Torch:
    def __init__(self, ordinal: int) -> None:
        import torch

        if not torch.cuda.is_available():
            raise UnsupportedError(
                f"device 'cuda' keeps its arrays in torch, but torch {torch.__version__} cannot use the GPU; "
                "install a build of torch with CUDA"
            )
        self._torch: Any = torch
        self._torch.cuda.init()
        self._device = torch.device("cuda", ordinal)
        self._types = {dtype: getattr(torch, _held_as(dtype).name) for dtype in BY_NAME.values()}
        # The public `current_stream` builds an object each time, which takes longer than a launch.
        self.stream = functools.partial(torch._C._cuda_getCurrentRawStream, ordinal)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        # Separate sizes are parsed a microsecond sooner than a tuple.
        return self._torch.empty(*shape or [()], dtype=self._types[dtype], device=self._device)

    def dense_copy(self, handle: Any) -> Any:
        return handle.clone(memory_format=self._torch.contiguous_format)


class CuPy:
    def __init__(self, ordinal: int) -> None:
        import cupy

        self._cupy, self._ordinal = cupy, ordinal

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        with self._cupy.cuda.Device(self._ordinal):
            return self._cupy.empty(shape, _held_as(dtype).numpy)

    def dense_copy(self, handle: Any) -> Any:
        with self._cupy.cuda.Device(self._ordinal):
            return handle.copy("C")

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self._ordinal).ptr)


def _held_as(dtype: DType) -> DType:
    return UINT8 if dtype in NIBBLES else dtype


def address_of(array: Array) -> int:
    address: int = array.handle.data_ptr() if array.kind == "torch" else array.handle.data.ptr
    return address
