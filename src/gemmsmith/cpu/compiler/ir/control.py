"""Variables, loops and branches, written as `with` blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from .text import body
from .types import I64, PTR
from .values import Operand, Value, coerce


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register where it can."""

    def __init__(self, initial: Operand) -> None:
        self._type = initial.type if isinstance(initial, Value) else I64
        self._slot = Value(PTR, body().allocate(self._type.text, 16))
        self.set(initial)

    @property
    def value(self) -> Value:
        return self._slot.load(self._type)

    def set(self, value: Operand) -> None:
        self._slot.store(coerce(value, self._type))

    def add(self, amount: Operand) -> None:
        self.set(self.value + amount)


@contextmanager
def loop(start: Operand, stop: Operand, step: Operand = 1, *, lands: bool = False) -> Iterator[Value]:
    """`for index in range(start, stop, step)`, with the test at the bottom; `step` is positive.

    `lands` promises that the index meets `stop` exactly, which lets LLVM count with a pointer instead.
    """
    index = Variable(start)
    with when(index.value < stop), forever() as leave_if:
        yield index.value
        index.add(step)
        leave_if(index.value == stop if lands else index.value >= stop)


@contextmanager
def forever() -> Iterator[Callable[[Value], None]]:
    """Repeat the block. It receives a function that leaves the loop if a condition holds."""
    text = body()
    top, done = text.fresh("top"), text.fresh("done")

    def leave_if(condition: Value) -> None:
        onward = text.fresh("onward")
        text.lines.append(f"br {condition}, label %{done}, label %{onward}")
        text.start(onward)

    text.lines.append(f"br label %{top}")
    text.start(top)
    yield leave_if
    text.lines.append(f"br label %{top}")
    text.start(done)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    text = body()
    then, done = text.fresh("then"), text.fresh("done")
    text.lines.append(f"br {condition}, label %{then}, label %{done}")
    with _arm(then, done):
        yield
    text.start(done)


@contextmanager
def branch(condition: Value) -> Iterator[tuple[AbstractContextManager[None], AbstractContextManager[None]]]:
    """`with branch(c) as (then, otherwise):`, followed by a `with` block for each and nothing else."""
    text = body()
    then, otherwise, done = text.fresh("then"), text.fresh("otherwise"), text.fresh("done")
    text.lines.append(f"br {condition}, label %{then}, label %{otherwise}")
    yield _arm(then, done), _arm(otherwise, done)
    text.start(done)


def switch(value: Value, cases: Mapping[int, Callable[[], object]]) -> None:
    """Emit each case, and run the one for `value`; nothing runs for another value."""
    text = body()
    done = text.fresh("done")
    labels = {number: text.fresh("case") for number in cases}
    table = " ".join(f"{value.type.text} {number}, label %{label}" for number, label in labels.items())
    text.lines.append(f"switch {value}, label %{done} [{table}]")
    for number, emit_case in cases.items():
        with _arm(labels[number], done):
            emit_case()
    text.start(done)


@contextmanager
def _arm(label: str, done: str) -> Iterator[None]:
    body().start(label)
    yield
    body().lines.append(f"br label %{done}")
