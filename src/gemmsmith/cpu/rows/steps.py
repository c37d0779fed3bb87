"""Adding a row step to a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...core.dtypes import DType
from ...core.expression import Expression
from ...core.scope import current_scope, top
from ...core.sizes import Int, ceil_div, round_up, same, smallest
from ..compiler import jit
from ..planning.cost import CLOCK
from ..planning.table import CpuTable
from ..runtime.program import Program, Step
from .functions import CYCLES, read_failure
from .kernel import Cursor, Job, OperandForm, Rows

_ROW_CYCLES = 12  # to start a row, and to end it with a partial vector
_STRIDED_CYCLES = 1.5  # for each element
_WORTH_A_THREAD = 4000  # cycles; a barrier takes about as long
_TASK_CYCLES = 60_000  # longer shares are cut up, so that a late thread's work can be taken over
_MOST_TASKS_A_THREAD = 8
_FEW_ROWS = 16


class Operand(NamedTuple):
    dtype: DType
    strides: tuple[Int, ...]  # along each axis of the step, and 0 where it is broadcast
    is_counter: bool = False  # it has no memory: its "address" is its first value, and strides add to that


class _Axis(NamedTuple):
    size: Int
    strides: tuple[Int, ...]  # of each operand


class _Loops(NamedTuple):
    """The axes of a step, as the kernel nests them."""

    outer: list[_Axis]  # innermost first
    run: _Axis  # rows that lie evenly spaced
    depth: _Axis  # the reduced axis if `across`; otherwise of size one
    inner: _Axis  # along the lanes
    across: bool


def add_rows(
    program: Program,
    table: CpuTable,
    expression: Expression,
    shape: Sequence[Int],
    axis: int | None,
    operands: Sequence[Operand],
    places: Sequence[Any],
    bad_index: Callable[[int, int], Exception] | None = None,
) -> str:
    """Append a step that reduces along `axis`, if it reduces. No result may overlap an input.

    `bad_index` makes the error for the position of an "index" term and its value. Gives the kernel's name.
    """
    scope = current_scope()
    axes = [
        _Axis(scope.resolve(size), tuple(scope.resolve(operand.strides[i]) for operand in operands))
        for i, size in enumerate(shape)
    ]
    reduced = axes.pop(axis) if axis is not None else None
    if any(each.size == 0 for each in axes):
        return "nothing"
    results = [operand for _, operand in expression.stores]
    loops, isa = _choose_loops(_merged(axes, results), reduced, operands), table.vector_isa
    outer, run, depth, inner, across = loops
    forms = tuple(_form(index, operand, loops) for index, operand in enumerate(operands))
    rows = math.prod(each.size for each in (run, *outer))
    arithmetic = sum(CYCLES.get(term.op, 1) for term in expression.terms) * 4 / isa.vector_bytes
    cycles = top(rows) * top(depth.size) * top(inner.size) * (arithmetic + _cost(inner, operands))
    threads = max(1, min(program.threads.count, int(cycles / _WORTH_A_THREAD)))
    tasks = threads * max(1, min(int(cycles / threads / _TASK_CYCLES), _MOST_TASKS_A_THREAD))
    # Rows that interleave in a result, as an image's few channels do, share lines and so stay in one task.
    woven = inner is not reduced and any(forms[index].columns == "strided" for index in results)
    units = math.prod(each.size for each in outer) if woven and top(run.size) < _FEW_ROWS else rows
    row_tasks = smallest(units, tasks)
    column_tasks = 1 if inner is reduced else max(1, min(tasks // top(units), top(inner.size) // 64))
    job = Job.of(
        rows=rows,
        run=run.size,
        columns=inner.size,
        depth=depth.size,
        row_tasks=row_tasks,
        column_tasks=column_tasks,
        task_columns=round_up(ceil_div(inner.size, column_tasks), 64),
        cursors=[
            Cursor.of(start=start, row_stride=along, column_stride=step, depth_stride=down)
            for start, along, step, down in zip(
                places, run.strides, inner.strides, depth.strides, strict=True
            )
        ],
        outer_count=len(outer),
        outer=[word for each in outer for word in (each.size, *each.strides)],
    )
    code = jit.load(Rows(isa, expression, forms, across))
    error = (lambda failure: bad_index(*read_failure(failure))) if bad_index else None
    program.add(Step(code, job, row_tasks * column_tasks, threads, cycles / threads / CLOCK, error=error))
    return f"{isa.name}_{'columns' if across else 'rows'}"


def _choose_loops(axes: list[_Axis], reduced: _Axis | None, operands: Sequence[Operand]) -> _Loops:
    """The lanes run along the cheapest axis; among equals, the reduced one or else the innermost."""
    unit = _Axis(1, (0,) * len(operands))
    candidates = [*([reduced] if reduced else []), *reversed(axes)] or [unit]
    inner = min(candidates, key=lambda axis: _cost(axis, operands))
    across = reduced is not None and inner is not reduced
    run, *outer = [each for each in reversed(axes) if each is not inner] or [unit]
    return _Loops(outer, run, reduced if reduced and across else unit, inner, across)


def _form(index: int, operand: Operand, loops: _Loops) -> OperandForm:
    return OperandForm(
        operand.dtype,
        operand.is_counter,
        by_row=any(not same(each.strides[index], 0) for each in (loops.run, *loops.outer)),
        by_depth=not same(loops.depth.strides[index], 0),
        columns=_placement(loops.inner.strides[index], operand),
    )


def _merged(axes: list[_Axis], results: list[int]) -> list[_Axis]:
    """Outermost first as the results lie, with neighbours joined where every operand follows on."""
    merged: list[_Axis] = []
    long = [axis for axis in axes if not same(axis.size, 1)]
    for axis in sorted(long, key=lambda axis: -max(abs(top(axis.strides[i])) for i in results)):
        if merged and all(
            same(a, axis.size * b) for a, b in zip(merged[-1].strides, axis.strides, strict=True)
        ):
            axis = axis._replace(size=axis.size * merged.pop().size)
        merged.append(axis)
    return merged


def _placement(stride: Int, operand: Operand) -> Any:
    if same(stride, 0):
        return "same"
    return "contiguous" if same(stride, operand.dtype.itemsize) and not operand.is_counter else "strided"


def _cost(axis: _Axis, operands: Sequence[Operand]) -> float:
    """Cycles for each element, beside the arithmetic, if the lanes run along this axis."""
    pairs = zip(axis.strides, operands, strict=True)
    strided = sum(
        _placement(stride, operand) == "strided" and not operand.is_counter for stride, operand in pairs
    )
    return strided * _STRIDED_CYCLES + _ROW_CYCLES / min(max(top(axis.size), 1), 256)
