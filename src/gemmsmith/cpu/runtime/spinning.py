"""Waiting for another thread without sleeping."""

from __future__ import annotations

from ..compiler.ir import Value, Variable, when
from ..compiler.isa import Isa
from ..host import system

_POLITE_NANOSECONDS = 20_000  # after this, a spinning thread offers its core to others


class Spinner:
    def __init__(self, isa: Isa) -> None:
        self._isa, self._began, self._turns = isa, system.running().calls.now(), Variable(0)
        self.waited = Variable(0)

    def spin(self) -> Value:
        """Wait a moment; gives about how many nanoseconds have passed in all."""
        self._isa.pause()
        self._turns.add(1)
        with when(self._turns.value & 127 == 0):
            self.waited.set(system.running().calls.now() - self._began)
            with when(self.waited.value > _POLITE_NANOSECONDS):
                system.running().calls.yield_core()
        return self.waited.value
