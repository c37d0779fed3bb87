"""The output stage that narrows sums to a quantised type, and the host arithmetic of its multipliers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .dtypes import BYTES, INT16, INT32, DType, as_dtype
from .quantized import read_integers, read_scale, read_zero_point

ROUNDINGS = ("nearest_even", "gemmlowp", "double_half_up", "ruy")
# Each of these two belongs to one kind of stage, which has an offset in place of a zero point.
_STAGE_OF_ROUNDING = {"floor": "integer_scale", "nearest_away": "float_scale"}
# With Q of 2³⁰ or more, any sum but zero saturates at the first shift and any int64 vanishes at the second.
LOWEST_SHIFT, HIGHEST_SHIFT = -30, 64

Factors = dict[str, NDArray[Any]]  # each has one value, or one per column


class Requantize:
    """Turn a product into `R(x) + zero_point`, clipped to `bounds` and to `dtype`."""

    __module__ = "gemmsmith"
    _applier: ClassVar[Callable[..., Any]]  # running a stage needs a device, so the operators supply this

    def __init__(
        self,
        scale: Any,
        zero_point: int = 0,
        dtype: Any = "int8",
        *,
        rounding: str = "nearest_even",
        bounds: tuple[int, int] | None = None,
    ) -> None:
        scale = read_scale(scale, "scale")
        if (scale <= 0).any():
            raise ValueError(f"scale holds {scale.min()}; a result's scale must be positive")
        self._hold({"scale": scale}, zero_point, dtype, _read_rounding(rounding), bounds)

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
        factors = _read_integer_factors(multiplier, shift, -64)
        return _new_stage(factors, zero_point, dtype, _read_rounding(rounding), bounds)

    @staticmethod
    def integer_scale(
        multiplier: Any,
        shift: Any,
        offset: Any = 0,
        dtype: Any = "int8",
        *,
        bounds: tuple[int, int] | None = None,
    ) -> Requantize:
        """`((x + offset) · multiplier) >> shift`, rounding down; each may be given per column."""
        factors = _read_integer_factors(multiplier, shift, 0)
        factors["offset"] = read_integers(offset, "offset", INT32.lowest, INT32.highest, "the range of int32")
        return _new_stage(factors, 0, dtype, "floor", bounds)

    @staticmethod
    def float_scale(
        multiplier: Any, offset: Any = 0, dtype: Any = "int8", *, bounds: tuple[int, int] | None = None
    ) -> Requantize:
        """`x · multiplier + offset` in float32, with ties away from zero; each may be given per column."""
        factors = {"multiplier": read_scale(multiplier, "multiplier"), "offset": read_scale(offset, "offset")}
        return _new_stage(factors, 0, dtype, "nearest_away", bounds)

    def apply(self, sums: Any, *, bias: Any = None) -> Any:
        """The integers that a product with these int32 sums would store, in an array of the same kind."""
        return Requantize._applier(self, sums, bias)

    def _hold(self, factors: Factors, zero_point: Any, dtype: Any, rounding: str, bounds: Any) -> None:
        self._factors = {name: _per_column(values, name) for name, values in factors.items()}
        shapes = tuple((name, values.shape) for name, values in self._factors.items())
        if len({shape for _, shape in shapes if shape}) > 1:
            found = " but ".join(f"{name} has shape {shape}" for name, shape in shapes if shape)
            raise ValueError(f"{found}; give one value, or one per column")
        self._dtype: DType = as_dtype(dtype, "dtype")
        if self._dtype not in BYTES and self._dtype is not INT16:
            raise TypeError(f"dtype is {self._dtype}; requantize gives int8, uint8 or int16")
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
        """None for a stage that has a multiplier."""
        return self._factors.get("scale")

    @property
    def multiplier(self) -> NDArray[Any] | None:
        """None for a stage that has a scale."""
        return self._factors.get("multiplier")

    @property
    def shift(self) -> NDArray[np.int32] | None:
        """None unless this is a `fixed_point` or an `integer_scale` stage."""
        return self._factors.get("shift")

    @property
    def offset(self) -> NDArray[Any] | None:
        """None unless this is an `integer_scale` or a `float_scale` stage."""
        return self._factors.get("offset")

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
        rest = {"dtype": self._dtype.name, "rounding": self._rounding, "bounds": self._bounds}
        return {**self._factors, "zero_point": self._zero_point, **rest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(vars(requantize_from(state)))

    def __repr__(self) -> str:
        maker, arguments = _recipe(self.__getstate__())
        fields = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        return f"{maker.__qualname__}({fields})"


def requantize_from(state: dict[str, Any]) -> Requantize:
    maker, arguments = _recipe(state)
    return maker(**arguments)


def _recipe(state: dict[str, Any]) -> tuple[Callable[..., Requantize], dict[str, Any]]:
    """What makes a stage with this state, and from which arguments."""
    if "offset" not in state:
        return Requantize if "scale" in state else Requantize.fixed_point, state
    arguments = {name: value for name, value in state.items() if name not in ("rounding", "zero_point")}
    return getattr(Requantize, _STAGE_OF_ROUNDING[state["rounding"]]), arguments


def _new_stage(factors: Factors, zero_point: Any, dtype: Any, rounding: str, bounds: Any) -> Requantize:
    stage = Requantize.__new__(Requantize)
    stage._hold(factors, zero_point, dtype, rounding, bounds)
    return stage


def _read_rounding(rounding: str) -> str:
    if rounding not in ROUNDINGS:
        raise ValueError(f"rounding {rounding!r} is unknown; use one of {', '.join(ROUNDINGS)}")
    return rounding


def _read_integer_factors(multiplier: Any, shift: Any, least_shift: int) -> Factors:
    return {
        "multiplier": read_integers(
            multiplier, "multiplier", 1 - 2**31, INT32.highest, "a multiplier's range"
        ),
        "shift": read_integers(shift, "shift", least_shift, HIGHEST_SHIFT, "a shift's range"),
    }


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
