"""Interleaving staged rows, for instructions that take a column of A: one unit from each of several rows.

It happens in place, by transposing squares of units. In a group of R rows, the column at unit u then lies in
row u % R, where that row's units from u − u % R were.
"""

from __future__ import annotations

from typing import NamedTuple

from ..compiler.ir import Type, Value, loop
from ..compiler.isa import Isa
from ..compiler.vectors import transpose
from .records import Work, entry_of


class Interleaving(NamedTuple):
    rows: int  # in a group; a power of two, whose units together fill a cache line at most
    unit_bytes: int

    def column(self, first_row: Value, stride: Value, unit: Value) -> Value:
        """The address of the column at the `unit`th unit; the next ones in its square are `stride` apart."""
        address: Value = first_row + (
            (unit & (self.rows - 1)) * stride + (unit & -self.rows) * self.unit_bytes
        )
        return address

    def apply(self, isa: Isa, work: Work, row_bytes: Value) -> None:
        """Rows that complete the last group hold anything, and reach only sums that are dropped."""
        side = min(self.rows, isa.vector_bytes // self.unit_bytes)
        type, stride = Type("unsigned", 8 * self.unit_bytes) * side, work.job.scratch.staged_stride

        def piece(square: Value, row: Value, unit: Value) -> list[Value]:
            return [square + ((row + i) * stride + unit * self.unit_bytes) for i in range(side)]

        with (
            loop(0, work.rows, self.rows) as group,
            loop(0, row_bytes, self.rows * self.unit_bytes) as offset,
            loop(0, self.rows, side) as near,
            loop(near, self.rows, side) as far,
        ):
            square = entry_of(work.a_rows, group) + work.a_offset + offset
            places = [piece(square, near, far), piece(square, far, near)][: 1 + (side < self.rows)]
            turned = [transpose([address.load(type) for address in place]) for place in places]
            for place, vectors in zip(reversed(places), turned, strict=True):
                for address, vector in zip(place, vectors, strict=True):
                    address.store(vector)
