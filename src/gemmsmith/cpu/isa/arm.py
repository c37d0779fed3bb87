"""What the Arm instruction sets share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ..compiler.ir import I32, I64, VOID, Value, call, constant, shuffle, type_of, when
from ..compiler.isa import Isa
from ..compiler.vectors import part
from ..gemm.layout import Format
from ..gemm.multipliers import Multiplier

REGISTER_BYTES = 16
_FULL_BARRIER = 15


@dataclass(frozen=True)
class Arm(Isa):
    def enter_default_float_mode(self) -> Value:
        control, status = (call(f"llvm.aarch64.get.{name}", I64) for name in ("fpcr", "fpsr"))
        with when(control != 0):
            call("llvm.aarch64.set.fpcr", VOID, constant(I64, 0))
        saved: Value = control | (status << 32)
        return saved

    def restore_float_mode(self, saved: Value) -> None:
        control = saved & 0xFFFFFFFF
        with when(control != 0):
            call("llvm.aarch64.set.fpcr", VOID, control)
        # Entering or leaving streaming mode raises every exception flag.
        call("llvm.aarch64.set.fpsr", VOID, (saved >> 32) & 0xFFFFFFFF)

    def look_up_bytes(self, indices: Value, table: Sequence[int]) -> Value:
        def in_one_register(some: Value) -> Value:
            return call("llvm.aarch64.neon.tbl1.v16i8", some.type, constant(some.type, table), some)

        return by_register(in_one_register, indices)

    def pause(self) -> None:
        # `yield` does nothing on a core that runs one thread.
        call("llvm.aarch64.isb", VOID, constant(I32, _FULL_BARRIER))


NEON = Arm("neon", "aarch64", ("neon",), vector_bytes=REGISTER_BYTES, registers=32, converts_half=True)


@dataclass(frozen=True)
class ByLane(Multiplier):
    """Load 16 bytes of each row at once, and multiply by one lane after another: a broadcast costs a pipe."""

    a_by_lane: ClassVar[bool] = True

    def read_row(self, start: Value, count: int) -> Callable[[int], Value]:
        unit = type_of(self.a) if self.depth == 1 else I32
        together = math.gcd(REGISTER_BYTES // unit.size, count // self.depth)
        if together == 1:
            return super().read_row(start, count)

        @functools.cache
        def segment(index: int) -> Value:
            address: Value = start + index * together * unit.size
            return address.load(unit * together)

        def lane(offset: int) -> Value:
            index, within = divmod(offset // self.depth, together)
            return shuffle(segment(index), None, [within] * self.lanes)

        return lane

    def widen(self, units: Value, weights: Format, part: int, zeros: Value | None) -> Value:
        """Weights that are stored for a matrix instruction have two words to a column; take one."""
        layout = weights.layout
        if layout.group > 1 and layout.unit_bytes == 8:
            word, part = divmod(part, layout.group // 2 // self.depth)
            units = shuffle(units.view(I32), None, range(word, 2 * layout.width, 2))
            weights = weights._replace(layout=layout._replace(group=layout.group // 2))
        return super().widen(units, weights, part, zeros)


def by_register(operation: Callable[..., Value], *vectors: Value) -> Value:
    """Apply a NEON intrinsic to vectors of any number of registers."""
    if vectors[0].type.size == REGISTER_BYTES:
        return operation(*vectors)
    low, high = (by_register(operation, *(half(vector, side) for vector in vectors)) for side in (0, 1))
    return shuffle(low, high, range(2 * low.type.lanes))


def half(vector: Value, side: int) -> Value:
    lanes = vector.type.lanes // 2
    return part(vector, side * lanes, lanes)
