"""Turning real values into integers with a scale and a zero point."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gemmsmith.core.quantized import Quantized

_RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "uint4": (0, 15)}
_REDUCED_AXIS = {"tensor": None, "row": -1, "column": -2}


def quantize(
    x: ArrayLike,
    dtype: DTypeLike = "int8",
    *,
    per: Literal["tensor", "row", "column"] | None = None,
    block: int | None = None,
) -> Quantized:
    """Quantise `x`, rounding ties to even.

    `per` gives one scale to the whole "tensor" (the default), to each "row" (for `a`) or to each
    "column" (for `b`). `block` gives one to each run of that many values down a column of `b`.

    int8 maps ±max|x| to ±127. int4 maps the value of largest magnitude to −8. uint8 and uint4 span
    min(x, 0) to max(x, 0), with a zero point.
    """
    name = _integer_type(dtype)
    values = _finite_float32(x)
    if per is not None and per not in _REDUCED_AXIS:
        raise ValueError(f"per is {per!r}; use 'tensor', 'row' or 'column'")
    if block is None:
        axis = _REDUCED_AXIS[per or "tensor"]
        if axis is not None and values.ndim < -axis:
            raise ValueError(f"per={per!r} needs x with {-axis} or more axes, but x has shape {values.shape}")
        return Quantized(*_quantize_along(values, axis, name))

    _check_block(block, per, values.shape)
    *batch, depth, columns = values.shape
    blocks = -(-depth // block)
    # Zeros change no block's range, so they can fill out a short last block.
    length = min(block, depth)
    if missing := blocks * length - depth:
        values = np.pad(values, [(0, 0)] * len(batch) + [(0, missing), (0, 0)])
    data, scale, zero_point = _quantize_along(values.reshape(*batch, blocks, length, columns), -2, name)
    data = data.reshape(*batch, blocks * length, columns)[..., :depth, :]
    zero_points = zero_point.squeeze(-2) if zero_point.ndim else zero_point
    return Quantized(data, scale.squeeze(-2), zero_points, block=block)


def _quantize_along(
    values: NDArray[np.float32], axis: int | None, name: str
) -> tuple[NDArray[Any], NDArray[np.float32], NDArray[np.int32]]:
    """Data, scales and zero points, where values that differ only along `axis` share a scale."""
    lowest, highest = _RANGES[name]
    # In float64, as the span of two finite float32 values can overflow.
    low = values.min(axis, keepdims=axis is not None, initial=0).astype(np.float64)
    high = values.max(axis, keepdims=axis is not None, initial=0).astype(np.float64)
    if name == "int8":
        step = np.maximum(high, -low) / highest
    elif name == "int4":
        step = np.where(high > -low, high, low) / lowest
    else:
        step = (high - low) / highest
    # Any scale keeps zeros at zero, and 1 is valid for either operand.
    scale = np.where(np.float32(step) == 0, 1, step).astype(np.float32)
    zero_point = np.clip(np.rint(-low / scale), 0, highest) if lowest == 0 else 0
    zero_points = np.asarray(zero_point, np.int32)

    steps = np.asarray(values / scale)
    np.rint(steps, out=steps)
    steps += zero_points
    np.clip(steps, lowest, highest, out=steps)
    data = steps.astype(np.int8 if lowest else np.uint8)
    if name.endswith("4"):
        import ml_dtypes  # slow to import, so only when one of its types is asked for

        return data.astype(getattr(ml_dtypes, name)), scale, zero_points
    return data, scale, zero_points


def _integer_type(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _RANGES:
        raise TypeError(f"dtype is {name}; quantize makes one of {', '.join(_RANGES)}")
    return name


def _finite_float32(x: ArrayLike) -> NDArray[np.float32]:
    values = np.asarray(x)
    if values.dtype.kind not in "fiu" and values.dtype.name != "bfloat16":
        raise TypeError(f"x has dtype {values.dtype}; quantize takes real numbers")
    with np.errstate(over="ignore"):
        narrowed = values.astype(np.float32, copy=False)
    if not np.isfinite(narrowed).all():
        raise ValueError("x holds NaN, infinity or a value beyond float32; quantize needs finite values")
    return narrowed


def _check_block(block: int, per: str | None, shape: tuple[int, ...]) -> None:
    if not isinstance(block, int | np.integer):
        raise TypeError(f"block is {block!r}; use an integer multiple of 32")
    if block <= 0 or block % 32:
        raise ValueError(f"block is {block}; use a positive multiple of 32")
    if per not in (None, "column"):
        raise ValueError(f"per is {per!r}, but blocks run down columns; leave out per or block")
    if len(shape) < 2:
        raise ValueError(f"block needs a K×N matrix, but x has shape {shape}")
