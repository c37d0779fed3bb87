"""Winograd's transforms for three taps, from the points 0, ∞ and pairs ±p.

They are polynomial interpolation, transposed. A pair's two rows share their even and their odd terms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..compiler.ir import Value, intrinsic


class Transform(NamedTuple):
    pairs: tuple[float, ...]

    @property
    def outputs(self) -> int:
        """Along each side of a tile."""
        return 2 * len(self.pairs)

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    def of_filters(self, taps: NDArray[np.float32], out: NDArray[np.float32]) -> None:
        """Along the first axis."""
        first, middle, last = taps
        out[0], out[-1] = first / math.prod(-p * p for p in self.pairs), last
        for p, plus, minus in zip(self.pairs, out[1:-1:2], out[2:-1:2], strict=True):
            scale = 1 / (2 * p * p * math.prod(p * p - q * q for q in self.pairs if q != p))
            even, odd = (first + p * p * last) * scale, middle * (p * scale)
            np.add(even, odd, out=plus)
            np.subtract(even, odd, out=minus)

    def of_inputs(self, x: Sequence[Value]) -> list[Value]:
        paired = []
        for p in self.pairs:
            others = _with_roots(q * q for q in self.pairs if q != p)
            even, odd = (_combine(others, x[start:-1:2]) for start in (2, 1))
            paired += [_combine((sign * p, 1), (odd, even)) for sign in (1, -1)]
        every = _with_roots(p * p for p in self.pairs)
        return [_combine(every, x[0::2]), *paired, _combine(every, x[1::2])]

    def of_products(self, x: Sequence[Value]) -> list[Value]:
        pairs = list(zip(x[1:-1:2], x[2:-1:2], strict=True))
        by_parity = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
        ends = {0: [x[0]], self.outputs - 1: [x[-1]]}
        return [
            _combine(
                [*(p**power for p in self.pairs), *[1] * (power in ends)],
                [*by_parity[power % 2], *ends.get(power, [])],
            )
            for power in range(self.outputs)
        ]


F2 = Transform((1.0,))
# Points near 1, whose powers are exact in float32, give a quarter of the error of the usual ±1 and ±2.
F4 = Transform((0.625, 1.5))


def on_both_axes(
    along: Callable[[Sequence[Value]], list[Value]], element: Callable[[int, int], Value], size: int
) -> Iterable[list[Value]]:
    """The lines of a transformed square. Each is emitted when it is asked for, which saves registers."""
    columns = [along([element(row, column) for row in range(size)]) for column in range(size)]
    return map(along, zip(*columns, strict=True))


def _with_roots(roots: Iterable[float]) -> list[float]:
    """A polynomial's coefficients, lowest power first."""
    return [float(c) for c in np.atleast_1d(np.poly(list(roots)))[::-1]]


def _combine(factors: Sequence[float], values: Sequence[Value]) -> Value:
    """Σ factor · value, from the last."""
    (factor, total), *rest = reversed(list(zip(factors, values, strict=True)))
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = intrinsic("fmuladd", value, factor, total)
    return total
