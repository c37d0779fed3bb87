"""Hiding keys from the tiled method's queries."""

from __future__ import annotations

from ..compiler.ir import F32, I32, Value, Variable, branch, constant, intrinsic, loop, minimum, select, when
from ..compiler.vectors import first_lanes, transpose
from .kernel import Tiling
from .staging import Staging, new_panels
from .task import Task
from .vectors import HIDDEN, Span, any_lane, spans


def note_seen(stop: Variable, span: Span, seen: Value) -> None:
    """Move `stop` to the end of the span if any of its keys is seen."""
    lanes = seen.type.lanes
    with when(any_lane(seen if span.length is None else seen & first_lanes(span.length, lanes))):
        end = span.start + (lanes if span.length is None else span.length)
        stop.set(select(end > stop.value, end, stop.value))


def masked(score: Value, scale: Value, bias: Value) -> Value:
    """A hidden key's own score, which may be NaN, plays no part."""
    return select(bias == HIDDEN, HIDDEN, intrinsic("fmuladd", score, scale, bias))


class Masks:
    """The caller's mask and the causal limits, over one block of keys and one strip of queries."""

    def __init__(self, task: Task, staging: Staging, tiling: Tiling) -> None:
        job, self._task, self._staging = task.job, task, staging
        self._vector = F32 * (task.isa.vector_bytes // 4)
        if task.forms.mask:
            self._biases = new_panels(task, tiling.vectors, tiling.block)
            # As a padding mask is. Its one row is then staged as it lies.
            self._shared = (job.mask.row == 0) & ((job.mask.head == 0) | (job.group == 1))

    def stage(self, strip: Value, vectors: Value, block: Value, keys: Value) -> Value:
        """Gives how many of these keys are left without those at the end that the mask hides from all."""
        task, lanes, size = self._task, self._vector.lanes, self._vector.size
        if not task.forms.mask:
            return keys
        stop = Variable(0)
        with branch(self._shared) as (by_key, by_query):
            with by_key:
                for span in spans(keys, lanes):
                    biases = task.mask(0, block).read_mask(span)
                    (self._biases.start + span.start * 4).store(biases)
                    note_seen(stop, span, biases != HIDDEN)
            with by_query, loop(0, vectors) as index:
                for span in spans(keys, lanes):
                    rows = [
                        task.mask((strip + index) * lanes + row, block).read_mask(span)
                        for row in range(lanes)
                    ]
                    seen = rows[0] != HIDDEN
                    for row in rows[1:]:
                        seen |= row != HIDDEN
                    note_seen(stop, span, seen)
                    self._staging.store_square(self._biases.at(index) + span.start * size, transpose(rows))
        return stop.value

    def apply(
        self, scores: Value, strip: Value, index: Value, block: Value, keys: Value, padded: Value
    ) -> Value:
        """To the strip's `index`th vector, and to the padding after its keys. True if any may be hidden."""
        task, vector, scale = self._task, self._vector, self._task.job.scale.to(F32)
        row = (strip + index) * vector.lanes

        def score(key: Value) -> Value:
            address: Value = scores + key * vector.size
            return address

        if task.forms.mask:
            with branch(self._shared) as (by_key, by_query):
                with by_key, loop(0, keys) as key:
                    bias = (self._biases.start + key * 4).load(F32).splat(vector)
                    score(key).store(masked(score(key).load(vector), scale, bias))
                with by_query, loop(0, keys) as key:
                    bias = (self._biases.at(index) + key * vector.size).load(vector)
                    score(key).store(masked(score(key).load(vector), scale, bias))
        else:
            with when(scale != 1.0), loop(0, keys) as key:
                score(key).store(score(key).load(vector) * scale)
        # Limits rise from row to row, so all the lanes see the keys between these two.
        seen_from, seen_to = task.first_key(row + (vector.lanes - 1)) - block, task.stop_key(row) - block
        first, stop = (
            (table + row * 4).load(I32 * vector.lanes) for table in (task.first_keys, task.stop_keys)
        )
        with loop(select((seen_from > 0) | (seen_to < 0), 0, minimum(seen_to, keys)), keys) as key:
            number = (block + key).to(I32)
            score(key).store(select((first <= number) & (stop > number), score(key).load(vector), HIDDEN))
        with loop(keys, padded) as key:
            score(key).store(constant(vector, HIDDEN))
        hides: Value = (seen_from > 0) | (seen_to < keys) | (keys < padded) | int(task.forms.mask is not None)
        return hides
