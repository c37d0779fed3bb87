"""The formula for complex results, whose two parts are judged as reals."""

from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.reference.expected import Array, Expected

_EPILOGUE_ROUNDINGS = 16


def expected_complex(
    a: Array,
    b: Array,
    alpha: float,
    addends: list[Array],
    gate: Array | None,
    dtype: np.dtype[Any],
    sums: Any,
) -> Expected:
    """(alpha · a @ b + the addends) · gate, where a @ b is summed in the type `sums`."""
    product, size = np.asarray(_widened(a) @ _widened(b)), np.asarray(_size(a) @ _size(b))
    if alpha == 0:
        product, size = np.zeros_like(product), np.zeros_like(size)
    precision = np.finfo(sums)
    unit = float(precision.eps) / 2
    # Each part is a sum of 2·K products, and the reference itself rounds as coarsely as complex128 does.
    roundings = 2 * a.shape[-1] * (2 if precision.bits == 64 else 1)
    error = abs(alpha) * roundings * (unit * size + float(precision.smallest_normal) * (size > 0))
    if all(np.all(_widened(side) == np.round(_widened(side))) for side in (a, b)):
        error = np.where(size * unit <= 1, 0, error)
    value = alpha * product.real + sum(map(_widened, addends), 0j)
    value = np.asarray(value + alpha * 1j * product.imag if np.iscomplexobj(product) else value)
    error = error + _EPILOGUE_ROUNDINGS * unit * (abs(alpha) * size + sum(map(_size, addends)))
    if gate is not None:
        value, error = value * _widened(gate), error * _size(gate)
    parts = np.stack([value.real, value.imag], axis=-1)
    error = np.where(np.isfinite(parts), np.nan_to_num(np.asarray(error))[..., None], 0)
    return replace(Expected.within(parts, error, np.finfo(dtype).dtype), dtype=dtype)


def _widened(values: Array) -> Array:
    return values.astype(np.complex128 if np.iscomplexobj(values) else np.float64)


def _size(values: Array) -> Array:
    wide = _widened(values)
    return np.asarray(np.abs(wide.real) + np.abs(wide.imag))
