"""Random products of each kind that the tuner and the benchmark time, and a check that suits large ones."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import reference
from ..core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, DType
from ..core.quantized import BLOCK_UNIT, Quantized
from ..core.requantize import Requantize
from .layout import divide_up

_PERIOD = 1_000_003  # drawing is slow, so values repeat; a prime period keeps every row and column different
_LINES_CHECKED = 48


class Workload(NamedTuple):
    a: DType
    b: DType
    fast_math: bool = False


WORKLOADS = {
    "float32": Workload(FLOAT32, FLOAT32),
    "float16": Workload(FLOAT16, FLOAT16),
    "bfloat16": Workload(BFLOAT16, BFLOAT16),
    "int8": Workload(INT8, INT8),  # with a bias, and requantised
    "fast-math": Workload(FLOAT32, FLOAT32, fast_math=True),
    "int8-weights": Workload(FLOAT16, INT8),  # a scale for each column
    "int4": Workload(FLOAT16, INT4),  # a scale for each block
}


def find_workload(name: str) -> Workload:
    if name not in WORKLOADS:
        raise ValueError(f"{name!r} is not a kind of product on OpenCL; use any of {', '.join(WORKLOADS)}")
    return WORKLOADS[name]


class Sample:
    """Host operands. `options` are keywords of `matmul`."""

    def __init__(self, workload: Workload, m: int, n: int, k: int, batches: int = 1) -> None:
        self._random = np.random.default_rng([m, n, k])
        leading = (batches,) if batches > 1 else ()
        self.workload = workload
        self.a, self.b = self._draw((*leading, m, k), workload.a), self._draw((*leading, k, n), workload.b)
        self.options: dict[str, Any] = {"fast_math": workload.fast_math}
        self._block = BLOCK_UNIT if workload.b is INT4 else None
        self._scale = None
        if not workload.b.is_float:
            shape = (*leading, divide_up(k, self._block), n) if self._block else (n,)
            self._scale = self._random.uniform(0.5, 1, shape).astype(np.float32) / workload.b.highest
        if workload.a is INT8:
            self.options["bias"] = self._random.integers(-9999, 9999, n, np.int32)
            self.options["requantize"] = Requantize(math.sqrt(k), 3)

    @property
    def nbytes(self) -> int:
        """The least that a product must read."""
        scales = 0 if self._scale is None else self._scale.nbytes
        return self.a.nbytes + self.b.size * self.workload.b.bits // 8 + scales

    def _draw(self, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
        count = min(math.prod(shape), _PERIOD)
        if dtype.is_float:
            return np.resize(self._random.uniform(-1, 1, count).astype(dtype.numpy), shape)
        levels = self._random.integers(dtype.lowest, dtype.highest + 1, count, np.int8)
        return np.resize(levels.astype(dtype.numpy), shape)

    def weights(self, data: Any, columns: Any = slice(None)) -> Any:
        """`b` as the library takes it, given its data, or that of some `columns`, wherever that is."""
        return data if self._scale is None else Quantized(data, self._scale[..., columns], block=self._block)

    def mismatch(self, result: NDArray[Any]) -> str | None:
        """What is wrong with `result` where some rows and columns cross: the edges, and random ones."""
        rows, columns = (
            np.unique([0, size - 1, *self._random.integers(0, size, _LINES_CHECKED)])
            for size in result.shape[-2:]
        )
        options = self.options | ({"bias": self.options["bias"][columns]} if "bias" in self.options else {})
        expected = reference.matmul(
            self.a[..., rows, :], self.weights(self.b[..., columns], columns), **options
        )
        return expected.mismatch(result[..., rows[:, None], columns])
