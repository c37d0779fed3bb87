"""Random products of each kind, and a check that suits large ones."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import reference
from ..core.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT4, INT8, UINT8, DType
from ..core.quantized import BLOCK_UNIT, Quantized
from ..core.requantize import Requantize
from ..core.sizes import ceil_div

_PERIOD = 1_000_003  # drawing is slow, so values repeat; a prime period keeps every row and column different
_LINES_CHECKED = 32
_PEER_TOLERANCE = 0.05  # of the typical size of a result


class Kind(NamedTuple):
    """Integers have a bias and are requantised. Narrow weights have a scale for each column or block."""

    a: DType
    b: DType
    fast_math: bool = False
    activation: str | None = None  # with a bias
    gated: bool = False  # with a residual and a gate


KINDS = {
    "float32": Kind(FLOAT32, FLOAT32),
    "float16": Kind(FLOAT16, FLOAT16),
    "bfloat16": Kind(BFLOAT16, BFLOAT16),
    "int8": Kind(INT8, INT8),
    "fast-math": Kind(FLOAT32, FLOAT32, fast_math=True),
    "int8-weights": Kind(FLOAT16, INT8),
    "int4": Kind(FLOAT16, INT4),
    "float8": Kind(FLOAT8, FLOAT8),
    "float8-fast": Kind(FLOAT8, FLOAT8, fast_math=True),
    "float8-weights": Kind(FLOAT16, FLOAT8),
}


class Filter(NamedTuple):
    """A square filter over square images, padded by half its size."""

    images: int
    size: int
    taps: int
    stride: int
    groups: int = 1


@functools.cache
def _pool(dtype: DType) -> NDArray[Any]:
    random = np.random.default_rng(0)
    if dtype.is_float:
        return random.standard_normal(_PERIOD).astype(dtype.numpy)
    return random.integers(dtype.lowest, dtype.highest + 1, _PERIOD).astype(dtype.numpy)


class Sample:
    """Operands on the host, whose results have a typical size of about 1, or of 40 steps if requantised.

    `options` are keywords of a layer, and `terms` are those of its call.
    """

    def __init__(
        self, kind: Kind, m: int, n: int, k: int, batches: int = 1, filter: Filter | None = None
    ) -> None:
        self.kind, self.filter, self._random = kind, filter, np.random.default_rng([m, n, k])
        leading = (batches,) if batches > 1 else ()
        a_shape, b_shape, shape = (*leading, m, k), (*leading, k, n), (*leading, m, n)
        self.geometry: dict[str, Any] = {}
        if filter:
            images, size, taps, stride, groups = filter
            channels, outputs = k // taps**2, math.isqrt(m // images)
            a_shape, b_shape = (images, size, size, groups * channels), (taps, taps, channels, n)
            shape, self.geometry = (
                (images, outputs, outputs, n),
                {"stride": stride, "padding": taps // 2, "groups": groups},
            )
        self.scale: NDArray[np.float32] | None = None
        self.a_scale: NDArray[np.float32] | None = None
        self.block = BLOCK_UNIT if kind.b is INT4 else None
        self.a, self.b = (
            self._draw(a_shape, kind.a),
            self._draw(b_shape, kind.b, k**-0.5 if kind.b.bits > 8 else 1),
        )
        if kind.b.bits <= 8:
            scales = (*leading, ceil_div(k, self.block), n) if self.block else (n,)
            spread = _spread(kind.b) * math.sqrt(k)
            self.scale = (self._random.uniform(0.5, 1.5, scales) / spread).astype(np.float32)
        self.options: dict[str, Any] = {"fast_math": kind.fast_math}
        if not kind.a.is_float:
            self.options["bias"] = self._random.integers(-9999, 9999, n, np.int32)
            self.options["requantize"] = Requantize(_spread(kind.a) / 40, 3)
        elif kind.a is FLOAT8:
            self.a_scale = self._random.uniform(0.5, 1.5, (m, 1)).astype(np.float32)
            self.options["out_dtype"] = "bfloat16"
        elif kind.activation:
            self.options |= {"bias": self._draw((n,), kind.a), "activation": kind.activation}
        self.terms = {name: self._draw(shape, kind.a) for name in ("residual", "gate") if kind.gated}

    @property
    def nbytes(self) -> int:
        """The least that a product must read."""
        others = [self.a, *self.terms.values(), *([] if self.scale is None else [self.scale])]
        return self.b.size * self.kind.b.bits // 8 + sum(array.nbytes for array in others)

    def _draw(self, shape: tuple[int, ...], dtype: DType, factor: float = 1) -> NDArray[Any]:
        values = np.roll(_pool(dtype), self._random.integers(_PERIOD))[: math.prod(shape)]
        return np.resize(
            values if factor == 1 else (values.astype(np.float32) * factor).astype(dtype.numpy), shape
        )

    def input(self, data: Any, rows: Any = slice(None)) -> Any:
        """`a` as the library takes it, given its data, or that of some `rows`, wherever that is."""
        if self.a_scale is not None:
            return Quantized(data, self.a_scale[rows])
        return Quantized(data, 1.0, 128) if self.kind.a is UINT8 else data

    def weights(self, data: Any, columns: Any = slice(None)) -> Any:
        """Likewise `b`."""
        return data if self.scale is None else Quantized(data, self.scale[..., columns], block=self.block)

    def mismatch(self, result: NDArray[Any], peer: bool = False, bare: bool = False) -> str | None:
        """What is wrong with `result` where some rows and columns cross: the edges, and random ones.

        A `peer` may round more often than gemmsmith does, and a `bare` one gives only the sums.
        """
        grouped = self.filter and self.filter.groups > 1
        columns = np.arange(result.shape[-1]) if grouped else self._lines(result.shape[-1])
        rows = np.unique([0, len(result) - 1]) if self.filter else self._lines(result.shape[-2])

        def some_rows(array: NDArray[Any]) -> NDArray[Any]:
            return array[rows] if self.filter else array[..., rows, :]

        a, b = some_rows(self.a), self.b[..., columns]
        options: dict[str, Any] = self.options | {
            name: some_rows(term)[..., columns] for name, term in self.terms.items()
        }
        if "bias" in options:
            options["bias"] = options["bias"][columns]
        if bare:
            options = {}
        if bare and not self.kind.a.is_float:
            a = (a ^ 128).view(np.int8) if self.kind.a is UINT8 else a
        else:
            a, b = self.input(a, rows), self.weights(b, columns)
        expected = (reference.conv2d if self.filter else reference.matmul)(a, b, **self.geometry, **options)
        if peer and expected.dtype.kind not in "iu":
            slack = _PEER_TOLERANCE * (np.sqrt(np.mean(expected.value**2)) + np.abs(expected.value))
            expected = reference.Expected.within(expected.value, slack, result.dtype)
        return expected.mismatch(some_rows(result)[..., columns])

    def _lines(self, size: int) -> NDArray[np.int64]:
        return np.unique([0, size - 1, *self._random.integers(0, size, _LINES_CHECKED)])


def _spread(dtype: DType) -> float:
    """The standard deviation of the values that are drawn."""
    return 1.0 if dtype.is_float else 2**dtype.bits / math.sqrt(12)
