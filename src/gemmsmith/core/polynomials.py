"""A polynomial that both GPU back ends use in place of a library's slow function."""

from __future__ import annotations

from collections.abc import Sequence

from .epilogue import Math, Value

# log₂(erfc(x / √2) / 2), highest power first. Fitted so that x times the tail is within 5e-7 on [0, 40].
LOG_TAIL = (-0.00047340966, 0.0070853536, -0.05182967, -0.45998952, -1.1507895, -1.0000373)


def polynomial(math: Math, x: Value, coefficients: Sequence[float]) -> Value:
    total: Value = coefficients[0]
    for coefficient in coefficients[1:]:
        total = math.fma(x, total, coefficient)
    return total
