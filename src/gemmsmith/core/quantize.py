"""Turning real values into levels with a scale and a zero point."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dtypes import FLOAT8, INT4, INT8, DType

Floats = NDArray[np.float32]

_LARGEST_FLOAT8 = 448


class Grid(NamedTuple):
    """The real values that the levels of `dtype` stand for."""

    dtype: DType
    scale: Floats
    zero_point: NDArray[np.int32]

    @staticmethod
    def spanning(low: NDArray[np.float64], high: NDArray[np.float64], dtype: DType) -> "Grid":
        if dtype is INT4:
            step = np.where(high > -low, high, low) / dtype.lowest
        elif dtype in (INT8, FLOAT8):
            step = np.maximum(high, -low) / _ends(dtype)[1]
        else:
            step = (high - low) / dtype.highest
        # Any scale keeps zeros at zero, and 1 is valid for either operand.
        scale = np.where(np.float32(step) == 0, 1, step).astype(np.float32)
        offset = np.clip(np.rint(-low / scale), 0, dtype.highest) if dtype.kind == "unsigned" else 0
        return Grid(dtype, scale, np.asarray(offset, np.int32))

    def nearest(self, values: Floats) -> Floats:
        """The nearest levels, with ties to even."""
        levels = np.asarray(values / self.scale)
        if self.dtype is not FLOAT8:
            np.rint(levels, out=levels)
            levels += self.zero_point.astype(np.float32)
        np.clip(levels, *_ends(self.dtype), out=levels)
        return levels.astype(FLOAT8.numpy).astype(np.float32) if self.dtype is FLOAT8 else levels

    def real(self, levels: Floats) -> Floats:
        return (levels - self.zero_point.astype(np.float32)) * self.scale


def _ends(dtype: DType) -> tuple[int, int]:
    return (-_LARGEST_FLOAT8, _LARGEST_FLOAT8) if dtype is FLOAT8 else (dtype.lowest, dtype.highest)


def range_along(values: Floats, axis: int | None) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The least and the greatest, widened to include 0; in float64, as their span can overflow float32."""
    low = values.min(axis, keepdims=axis is not None, initial=0)
    high = values.max(axis, keepdims=axis is not None, initial=0)
    return low.astype(np.float64), high.astype(np.float64)


def in_blocks(values: Floats, block: int) -> Floats:
    """(…, K, N) as (…, blocks, block, N). Zeros change no block's range, so they pad a short last one."""
    *batch, depth, columns = values.shape
    blocks, length = -(-depth // block), min(block, depth)
    if missing := blocks * length - depth:
        values = np.pad(values, [(0, 0)] * len(batch) + [(0, missing), (0, 0)])
    return values.reshape(*batch, blocks, length, columns)


def round_to_nearest(
    values: Floats, dtype: DType, axis: int | None, block: int | None
) -> tuple[NDArray[Any], Grid]:
    """The data and its grid. Values share a scale along `axis`, or with `block` within each block."""
    grouped = values if block is None else in_blocks(values, block)
    grid = Grid.spanning(*range_along(grouped, axis), dtype)
    data = grid.nearest(grouped).astype(dtype.numpy)
    if block is None:
        return data, grid
    *batch, blocks, length, columns = data.shape
    data = data.reshape(*batch, blocks * length, columns)[..., : values.shape[-2], :]
    _, scale, zero_point = grid
    return data, Grid(dtype, scale.squeeze(-2), zero_point.squeeze(-2) if zero_point.ndim else zero_point)


def finite_float32(values: NDArray[Any], argument: str) -> Floats:
    with np.errstate(over="ignore"):
        narrowed = values.astype(np.float32, copy=False)
    if not np.isfinite(narrowed).all():
        raise ValueError(
            f"{argument} holds NaN, infinity or a value beyond float32; quantize needs finite values"
        )
    return narrowed
