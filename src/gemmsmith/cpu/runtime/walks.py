"""How a step finds an array's batches and rows, whatever its strides."""

from __future__ import annotations

from typing import Any

from ...core import geometry
from ..compiler.ir import I64, PTR, Contents, Field, Nested, Record, Table, Value, Variable, loop


class Walk(Record):
    """`core.geometry.Walk`: the outermost stride, and the (size, stride) of other axes, innermost first."""

    fixed = True
    stride = Field()
    inner_count = Field()
    inner = Table()

    @staticmethod
    def encode(walk: geometry.Walk) -> Contents:
        inner = walk.axes[:0:-1]
        return Walk.of(
            stride=walk.axes[0][1] if walk.axes else 0,
            inner_count=len(inner),
            inner=[number for axis in inner for number in axis],
        )

    def offset(self, index: Value) -> Value:
        total, rest = Variable(0), Variable(index)
        with loop(0, self.inner_count) as axis:
            size, stride = ((self.inner + (axis * 16 + part)).load(I64) for part in (0, 8))
            total.add(rest.value % size * stride)
            rest.set(rest.value // size)
        offset: Value = total.value + rest.value * self.stride
        return offset


class Access(Record):
    """`core.geometry.Access`, with the address of the first element."""

    fixed = True
    start = Field(PTR)
    batch = Nested(Walk)
    rows = Nested(Walk)
    step = Field()

    @staticmethod
    def encode(access: geometry.Access, start: Any) -> Contents:
        return Access.of(
            start=start, batch=Walk.encode(access.batch), rows=Walk.encode(access.rows), step=access.step
        )
