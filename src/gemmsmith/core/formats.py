"""The table of weight formats, which packers, kernels, saved files and `verify` all read.

A weight is a code, which stands for a level. Its real value is `scale · (level − zero) + offset`. Codes are
the data; all else is a field, with one entry for each run of values down a column.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import gguf_blocks
from .dtypes import FLOAT8, INT4, INT8, UINT4, UINT8, DType
from .fork import cached_property
from .gguf_blocks import Source

BLOCK_UNIT = 32  # kernels step along K by this many values; a block is a multiple of it, or else half of it
SHORT_BLOCK = BLOCK_UNIT // 2

Fields = Mapping[str, NDArray[Any]]  # by name, each (…, ⌈K / span⌉, N) or a scalar

# NumPy's type for the bits of each kind of entry. An "exponent" e stands for 2^(e − 128).
_CARRIERS = {"float32": "f4", "float16": "f2", "bfloat16": "u2", "exponent": "u1"}
_CARRIERS |= {"int8": "i1", "uint8": "u1", "bits": "u4"}
_FLOAT_KINDS = ("float32", "float16", "bfloat16")


class Field(NamedTuple):
    name: str
    kind: str
    span: int = 0  # values down a column that share an entry; 0 stands for the caller's block

    @property
    def carrier(self) -> np.dtype[Any]:
        return np.dtype(_CARRIERS[self.kind])

    def decode(self, entries: NDArray[Any]) -> NDArray[np.float32]:
        if self.kind == "bfloat16":
            return np.asarray(entries.astype(np.uint32) << 16).view(np.float32)
        if self.kind == "exponent":
            return _POWERS_OF_TWO.take(entries.T).T
        return entries.astype(np.float32, copy=False)

    def encode(self, values: NDArray[Any]) -> NDArray[Any]:
        """For values that it holds exactly."""
        if self.kind == "bfloat16":
            return np.asarray(values.view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(self.carrier, copy=False)


_POWERS_OF_TWO: NDArray[np.float32] = np.append(
    np.ldexp(np.float32(1), np.arange(-128, 127)), np.float32("nan")
)


@dataclass(frozen=True)
class WeightFormat:
    name: str
    dtype: DType  # of the data. Codes of 5 or 6 bits have their low four there, and the rest in `high`.
    levels: Sequence[int]  # by code, from the lowest of `dtype`; empty if the data is its own level
    scale: tuple[
        Field, ...
    ] = ()  # its factors; none if it is constant along K, and so applied after the sums
    offset: tuple[Field, ...] = ()
    zero: Field | None = None
    ordered: bool = False  # the rows are sorted into their blocks, so A's columns must be gathered to match
    source: Source | None = field(default=None, repr=False, compare=False)  # in a GGUF file

    @property
    def bits(self) -> int:
        return max(self.dtype.bits, (len(self.levels) - 1).bit_length())

    @cached_property
    def high(self) -> Field | None:
        """Words in which byte i has the bits of values i, i + 4, i + 8 and so on, lowest first."""
        extra = self.bits - self.dtype.bits
        return Field("high", "bits", BLOCK_UNIT // extra) if extra else None

    @property
    def looks_up(self) -> bool:
        """Whether the levels are unevenly spaced."""
        return bool(self.levels) and not isinstance(self.levels, range)

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        return tuple(each for each in (*self.scale, *self.offset, self.zero, self.high) if each)

    @property
    def block(self) -> int:
        """The values that share a scale, or 0 if that is the caller's choice."""
        return min((factor.span for factor in self.scale), default=0)

    @property
    def step_block(self) -> int:
        """The values that share a scale within one of a kernel's steps."""
        return min(self.block or BLOCK_UNIT, BLOCK_UNIT)

    @property
    def fractional(self) -> bool:
        return self.zero is not None and self.zero.kind in _FLOAT_KINDS

    @property
    def plain(self) -> bool:
        """Whether the public constructor of `Quantized` could have made such weights."""
        unusual = self.high or self.looks_up or self.offset or self.fractional or self.ordered
        return not unusual and self.block != SHORT_BLOCK

    def holding(self, block: int | None, scale: str, zero: str | None, ordered: bool = False) -> WeightFormat:
        """An open row, with these kinds of entry."""
        span = SHORT_BLOCK if block == SHORT_BLOCK else 0
        if scale not in _FLOAT_KINDS or zero not in (None, self.whole_zero, *_FLOAT_KINDS):
            raise ValueError(f"{self} weights cannot have scales of {scale} and zero points of {zero}")
        return replace(
            self,
            scale=(Field("scale", scale, span),) if block else (),
            zero=Field("zero", zero, span) if zero else None,
            ordered=ordered,
        )

    @property
    def whole_zero(self) -> str:
        return "int8" if self.dtype.kind == "signed" else "uint8"

    def described(self) -> dict[str, Any]:
        """For `read_format`."""
        if self.source:
            return {"name": self.name}
        scale = self.scale[0].kind if self.scale else "float32"
        return {
            "name": self.name,
            "scale": scale,
            "zero": self.zero and self.zero.kind,
            "ordered": self.ordered,
        }

    def levels_of(self, data: NDArray[Any], fields: Fields) -> NDArray[Any]:
        if not (self.high or self.looks_up):
            return data
        codes = data.view(np.uint8) & 15
        if self.high:
            codes |= gguf_blocks.spread_high_bits(fields["high"], self.bits - 4) << 4
        return np.array(self.levels, np.int8).take(codes)

    def product(self, factors: tuple[Field, ...], fields: Fields) -> NDArray[np.float32]:
        """A scale or an offset, for each block. It is exact, since all factors but one are small integers."""
        total, *others = (factor.decode(fields[factor.name]) for factor in factors)
        for factor, values in zip(factors[1:], others, strict=True):
            total = total * values.swapaxes(-1, -2).repeat(factor.span // self.block, -1).swapaxes(-1, -2)
        return total

    def __str__(self) -> str:
        remarks = {
            " in blocks of 16": not self.source and self.block == SHORT_BLOCK,
            " with fractional zero points": self.fractional,
            " in GPTQ's act-order": self.ordered,
        }
        return self.name + "".join(remark for remark, holds in remarks.items() if holds)


_SCALE, _OFFSET = (Field("scale", "float16", 32),), (Field("offset", "float16", 32),)


def _two_level(name: str, kind: str, block: int = 32) -> tuple[Field, ...]:
    return Field(f"{name}_steps", kind, block), Field(name, "float16", 256)


_K_SCALE, _K_OFFSET = _two_level("scale", "uint8"), _two_level("offset", "uint8")
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

FORMATS = {
    row.name: row
    for row in (
        # Open rows, whose block and kinds of entry are the caller's: see `holding`.
        WeightFormat("int8", INT8, range(-128, 128)),
        WeightFormat("uint8", UINT8, range(256)),
        WeightFormat("int4", INT4, range(-8, 8)),
        WeightFormat("uint4", UINT4, range(16)),
        WeightFormat("float8_e4m3fn", FLOAT8, ()),
        WeightFormat("Q4_0", INT4, range(-8, 8), _SCALE, source=gguf_blocks.Q4_0),
        WeightFormat("Q4_1", UINT4, range(16), _SCALE, _OFFSET, source=gguf_blocks.Q4_1),
        WeightFormat("Q5_0", UINT4, range(-16, 16), _SCALE, source=gguf_blocks.Q5_0),
        WeightFormat("Q5_1", UINT4, range(32), _SCALE, _OFFSET, source=gguf_blocks.Q5_1),
        WeightFormat("Q8_0", INT8, range(-128, 128), _SCALE, source=gguf_blocks.Q8_0),
        WeightFormat("Q4_K", UINT4, range(16), _K_SCALE, _K_OFFSET, source=gguf_blocks.Q4_K),
        WeightFormat("Q5_K", UINT4, range(32), _K_SCALE, _K_OFFSET, source=gguf_blocks.Q5_K),
        WeightFormat("Q6_K", UINT4, range(-32, 32), _two_level("scale", "int8", 16), source=gguf_blocks.Q6_K),
        WeightFormat("IQ4_NL", UINT4, _NON_LINEAR, _SCALE, source=gguf_blocks.IQ4_NL),
        WeightFormat("IQ4_XS", UINT4, _NON_LINEAR, _two_level("scale", "int8"), source=gguf_blocks.IQ4_XS),
        WeightFormat(
            "MXFP4", UINT4, _DOUBLED_E2M1, (Field("scale", "exponent", 32),), source=gguf_blocks.MXFP4
        ),
    )
}


def read_format(description: Mapping[str, Any], block: int | None) -> WeightFormat:
    """The inverse of `described`. Damaged input raises ValueError, TypeError or KeyError."""
    row = FORMATS[description["name"]]
    if not row.source:
        row = row.holding(block, description["scale"], description["zero"], bool(description["ordered"]))
    if (row.block and block != row.block) or not (row.plain or block) or (row.zero and not row.levels):
        raise ValueError(f"{row} weights cannot have block={block}")
    return row


def narrowest_kind(values: NDArray[np.float32]) -> str:
    """The smallest kind of entry that holds these exactly. Most scales were 16 bits wide at their source."""
    used = int(np.bitwise_or.reduce(values.view(np.uint32), axis=None))
    with np.errstate(over="ignore"):
        if used & 0x1FFF == 0 and np.array_equal(values.astype(np.float16), values):
            return "float16"
    return "float32" if used & 0xFFFF else "bfloat16"
