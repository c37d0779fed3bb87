"""An operand as the real numbers it stands for."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.reference.expected import Array

NARROW_FLOATS = ("float32", "float16", "bfloat16")
_LEVELS = {"int8": 256, "uint8": 256, "int4": 16, "uint4": 16, "float8_e4m3fn": 0}
_INPUT_BLOCK = 32
# A kernel may divide by the scale or multiply by its reciprocal, so a value this near a tie goes either way.
_NEAR_TIE = 1e-4


class Parts(NamedTuple):
    """The fields of a `Quantized`, and accepted in its place."""

    data: Array
    scale: Any
    zero_point: Any = 0
    block: int | None = None
    offset: Any = 0
    order: Array | None = None


@dataclass(frozen=True)
class Operand:
    """real = scale · (data − zero_point) + offset, where a plain array has scale 1 and zero point 0."""

    data: Array
    scale: Array
    zero_point: Array
    quantized: bool = False
    blocked: bool = False  # its products are not summed as integers
    doubt: Array | float = 0.0  # how far the value that a kernel uses may be from `real`
    offset: Array | float = 0.0
    order: Array | None = None  # the column of `a` that each row is multiplied by

    @classmethod
    def of(cls, given: Any) -> "Operand":
        if not hasattr(given, "zero_point"):
            return cls(np.asarray(given), np.ones(()), np.zeros((), np.int64))
        data = np.asarray(given.data)
        scale: Array = np.asarray(given.scale, np.float64)
        zero_point, offset = (np.asarray(side, np.float64) for side in (given.zero_point, given.offset))
        if given.block is not None:
            block_of_row = np.arange(data.shape[-2]) // given.block
            scale, zero_point, offset = (
                side[..., block_of_row, :] if side.ndim > 1 and side.shape[-2] != 1 else side
                for side in (scale, zero_point, offset)
            )
        blocked = given.block is not None or data.dtype.name == "float8_e4m3fn"
        return cls(data, scale, zero_point, quantized=True, blocked=blocked, offset=offset, order=given.order)

    @property
    def type(self) -> str:
        return str(self.data.dtype.name)

    @property
    def has_levels(self) -> bool:
        """Whether the data is 8 or 4 bits wide, and so counts as quantised even as a plain array."""
        return self.type in _LEVELS

    @property
    def steps(self) -> Array:
        return np.asarray(self.data.astype(np.float64) - self.zero_point)

    @property
    def real(self) -> Array:
        return np.asarray(self.scale * self.steps + self.offset)

    @property
    def magnitude(self) -> Array:
        """The largest size that each element takes on its way through a kernel."""
        size = np.abs(self.data.astype(np.float64)) + np.abs(self.zero_point)
        # Zero points, and a shift by half the range for a missing sign, may be taken off after summing.
        return np.asarray(np.abs(self.scale) * (size + _LEVELS.get(self.type, 0) // 2) + np.abs(self.offset))

    @property
    def is_whole(self) -> bool:
        return bool(all(np.all(part % 1 == 0) for part in (self.steps, self.scale, self.offset)))

    def rounded_to(self, type_name: str, times: int = 1) -> "Operand":
        """This operand, allowing that a kernel may first round it to a 16-bit float."""
        bits, floor = {"float16": (11, 2.0**-24), "bfloat16": (8, 2.0**-126)}[type_name]
        real = self.real
        fits = (np.frexp(real)[0] * 2**bits % 1 == 0) & (np.frexp(self.scale)[0] * 2**bits % 1 == 0)
        doubt = np.where(fits, 0, times * 2.0**-bits * np.abs(real))
        underflow = floor * np.abs(self.steps) if self.quantized else floor
        tiny = (real != 0) & (np.minimum(np.abs(real), np.abs(self.scale)) < floor * 2**bits)
        return replace(self, doubt=np.where(np.isfinite(real), doubt + np.where(tiny, underflow, 0), 0))

    def quantized_by(self, group: str) -> "Operand":
        """This float operand in int8, with a scale for each "row" or "block" along the last axis."""
        real = self.real
        depth = real.shape[-1]
        if depth == 0:
            return self
        length = depth if group == "row" else _INPUT_BLOCK
        peaks = np.maximum.reduceat(np.abs(real), np.arange(0, depth, length), axis=-1)
        scale = np.repeat(peaks / 127, length, axis=-1)[..., :depth]
        exact = real / np.where(scale == 0, 1, scale)
        doubt = np.where(np.abs(exact % 1 - 0.5) < _NEAR_TIE, scale, 0)
        data = np.rint(np.nan_to_num(exact)).astype(np.int8)
        return Operand(data, scale, np.zeros((), np.int64), quantized=True, doubt=doubt)
