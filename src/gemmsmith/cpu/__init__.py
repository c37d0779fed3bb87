"""The CPU back end: kernels written in Python and compiled by LLVM for the running processor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core.arrays import Array
from ..core.backend import Backend


def devices() -> list[str]:
    return ["cpu"]


def backend(index: int | None, arrays: Sequence[Array]) -> Backend:
    if index:
        raise ValueError(f"device is 'cpu:{index}', but there is one CPU device; use 'cpu'")
    from .device import host_backend

    return host_backend()


def describe() -> dict[str, Any]:
    """What was detected of this CPU, in a form that JSON can hold."""
    from .device import host_backend

    return host_backend().describe()
