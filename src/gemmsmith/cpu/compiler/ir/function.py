"""Functions, and the module that holds them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .text import Body, body, current
from .types import PTR, VOID, Type
from .values import Operand, Value, call, coerce


class Function:
    def __init__(self, name: str, parameters: tuple[Type, ...], result: Type) -> None:
        self.address = Value(PTR, f"@{name}")
        self.arguments = [Value(type, f"%argument{index}") for index, type in enumerate(parameters)]
        self.result = result

    def __call__(self, *arguments: Operand) -> Value:
        typed = (coerce(value, own.type) for value, own in zip(arguments, self.arguments, strict=True))
        return call(self.address, self.result, *typed)


class Module:
    """Functions that are compiled together. `attributes` are LLVM's, and go on every function."""

    def __init__(self, attributes: str = "") -> None:
        self._attributes = attributes
        self._declarations: dict[str, str] = {}
        self._definitions: dict[str, str] = {}

    @contextmanager
    def function(
        self, name: str, *parameters: Type, result: Type = VOID, exported: bool = False, attributes: str = ""
    ) -> Iterator[Function]:
        """Define a function by the code that the block emits. One with a result must end in `give`."""
        function = Function(name, parameters, result)
        text = Body(self._declarations)
        previous = current.set(text)
        try:
            yield function
        finally:
            current.reset(previous)
        linkage = "" if exported else "internal "
        signature = f"{result.text} @{name}({', '.join(map(str, function.arguments))})"
        lines = "\n".join([*text.allocations, *text.lines, "ret void" if result is VOID else "unreachable"])
        self._definitions[name] = (
            f"define {linkage}{signature} nounwind {self._attributes} {attributes} {{\n{lines}\n}}"
        )

    def __str__(self) -> str:
        declared = (text for name, text in self._declarations.items() if name not in self._definitions)
        return "\n".join([*declared, *self._definitions.values()])


def stack(size: int) -> Value:
    """`size` bytes on the stack, aligned to a cache line."""
    return Value(PTR, body().allocate(f"[{size} x i8]", 64))
