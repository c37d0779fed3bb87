"""NVIDIA's driver library, called directly: Triton's own launcher needs a C compiler and is slower."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from ..core.errors import KernelError

_OUT_OF_MEMORY = 2
# Statuses that blame a kernel's code or its needs: an invalid value, image or PTX, no code for this card,
# something unsupported, too many resources, and a cluster that does not fit.
_KERNEL_AT_FAULT = {1, 200, 218, 222, 209, 801, 701, 912}
_KERNEL_CALLS = ("cuModule", "cuFunc", "cuLaunch", "cuTensorMap")


@functools.cache
def library() -> Any:
    """The initialised driver. Raises OSError if there is none, or if it finds no GPU."""
    loaded = ctypes.CDLL("libcuda.so.1")
    if status := loaded.cuInit(0):
        raise OSError(_explain(loaded, status))
    return loaded


def call(name: str, *arguments: Any) -> None:
    """Arguments wider than an int must be ctypes values."""
    if status := getattr(library(), name)(*arguments):
        raise failure(name, status)


def ask(name: str, kind: Any, *arguments: Any) -> Any:
    """Call a function that answers through its first argument, which points to a `kind`."""
    answer = kind()
    call(name, ctypes.byref(answer), *arguments)
    return answer


def failure(name: str, status: int) -> Exception:
    kind: type[Exception] = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
    if status in _KERNEL_AT_FAULT and name.startswith(_KERNEL_CALLS):
        kind = KernelError
    return kind(f"CUDA's {name} failed: {_explain(library(), status)}")


def _explain(loaded: Any, status: int) -> str:
    text = ctypes.c_char_p()
    loaded.cuGetErrorString(status, ctypes.byref(text))
    return text.value.decode() if text.value else f"error {status}"
