"""A row of the kernel table for convolutions only, with a step and an arrangement of filters of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.filters import FilterKernel
from ...core.kernel import FORMULA, Capability, Requirement
from ...core.problem import Problem
from ...core.quantized import Operand
from ..compiler.isa import Isa
from ..host.memory import zeroed_for_weights
from ..runtime.program import Program
from .tiles import has_even_lines

CAPABILITIES = FORMULA | {Capability.PACKED_B, Capability.INDIRECT}
EVEN_LINES = Requirement("evenly spaced pixels along each line of the result", has_even_lines)


class Arranged(NamedTuple):
    """Filters as one such kernel reads them; see `core.backend.Storage`."""

    data: NDArray[Any]
    layout: str

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: np.dtype[Any], layout: str) -> Arranged:
        size = int(np.prod(shape)) * dtype.itemsize
        return Arranged(zeroed_for_weights(size).view(dtype).reshape(shape), layout)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def unpack(self) -> Operand:
        raise TypeError("filters are read back from their packed matrix, not from an arrangement")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WindowKernel(FilterKernel):
    isa: Isa
    cycles: float  # of one multiplication of a vector

    def estimate(self, problem: Problem, threads: int) -> float:
        """Seconds."""
        raise NotImplementedError

    def add(self, program: Program, problem: Problem, places: Mapping[str, Any]) -> None:
        raise NotImplementedError
