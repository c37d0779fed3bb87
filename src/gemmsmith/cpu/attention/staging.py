"""Copying the tiled method's operands into the panels that `products` describes."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.dtypes import BFLOAT16
from ..compiler.ir import F32, I64, U16, U32, Operand, Value, constant, loop, minimum, select, when
from ..compiler.vectors import transpose
from ..gemm.multipliers import Multiplier
from ..host.memory import CACHE_LINE
from .kernel import Tiling
from .products import Panels, depth_unit
from .task import Task
from .vectors import in_units, padded, spans


def new_panels(task: Task, count: Operand, length: Operand) -> Panels:
    """Room for `count` panels of `length` vectors, spread over the cache's sets."""
    stride = constant(I64, CACHE_LINE) + length * task.isa.vector_bytes
    return Panels(task.room(stride * count), stride)


def as_words(values: Sequence[Value]) -> Value:
    """One vector of float32, or two that are exact in bfloat16."""
    if len(values) == 1:
        return values[0]
    words: Value = (values[0].view(U32) >> 16) | values[1].view(U32)
    return words.view(F32)


class Staging:
    def __init__(self, task: Task, multiplier: Multiplier, tiling: Tiling) -> None:
        job, lanes = task.job, multiplier.lanes
        self._task, self._multiplier, self._lanes = task, multiplier, lanes
        self._vector, self.per_word = F32 * lanes, 4 // multiplier.a.itemsize
        self.key_unit = max(tiling.rows, depth_unit(multiplier))
        self.vectors = in_units(task.rows + (lanes - 1), lanes)  # of queries
        self.columns = padded(job.value_depth, max(lanes, tiling.rows))
        words = in_units(padded(job.depth, lanes * self.per_word), self.per_word)
        self.q = new_panels(task, self.vectors, words)
        self.k = new_panels(task, tiling.block // lanes, words)
        self.v = new_panels(task, in_units(self.columns, lanes), tiling.block // self.per_word)

    def queries(self) -> None:
        task, lanes = self._task, self._lanes
        with loop(0, self.vectors) as index:
            for span in spans(task.job.depth, lanes * self.per_word):
                rows = [
                    task.query(index * lanes + row).read(span, self._multiplier.a) for row in range(lanes)
                ]
                self.store_square(self.q.at(index) + self._offset(span.start), transpose(rows))

    def keys(self, first: Value, count: Value) -> None:
        """`count` keys, and then the last again up to a multiple of `key_unit`."""
        task, lanes = self._task, self._lanes
        with loop(0, padded(count, self.key_unit)) as key:
            row = task.key(first + minimum(key, count - 1))
            target = self.k.at(in_units(key, lanes)) + (key & (lanes - 1)) * self._vector.size
            for span in spans(task.job.depth, lanes * self.per_word):
                (target + self._offset(span.start)).store(row.read(span, self._multiplier.a))

    def values(self, first: Value, count: Value, cleaning: Value) -> None:
        """Likewise. With `cleaning`, whatever is not finite becomes zero."""
        task, lanes, keys = self._task, self._lanes, padded(count, self.key_unit)
        with loop(0, keys, self.per_word) as key:
            rows = [task.value(first + minimum(key + index, count - 1)) for index in range(self.per_word)]
            for span in spans(task.job.value_depth, lanes):
                words = as_words([row.read(span) for row in rows])
                (self.v.at(in_units(span.start, lanes)) + self._offset(key)).store(words)
        panels, size = in_units(task.job.value_depth + (lanes - 1), lanes), self._vector.size
        with when(cleaning), loop(0, panels) as panel, loop(0, self._offset(keys), size) as offset:
            self._clean(self.v.at(panel) + offset)
        if not self._multiplier.in_registers:
            with loop(0, panels) as panel, loop(0, self._offset(keys), lanes * size) as offset:
                square = self.v.at(panel) + offset
                self.store_square(square, transpose(self.load_square(square)))

    def _clean(self, place: Value) -> None:
        element, exponent = (U16, 0x7F80) if self._multiplier.a is BFLOAT16 else (U32, 0x7F800000)
        bits = place.load(self._vector).view(element)
        place.store(select(bits & exponent == exponent, 0, bits))

    def _offset(self, values: Value) -> Value:
        """In a panel, after this many values along the sum."""
        offset: Value = values * (self._vector.size // self.per_word)
        return offset

    def load_square(self, start: Value) -> list[Value]:
        return [(start + index * self._vector.size).load(self._vector) for index in range(self._lanes)]

    def store_square(self, start: Value, vectors: Sequence[Value]) -> None:
        for index, vector in enumerate(vectors):
            (start + index * self._vector.size).store(vector)
