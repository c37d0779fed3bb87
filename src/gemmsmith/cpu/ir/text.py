"""The text of the function that is being written."""

from __future__ import annotations

from contextvars import ContextVar


class Body:
    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations  # shared by the module, keyed by symbol
        self.allocations: list[str] = []  # kept in the entry block, where LLVM promotes them to registers
        self.lines: list[str] = []
        self._names = 0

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

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def end(self, terminator: str) -> None:
        """Leave the block. Whatever follows goes in a block of its own, so that it is valid if unreachable."""
        self.lines += [terminator, f"{self.fresh('dead')}:"]


current: ContextVar[Body] = ContextVar("current")
body = current.get
