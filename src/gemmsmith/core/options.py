"""The options that every operator shares, read and checked once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from .activation import Activation, as_activation
from .arrays import Array, as_array, compact
from .dtypes import DType, as_dtype
from .fast_math import FastMath, read_fast_math
from .requantize import Requantize

_LARGEST_FACTOR = 3.4028234663852886e38  # past it a float32 epilogue would multiply zero by infinity


class Bias(NamedTuple):
    array: Array
    bits: int  # an integer bias is less than 2**bits in magnitude; 0 for a float one
    convert: bool = False  # it is copied anyway, so it may be converted whatever its size

    @staticmethod
    def of(array: Array) -> Bias:
        dtype = array.spec.dtype
        if dtype.part.is_float or 0 in array.spec.shape:
            return Bias(array, 0)
        if not array.on_host:
            return Bias(array, dtype.bits)  # reading the values would make the host wait
        values = compact(array.numpy())
        return Bias(array, max(int(values.max()), -int(values.min())).bit_length())


class Options(NamedTuple):
    bias: Bias | None = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: Activation | None = None
    out_dtype: DType | None = None
    requantize: Requantize | None = None
    fast_math: FastMath = False
    quantize_input: str | None = None
    kernel: str | None = None

    def form(self) -> Hashable:
        """What a plan may depend on, apart from the bias's own description."""
        bias = self.bias and self.bias[1:]
        return (bias, self[1:5], self.requantize and self.requantize._form, self[6:])


def read_options(
    bias: Any,
    alpha: Any,
    beta: Any,
    activation: Any,
    out_dtype: Any,
    requantize: Any,
    fast_math: Any,
    quantize_input: Any,
    kernel: Any,
) -> Options:
    if requantize is not None and not isinstance(requantize, Requantize):
        raise TypeError(f"requantize is {requantize!r}; give a gs.Requantize")
    check_quantize_input(quantize_input)
    if kernel is not None and not isinstance(kernel, str):
        raise TypeError(f"kernel is {kernel!r}; give the .name of one of gs.kernels()")
    return Options(
        None if bias is None else Bias.of(as_array(bias, "bias")),
        _read_factor(alpha, "alpha"),
        _read_factor(beta, "beta"),
        as_activation(activation),
        None if out_dtype is None else as_dtype(out_dtype, "out_dtype"),
        requantize,
        read_fast_math(fast_math),
        quantize_input,
        kernel,
    )


def check_quantize_input(quantize_input: Any) -> None:
    if quantize_input not in (None, "row", "block"):
        raise ValueError(f"quantize_input is {quantize_input!r}; use 'row', 'block' or None")


def _read_factor(value: Any, argument: str) -> float:
    if type(value) is not float:
        single = getattr(value, "ndim", 0) == 0 and hasattr(value, "__float__")
        if not single or isinstance(value, str) or "complex" in str(getattr(value, "dtype", type(value))):
            raise TypeError(f"{argument} is {value!r}; give a single real number")
    if not abs(value) <= _LARGEST_FACTOR:
        raise ValueError(f"{argument} is {value}; give a finite number within the range of float32")
    return float(value)
