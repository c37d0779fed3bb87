"""Side data of the epilogue, worked out on the host. Each term is indexed by logical (batch, row, column)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .activation import clamp_bounds
from .arrays import Array, compact, host_array
from .epilogue import Epilogue, integer_working_type, real_working_type
from .options import Bias, Options
from .quantized import Scaling
from .requantize import Requantize, fixed_point_of, within_shift_range

# The caller's own arrays, which broadcast to the result and are read as they lie at each call. Each may be
# `out` itself, since an element is read before its place is written. "sums" are those of `Requantize.apply`.
ELEMENTWISE = ("residual", "gate", "sums")
_MADE = ("bias", "a_scale", "a_zero", "b_scale", "b_zero", "multiplier", "shift", "offset", "low", "high")
TERM_NAMES = (*_MADE, *ELEMENTWISE)
_SMALL_BIAS = 1 << 16  # elements; a larger bias is read as it is, to keep scratch bounded
_ONE = np.ones((), np.float32)
_SMALLEST, _LARGEST = float(np.finfo(np.float32).smallest_normal), float(np.finfo(np.float32).max)


class Terms(NamedTuple):
    """The terms of one call, and the parameters of its result if that is quantised.

    bias              in the epilogue's working type; if large or on the device, of any type and strides
    a_scale, b_scale  float32. Under `quantize_input="row"` the back end makes a_scale itself.
    a_zero, b_zero    int32; absent if all zero. Block parameters are not terms: they travel with `b`.
    multiplier        float32 μ, or int32 Q beside `shift`; off the exact path, the scale to divide by
    offset            of a stage that has one, in the multiplier's type
    low, high         the result's bounds less the stage's zero point; float32 if the multiplier is
    """

    arrays: dict[str, Array]
    result: Scaling | None


def make_terms(epilogue: Epilogue, a: Scaling | None, b: Scaling | None, options: Options) -> Terms:
    """The shapes of the terms depend only on the forms of the arguments, never on their values."""
    values: dict[str, NDArray[Any]] = {}
    if a is not None:
        if np.count_nonzero(a.scale <= 0):
            raise ValueError(f"a's scale holds {a.scale.min()}; it must be positive")
        if epilogue.a_scale:
            values["a_scale"] = a.scale
        if a.shifted:
            values["a_zero"] = a.zero_point
    if b is not None and b.block is None:
        if epilogue.b_scale:
            values["b_scale"] = b.scale
        if b.shifted:
            values["b_zero"] = b.zero_point
    result = None
    bounds = clamp_bounds(options.activation)
    if options.requantize is not None:
        with np.errstate(all="ignore"):
            a_scale, b_scale = a.scale if a else _ONE, b.scale if b else _ONE
            result = _add_requantisation(values, options.requantize, epilogue.exact, a_scale, b_scale, bounds)
    elif bounds and not epilogue.result.is_float:
        dtype = integer_working_type(epilogue)
        low, high = (min(max(bound, dtype.lowest), dtype.highest) for bound in bounds)
        if math.ceil(low) > math.floor(high):
            raise ValueError(f"activation 'clamp' has bounds {bounds}, which hold no integer")
        values["low"], values["high"] = (
            np.array(math.ceil(low), dtype.numpy),
            np.array(math.floor(high), dtype.numpy),
        )
    arrays = {name: host_array(np.asarray(term, order="C")) for name, term in values.items()}
    if epilogue.bias and options.bias:
        arrays["bias"] = _in_working_type(options.bias, epilogue)
    return Terms(arrays, result)


def _in_working_type(bias: Bias, epilogue: Epilogue) -> Array:
    if epilogue.result.is_complex:
        return bias.array
    dtype = epilogue.total if epilogue.bias == "sum" else real_working_type(epilogue)
    spec = bias.array.spec
    # A 16-bit result goes through the output stage, which widens a bias of that type for nothing.
    ready = spec.dtype is dtype or (spec.dtype is epilogue.result and spec.dtype.is_float)
    if not bias.array.on_host or (ready and not spec.swapped and not bias.convert):
        return bias.array
    values = compact(bias.array.numpy())
    if values.size > _SMALL_BIAS and not bias.convert:
        return bias.array
    with np.errstate(over="ignore"):
        return host_array(values.astype(dtype.numpy, order="C", copy=False))


def _add_requantisation(
    values: dict[str, NDArray[Any]],
    stage: Requantize,
    exact: bool,
    a_scale: NDArray[np.float32],
    b_scale: NDArray[np.float32],
    activation: tuple[float, ...] | None,
) -> Scaling:
    scale, zero = stage.scale, np.array(stage.zero_point, np.float64)
    if scale is None:
        real, zero = _add_factors(values, stage)
        quotient = np.where(real == 0, 1.0, a_scale.reshape(()) * b_scale.astype(np.float64) / real)
        scale = np.array(np.clip(quotient, -_LARGEST, _LARGEST), np.float32)
    elif not exact:
        values["multiplier"] = scale
    elif stage.rounding == "nearest_even":
        product = a_scale.reshape(()) * b_scale
        multiplier = product / scale
        if not (normal := (abs(product) >= _SMALLEST) & (abs(product) <= _LARGEST)).all():
            wide = a_scale.reshape(()) * b_scale.astype(np.float64) / scale
            multiplier = np.where(normal, multiplier, wide.astype(np.float32))
        # An infinite μ would turn a zero sum into NaN.
        values["multiplier"] = np.minimum(np.maximum(multiplier, -_LARGEST), _LARGEST)
    else:
        real = a_scale.reshape(()) * b_scale.astype(np.float64) / scale
        values["multiplier"], values["shift"] = within_shift_range(*fixed_point_of(real))

    low, high = (np.array(bound - stage.zero_point, np.float32) for bound in stage.bounds)
    if exact and activation:
        origin = zero - stage.zero_point
        ends = [np.nan_to_num(np.rint(np.float32(bound) / scale)) + origin for bound in activation]
        low, high = np.clip(np.minimum(*ends), low, high), np.clip(np.maximum(*ends), low, high)
    dtype = values["multiplier"].dtype
    values["low"], values["high"] = np.asarray(low, dtype), np.asarray(high, dtype)
    # b's scale may have leading axes of size one, which the result of a vector lacks.
    while scale.ndim and scale.shape[0] == 1:
        scale = scale.reshape(scale.shape[1:])
    return Scaling.of(scale, np.array(np.clip(zero, stage._dtype.lowest, stage._dtype.highest), np.int32))


def _add_factors(values: dict[str, NDArray[Any]], stage: Requantize) -> tuple[NDArray[Any], NDArray[Any]]:
    """For a stage without a scale. Gives the real multiplier, and the level nearest to a sum of zero."""
    multiplier, shift, offset = stage._factors["multiplier"], stage.shift, stage.offset
    real = multiplier.astype(np.float64)
    if offset is None:
        assert shift is not None
        values["multiplier"], values["shift"] = within_shift_range(multiplier, shift)
        return np.ldexp(real, -31 - shift), np.array(stage.zero_point)
    values |= stage._factors
    if shift is None:
        return real, np.rint(offset)
    real = np.ldexp(real, -shift)
    return real, np.rint(offset * real)
