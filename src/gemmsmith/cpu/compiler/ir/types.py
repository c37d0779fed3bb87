"""Types of generated values. Unlike LLVM's, integer types know their sign."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from ....core.dtypes import BFLOAT16, DType
from ....core.fork import cached_property

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}


@dataclass(frozen=True)
class Type:
    kind: Literal["signed", "unsigned", "float", "bfloat", "pointer", "void"]
    bits: int
    lanes: int = 0  # 0 for a scalar
    scalable: bool = False  # `lanes` is multiplied by the CPU's vscale

    @cache  # noqa: B019  (there are few types, and they live as long as the process)
    def __mul__(self, lanes: int) -> Type:
        """The same element, in a vector of `lanes`."""
        return replace(self, lanes=lanes)

    def like(self, other: Type) -> Type:
        """The same element, in as many lanes as `other` has."""
        return replace(self, lanes=other.lanes, scalable=other.scalable)

    @cached_property
    def element(self) -> Type:
        return Type(self.kind, self.bits)

    @cached_property
    def size(self) -> int:
        return self.bits * max(self.lanes, 1) // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind in ("float", "bfloat")

    @cached_property
    def text(self) -> str:
        if self.lanes:
            return f"<{'vscale x ' if self.scalable else ''}{self.lanes} x {self.element.text}>"
        if self.kind == "float":
            return _FLOAT_NAMES[self.bits]
        return {"bfloat": "bfloat", "pointer": "ptr", "void": "void"}.get(self.kind, f"i{self.bits}")

    @cached_property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        letter = {"float": "f", "bfloat": "bf"}.get(self.kind, "i")
        element = "p0" if self.kind == "pointer" else f"{letter}{self.bits}"
        return f"{'nx' if self.scalable else ''}v{self.lanes}{element}" if self.lanes else element


BOOL = Type("unsigned", 1)
I8, I16, I32, I64 = (Type("signed", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("unsigned", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
BF16 = Type("bfloat", 16)
PTR = Type("pointer", 64)
VOID = Type("void", 0)


def type_of(dtype: DType) -> Type:
    """The type of one element of a plain array; a 4-bit value fills a byte."""
    assert dtype.kind != "complex", "it is held as two parts"
    if dtype.kind == "bool":
        return U8
    return BF16 if dtype is BFLOAT16 else Type(dtype.kind, dtype.itemsize * 8)
