"""Completing a symmetric result, as a kind of step: the lower triangle is copied over the upper."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ..compiler.ir import (
    Field,
    Module,
    Nested,
    Record,
    Type,
    loop,
    maximum,
    minimum,
)
from ..compiler.isa import Isa
from ..runtime.tasks import task_function
from ..runtime.walks import Access

BAND = 32  # columns of the upper triangle in a task
_ROWS_TOGETHER = 8  # that are read side by side; more would evict each other at a round stride


class Triangle(Record):
    fixed = True
    n = Field()
    bands = Field()
    out = Nested(Access)  # with evenly spaced rows


@dataclass(frozen=True)
class Reflection:
    isa: Isa
    itemsize: int
    exports: ClassVar[tuple[str, ...]] = ("task",)

    def build(self, module: Module) -> None:
        element = Type("unsigned", 8 * self.itemsize)
        with task_function(module, Triangle) as (job, _, index, _):
            matrix, first = job.out.start + job.out.batch.offset(index // job.bands), index % job.bands * BAND
            down, across, stop = job.out.rows.stride, job.out.step, minimum(first + BAND, job.n)
            with loop(0, stop, BAND) as top, loop(first, stop, _ROWS_TOGETHER) as left:
                right = minimum(left + _ROWS_TOGETHER, stop)
                with (
                    loop(top, minimum(top + BAND, right)) as row,
                    loop(maximum(left, row + 1), right) as column,
                ):
                    value = (matrix + column * down + row * across).load(element)
                    (matrix + row * down + column * across).store(value)
