"""D = activation(alpha · A·B + beta · bias + residual + previous) · gate."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.reference.activations import activate, limits
from gemmsmith.reference.complex_numbers import expected_complex
from gemmsmith.reference.expected import Array, Expected
from gemmsmith.reference.operand import NARROW_FLOATS, Operand
from gemmsmith.reference.rounding import requantize_reals, requantize_sums

# Scales, alpha, beta, the bias, the residual and the previous result are each rounded once and applied once.
_EPILOGUE_ROUNDINGS = 12
_SPLIT = 2.0**-13  # of each product, for the two roundings and the product that is left out
_FLOAT8_SUMS = 2.0**-9


@np.errstate(all="ignore")
def matmul(
    a: Any,
    b: Any,
    *,
    previous: Any = None,
    residual: Any = None,
    gate: Any = None,
    bias: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: Any = None,
    out_dtype: Any = None,
    requantize: Any = None,
    fast_math: Any = False,
    quantize_input: str | None = None,
    slack: Array | float = 0.0,
) -> Expected:
    """What `gemmsmith.matmul` must return for host arrays.

    `previous` is `out` before accumulating, and `slack` a further error that the sums are allowed.
    """
    left, right = Operand.of(a), Operand.of(b)
    if right.order is not None:
        left = replace(left, data=left.data[..., right.order])
    natural = result_type(left, right)
    if out_dtype is None and previous is not None:
        out_dtype = np.asarray(previous).dtype
    dtype = natural if out_dtype is None else dtype_named(out_dtype)
    bias = None if bias is None or beta == 0 else np.asarray(bias)

    if dtype.kind == "c":
        shape = _product_shape(left.data, right.data)
        addends = [_in_shape(term, shape) for term in (residual, previous) if term is not None]
        addends += [] if bias is None else [beta * bias.astype(np.complex128)]
        sums = natural if natural.kind == "c" else np.result_type(natural, dtype)
        gate = None if gate is None else _in_shape(gate, shape)
        return expected_complex(left.data, right.data, alpha, addends, gate, dtype, sums)
    if dtype.kind == "b":
        counts = _integer_sums(left, right, bias) + (
            0 if previous is None else _in_shape(previous, _product_shape(left.data, right.data))
        )
        return Expected.exactly(np.asarray(counts != 0))
    if requantize is not None:
        whole_bias = bias is None or bias.dtype.kind in "iu"
        exact_sums = left.has_levels and right.has_levels and not right.blocked
        product_scale = left.scale * (1 if right.blocked else right.scale)
        if right.data.ndim == 1 and product_scale.ndim:
            product_scale = product_scale[..., 0]  # the result has no column axis
        only_clamped = limits(activation) and alpha == beta == 1 and residual is None and gate is None
        if exact_sums and whole_bias and left.scale.size == 1 and only_clamped:
            return requantize_sums(_integer_sums(left, right, bias), product_scale, requantize, activation)
        if exact_sums and whole_bias and bias is not None:
            bias = bias * product_scale  # it counts steps of the sum, not real units
    elif dtype.kind in "iu":
        return _integer_result(_integer_sums(left, right, bias), previous, activation, dtype)

    precision = np.finfo(np.float64 if natural == np.float64 else np.float32)
    split = fast_math == "split" and left.type == right.type == "float32"
    fast_math = fast_math != "split" and bool(fast_math)
    left, right = _as_used(left, right, fast_math, quantize_input)
    product, size, error = _float_sums(left, right, precision)
    error = error + slack
    if split:  # a low piece may be flushed to zero, and an infinity has none
        flushed = 2.0**-126 * (np.abs(left.real) @ (right.real != 0) + (left.real != 0) @ np.abs(right.real))
        error, slack = error + _SPLIT * size + flushed, np.where(np.isinf(product), np.inf, slack)
    if left.type == right.type == "float8_e4m3fn":
        # Hopper sums runs of 128 such products in about 14 bits; under fast_math, the whole of K.
        runs = max(left.data.shape[-1] / 128, 1) if fast_math else 1
        error = error + _FLOAT8_SUMS * runs**0.5 * size
    if alpha == 0:
        product = size = error = np.zeros_like(product)
    terms = [] if bias is None else [beta * bias.astype(np.float64)]
    terms += [_like_result(term, product) for term in (residual, previous) if term is not None]
    value = np.asarray(alpha * product + sum(terms))
    size = abs(alpha) * size + sum(map(np.abs, terms))
    error = abs(alpha) * error + _EPILOGUE_ROUNDINGS * float(precision.eps) / 2 * size
    # Zero points taken off after summing turn an infinity into NaN.
    unsure = (right.has_levels & np.isinf(product)) | np.isinf(slack)
    value, error = activate(
        activation, value, np.where(unsure, np.inf, np.where(np.isfinite(value), error, 0))
    )
    if gate is not None:
        value, error = _gated(value, error, _like_result(gate, product), precision)
    if requantize is not None:
        return requantize_reals(value, error, product_scale, requantize)
    return Expected.within(value, error, dtype)


def _like_result(term: Any, product: Array) -> Array:
    return _in_shape(term, product.shape).astype(np.float64)


def _in_shape(term: Any, shape: tuple[int, ...]) -> Array:
    """It broadcasts to the result, or else has the result's rows split or merged."""
    values = np.asarray(term)
    return values.reshape(shape) if values.size == math.prod(shape) else values


def _product_shape(a: Array, b: Array) -> tuple[int, ...]:
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])


def _gated(value: Array, error: Array, gate: Array, precision: "np.finfo[Any]") -> tuple[Array, Array]:
    gated = np.asarray(value * gate)
    spread = error * np.abs(gate) * (1 + float(precision.eps)) + 2 * float(precision.eps) * np.abs(gated)
    # An infinite gate shows the sign of a value that may be all error.
    undefined = np.isinf(error) | (np.isinf(gate) & (np.abs(value) <= error) & (error > 0))
    spread = np.where(np.isfinite(gated), spread + float(precision.smallest_normal) * (gated != 0), 0)
    return gated, np.where(undefined, np.inf, spread)


def dtype_named(given: Any) -> np.dtype[Any]:
    if isinstance(given, str) and given in ("bfloat16", "float8_e4m3fn", "int4", "uint4"):
        import ml_dtypes  # slow to import, so only when one of its types is asked for

        given = getattr(ml_dtypes, given)
    dtype: np.dtype[Any] = np.dtype(given)
    return dtype if dtype.isnative else dtype.newbyteorder()


def result_type(a: Operand, b: Operand) -> np.dtype[Any]:
    if a.has_levels and b.has_levels:
        return np.dtype(np.float32 if a.quantized or b.quantized else np.int32)
    if a.type in NARROW_FLOATS and (b.has_levels or b.type in (a.type, "bool")):
        return dtype_named(a.type)
    if a.type in NARROW_FLOATS and b.type in NARROW_FLOATS:
        return np.dtype(np.float32)
    if (a.has_levels or a.type == "bool") and b.type == "bfloat16":
        return dtype_named(b.type)  # as NumPy has it for float16
    return np.result_type(*("float32" if side.type == "bfloat16" else side.type for side in (a, b)))


def _integer_sums(a: Operand, b: Operand, bias: Array | None) -> Array:
    """Σ (a − za)(b − zb) + bias, modulo 2⁶⁴."""
    if a.has_levels and b.has_levels:
        # Exact in float64 up to K = 2³⁷, and far quicker than NumPy's integer loop.
        sums = np.asarray(a.steps @ b.steps).astype(np.int64)
    else:
        wide = np.asarray(a.data.astype(np.int64) @ b.data.astype(np.int64))
        sums = wide if a.type == b.type == "bool" else wide.astype(result_type(a, b)).astype(np.int64)
    return sums if bias is None else np.asarray(sums + bias.astype(np.int64))


def _integer_result(sums: Array, previous: Any, activation: Any, dtype: np.dtype[Any]) -> Expected:
    if previous is not None:
        sums = sums + np.asarray(previous).astype(np.int64).reshape(sums.shape)
    whole_range = np.iinfo(dtype)
    low, high = (int(min(max(limit, whole_range.min), whole_range.max)) for limit in limits(activation) or ())
    return Expected.exactly(np.asarray(np.clip(sums.astype(dtype), low, high)))


def _as_used(a: Operand, b: Operand, fast_math: bool, quantize_input: str | None) -> tuple[Operand, Operand]:
    """The operands with every rounding that the contract allows before they are multiplied."""
    if quantize_input is not None:
        return a.quantized_by(quantize_input), b
    if b.has_levels and a.type in NARROW_FLOATS and (fast_math or a.type != "float32"):
        # A scale may be rounded, and then its product with the data.
        b = b.rounded_to("bfloat16" if fast_math else a.type, times=2)
    rounded = NARROW_FLOATS if fast_math else ("bfloat16",)
    a, b = (side.rounded_to("bfloat16") if side.type in rounded else side for side in (a, b))
    return a, b


def _float_sums(a: Operand, b: Operand, precision: "np.finfo[Any]") -> tuple[Array, Array, Array]:
    """A·B, the size of what was added to make it, and its worst error in any order of summing."""
    real_a, real_b = a.real, b.real
    product = np.asarray(real_a @ real_b)
    if a.has_levels and b.has_levels and not b.blocked and np.ndim(a.doubt) == 0:
        # A kernel sums these as integers, so the only error is the reference's own.
        return product, np.abs(product), real_a.shape[-1] * 2.0**-53 * (np.abs(real_a) @ np.abs(real_b))

    size = np.asarray(a.magnitude @ b.magnitude)
    unit, depth = float(precision.eps) / 2, real_a.shape[-1]
    # Two for each term where the reference itself rounds as coarsely as the kernel.
    roundings = depth * (2 if precision.bits == 64 else 1)
    error = roundings * (unit * size + float(precision.smallest_normal) * (size > 0))
    if a.is_whole and b.is_whole:
        error = np.where(size * unit <= 1, 0, error)  # no partial sum needs rounding
    doubt_a, doubt_b = np.broadcast_to(a.doubt, real_a.shape), np.broadcast_to(b.doubt, real_b.shape)
    if doubt_a.any() or doubt_b.any():
        error = error + doubt_a @ (np.abs(real_b) + doubt_b) + np.abs(real_a) @ doubt_b
    return product, size, error
