"""The text of the function that is being written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class Body:
    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations  # shared by the module, keyed by symbol
        self.allocations: list[str] = []  # kept in the entry block, where LLVM promotes them to registers
        self.lines: list[str] = []
        self._names = 0
        self.hoisted: dict[tuple[str, int, str], Any] = {}  # by address, offset and type

    def fresh(self, prefix: str = "%v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def assign(self, instruction: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def allocate(self, what: str, alignment: int) -> str:
        name = self.fresh()
        self.allocations.append(f"{name} = alloca {what}, align {alignment}")
        return name

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit into the entry block, where only the arguments and what came from them there exist."""
        lines, self.lines = self.lines, self.allocations
        try:
            yield
        finally:
            self.lines = lines

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def end(self, terminator: str) -> None:
        """Leave the block. What follows gets a block of its own, so that it is valid if unreachable."""
        self.lines += [terminator, f"{self.fresh('dead')}:"]


current: ContextVar[Body] = ContextVar("current")
body = current.get
