"""`quantize`. It is an operator because calibration multiplies."""

from typing import Any, Literal

from ..core.arrays import as_array, export, host_array
from ..core.dtypes import BYTES, FLOAT8, NIBBLES, as_dtype
from ..core.quantize import finite_float32, round_to_nearest
from ..core.quantized import Quantized, read_block
from .calibration import Gram, round_with_feedback

_REDUCED_AXIS = {"tensor": None, "row": -1, "column": -2}


def quantize(
    x: Any,
    dtype: Any = "int8",
    *,
    per: Literal["tensor", "row", "column"] | None = None,
    block: int | None = None,
    calibration: Any = None,
) -> Quantized:
    """Quantise `x`, rounding ties to even.

    `per` gives one scale to the whole "tensor" (the default), to each "row" (for `a`) or to each
    "column" (for `b`). `block` gives one to each run of that many values down a column of `b`.

    int8 maps ±max|x| to ±127, and float8_e4m3fn to ±448. int4 maps the value of largest magnitude to −8.
    uint8 and uint4 span min(x, 0) to max(x, 0), with a zero point. A torch tensor's 8-bit data is a tensor on
    the same device; all other data is an ndarray.

    `calibration` holds sample inputs, (…, K), of the K×N weights `x`. Levels are then chosen to keep the
    product close, rather than each weight.
    """
    target = as_dtype(dtype, "dtype")
    if target not in BYTES | NIBBLES | {FLOAT8}:
        raise TypeError(f"dtype is {target}; quantize makes int8, uint8, int4, uint4 or float8_e4m3fn")
    if per not in (None, *_REDUCED_AXIS):
        raise ValueError(f"per is {per!r}; use 'tensor', 'row' or 'column'")
    if block is not None and per not in (None, "column"):
        raise ValueError(f"per is {per!r}, but blocks run down columns; leave out per or block")
    block = None if block is None else read_block(block)
    array = as_array(x, "quantize's x")  # a plain "x" may not have gradients, but weights may
    values = finite_float32(array.numpy(), "x")
    axis = _REDUCED_AXIS[per or "tensor"] if block is None else -2
    if axis is not None and values.ndim < -axis:
        raise ValueError(
            f"x has shape {values.shape}; per={per!r} with block={block} needs {-axis} axes or more"
        )

    if calibration is None:
        data, grid = round_to_nearest(values, target, axis, block)
    elif values.ndim < 2 or per == "row":
        raise ValueError(
            f"calibration is for K×N weights, with a scale for the tensor, each column or each block; "
            f"x has shape {values.shape} and per is {per!r}"
        )
    else:
        gram = Gram.of(calibration, values.shape[-2])
        data, grid = round_with_feedback(values, target, axis, block, gram)
    if array.kind == "torch" and target.bits == 8:
        data = export(host_array(data), "torch").to(x.device)
    return Quantized(data, grid.scale, grid.zero_point, block=block)
