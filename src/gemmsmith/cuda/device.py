"""One card as a back end."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

from ..core.backend import Purpose
from ..core.kernel import Kernel
from ..core.problem import Problem
from ..core.quantized import Operand
from .cards import Card
from .cost import cheapest
from .gpu import Gpu
from .memory import Memory
from .packing import pack
from .plan import CudaPlan
from .table import CudaKernel, kernels_for
from .weights import Storage


class CudaBackend:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.card = memory, memory.gpu.card
        self.device = self.card.device
        self.empty, self.copy, self.overlaps = memory.empty, memory.copy, memory.overlaps
        self._kernels = kernels_for(self.card)

    def kernels(self) -> Sequence[CudaKernel]:
        return self._kernels

    def estimate(self, problem: Problem, kernel: Kernel, threads: int) -> float:
        assert isinstance(kernel, CudaKernel)
        return cheapest(problem, kernel, self.card)[0]

    def arithmetic(self, problem: Problem, able: Sequence[Kernel]) -> None:
        return None

    def threads(self) -> int:
        return 1

    def revision(self) -> Hashable:
        return 0

    def pack(self, b: Operand, purpose: Purpose) -> Storage:
        return pack(self.memory, b, purpose.fast_math)

    def plan(self, problem: Problem, kernel: Kernel, threads: int) -> CudaPlan:
        assert isinstance(kernel, CudaKernel)
        return CudaPlan(self.memory, problem, kernel, cheapest(problem, kernel, self.card)[1])


@functools.cache
def backend_for(card: Card) -> CudaBackend:
    return CudaBackend(Memory(Gpu(card)))
