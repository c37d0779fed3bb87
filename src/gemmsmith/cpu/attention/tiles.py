"""The method for many rows. It computes the transposes, so that the queries lie along the lanes.

Keys and values then need no transposing, since they are broadcast, and the softmax never crosses lanes.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..compiler.ir import (
    F32,
    I64,
    Function,
    Module,
    Value,
    Variable,
    constant,
    forever,
    loop,
    minimum,
    select,
    when,
)
from ..compiler.isa import Isa
from ..compiler.vectors import transpose
from ..gemm.multipliers import Multiplier
from ..runtime.tasks import task_function
from .kernel import Tiling
from .masks import Masks
from .prefetching import Prefetcher
from .products import Product
from .records import Forms, Job
from .softmax import Softmax
from .staging import Staging, new_panels
from .task import Task, reciprocal
from .vectors import HIDDEN, any_lane, in_units, padded, spans


@dataclass(frozen=True)
class Tiles:
    multiplier: Multiplier
    tiling: Tiling
    forms: Forms

    @property
    def isa(self) -> Isa:
        return self.multiplier.isa

    @property
    def exports(self) -> tuple[str, ...]:
        return ("task", *self.multiplier.exports)

    def build(self, module: Module) -> None:
        self.multiplier.define_exports(module)
        score = Product(self.multiplier, self.tiling, of_values=False).define(module, "score")
        add_values = Product(self.multiplier, self.tiling, of_values=True).define(module, "add_values")
        with task_function(module, Job) as (job, scratch, index, followed):
            task = Task(self.isa, self.forms, job, scratch, index, self.multiplier.lanes)
            _TiledTask(task, self.multiplier, self.tiling, score, add_values).run(followed)


class _TiledTask:
    """Each block of keys is staged once, and meets the task's queries a strip of a few vectors at a time."""

    def __init__(
        self, task: Task, multiplier: Multiplier, tiling: Tiling, score: Function, add_values: Function
    ) -> None:
        self._task, self._tiling, self._score, self._add_values = task, tiling, score, add_values
        self._vector = F32 * multiplier.lanes
        self._staging = staging = Staging(task, multiplier, tiling)
        self._masks = Masks(task, staging, tiling)
        self._scores = new_panels(task, tiling.vectors, tiling.block)
        self._sums = new_panels(task, staging.vectors, staging.columns)
        self._states = task.room(staging.vectors * (Softmax.VECTORS * self._vector.size))
        self._careful, self._hid = Variable(0), Variable(0)

    def run(self, followed: Value) -> None:
        """A hidden key's weight is zero, but zero times NaN is NaN. Where that may show, it tries again."""
        task, block = self._task, self._tiling.block
        self._prefetcher = Prefetcher(task, followed)
        self._staging.queries()
        with forever() as leave_if:
            self._reset()
            with when(task.start < task.stop), loop(task.start & -block, task.stop, block) as first:
                self._meet_block(first)
            leave_if((self._careful.value != 0) | (self._hid.value == 0))
            leave_if(self._sums_are_finite())
            self._careful.set(1)
        self._finish()

    def _softmax(self, index: Value) -> Softmax:
        state = self._states + index * (Softmax.VECTORS * self._vector.size)
        return Softmax(self._task.isa, state, self._task.job.to_exponent)

    def _reset(self) -> None:
        size = self._vector.size
        with loop(0, self._staging.vectors) as index:
            self._softmax(index).reset()
            with loop(0, self._staging.columns * size, 4 * size) as offset:
                for column in range(4):
                    (self._sums.at(index) + offset + column * size).store(constant(self._vector, 0))

    def _meet_block(self, block: Value) -> None:
        task, staging, lanes, widest = self._task, self._staging, self._vector.lanes, self._tiling.vectors
        length, strip, staged = minimum(task.stop - block, self._tiling.block), Variable(0), Variable(0)
        strips, rows = (staging.vectors + (widest - 1)) // widest, self._tiling.rows
        tiles = (strips * in_units(size + (rows - 1), rows) for size in (length, task.job.value_depth))
        self._prefetcher.aim(block + self._tiling.block, self._tiling.block, *tiles)
        with forever() as leave_if:
            first, left = strip.value, staging.vectors - strip.value
            # A strip of one vector is slow, so the last two share what is left.
            vectors = select(left == widest + 1, (widest + 2) // 2, minimum(left, widest))
            seen = minimum(task.stop_key((first + vectors) * lanes - 1) - block, length)
            with when((seen > 0) & (task.first_key(first * lanes) < block + length)):
                keys = self._masks.stage(first, vectors, block, seen)
                with when(keys > 0):
                    with when(staged.value == 0):
                        staging.keys(block, length)
                        staging.values(block, length, self._careful.value != 0)
                        staged.set(1)
                    self._meet_strip(first, vectors, block, keys)
            strip.add(vectors)
            leave_if(strip.value == staging.vectors)

    def _meet_strip(self, strip: Value, vectors: Value, block: Value, keys: Value) -> None:
        job, staging, whole = self._task.job, self._staging, padded(keys, self._staging.key_unit)
        self._score(
            *staging.k,
            *staging.q.from_(strip),
            *self._scores,
            keys,
            vectors,
            job.depth,
            self._prefetcher.for_scores,
        )
        with loop(0, vectors) as index:
            scores, sums, softmax = (
                self._scores.at(index),
                self._sums.at(strip + index),
                self._softmax(strip + index),
            )
            self._hid.add(self._masks.apply(scores, strip, index, block, keys, whole).to(I64))
            softmax.follow_maximum(scores, whole, sums, job.value_depth)
            with when(self._careful.value != 0):
                self._add_what_is_not_finite(scores, sums, block, keys)
            softmax.weigh(scores, whole, staging.per_word)
        self._add_values(
            *staging.v,
            *self._scores,
            *self._sums.from_(strip),
            job.value_depth,
            vectors,
            whole,
            self._prefetcher.for_values,
        )

    def _add_what_is_not_finite(self, scores: Value, sums: Value, block: Value, keys: Value) -> None:
        """Careful staging left such values out. They go to the queries that do see them."""
        task, vector = self._task, self._vector
        with loop(0, keys) as key:
            seen = (scores + key * vector.size).load(vector) != HIDDEN
            with when(any_lane(seen)):
                for span in spans(task.job.value_depth, vector.lanes):
                    values = task.value(block + key).read(span)
                    with when(any_lane(values * 0.0 != 0.0)), loop(0, vector.lanes) as lane:
                        value, place = values.lane(lane), sums + (span.start + lane) * vector.size
                        with when(value * 0.0 != 0.0):
                            place.store(place.load(vector) + select(seen, value, 0.0))

    def _sums_are_finite(self) -> Value:
        vector = self._vector
        zeros = [Variable(constant(vector, 0)) for _ in range(4)]
        size = self._task.job.value_depth * vector.size
        with loop(0, self._staging.vectors) as index, loop(0, size, len(zeros) * vector.size) as offset:
            for column, zero in enumerate(zeros):
                zero.add((self._sums.at(index) + offset + column * vector.size).load(vector) * 0.0)
        return ~any_lane(zeros[0].value + zeros[1].value + zeros[2].value + zeros[3].value != 0.0)

    def _finish(self) -> None:
        task, staging, vector, lanes = self._task, self._staging, self._vector, self._vector.lanes
        row_bytes = staging.columns * 4
        rows = task.room(row_bytes * lanes)
        with loop(0, staging.vectors) as index:
            softmax = self._softmax(index)
            factor = reciprocal(softmax.total.load(vector))
            with loop(0, task.job.value_depth, lanes) as column:
                square = staging.load_square(self._sums.at(index) + column * vector.size)
                for row, values in enumerate(transpose([sums * factor for sums in square])):
                    (rows + row_bytes * row + column * 4).store(values)
            with loop(0, minimum(task.rows - index * lanes, lanes)) as lane:
                largest, total = ((state + lane * 4).load(F32) for state in (softmax.largest, softmax.total))
                task.store(index * lanes + lane, rows + row_bytes * lane, largest, total)
