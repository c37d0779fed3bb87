"""Aligned allocation: a vector that straddles two cache lines costs two accesses."""

from __future__ import annotations

import ctypes
import functools
import math
import platform
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.errors import UnsupportedError
from . import system

CACHE_LINE = 64
PAGE = 4096
_WORTH_ALIGNING = 32 << 10  # bytes; a smaller result is written in less time than aligning it takes
_HUGE_PAGE = 2 << 20


def data_offset() -> int:
    """Where an ndarray holds its data pointer, which generated code reads: just after the object header."""
    probe = np.zeros(2)[1:]
    if (
        sys.implementation.name != "cpython"
        or ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value != probe.ctypes.data
    ):
        raise UnsupportedError(
            f"NumPy {np.__version__} on {sys.implementation.name} {platform.python_version()} lays out its "
            "arrays in a way that gemmsmith does not know; use CPython, and upgrade gemmsmith"
        )
    return object.__basicsize__


def _aligned(buffer: Any, shape: tuple[int, ...], dtype: np.dtype[Any], alignment: int) -> NDArray[Any]:
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    return np.ndarray(shape, dtype, buffer, -address % alignment)


def result_maker(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], NDArray[Any]]:
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return functools.partial(np.empty, shape, dtype)
    if size >= 1 << 62:
        raise MemoryError(f"a result of shape {shape} and type {dtype} is too large to allocate")
    return lambda: _aligned(np.empty(size + CACHE_LINE, np.uint8), shape, dtype, CACHE_LINE)


def zeroed_for_weights(size: int) -> NDArray[np.uint8]:
    if size < _HUGE_PAGE:
        return _aligned(np.zeros(size + CACHE_LINE, np.uint8), (size,), np.dtype(np.uint8), CACHE_LINE)
    try:
        pages = system.private_pages(size, _HUGE_PAGE)
    except (OSError, OverflowError):
        raise MemoryError(f"packed weights of {size:,} bytes are too large to allocate") from None
    return _aligned(pages, (size,), np.dtype(np.uint8), _HUGE_PAGE)
