"""The output stage: `core.epilogue` applied to a strip of sums while it is still in L1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from ...core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64, DType
from ...core.epilogue import Epilogue, column_offset, finish, row_offset
from ..ir import F32, I64, PTR, Module, Value, constant, give, loop, select, stack, type_of, when
from ..isa.base import Isa
from ..job import Work, entry_of
from .maths import VectorMath
from .vectors import convert, in_order, load_lanes, round_down, storage_type, store_lanes

WIDEST_SPAN = 4096


class Source(NamedTuple):
    """What the generated code must know of an array that it reads or writes by row and column."""

    dtype: DType
    swapped: bool
    by_row: bool
    columns: Literal["same", "contiguous", "strided"]


@dataclass(frozen=True)
class Output:
    isa: Isa
    epilogue: Epilogue
    sums: DType
    out: Source
    terms: tuple[tuple[str, Source], ...]
    # What staging and packing added to the operands; None if the kernel took care of the zero points.
    shifts: tuple[int, int] | None
    exports: ClassVar[tuple[str, ...]] = ("finish",)

    def build(self, module: Module) -> None:
        with module.function("finish", PTR, exported=True) as function:
            work = Work(function.arguments[0])
            stage = _Stage(self, work)
            with loop(0, work.rows) as row:
                stage.finish_row(row)


class _Stage:
    """Emits one `Output`, and serves as its `Inputs`."""

    def __init__(self, output: Output, work: Work) -> None:
        self._output, self._work, self._math = output, work, VectorMath(output.isa)
        self._epilogue, self._total = output.epilogue, type_of(output.epilogue.total)
        self._sources = dict(output.terms)
        self._column, self._columns = work.column, work.columns
        self._lanes = output.isa.lanes(FLOAT32)
        self._starts: dict[str, Value] = {}
        self._constants: dict[str, Value] = {}
        self._offset = constant(I64, 0)
        self._width, self._partial = self._lanes, False
        job = work.job
        self._scalars = {
            name: getattr(job, name) for name in ("alpha", "beta", "first", "second", "out_zero")
        }
        self._sums, self._sums_stride = work.sums, job.sums_stride
        if self._epilogue.total is INT64 and output.sums is not INT64:
            self._add_into_int64()
        for name, source in output.terms:
            if not source.by_row:
                self._locate(name, None)
        self._column_terms = self._prepare_column_terms()

    def term(self, name: str) -> Value:
        if name in self._constants:
            return self._constants[name].splat(self._width)
        return self._read(self._starts[name], self._sources[name], self._work.job.term(name).step)

    def scalar(self, name: str, dtype: DType) -> Value:
        value: Value = self._scalars[name].to(type_of(dtype))
        return value

    def previous(self) -> Value:
        return self._read(self._starts["out"], self._output.out, self._work.job.out.step)

    def finish_row(self, row: Value) -> None:
        work, output = self._work, self._output
        for name, source in output.terms:
            if source.by_row:
                self._locate(name, work.row + row)
        if self._epilogue.a_scale and "a_scale" not in self._sources:
            self._constants["a_scale"] = (work.row_scales + row * 4).load(F32)
        self._starts["out"] = entry_of(work.out_rows, row) + self._column * work.job.out.step
        sums = self._sums + row * self._sums_stride
        row_sum = (work.row_sums + row * 8).load(I64).to(self._total)
        # Several vectors at a time hide the latency of a long activation.
        scalar_calls = output.epilogue.total.bits == 64 or output.epilogue.result.bits == 64
        widest = self._lanes * (1 if scalar_calls else output.isa.registers // 8)
        start = constant(I64, 0)
        for width in dict.fromkeys((widest, self._lanes)):
            stop = round_down(self._columns, width)
            with loop(start, stop, width) as offset:
                self._aim(offset, width, False)
                self._finish_vector(sums, row_sum)
            start = stop
        with when(start < self._columns):
            self._aim(start, self._lanes, True)
            self._finish_vector(sums, row_sum)

    def _aim(self, offset: Value, width: int, partial: bool) -> None:
        self._offset, self._width, self._partial = offset, width, partial

    def _finish_vector(self, sums: Value, row_sum: Value) -> None:
        out = self._output.out
        x = (sums + self._offset * self._total.size).load(self._total * self._width)
        a_zero, b_zero = self._zero_point("a_zero"), self._zero_point("b_zero")
        if self._column_terms is not None:
            column = (self._column_terms + self._offset * self._total.size).load(x.type)
            x = x + (column_offset(column, a_zero) if self._a_zero_by_row else column)
        if b_zero is not None:
            x = x + row_offset(self._work.job.k.to(self._total), row_sum, a_zero, b_zero)
        result = in_order(finish(self._math, self._epilogue, x, self), out.swapped)
        address, step = self._place(self._starts["out"], out, self._work.job.out.step)
        store_lanes(self._output.isa, address, result, self._live_lanes, step)

    @property
    def _a_zero_by_row(self) -> bool:
        return "a_zero" in self._sources and self._sources["a_zero"].by_row

    @property
    def _live_lanes(self) -> Value | None:
        return self._columns - self._offset if self._partial else None

    def _zero_point(self, name: str) -> Value | None:
        """A zero point as the kernel saw it; a scalar where it can be, so that its products are too."""
        if self._output.shifts is None:
            return None
        shift = self._output.shifts[name == "b_zero"]
        if name not in self._sources:
            return constant(self._total, shift) if shift else None
        shifted: Value = (self._constants[name] if name in self._constants else self.term(name)).to(
            self._total
        ) + shift
        return shifted

    def _prepare_column_terms(self) -> Value | None:
        """Work out once for all the rows what A's zero point, and a bias with it, adds to each column."""
        if self._output.shifts is None or not (self._output.shifts[0] or "a_zero" in self._sources):
            return None
        buffer = stack(WIDEST_SPAN * self._total.size)
        with_bias = (
            self._epilogue.bias == "sum" and not self._a_zero_by_row and not self._sources["bias"].by_row
        )

        def prepare(offset: Value, partial: bool) -> None:
            self._aim(offset, self._lanes, partial)
            terms = (self._work.column_sums + offset * 8).load(I64 * self._lanes).to(self._total)
            if not self._a_zero_by_row:
                terms = column_offset(terms, self._zero_point("a_zero"))
            if with_bias:
                terms = terms + self.term("bias").to(self._total)
            (buffer + offset * self._total.size).store(terms)

        whole = round_down(self._columns, self._lanes)
        with loop(0, whole, self._lanes) as offset:
            prepare(offset, False)
        with when(whole < self._columns):
            prepare(whole, True)
        if with_bias:
            self._epilogue = self._epilogue._replace(bias=None)
        return buffer

    def _add_into_int64(self) -> None:
        """Add this block's int32 sums to the totals, which lie like them at twice the size."""
        work, job = self._work, self._work.job
        place = self._sums.to(I64) - (work.address + job.sums_at).to(I64)
        totals, stride = work.address + job.wide_at + place * 2, self._sums_stride * 2
        with loop(0, work.rows) as row, loop(0, self._columns, self._lanes) as offset:
            block = (self._sums + row * self._sums_stride + offset * 4).load(
                type_of(self._output.sums) * self._lanes
            )
            total = totals + row * stride + offset * 8
            total.store(select(work.k == 0, 0, total.load(I64 * self._lanes)) + block.to(I64))
        with when(work.last == 0):
            give()
        self._sums, self._sums_stride = totals, stride

    def _locate(self, name: str, row: Value | None) -> None:
        source, start = self._sources[name], self._work.term_row(name, row)
        if source.columns == "same":
            self._constants[name] = self._widened(start.load(storage_type(source.dtype)), source)
        else:
            self._starts[name] = start + self._column * self._work.job.term(name).step

    def _place(self, start: Value, source: Source, step: Value) -> tuple[Value, Value | None]:
        if source.columns == "contiguous":
            return start + self._offset * source.dtype.itemsize, None
        return start + self._offset * step, step

    def _read(self, start: Value, source: Source, step: Value) -> Value:
        address, stride = self._place(start, source, step)
        type = storage_type(source.dtype) * self._width
        return self._widened(load_lanes(self._output.isa, address, type, self._live_lanes, stride), source)

    def _widened(self, stored: Value, source: Source) -> Value:
        target = FLOAT32 if source.dtype in (FLOAT16, BFLOAT16) else source.dtype
        return convert(self._output.isa, in_order(stored, source.swapped), source.dtype, target)
