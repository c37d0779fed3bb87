"""The OpenCL back end. pyopencl is imported only when a device is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.arrays import Array
from ..core.errors import UnsupportedError
from .discovery import find_devices, parse_index

if TYPE_CHECKING:
    import pyopencl as cl

    from .device import OpenClBackend

__all__ = ["queue"]


def devices() -> list[str]:
    try:
        return [f"opencl:{index}" for index in range(len(find_devices()))]
    except UnsupportedError:
        return []


def backend(index: int | None, arrays: Sequence[Array]) -> OpenClBackend:
    find_devices()  # says what to install before the import below can fail
    from .device import backend_for

    return backend_for(index, arrays)


def queue(device: str = "opencl") -> cl.CommandQueue:
    """The queue that serves host arrays on `device`. Arrays made on it share a context with its layers."""
    return backend(parse_index(device), ()).runtime.queue
