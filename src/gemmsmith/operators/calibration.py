"""Rounding weights so that their product with sample inputs stays close: error feedback, as in GPTQ.

With errors E = W − Ŵ, the product's squared error is the trace of Eᵀ·XᵀX·E. Write XᵀX as U·D·Uᵀ, with U upper
triangular and ones on its diagonal; the error is then the sum over k of D[k] · |(UᵀE)[k]|². Row k of UᵀE has
only rows 0 to k of E in it. So rows are rounded in turn, each after adding what the earlier ones left.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import as_array
from ..core.dtypes import DType
from ..core.quantize import Floats, Grid, finite_float32, in_blocks, range_along, round_to_nearest
from .matmul import matmul

_DAMPING = 0.01  # of the mean of XᵀX's diagonal, as in GPTQ
_SHRINKAGE = 0.25  # of each diagonal entry, with as many samples as K; few samples show chance correlations
_NARROWINGS = (1.0, 0.96, 0.92, 0.88, 0.84)  # of a group's range, trading its extremes for finer steps
_ROWS_TOGETHER = 32  # that get the earlier rows' errors in one product
_COLUMNS_TOGETHER = 4096


class _Factors(NamedTuple):
    order: NDArray[np.intp]  # of rounding: the largest inputs first, while most rows are left to make up
    feedback: Floats  # Uᵀ, in that order
    cost: Floats  # D, by row of the weights


class Gram:
    """XᵀX of a layer's inputs, summed over any number of batches. `quantize` takes it as `calibration`."""

    def __init__(self, depth: int) -> None:
        self._sums = np.zeros((depth, depth), np.float32)
        self._factors: _Factors | None = None
        self.samples = 0

    @staticmethod
    def of(calibration: Any, depth: int) -> Gram:
        gram = calibration
        if not isinstance(gram, Gram):
            gram = Gram(depth)
            gram.add(calibration)
        if len(gram._sums) != depth or (depth and not gram.samples):
            raise ValueError(
                f"calibration has {gram.samples} samples of {len(gram._sums)} values; "
                f"it needs at least one, of K = {depth}"
            )
        return gram

    def add(self, inputs: Any) -> None:
        values, depth = as_array(inputs, "calibration").numpy(), len(self._sums)
        if values.shape[-1:] != (depth,):
            raise ValueError(f"calibration has shape {values.shape}; its last axis must be K = {depth}")
        if values.size:
            rows = finite_float32(values, "calibration").reshape(-1, depth)
            matmul(rows.T, rows, out=self._sums, accumulate=True)
            self.samples += len(rows)
            self._factors = None

    def factors(self) -> _Factors:
        """Kept, for layers that share their input."""
        if self._factors is None:
            self._factors = self._factorize()
        return self._factors

    def _factorize(self) -> _Factors:
        energy = self._sums.diagonal().astype(np.float64)
        if not np.isfinite(energy).all():
            raise ValueError("calibration holds values whose squares overflow float32; scale it down")
        backwards = np.argsort(energy, kind="stable")
        damped = self._sums[np.ix_(backwards, backwards)].astype(np.float64)
        shrinkage = _SHRINKAGE * min(len(energy) / self.samples, 1)
        np.fill_diagonal(damped, energy[backwards] * (1 + shrinkage) + _DAMPING * (energy.mean() or 1))
        # Cholesky's lower factor of the reversed matrix is, reversed again, an upper one.
        upper = np.linalg.cholesky(damped)[::-1, ::-1]
        pivots, order = upper.diagonal(), backwards[::-1]
        cost = np.empty(len(order), np.float32)
        cost[order] = (pivots / pivots.max()) ** 2
        return _Factors(order, (upper / pivots).T.astype(np.float32, order="C"), cost)


def round_with_feedback(
    values: Floats, dtype: DType, axis: int | None, block: int | None, gram: Gram
) -> tuple[NDArray[Any], Grid]:
    """As `round_to_nearest`."""
    if not values.size:
        return round_to_nearest(values, dtype, axis, block)
    *batch, depth, columns = values.shape
    factors, span = gram.factors(), block or depth
    data = np.empty(values.shape, dtype.numpy)
    scale = np.empty((*batch, -(-depth // span), columns), np.float32)
    zero_point = np.empty(scale.shape, np.int32)
    shared = Grid.spanning(*range_along(values, None), dtype) if axis is None else None
    for matrix in np.ndindex(*batch):
        for start in range(0, columns, _COLUMNS_TOGETHER):
            part = (*matrix, slice(None), slice(start, start + _COLUMNS_TOGETHER))
            weights = np.ascontiguousarray(values[part])
            _, scale[part], zero_point[part] = shared or _best_grid(weights, dtype, span, factors.cost)
            data[part] = _round_in_turn(weights, Grid(dtype, scale[part], zero_point[part]), span, factors)
    return data, shared or Grid(
        dtype, scale, zero_point if dtype.kind == "unsigned" else np.zeros((), np.int32)
    )


def _best_grid(weights: Floats, dtype: DType, span: int, cost: Floats) -> Grid:
    """For each block, the range whose rounding errors cost least."""
    blocks, costs = in_blocks(weights, span), in_blocks(cost[:, None], span).swapaxes(1, 2)
    low, high = range_along(blocks, -2)
    least, best = np.full(low.shape, np.inf, np.float32), Grid.spanning(low, high, dtype)
    for narrowing in _NARROWINGS if dtype.bits == 4 else ():
        grid = Grid.spanning(low * narrowing, high * narrowing, dtype)
        grid = grid._replace(scale=_in_16_bits(grid.scale))
        with np.errstate(over="ignore"):
            errors = matmul(costs, np.square(grid.real(grid.nearest(blocks)) - blocks))
        better, least = errors < least, np.minimum(errors, least)
        best = Grid(dtype, *(np.where(better, new, old) for new, old in zip(grid[1:], best[1:], strict=True)))
    return Grid(dtype, best.scale[:, 0], np.broadcast_to(best.zero_point, low.shape)[:, 0])


def _in_16_bits(scale: Floats) -> Floats:
    """Rounded to bfloat16, which has float32's range and packs into half the bytes."""
    rounded = ((scale.view(np.uint32) + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)
    return np.where(rounded == 0, scale, rounded)


def _round_in_turn(weights: Floats, grid: Grid, span: int, factors: _Factors) -> Floats:
    order, feedback, _ = factors
    levels, errors = np.empty_like(weights), np.empty_like(weights)
    for start in range(0, len(order), _ROWS_TOGETHER):
        stop = start + _ROWS_TOGETHER
        wanted = weights[order[start:stop]] + matmul(feedback[start:stop, :start], errors[:start])
        for turn, (row, target) in enumerate(zip(order[start:stop].tolist(), wanted, strict=True), start):
            own = Grid(grid.dtype, grid.scale[row // span], grid.zero_point[row // span])
            levels[row] = own.nearest(target + matmul(feedback[turn, start:turn], errors[start:turn]))
            np.subtract(weights[row], own.real(levels[row]), out=errors[turn])
    return levels
