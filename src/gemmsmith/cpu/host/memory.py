"""Aligned allocation: a vector that straddles two cache lines costs two accesses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.arrays import Kind, new_tensor_values
from ...core.dtypes import DType
from . import system

CACHE_LINE = 64
PAGE = 4096
WORTH_ALIGNING = 32 << 10  # bytes; a smaller result is written in less time than aligning it takes
_HUGE_PAGE = 2 << 20


def _aligned(buffer: Any, shape: tuple[int, ...], dtype: np.dtype[Any], alignment: int) -> NDArray[Any]:
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    return np.ndarray(shape, dtype, buffer, -address % alignment)


def aligned_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `np.empty`, but starting on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size >= 1 << 62:
        raise MemoryError(f"an array of shape {shape} and type {dtype} is too large to allocate")
    return _aligned(np.empty(size + CACHE_LINE, np.uint8), shape, dtype, CACHE_LINE)


def new_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    small = math.prod(shape) * dtype.itemsize < WORTH_ALIGNING
    return np.empty(shape, dtype) if small else aligned_array(shape, dtype)


def result_maker(kind: Kind, dtype: DType, most: int) -> tuple[Callable[..., NDArray[Any]], Any]:
    """A function like `np.empty` for results of up to `most` elements, and the type to pass to it."""
    if kind == "torch":
        return new_tensor_values, dtype
    return (np.empty if most * dtype.itemsize < WORTH_ALIGNING else new_result), dtype.numpy


def zeroed_for_weights(size: int) -> NDArray[np.uint8]:
    if size < _HUGE_PAGE:
        return _aligned(np.zeros(size + CACHE_LINE, np.uint8), (size,), np.dtype(np.uint8), CACHE_LINE)
    try:
        pages = system.running().private_pages(size, _HUGE_PAGE)
    except (OSError, OverflowError):
        raise MemoryError(f"packed weights of {size:,} bytes are too large to allocate") from None
    return _aligned(pages, (size,), np.dtype(np.uint8), _HUGE_PAGE)
