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
from ..compiler.vectors import lane_numbers, reduce_lanes
from ..gemm.multipliers import Multiplier
from ..runtime.tasks import task_function
from .masks import masked, note_seen
from .records import Forms, Job
from .row_products import WIDEST, Hiding, Matrix, RowProducts
from .task import NO_MAXIMUM, Task, reciprocal
from .vectors import HIDDEN, any_lane, padded, spans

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
        with task_function(module, Job) as (job, scratch, index, _):
            _DotTask(
                Task(self.isa, self.forms, job, scratch, index, self.rows), self.multiplier, self.rows
            ).run()


class _DotTask:
    def __init__(self, task: Task, multiplier: Multiplier, height: int) -> None:
        job, lanes = task.job, multiplier.lanes
        self._task, self._height = task, height
        self._vector, self._maths = F32 * lanes, VectorMath(task.isa)
        self._products = RowProducts(multiplier, height, BLOCK)
        self._rows = rows = (task.rows + (height - 1)) // height * height
        self._q = self._table(rows, padded(job.depth, lanes) * 4)
        self._sums = self._table(rows, padded(job.value_depth, max(lanes, WIDEST)) * 4)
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

    def _score(self, first: Value, block: Value, keys: Value) -> None:
        task, queries = self._task, [self._q(first + member) for member in range(self._height)]
        scores = [self._scores(member) for member in range(self._height)]
        for start in scores:
            for offset in range(0, BLOCK * 4, self._vector.size):
                (start + offset).store(constant(self._vector, 0))
        matrix = Matrix(task.key(block), task.job.k.row, keys, task.job.depth)
        self._products.times_transpose(queries, matrix, scores)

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
        task, members = self._task, range(self._height)
        matrix = Matrix(task.value(block), task.job.v.row, keys, task.job.value_depth)
        hiding = Hiding(self._careful.value != 0, [self._scores(member) for member in members])
        weights, sums = [self._weights(m) for m in members], [self._sums(first + m) for m in members]
        self._products.times(weights, matrix, sums, hiding)
