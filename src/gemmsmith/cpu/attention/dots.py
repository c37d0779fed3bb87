"""The method for a few rows, as in decoding. Vectors run along the depth, and the cache is read in place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..compiler.ir import (
    F32,
    I32,
    Module,
    Operand,
    Value,
    Variable,
    constant,
    forever,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from ..compiler.isa import Isa
from ..compiler.maths import VectorMath
from ..compiler.vectors import add_lanes, lane_numbers, part, reduce_lanes
from ..gemm.multipliers import Multiplier
from ..host.memory import CACHE_LINE
from .masks import masked, note_seen
from .records import Forms
from .task import NO_MAXIMUM, Task, reciprocal, task_function
from .vectors import HIDDEN, Row, Span, any_lane, padded, spans

BLOCK = 64  # keys between updates of the softmax


@dataclass(frozen=True)
class Dots:
    multiplier: Multiplier
    rows: int  # that share each load of a key or a value
    forms: Forms
    exports = ("task",)

    @property
    def isa(self) -> Isa:
        return self.multiplier.isa

    def build(self, module: Module) -> None:
        with task_function(module) as (job, scratch, index, _):
            _DotTask(
                Task(self.isa, self.forms, job, scratch, index, self.rows), self.multiplier, self.rows
            ).run()


class _DotTask:
    def __init__(self, task: Task, multiplier: Multiplier, height: int) -> None:
        job, lanes = task.job, multiplier.lanes
        self._task, self._multiplier, self._height = task, multiplier, height
        self._vector, self._maths = F32 * lanes, VectorMath(task.isa)
        self._width = min(8, 1 << (task.isa.registers * 5 // 8 // height).bit_length() - 1)  # keys or vectors
        self._rows = rows = (task.rows + (height - 1)) // height * height
        self._q = self._table(rows, padded(job.depth, lanes) * 4)
        self._sums = self._table(rows, padded(job.value_depth, lanes) * 4)
        self._totals = self._table(rows, self._vector.size)  # of the weights, lane by lane
        self._largest = self._table(rows, 4)
        self._scores, self._weights, self._biases = (self._table(height, BLOCK * 4) for _ in range(3))
        self._careful = Variable(0)

    def _table(self, rows: Operand, row_bytes: Operand) -> Callable[[Operand], Value]:
        start = self._task.room(rows * row_bytes)
        return lambda row: start + row * row_bytes

    def run(self) -> None:
        """As in `tiles`, a result that is not finite is computed again with care for hidden values."""
        task, vector = self._task, self._vector
        with loop(0, self._rows) as row:
            for span in spans(task.job.depth, vector.lanes):
                (self._q(row) + span.start * 4).store(task.query(row).read(span))
        with forever() as leave_if:
            self._reset()
            with loop(task.start, task.stop, BLOCK) as block, loop(0, self._rows, self._height) as row:
                keys = self._stage_mask(row, block, minimum(task.stop - block, BLOCK))
                with when(keys > 0):
                    self._score(row, block, keys)
                    with loop(0, self._height) as member:
                        self._weigh(row, member, block, keys)
                    self._add_values(row, block, keys)
            zero = Variable(constant(vector, 0))
            with loop(0, task.rows) as row, loop(0, task.job.value_depth * 4, vector.size) as offset:
                zero.add((self._sums(row) + offset).load(vector) * 0.0)
            leave_if((self._careful.value != 0) | ~any_lane(zero.value != 0.0))
            self._careful.set(1)
        with loop(0, task.rows) as row:
            total = reduce_lanes(self._totals(row).load(vector))
            self._scale_sums(row, reciprocal(total))
            task.store(row, self._sums(row), self._largest(row).load(F32), total)

    def _reset(self) -> None:
        zero = constant(self._vector, 0)
        with loop(0, self._rows) as row:
            self._largest(row).store(constant(F32, NO_MAXIMUM))
            self._totals(row).store(zero)
            with loop(0, self._task.job.value_depth * 4, self._vector.size) as offset:
                (self._sums(row) + offset).store(zero)

    def _scale_sums(self, row: Value, factor: Value) -> None:
        with loop(0, self._task.job.value_depth * 4, self._vector.size) as offset:
            place = self._sums(row) + offset
            place.store(place.load(self._vector) * factor)

    def _stage_mask(self, first: Value, block: Value, keys: Value) -> Value:
        """As `Masks.stage`."""
        if not self._task.forms.mask:
            return keys
        stop = Variable(0)
        with loop(0, self._height) as member:
            for span in spans(keys, self._vector.lanes):
                biases = self._task.mask(first + member, block).read_mask(span)
                (self._biases(member) + span.start * 4).store(biases)
                note_seen(stop, span, biases != HIDDEN)
        return stop.value

    def _prefetch(self, row: Row, span: Span, stride: Value) -> None:
        """The same place in the next block. Without it, Zen 4 reads a long cache at under half the rate."""
        if row.form.contiguous:
            (row.address(span.start) + stride * BLOCK).prefetch(2)

    def _score(self, first: Value, block: Value, keys: Value) -> None:
        task, vector, width = self._task, self._vector, self._width
        with loop(0, keys, width) as key:
            rows = [task.key(block + minimum(key + index, keys - 1)) for index in range(width)]
            sums = [[Variable(constant(vector, 0)) for _ in rows] for _ in range(self._height)]
            for span in spans(task.job.depth, vector.lanes):
                queries = [
                    (self._q(first + member) + span.start * 4).load(vector) for member in range(self._height)
                ]
                for index, row in enumerate(rows):
                    values = row.read(span)
                    self._prefetch(row, span, task.job.k.row)
                    for totals, query in zip(sums, queries, strict=True):
                        totals[index].set(self._multiplier.multiply_add(totals[index].value, query, values))
            packed, run = add_lanes([total.value for row in sums for total in row]), min(width, vector.lanes)
            for start in range(0, self._height * width, run):
                scores = part(packed[start // vector.lanes], start % vector.lanes, run)
                (self._scores(start // width) + (key + start % width) * 4).store(scores)

    def _weigh(self, first: Value, member: Value, block: Value, keys: Value) -> None:
        """Hide keys from one row, move its softmax on, and leave their weights."""
        task, vector, row = self._task, self._vector, first + member
        scale, to_exponent = task.job.scale.to(F32), task.job.to_exponent.to(F32)
        seen_from, seen_to = task.first_key(row) - block, minimum(task.stop_key(row) - block, keys)
        old = self._largest(row).load(F32)
        peak = Variable(old.splat(vector))
        with loop(0, keys, vector.lanes) as key:
            place, numbers = self._scores(member) + key * 4, lane_numbers(vector.lanes) + key.to(I32)
            scores = place.load(vector) * scale
            if task.forms.mask:
                scores = masked(place.load(vector), scale, (self._biases(member) + key * 4).load(vector))
            scores = select((numbers >= seen_from.to(I32)) & (numbers < seen_to.to(I32)), scores, HIDDEN)
            place.store(scores)
            peak.set(maximum(peak.value, scores))
        largest, total = reduce_lanes(peak.value, maximum), Variable(self._totals(row).load(vector))
        with when(largest > old):
            factor = self._maths.softmax_weight((old - largest).splat(vector) * to_exponent)
            self._largest(row).store(largest)
            total.set(total.value * factor)
            self._scale_sums(row, factor)
        with loop(0, keys * 4, vector.size) as offset:
            weights = self._maths.softmax_weight(
                ((self._scores(member) + offset).load(vector) - largest) * to_exponent
            )
            (self._weights(member) + offset).store(weights)
            total.add(weights)
        self._totals(row).store(total.value)

    def _add_values(self, first: Value, block: Value, keys: Value) -> None:
        lanes, columns, done = self._vector.lanes, self._task.job.value_depth, Variable(0)
        with when(self._careful.value == 0):
            for vectors in (count for count in (8, 4, 2) if count <= self._width):
                with loop(done.value, columns - (vectors * lanes - 1), vectors * lanes) as column:
                    self._add_tile(first, block, keys, [Span(column + i * lanes) for i in range(vectors)])
                    done.set(column + vectors * lanes)
        for span in spans(columns - done.value, lanes):
            self._add_tile(first, block, keys, [span._replace(start=done.value + span.start)], careful=True)

    def _add_tile(
        self, first: Value, block: Value, keys: Value, columns: list[Span], careful: bool = False
    ) -> None:
        """A `careful` tile takes nothing from a hidden key, rather than zero times its value."""
        vector, multiply_add = self._vector, self._multiplier.multiply_add
        sums = [[Variable(constant(vector, 0)) for _ in columns] for _ in range(self._height)]
        with loop(0, keys) as key:
            row = self._task.value(block + key)
            values = [row.read(span) for span in columns]
            for span in columns[:: max(CACHE_LINE // (vector.lanes * row.form.dtype.itemsize), 1)]:
                self._prefetch(row, span, self._task.job.v.row)
            for member, totals in enumerate(sums):
                weight = (self._weights(member) + key * 4).load(F32).splat(vector)
                for total, value in zip(totals, values, strict=True):
                    if careful:
                        value = select(
                            (self._scores(member) + key * 4).load(F32).splat(vector) == HIDDEN, 0.0, value
                        )
                    total.set(multiply_add(total.value, weight, value))
        for member, totals in enumerate(sums):
            for total, span in zip(totals, columns, strict=True):
                place = self._sums(first + member) + span.start * 4
                place.store(place.load(vector) + total.value)
