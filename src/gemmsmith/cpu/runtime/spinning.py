"""Waiting for another thread without sleeping."""

from __future__ import annotations

import time

from ..compiler.ir import I32, I64, Value, Variable, call, constant, stack, when
from ..compiler.isa import Isa

_POLITE_NANOSECONDS = 20_000  # after this, a spinning thread offers its core to others


class Spinner:
    def __init__(self, isa: Isa) -> None:
        self._isa, self._began, self._turns = isa, _now(), Variable(0)
        self.waited = Variable(0)

    def spin(self) -> Value:
        """Wait a moment; gives about how many nanoseconds have passed in all."""
        self._isa.pause()
        self._turns.add(1)
        with when(self._turns.value & 127 == 0):
            self.waited.set(_now() - self._began)
            with when(self.waited.value > _POLITE_NANOSECONDS):
                call("sched_yield", I32)
        return self.waited.value


def _now() -> Value:
    reading = stack(16)
    call("clock_gettime", I32, constant(I32, time.CLOCK_MONOTONIC), reading)
    nanoseconds: Value = reading.load(I64) * 1_000_000_000 + (reading + 8).load(I64)
    return nanoseconds
