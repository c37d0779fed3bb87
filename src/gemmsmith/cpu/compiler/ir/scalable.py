"""Scalable vectors, whose length is a multiple of 128 bits that LLVM learns from `vscale_range`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ....core.fork import cached_property
from .types import BOOL, I64, Type
from .values import Value, call, constant, emit

GRANULE_BYTES = 16


@dataclass(frozen=True)
class Opaque(Type):
    """A type that generated code only passes along."""

    spelling: str = ""

    @cached_property
    def text(self) -> str:
        return self.spelling


def scalable(element: Type) -> Type:
    """One register of such elements."""
    return replace(element, lanes=GRANULE_BYTES // element.element.size, scalable=True)


def every_lane(vector: Type) -> Value:
    return constant(BOOL.like(vector), 1)


def vscale_range(vector_bytes: int) -> str:
    """The attribute that makes a fixed vector of this size the same as a scalable one."""
    return f"vscale_range({vector_bytes // GRANULE_BYTES},{vector_bytes // GRANULE_BYTES})"


def to_scalable(value: Value) -> Value:
    if value.type.scalable:
        return value
    type = scalable(value.type)
    name = f"llvm.vector.insert.{type.suffix}.{value.type.suffix}"
    return call(name, type, Value(type, "poison"), value, constant(I64, 0))


def to_fixed(value: Value, lanes: int) -> Value:
    if not value.type.scalable:
        return value
    type = value.type.element * lanes
    return call(f"llvm.vector.extract.{type.suffix}.{value.type.suffix}", type, value, constant(I64, 0))


def call_for_several(callee: str, type: Type, count: int, *arguments: Value) -> list[Value]:
    """Call an intrinsic that gives `count` vectors."""
    together = call(callee, Opaque("void", 0, spelling=f"{{{', '.join([type.text] * count)}}}"), *arguments)
    return [emit(type, f"extractvalue {together}, {index}") for index in range(count)]
