"""The right answer, and how far from it a result may lie."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Expected:
    """Each element of a correct result is between `low` and `high`, or NaN where `value` is."""

    value: Array
    low: Array
    high: Array
    dtype: np.dtype[Any]
    undefined: Array | bool = False  # where the contract promises nothing, as for gelu(−∞)

    @classmethod
    def exactly(cls, value: Array) -> "Expected":
        return cls(value, value, value, value.dtype)

    @classmethod
    def within(cls, value: Array, error: Array, dtype: np.dtype[Any]) -> "Expected":
        """A float result computed to within `error`, then rounded to `dtype`."""
        if dtype.itemsize == 2:
            # float64 may be narrowed by way of float32, which can turn a near tie into a tie.
            error = error + 2.0**-24 * np.where(np.isfinite(value), np.abs(value), 0)
        # Rounding keeps order, so the rounded ends hold every rounded value between them.
        low, high = (
            np.asarray(end).astype(dtype).astype(np.float64) for end in (value - error, value + error)
        )
        if dtype.name == "bfloat16":
            smallest_normal = np.finfo(np.float32).smallest_normal
            low = np.where((low > 0) & (low < smallest_normal), 0, low)
            high = np.where((high < 0) & (high > -smallest_normal), 0, high)
        return cls(np.asarray(value), low, high, dtype, np.isinf(error))

    def mismatch(self, result: Any) -> str | None:
        """None if `result` is right, else one line on what is wrong. Its rows may be split or merged."""
        got = np.asarray(result.data if hasattr(result, "zero_point") else result)
        if got.dtype.name != self.dtype.name:
            return f"the result has dtype {got.dtype}, not {self.dtype}"
        if got.dtype.kind == "c":  # the bounds have a last axis for the two parts
            got = np.stack([got.real, got.imag], axis=-1)
        shape = self.value.shape
        if got.size != self.value.size or got.shape[-1:] != shape[-1:]:
            return f"the result has shape {got.shape}, not {shape}"
        with np.errstate(invalid="ignore"):
            got = got.reshape(shape).astype(self.low.dtype)
        right = ((self.low <= got) & (got <= self.high)) | (np.isnan(got) & np.isnan(self.value))
        wrong = ~(right | self.undefined)
        if not wrong.any():
            return None
        at = tuple(int(index) for index in np.unravel_index(wrong.argmax(), shape))
        allowed = f"{self.low[at]} to {self.high[at]}" if self.low[at] < self.high[at] else self.low[at]
        return f"{wrong.sum()} of {wrong.size} elements are wrong; {list(at)} is {got[at]}, not {allowed}"
