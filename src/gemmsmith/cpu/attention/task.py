"""What every task starts and ends with: its rows, the keys that each sees, and where its results go."""

from __future__ import annotations

from ..compiler.ir import (
    F32,
    I32,
    I64,
    PTR,
    Operand,
    Value,
    Variable,
    branch,
    constant,
    give,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from ..compiler.isa import Isa
from ..host.memory import CACHE_LINE
from .records import PARTIAL_HEADER, Forms, Job
from .vectors import Row, spans

MOST_ROWS = 512  # in a task
NO_MAXIMUM = -3.4028234663852886e38  # finite, so that a hidden key's score less this is −inf, not NaN


def length_of_failure(code: int) -> int:
    """The number of keys that made a task fail."""
    return code >> 1


class KvHead:
    """One KV head of one batch, and the split of its keys, which never depends on the threads."""

    def __init__(self, job: Job, index: Value) -> None:
        self.job, self.index = job, index
        self.batch, self.head = index // job.kv_heads, index % job.kv_heads
        keys, diagonal = Variable(job.keys), Variable(job.keys - job.queries)
        with when(job.lengths != 0):
            keys.set((job.lengths + job.length_walk.offset(self.batch)).load(I32).to(I64) + job.length_offset)
            with when((keys.value < 0) | (keys.value > job.keys)):
                give((keys.value << 1) | 1)
            diagonal.set(maximum(keys.value - job.queries, 0))
        self.keys, self._diagonal = keys.value, diagonal.value
        origin, part_keys, parts = Variable(0), Variable(self.keys), Variable(1)
        with when(job.parts > 1):
            origin.set(self.first_key(0) // job.least_part * job.least_part)
            seen = maximum(self.keys - origin.value, 1)
            part_keys.set(((seen - 1) // (job.parts * job.least_part) + 1) * job.least_part)
            parts.set((seen - 1) // part_keys.value + 1)
        self.origin, self.part_keys, self.parts = origin.value, part_keys.value, parts.value

    def first_key(self, query: Operand) -> Value:
        return maximum(minimum(self._diagonal + query + 1, self.keys) - self.job.window, 0)

    def stop_key(self, query: Operand) -> Value:
        return maximum(minimum(self._diagonal + query + 1 + self.job.lead, self.keys), 0)

    def partial(self, part: Operand, row: Value) -> Value:
        job = self.job
        index = (self.index * job.parts + part) * (job.queries * job.group) + row
        address: Value = job.partials + index * job.partial_bytes
        return address


class Task:
    """A block of one KV head's rows, against one part of its keys. It leaves at once if the part is empty."""

    def __init__(self, isa: Isa, forms: Forms, job: Job, scratch: Value, index: Value, row_unit: int) -> None:
        """The tables repeat the last row up to a multiple of `row_unit`."""
        self.isa, self.forms, self.job, self._free = isa, forms, job, scratch
        self._part, rest = index % job.parts, index // job.parts
        self.kv = kv = KvHead(job, rest // job.row_blocks)
        with when(self._part >= kv.parts):
            give(constant(I64, 0))
        # Under a causal mask the last rows take longest, so they go first.
        self._first_row = (job.row_blocks - 1 - rest % job.row_blocks) * job.task_rows
        self.rows = minimum(job.queries * job.group - self._first_row, job.task_rows)
        self._addresses = {
            name: self.room(8 * MOST_ROWS) for name in ("q", "out", "mask") if getattr(forms, name)
        }
        self.first_keys, self.stop_keys = self.room(4 * MOST_ROWS), self.room(4 * MOST_ROWS)
        self._fill_tables(row_unit)
        self.k, self.v = job.k.matrix(kv.batch, kv.head), job.v.matrix(kv.batch, kv.head)
        part_start = kv.origin + self._part * kv.part_keys
        self.start = maximum(self.first_key(0), part_start)
        self.stop = minimum(self.stop_key(self.rows - 1), part_start + kv.part_keys)

    def _fill_tables(self, row_unit: int) -> None:
        job, kv = self.job, self.kv
        starts = {name: getattr(job, name).matrix(kv.batch, kv.head * job.group) for name in self._addresses}
        query, member = Variable(self._first_row // job.group), Variable(self._first_row % job.group)
        with loop(0, (self.rows + (row_unit - 1)) // row_unit * row_unit) as row:
            for name, table in self._addresses.items():
                array = getattr(job, name)
                (table + row * 8).store(starts[name] + member.value * array.head + query.value * array.row)
            (self.first_keys + row * 4).store(kv.first_key(query.value).to(I32))
            (self.stop_keys + row * 4).store(kv.stop_key(query.value).to(I32))
            member.add((row + 1 < self.rows).to(I64))
            wraps = member.value == job.group
            query.add(wraps.to(I64))
            member.set(select(wraps, 0, member.value))

    def room(self, size: Operand) -> Value:
        """The next `size` bytes of scratch, on a cache line."""
        start = self._free
        self._free = start + ((size + (CACHE_LINE - 1)) & -CACHE_LINE)  # type: ignore[operator]
        return start

    def first_key(self, row: Operand) -> Value:
        first: Value = (self.first_keys + row * 4).load(I32).to(I64)
        return first

    def stop_key(self, row: Operand) -> Value:
        stop: Value = (self.stop_keys + row * 4).load(I32).to(I64)
        return stop

    def _address(self, name: str, row: Operand) -> Value:
        address: Value = (self._addresses[name] + row * 8).load(PTR)
        return address

    def query(self, row: Operand) -> Row:
        return Row(self.isa, self.forms.q, self._address("q", row), self.job.q.step)

    def key(self, key: Value) -> Row:
        return Row(self.isa, self.forms.k, self.k + key * self.job.k.row, self.job.k.step)

    def value(self, key: Value) -> Row:
        return Row(self.isa, self.forms.v, self.v + key * self.job.v.row, self.job.v.step)

    def mask(self, row: Operand, first_key: Value) -> Row:
        assert self.forms.mask is not None
        step = self.job.mask.step
        return Row(self.isa, self.forms.mask, self._address("mask", row) + first_key * step, step)

    def store(self, row: Value, result: Value, largest: Value, total: Value) -> None:
        """Deliver the float32 row at `result`, with its softmax's state if it covers only some keys."""
        job, vector = self.job, F32 * (self.isa.vector_bytes // 4)
        with branch(self.kv.parts == 1) as (whole, partly):
            with whole:
                out = Row(self.isa, self.forms.out, self._address("out", row), job.out.step)
                for span in spans(job.value_depth, vector.lanes):
                    out.write(span, (result + span.start * 4).load(vector))
            with partly:
                partial = self.kv.partial(self._part, self._first_row + row)
                partial.store(largest)
                (partial + 4).store(total)
                with loop(0, job.value_depth * 4, vector.size) as offset:
                    (partial + PARTIAL_HEADER + offset).store((result + offset).load(vector))


def reciprocal(total: Value) -> Value:
    """Of a softmax's sum. A row that saw nothing has sums of zero, which stay zero."""
    return select(total == 0.0, 0.0, 1.0 / total)
