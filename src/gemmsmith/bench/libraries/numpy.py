"""NumPy, whose thread count is set by the environment of its process."""

from functools import partial

import numpy as np

from gemmsmith.bench.libraries import Call, Runner
from gemmsmith.bench.operands import Array


class LibraryRunner(Runner):
    def pack(self) -> Array:
        return self.weights.data.copy(order="K")

    def bind(self, packed: Array, a: Array) -> Call:
        return partial(np.matmul, a, packed)
