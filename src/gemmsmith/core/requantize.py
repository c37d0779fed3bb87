"""The output stage that narrows sums to a quantised type, and the host arithmetic of its multipliers."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import BYTES, INT16, INT32, DType, as_dtype
from .quantized import read_integers, read_scale, read_zero_point

ROUNDINGS = ("nearest_even", "gemmlowp", "double_half_up", "ruy")
# With Q of 2³⁰ or more, any sum but zero saturates at the first shift and any int64 vanishes at the second.
LOWEST_SHIFT, HIGHEST_SHIFT = -30, 64


class Requantize:
    """Turn a product into `R(x) + zero_point`, clipped to `bounds` and to `dtype`."""

    __module__ = "gemmsmith"

    def __init__(
        self,
        scale: Any,
        zero_point: int = 0,
        dtype: Any = "int8",
        *,
        rounding: str = "nearest_even",
        bounds: tuple[int, int] | None = None,
    ) -> None:
        self._scale: NDArray[np.float32] | None = _per_column(read_scale(scale, "scale"), "scale")
        if (self._scale <= 0).any():
            raise ValueError(f"scale holds {self._scale.min()}; a result's scale must be positive")
        self._fixed: tuple[NDArray[np.int32], NDArray[np.int32]] | None = None
        self._finish(zero_point, dtype, rounding, bounds, (self._scale.shape,))

    @staticmethod
    def fixed_point(
        multiplier: Any,
        shift: Any,
        zero_point: int = 0,
        dtype: Any = "int8",
        *,
        rounding: str = "gemmlowp",
        bounds: tuple[int, int] | None = None,
    ) -> Requantize:
        """Scale the sums by `multiplier · 2^(−31−shift)`; each may be given per column."""
        if rounding == "nearest_even":
            raise ValueError(f"rounding 'nearest_even' needs a scale; here use one of {ROUNDINGS[1:]}")
        multiplier = read_integers(multiplier, "multiplier", 1 - 2**31, INT32.highest, "a multiplier's range")
        shift = read_integers(shift, "shift", -64, 64, "a shift's range")
        stage = Requantize.__new__(Requantize)
        stage._scale = None
        stage._fixed = _per_column(multiplier, "multiplier"), _per_column(shift, "shift")
        stage._finish(zero_point, dtype, rounding, bounds, tuple(part.shape for part in stage._fixed))
        return stage

    def _finish(self, zero_point: Any, dtype: Any, rounding: str, bounds: Any, shapes: Hashable) -> None:
        self._dtype: DType = as_dtype(dtype, "dtype")
        if self._dtype not in BYTES and self._dtype is not INT16:
            raise TypeError(f"dtype is {self._dtype}; requantize gives int8, uint8 or int16")
        if rounding not in ROUNDINGS:
            raise ValueError(f"rounding {rounding!r} is unknown; use one of {', '.join(ROUNDINGS)}")
        self._rounding = rounding
        zero = read_zero_point(zero_point, self._dtype)
        if zero.size != 1:
            raise ValueError(f"zero_point has shape {zero.shape}; a result has a single zero point")
        self._zero_point = int(zero.item())
        self._bounds = self._dtype.lowest, self._dtype.highest
        if bounds is not None:
            given = read_integers(bounds, "bounds", INT32.lowest, INT32.highest, "the range of int32")
            if given.shape != (2,) or max(given[0], self._bounds[0]) > min(given[1], self._bounds[1]):
                raise ValueError(f"bounds is {bounds!r}; give (lo, hi) with lo ≤ hi, within {self._dtype}")
            low, high = np.clip(given, *self._bounds).tolist()
            self._bounds = low, high
        self._form = (self._dtype, rounding, self._zero_point, self._bounds, shapes)

    @property
    def scale(self) -> NDArray[np.float32] | None:
        """None for a `fixed_point` stage."""
        return self._scale

    @property
    def multiplier(self) -> NDArray[np.int32] | None:
        """None unless this is a `fixed_point` stage."""
        return self._fixed[0] if self._fixed else None

    @property
    def shift(self) -> NDArray[np.int32] | None:
        """None unless this is a `fixed_point` stage."""
        return self._fixed[1] if self._fixed else None

    @property
    def zero_point(self) -> int:
        return self._zero_point

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    @property
    def rounding(self) -> str:
        return self._rounding

    @property
    def bounds(self) -> tuple[int, int]:
        return self._bounds

    def __getstate__(self) -> dict[str, Any]:
        factors = (
            {"multiplier": self.multiplier, "shift": self.shift} if self._fixed else {"scale": self.scale}
        )
        rest = {"dtype": self._dtype.name, "rounding": self._rounding, "bounds": self._bounds}
        return {**factors, "zero_point": self._zero_point, **rest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(vars(requantize_from(state)))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__getstate__().items())
        return f"Requantize{'.fixed_point' if self._fixed else ''}({fields})"


def requantize_from(state: dict[str, Any]) -> Requantize:
    return Requantize(**state) if "scale" in state else Requantize.fixed_point(**state)


def _per_column(values: NDArray[Any], argument: str) -> NDArray[Any]:
    if values.ndim and values.size != values.shape[-1]:
        raise ValueError(f"{argument} has shape {values.shape}; give one value, or one per column as (N,)")
    values = values.reshape(() if values.size == 1 else -1)
    values.flags.writeable = False
    return values


def fixed_point_of(real: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Write real multipliers as Q · 2^(−31−s), with |Q| rounded into [2³⁰, 2³¹), ties away from zero."""
    fraction, exponent = np.frexp(real)
    magnitude = np.floor(np.abs(fraction) * 2**31 + 0.5).astype(np.int64)
    carried = magnitude >> 31
    return np.sign(real).astype(np.int64) * (magnitude >> carried), -(exponent + carried)


def within_shift_range(multiplier: NDArray[Any], shift: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """An equivalent int32 pair whose shift is one that the epilogue's formula covers."""
    excess = np.clip(LOWEST_SHIFT - shift, 0, 31).astype(np.int64)
    multiplier = np.clip(multiplier.astype(np.int64) << excess, -INT32.highest, INT32.highest)
    return multiplier.astype(np.int32), np.clip(shift, LOWEST_SHIFT, HIGHEST_SHIFT).astype(np.int32)
