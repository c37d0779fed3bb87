"""Complex products on the real kernels, by Van Zee's 1m method.

A row of A, read as reals, is twice as long. Each row b of B is packed as two, b and i·b. The real product
of the two is the complex result, read as reals, and no multiplication is wasted. In a `Work`, columns and
values of k count reals, and are always even.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from ...core.dtypes import DType, Stored
from ...core.epilogue import Epilogue
from ...core.problem import Problem
from ...core.rules import Mode
from ..compiler.elements import concatenate, load_elements, spread, store_elements, times_i
from ..compiler.ir import PTR, Module, Value, constant, loop, minimum, shuffle, type_of, when
from ..compiler.isa import Isa
from ..compiler.vectors import round_down
from .layout import PanelLayout
from .records import Work, entry_of

_ROWS_TOGETHER, _ROWS_AHEAD = 2, 8  # of B, as it is packed


def as_real(problem: Problem) -> Problem:
    """What the loop nest sees. Its arrays keep their types and strides."""
    if problem.mode is not Mode.COMPLEX:
        return problem
    return replace(problem, n=2 * problem.n, k=2 * problem.k, sums=problem.sums.part)


@dataclass(frozen=True)
class StageComplex:
    """`StageA` for a complex product."""

    isa: Isa
    source: Stored
    target: DType
    contiguous: bool
    exports: ClassVar[tuple[str, ...]] = ("stage_a",)

    def build(self, module: Module) -> None:
        count, size = self.isa.lanes(self.target), self.target.itemsize
        with module.function("stage_a", PTR, exported=True) as function:
            work = Work(function.arguments[0], hoisted=True)
            step, first, depth = work.job.a.step, work.k >> 1, work.depth >> 1

            def copy(row: Value, k: Value, count: int) -> None:
                source = entry_of(work.source_rows, row) + (first + k) * step
                gap = None if self.contiguous else step
                values = load_elements(self.isa, source, self.source, self.target, count, gap)
                (entry_of(work.a_rows, row) + work.a_offset + k * size).store(values)

            whole = round_down(depth, count)
            if self.contiguous:
                with loop(0, work.rows) as row, loop(0, whole, count) as k:
                    copy(row, k, count)
            else:  # neighbouring rows probably share cache lines
                with loop(0, whole, count) as k, loop(0, work.rows) as row:
                    copy(row, k, count)
            with loop(whole, depth) as k, loop(0, work.rows) as row:
                copy(row, k, 1)


@dataclass(frozen=True)
class PackComplex:
    """`PackB` for a complex product. Columns past the edge repeat the last, and are never used."""

    isa: Isa
    source: Stored
    target: DType
    contiguous: bool
    layout: PanelLayout
    exports: ClassVar[tuple[str, ...]] = ("pack_b",)

    def build(self, module: Module) -> None:
        isa, count, row_bytes = self.isa, self.layout.width // 2, self.layout.bytes_per_k
        with module.function("pack_b", PTR, exported=True) as function:
            work = Work(function.arguments[0], hoisted=True)
            b, depth, columns = work.job.b, work.depth >> 1, work.columns >> 1
            corner = b.start + b.batch.offset(work.batch) + (work.k >> 1) * b.rows.stride
            corner += (work.column >> 1) * b.step

            def source(k: Value, column: Value) -> Value:
                address: Value = corner + k * b.rows.stride + column * b.step
                return address

            def put(k: Value, column: Value, values: Value) -> None:
                target = work.b + column // count * work.b_stride + k * (2 * row_bytes)
                target.store(values)
                (target + row_bytes).store(times_i(values))

            whole = round_down(columns, count)
            if self.contiguous:
                with loop(0, depth, _ROWS_TOGETHER) as first, loop(0, whole, count) as column:
                    for offset in range(_ROWS_TOGETHER):
                        k = minimum(first + offset, depth - 1)
                        source(k + _ROWS_AHEAD, column).prefetch(2)
                        put(k, column, load_elements(isa, source(k, column), self.source, self.target, count))
            else:
                with loop(0, whole, count) as column, loop(0, depth) as k:
                    values = load_elements(isa, source(k, column), self.source, self.target, count, b.step)
                    put(k, column, values)
            with when(whole < columns), loop(0, depth) as k:
                places = (source(k, minimum(whole + index, columns - 1)) for index in range(count))
                put(
                    k,
                    whole,
                    concatenate([load_elements(isa, at, self.source, self.target, 1) for at in places]),
                )


@dataclass(frozen=True)
class FinishComplex:
    """`Output` for a complex product, one number at a time."""

    isa: Isa
    epilogue: Epilogue
    out: Stored
    terms: tuple[tuple[str, Stored], ...]
    real: bool  # both operands are, so an infinity must not meet their imaginary zeros
    exports: ClassVar[tuple[str, ...]] = ("finish",)

    def build(self, module: Module) -> None:
        isa, epilogue, sums = self.isa, self.epilogue, self.epilogue.total
        working = max(sums, epilogue.result, key=lambda dtype: dtype.bits)
        with module.function("finish", PTR, exported=True) as function:
            work = Work(function.arguments[0], hoisted=True)
            job = work.job
            alpha, beta = (x.to(type_of(working.part)) for x in (job.scalars.alpha, job.scalars.beta))
            matrices = {name: work.term_matrix(name) for name, _ in self.terms}
            with loop(0, work.rows) as row:
                starts = {name: matrix + work.term_row(name, row) for name, matrix in matrices.items()}
                with loop(0, work.columns, 2) as offset:
                    column = (work.column + offset) >> 1
                    terms = {
                        name: load_elements(
                            isa, starts[name] + column * job.term(name).step, stored, working, 1
                        )
                        for name, stored in self.terms
                    }
                    place = work.sums + row * job.scratch.sums_stride + offset * sums.part.itemsize
                    y = load_elements(isa, place, Stored(sums), working, 1) * alpha
                    if self.real:
                        y = shuffle(y, constant(y.type, 0), (0, 2))
                    target = entry_of(work.out_rows, row) + column * job.out.step
                    if epilogue.bias:
                        y += terms["bias"] * beta
                    if epilogue.residual:
                        y += terms["residual"]
                    if epilogue.accumulate:
                        y += load_elements(isa, target, self.out, working, 1)
                    if epilogue.gate:
                        y = spread(terms["gate"], 0, 2) * y + spread(terms["gate"], 1, 2) * times_i(y)
                    store_elements(isa, target, y, working, self.out)
