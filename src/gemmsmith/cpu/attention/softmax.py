"""The running softmax of the tiled method. Each lane is a query, so no sum or maximum crosses lanes."""

from __future__ import annotations

from functools import reduce

from ..compiler.ir import F32, U32, Value, Variable, constant, loop, maximum, select, when
from ..compiler.isa import Isa
from ..compiler.maths import VectorMath
from .staging import as_words
from .task import NO_MAXIMUM
from .vectors import any_lane

_LAG = 6.0  # powers of two by which weights may exceed 1, so that the sums are seldom rescaled
_TOGETHER = 4  # keys in a pass


class Softmax:
    """The state of one vector of queries: the score whose weight is 1, and the sum of the weights so far."""

    VECTORS = 2  # of state

    def __init__(self, isa: Isa, state: Value, to_exponent: Value) -> None:
        self._maths, self._vector = VectorMath(isa), F32 * (isa.vector_bytes // 4)
        self.largest, self.total = state, state + isa.vector_bytes
        self._to_exponent = to_exponent.to(F32).splat(self._vector)

    def reset(self) -> None:
        self.largest.store(constant(self._vector, NO_MAXIMUM))
        self.total.store(constant(self._vector, 0))

    def follow_maximum(self, scores: Value, keys: Value, sums: Value, columns: Value) -> None:
        """Raise the reference where these scores need it, and scale down what has been summed under it."""
        vector, old = self._vector, self.largest.load(self._vector)
        peaks = [Variable(old) for _ in range(_TOGETHER)]
        with loop(0, keys * vector.size, _TOGETHER * vector.size, lands=True) as offset:
            for index, peak in enumerate(peaks):
                peak.set(maximum(peak.value, (scores + offset + index * vector.size).load(vector)))
        highest = reduce(maximum, (peak.value for peak in peaks))
        drop, total = (old - highest) * self._to_exponent, self.total.load(vector)
        raised = (drop < -_LAG) | (total == 0.0)
        self.largest.store(select(raised, highest, old))
        with when(any_lane(raised & (total != 0.0))):
            factor = select(raised, self._maths.softmax_weight(drop), 1.0)
            self.total.store(total * factor)
            with loop(0, columns * vector.size, vector.size) as offset:
                (sums + offset).store((sums + offset).load(vector) * factor)

    def weigh(self, scores: Value, keys: Value, per_word: int) -> None:
        """Replace scores by their weights, `per_word` to a word."""
        vector, largest = self._vector, self.largest.load(self._vector)
        totals = [Variable(constant(vector, 0)) for _ in range(2)]
        with loop(
            0, keys * (vector.size // per_word), _TOGETHER * vector.size // per_word, lands=True
        ) as offset:
            weights = []
            for index in range(_TOGETHER):
                score = (scores + offset * per_word + index * vector.size).load(vector)
                weight = self._maths.softmax_weight(
                    (score - largest) * self._to_exponent, coarse=per_word > 1
                )
                if per_word > 1:  # the sum is of the cut weights too, which cancels the bias of cutting
                    weight = (weight.view(U32) & 0xFFFF0000).view(F32)
                totals[index % 2].add(weight)
                weights.append(weight)
            for word in range(_TOGETHER // per_word):
                (scores + offset + word * vector.size).store(as_words(weights[word * per_word :][:per_word]))
        self.total.store(self.total.load(vector) + (totals[0].value + totals[1].value))
