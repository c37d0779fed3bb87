"""Random full-range operands for one recipe, and a check of a sample of any contender's answer."""

import copy
import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.bench.model import read_matrix
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.workloads import Recipe

Array = NDArray[Any]

BLOCK = 32
UINT8_ZERO_POINT = 128
"""Of every uint8 operand and result, except the input of a plain integer product, which has none."""

# Operands repeat one random sequence, which is many times quicker than drawing every value. Its length is
# prime, so no two rows or columns repeat each other.
_POOL_LENGTH = 1_000_003
_SAMPLED_LINES = 24
_TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
"""The largest error, relative to the typical size of a sum."""
_QUANTIZED_INPUT_TOLERANCE = 4e-2


@cache
def _pool(dtype: str) -> Array:
    generator = np.random.default_rng(0)
    if dtype in ("int8", "uint8"):
        return generator.integers(256, size=_POOL_LENGTH, dtype=np.uint8).view(dtype)
    return _as_float(generator.random(_POOL_LENGTH, dtype=np.float32) * 2 - 1, dtype)


def _as_float(values: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        import ml_dtypes

        return values.astype(ml_dtypes.bfloat16)
    return values.astype(dtype, copy=False)


def _random(shape: tuple[int, ...], dtype: str, start: int) -> Array:
    pool = _pool(dtype)
    values = np.empty(math.prod(shape), pool.dtype)
    piece = np.roll(pool, -start) if start + values.size > pool.size else pool[start:]
    for offset in range(0, values.size, piece.size):
        values[offset : offset + piece.size] = piece[: values.size - offset]
    return values.reshape(shape)


def sample_lines(size: int, count: int = _SAMPLED_LINES) -> Array:
    """Both edges, where kernels go wrong most, and some lines between."""
    return np.unique([0, size - 1, *np.random.default_rng(size).integers(size, size=count)])


class Weights:
    """B and all that goes with it.

    `data` is K×N whatever its order in memory, except for 4-bit weights, which are laid out as ONNX Runtime's
    `MatMulNBits` takes them: (N, blocks, 16) bytes, with `scales` as (N, blocks) and a zero point of 8.
    """

    def __init__(self, recipe: Recipe, shape: Shape) -> None:
        self.recipe = recipe
        self.k, self.n, self.window = shape.k, shape.n, shape.window
        self.mixture = shape.mixture
        self.bias = _random((shape.n,), "float32", start=11) if recipe.bias else None
        self.zero_point = UINT8_ZERO_POINT if recipe.b == "uint8" else 0
        # Input and weights have scale 1 and a standard deviation of 74, and the result gets one of 40 steps.
        self.result_scale = float(np.float32(74 * 74 * math.sqrt(shape.k) / 40))
        self.scales: Array | None = None
        if recipe.b == "int4":
            blocks = -(-shape.k // BLOCK)
            self.data = _random((shape.n, blocks, BLOCK // 2), "uint8", start=101)
            # Models store these scales in float16.
            self.scales = (_random((shape.n, blocks), "float16", start=7) / 16 + 0.125).astype(np.float32)
            return
        if recipe.b == "int8" and recipe.a == "float32":
            self.scales = (_random((shape.n,), "float32", start=7) + 2) / 256
        if shape.stored and "float" in recipe.b:
            matrix = _as_float(read_matrix(shape.stored), recipe.b)
            self.data = np.array(matrix, order="F" if recipe.transposed else "C")
            return
        batch = (shape.batch,) if shape.batch > 1 else ()
        if shape.mixture:
            batch = (shape.mixture.experts,)
        if recipe.transposed:
            self.data = _random((*batch, shape.n, shape.k), recipe.b, start=101).swapaxes(-1, -2)
        else:
            self.data = _random((*batch, shape.k, shape.n), recipe.b, start=101)

    @property
    def filters(self) -> Array:
        """The weights of a convolution, as (KH, KW, C / groups, N)."""
        assert self.window
        return self.data.reshape(self.window.taps, self.window.taps, -1, self.n)

    def of_expert(self, expert: int) -> "Weights":
        one = copy.copy(self)
        one.data, one.mixture = self.data[expert], None
        return one

    def real_columns(self, batch: int, columns: Array) -> Array:
        if self.recipe.b == "int4":
            assert self.scales is not None
            pairs = self.data[columns]
            nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(columns), -1, BLOCK)
            real: Array = (nibbles - 8.0) * self.scales[columns, :, None]
            return real.reshape(len(columns), -1)[:, : self.k].T
        matrix = self.data[batch] if self.data.ndim == 3 else self.data
        real = matrix[:, columns].astype(np.float64) - self.zero_point
        return real if self.scales is None else real * self.scales[columns]


def random_input(recipe: Recipe, shape: Shape) -> Array:
    """A, or for a convolution one NHWC image."""
    if window := shape.window:
        return _random((1, window.image, window.image, window.channels), recipe.a, start=500_009)
    batch = (shape.batch,) if shape.batch > 1 else ()
    return _random((*batch, shape.m, shape.k), recipe.a, start=500_009)


def find_error(result: Array, a: Array, weights: Weights, shape: Shape) -> str | None:
    """Compare sampled rows and columns of `result` with float64 arithmetic; describe any difference."""
    if result.size != shape.batch * shape.m * shape.n:
        return f"the result has shape {result.shape}"
    recipe = weights.recipe
    rows, columns = sample_lines(shape.m), sample_lines(shape.n)
    planes = result.reshape(shape.batch, shape.m, shape.n)
    batches = sample_lines(shape.batch, count=2)
    actual = np.stack([planes[batch][np.ix_(rows, columns)].astype(np.float64) for batch in batches])
    left = np.stack([_real_rows(a, recipe, shape, batch, rows) for batch in batches])
    right = np.stack([weights.real_columns(batch, columns) for batch in batches])
    if shape.window and shape.window.groups > 1:
        # A depthwise filter is zero on every channel but its own.
        own = np.arange(shape.n)[:, None] == columns
        right = (right[:, :, None] * own).reshape(len(batches), -1, len(columns))
    expected = left @ right
    if weights.bias is not None:
        expected += weights.bias[columns]
    if recipe.requantize:
        expected = np.clip(np.rint(expected / weights.result_scale) + UINT8_ZERO_POINT, 0, 255)
        tolerance = 1.0
    elif recipe.a in _TOLERANCES:
        relative = _QUANTIZED_INPUT_TOLERANCE if recipe.quantize_input else _TOLERANCES[recipe.a]
        tolerance = relative * math.sqrt(np.mean(left**2 @ right**2))
    else:
        tolerance = 0.0
    if recipe.gelu:
        expected *= (1 + np.vectorize(math.erf)(expected / math.sqrt(2))) / 2
    errors = np.abs(actual - expected)
    wrong = np.count_nonzero(~(errors <= tolerance))
    return (
        f"{wrong} of {errors.size} sampled values are wrong, by up to {errors.max():.3g}" if wrong else None
    )


def _real_rows(a: Array, recipe: Recipe, shape: Shape, batch: int, rows: Array) -> Array:
    zero_point = UINT8_ZERO_POINT if recipe.requantize else 0
    window = shape.window
    if window is None:
        return np.asarray(a.reshape(shape.batch, shape.m, shape.k)[batch, rows], np.float64) - zero_point
    margin = (window.padding, window.padding)
    image = np.pad(a[0].astype(np.float64) - zero_point, (margin, margin, (0, 0)))
    tops, lefts = (index * window.stride for index in np.divmod(rows, window.outputs))
    corners = zip(tops, lefts, strict=True)
    return np.stack([image[y : y + window.taps, x : x + window.taps].ravel() for y, x in corners])
