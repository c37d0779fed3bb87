"""Turning real values into integers with a scale and a zero point."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .arrays import as_array, export, host_array
from .dtypes import BYTES, INT4, INT8, NIBBLES, DType, as_dtype
from .quantized import Quantized, read_block

_Parts = tuple[NDArray[Any], NDArray[np.float32], NDArray[np.int32]]  # data, scales and zero points
_REDUCED_AXIS = {"tensor": None, "row": -1, "column": -2}


def quantize(
    x: Any,
    dtype: Any = "int8",
    *,
    per: Literal["tensor", "row", "column"] | None = None,
    block: int | None = None,
) -> Quantized:
    """Quantise `x`, rounding ties to even.

    `per` gives one scale to the whole "tensor" (the default), to each "row" (for `a`) or to each
    "column" (for `b`). `block` gives one to each run of that many values down a column of `b`.

    int8 maps ±max|x| to ±127. int4 maps the value of largest magnitude to −8. uint8 and uint4 span
    min(x, 0) to max(x, 0), with a zero point. A torch tensor's 8-bit data is a tensor on the same device;
    all other data is an ndarray.
    """
    target = as_dtype(dtype, "dtype")
    if target not in BYTES | NIBBLES:
        raise TypeError(f"dtype is {target}; quantize makes int8, uint8, int4 or uint4")
    if per not in (None, *_REDUCED_AXIS):
        raise ValueError(f"per is {per!r}; use 'tensor', 'row' or 'column'")
    if block is not None and per not in (None, "column"):
        raise ValueError(f"per is {per!r}, but blocks run down columns; leave out per or block")
    array = as_array(x, "quantize's x")  # a plain "x" may not have gradients, but weights may
    values = _finite_float32(array.numpy())
    axis = _REDUCED_AXIS[per or "tensor"] if block is None else -2
    if axis is not None and values.ndim < -axis:
        raise ValueError(
            f"x has shape {values.shape}; per={per!r} with block={block} needs {-axis} axes or more"
        )

    if block is None:
        data, scale, zero_point = _quantize_along(values, axis, target)
    else:
        data, scale, zero_point = _quantize_blocks(values, read_block(block), target)
    if array.kind == "torch" and target in BYTES:
        data = export(host_array(data), "torch").to(x.device)
    return Quantized(data, scale, zero_point, block=block)


def _quantize_blocks(values: NDArray[np.float32], block: int, target: DType) -> _Parts:
    *batch, depth, columns = values.shape
    blocks, length = -(-depth // block), min(block, depth)
    # Zeros change no block's range, so they can fill out a short last block.
    if missing := blocks * length - depth:
        values = np.pad(values, [(0, 0)] * len(batch) + [(0, missing), (0, 0)])
    data, scale, zero_point = _quantize_along(values.reshape(*batch, blocks, length, columns), -2, target)
    data = data.reshape(*batch, blocks * length, columns)[..., :depth, :]
    return data, scale.squeeze(-2), zero_point.squeeze(-2) if zero_point.ndim else zero_point


def _quantize_along(values: NDArray[np.float32], axis: int | None, target: DType) -> _Parts:
    """Values that differ only in their place along `axis` share a scale."""
    # In float64, as the span of two finite float32 values can overflow.
    low = values.min(axis, keepdims=axis is not None, initial=0).astype(np.float64)
    high = values.max(axis, keepdims=axis is not None, initial=0).astype(np.float64)
    if target is INT8:
        step = np.maximum(high, -low) / target.highest
    elif target is INT4:
        step = np.where(high > -low, high, low) / target.lowest
    else:
        step = (high - low) / target.highest
    # Any scale keeps zeros at zero, and 1 is valid for either operand.
    scale = np.where(np.float32(step) == 0, 1, step).astype(np.float32)
    offset = 0 if target.lowest else np.clip(np.rint(-low / scale), 0, target.highest)
    zero_point = np.asarray(offset, np.int32)

    steps = np.asarray(values / scale)
    np.rint(steps, out=steps)
    steps += zero_point.astype(np.float32)
    np.clip(steps, target.lowest, target.highest, out=steps)
    return steps.astype(target.numpy), scale, zero_point


def _finite_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        narrowed = values.astype(np.float32, copy=False)
    if not np.isfinite(narrowed).all():
        raise ValueError("x holds NaN, infinity or a value beyond float32; quantize needs finite values")
    return narrowed
