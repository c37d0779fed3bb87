"""Arrays that live on a device, with their views cut there."""

from typing import Any

import numpy as np

from gemmsmith.core.arrays import as_array, host_array
from gemmsmith.operators.devices import find_backend
from gemmsmith.reference.expected import Array
from gemmsmith.verify.memory import Memory, View


def memory_for(device: str) -> Memory:
    """The kind of array that is native to `device`."""
    backend = find_backend(device, {})
    if backend.device == "cpu":
        return Memory()
    sample = backend.copy(host_array(np.zeros(1, np.uint8)), None)
    return (
        OpenClMemory(sample.handle.queue) if sample.kind == "pyopencl" else TorchMemory(sample.handle.device)
    )


class _DeviceMemory(Memory):
    def can_hold(self, view: View) -> bool:
        return view.dtype.isnative and view.offset % view.dtype.itemsize == 0

    def download(self, array: Any) -> Array:
        return as_array(array, "array").numpy()


class OpenClMemory(_DeviceMemory):
    """`pyopencl.array.Array`s on one queue, each in a buffer of exactly its own size."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def upload(self, buffer: Array, edge: str) -> Any:
        from pyopencl.array import to_device

        return to_device(self._queue, buffer)

    def cut(self, buffer: Any, view: View) -> Any:
        return type(buffer)(
            self._queue,
            view.shape,
            view.dtype,
            strides=view.strides,
            data=buffer.base_data,
            offset=view.offset,
        )


class TorchMemory(_DeviceMemory):
    """Tensors on one of torch's devices."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def can_hold(self, view: View) -> bool:
        return (
            super().can_hold(view)
            and min(view.strides, default=0) >= 0
            and view.dtype.name not in ("int4", "uint4")
        )

    def upload(self, buffer: Array, edge: str) -> Any:
        import torch

        return torch.from_numpy(super().upload(buffer, edge)).to(self._device)

    def cut(self, buffer: Any, view: View) -> Any:
        import torch

        size = view.dtype.itemsize
        typed = buffer.view(getattr(torch, view.dtype.name))
        return typed.as_strided(view.shape, [stride // size for stride in view.strides], view.offset // size)
