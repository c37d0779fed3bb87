"""The frame of a step's `task` function, whose contract is in `program.py`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from ..compiler.ir import I64, PTR, Module, Record, Value, constant, give

_Job = TypeVar("_Job", bound=Record)


@contextmanager
def task_function(
    module: Module, record: type[_Job], name: str = "task"
) -> Iterator[tuple[_Job, Value, Value, Value]]:
    """Gives the step's record, the thread's scratch, the task's number, and whether the next one follows."""
    with module.function(name, PTR, PTR, I64, I64, result=I64, exported=True) as function:
        address, scratch, index, followed = function.arguments
        yield record(address, hoisted=True), scratch, index, followed
        give(constant(I64, 0))
