"""The step before a routed product: it checks an array of indices, and sorts rows by their expert."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ...core.dtypes import INT64, UINT64, DType
from ..compiler.ir import (
    I64,
    PTR,
    Field,
    Module,
    Nested,
    Record,
    Value,
    Variable,
    constant,
    give,
    loop,
    maximum,
    minimum,
    select,
    type_of,
    when,
)
from ..compiler.isa import Isa
from ..compiler.vectors import in_order
from ..runtime.walks import Walk
from .records import Region

_CODE_OF_ZERO = INT64.lowest + 1  # a task fails with the bad index as its code, but 0 would mean success


class Cutting(Record):
    """How an expert's rows and columns are cut into tasks."""

    fixed = True
    n = Field()
    mr = Field()
    nr = Field()
    most_rows = Field()  # of a task
    fetching = Field()  # an expert's weights take as long to fetch as so many rows to multiply
    wanted = Field()  # tasks in all


class Sort(Record):
    """Every list is of int64."""

    fixed = True
    start = Field(PTR)
    walk = Nested(Walk)
    count = Field()
    limit = Field()
    indices = Field(PTR)  # receives the checked values
    # The rest is for experts.
    ends = Field(PTR, default=0)  # of each expert's rows in `order`
    order = Field(PTR, default=0)  # the rows of the result, by expert
    picked = Field(PTR, default=0)  # the checked values of `rows=`, or null
    a_order = Field(PTR, default=0)  # with those, the row of A for each in `order`
    choices = Field(default=0)
    cutting = Nested(Cutting)
    tasks = Field(PTR, default=0)  # their number, then a `Region` for each


def bad_index(code: int, dtype: DType) -> int:
    """The index that made a task fail with this code."""
    return 0 if code == _CODE_OF_ZERO else code % 2**64 if dtype is UINT64 else code


@dataclass(frozen=True)
class Sorting:
    """A kind of step with one task, whose record is a `Sort`."""

    isa: Isa
    dtype: DType
    swapped: bool
    exports: ClassVar[tuple[str, ...]] = ("task",)

    def build(self, module: Module) -> None:
        with module.function("task", PTR, PTR, I64, I64, result=I64, exported=True) as function:
            sort = Sort(function.arguments[0])
            with loop(0, sort.count) as row:
                index = in_order((sort.start + sort.walk.offset(row)).load(type_of(self.dtype)), self.swapped)
                index = index.to(I64)
                with when((index < 0) | (index >= sort.limit)):
                    give(select(index == 0, _CODE_OF_ZERO, index))
                (sort.indices + row * 8).store(index)
            with when(sort.order != 0):
                _sort_by_counting(sort)
                _list_tasks(sort)
            give(constant(I64, 0))


def _word(table: Value, index: Value) -> Value:
    word: Value = (table + index * 8).load(I64)
    return word


def _sort_by_counting(sort: Sort) -> None:
    def advance(row: Value) -> Value:
        expert = _word(sort.indices, row)
        position = _word(sort.ends, expert)
        (sort.ends + expert * 8).store(position + 1)
        return position

    with loop(0, sort.limit) as expert:
        (sort.ends + expert * 8).store(constant(I64, 0))
    with loop(0, sort.count) as row:
        advance(row)
    first = Variable(0)
    with loop(0, sort.limit) as expert:
        rows = _word(sort.ends, expert)
        (sort.ends + expert * 8).store(first.value)
        first.add(rows)
    with loop(0, sort.count) as row:
        position = advance(row)
        (sort.order + position * 8).store(row)
        with when(sort.picked != 0):
            (sort.a_order + position * 8).store(_word(sort.picked, row // sort.choices))


def _list_tasks(sort: Sort) -> None:
    """Tasks of about equal cost. Rows are cut only to fit scratch or once the columns are cut to tiles,
    since each range of rows reads the expert's weights again."""
    cutting, total, first = sort.cutting, Variable(0), Variable(0)
    with loop(0, sort.limit) as expert:
        end = _word(sort.ends, expert)
        total.add(select(end > first.value, end - first.value + cutting.fetching, 0))
        first.set(end)
    count, tiles_across = Variable(0), _parts(cutting.n, cutting.nr)
    first.set(0)
    with loop(0, sort.limit) as expert:
        rows = _word(sort.ends, expert) - first.value
        with when(rows > 0):
            pieces, tiles_down = (
                _parts((rows + cutting.fetching) * cutting.wanted, total.value),
                _parts(rows, cutting.mr),
            )
            down = maximum(_parts(rows, cutting.most_rows), minimum(pieces // tiles_across, tiles_down))
            across = minimum(_parts(pieces, down), tiles_across)
            with loop(0, down) as i, loop(0, across) as j:
                region = Region(sort.tasks + 8 + count.value * Region.size)
                start, stop = (minimum(tiles_down * edge // down * cutting.mr, rows) for edge in (i, i + 1))
                region.batch, region.row, region.row_end = expert, first.value + start, first.value + stop
                region.column, region.column_end = (
                    minimum(tiles_across * edge // across * cutting.nr, cutting.n) for edge in (j, j + 1)
                )
                count.add(1)
        first.add(rows)
    sort.tasks.store(count.value)


def _parts(size: Value, longest: Value) -> Value:
    parts: Value = (size + longest - 1) // longest
    return parts
