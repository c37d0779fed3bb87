"""One card as a back end."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

from ..core.backend import Purpose
from ..core.fallback import Failures
from ..core.kernel import Kernel
from ..core.problem import Problem
from ..core.quantized import Operand
from .cards import Card
from .cost import Option, cheapest
from .gpu import Gpu
from .images import as_pixels
from .memory import Memory
from .packing import pack
from .plan import CudaPlan
from .table import CudaKernel, kernels_for
from .tiles import is_sound, suits
from .weights import PackedWeights
from .winners import problem_key, tuning_file


class CudaBackend:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.card = memory, memory.gpu.card
        self.device = self.card.device
        self.empty, self.copy, self.overlaps = memory.empty, memory.copy, memory.overlaps
        self.tuning = tuning_file(memory.gpu)
        self.failures = Failures()
        self._kernels = kernels_for(self.card)

    def kernels(self) -> Sequence[CudaKernel]:
        return self._kernels

    def estimate(self, problem: Problem, kernel: Kernel, threads: int) -> float:
        return self._option(problem, kernel).seconds + self.failures.penalty(problem, kernel)

    def arithmetic(self, problem: Problem, able: Sequence[Kernel]) -> None:
        return None

    def threads(self) -> int:
        return 1

    def revision(self) -> Hashable:
        return self.tuning.revision + len(self.failures)

    def pack(self, b: Operand, purpose: Purpose) -> PackedWeights:
        return pack(self.memory, b, purpose.fast_math)

    def plan(self, problem: Problem, kernel: Kernel, threads: int) -> CudaPlan:
        assert isinstance(kernel, CudaKernel)
        return CudaPlan(self.memory, problem, kernel, self._option(problem, kernel).cut)

    def _option(self, problem: Problem, kernel: Kernel) -> Option:
        """What the tuner measured, if it has seen this kind of problem, or else the model's estimate."""
        assert isinstance(kernel, CudaKernel)
        measured = self.tuning.entries().get(problem_key(problem), {})
        found = measured.get(kernel.name)
        # A wgmma kernel's cut was measured at another M, and may not suit this one.
        if found and (
            not kernel.block
            or (is_sound(kernel, found.cut) and suits(as_pixels(problem), kernel, self.card, found.cut))
        ):
            return found
        seconds, cut = cheapest(problem, kernel, self.card)
        # A guess must not displace a measurement.
        return Option(max([seconds, *(2 * option.seconds for option in measured.values())]), cut)


@functools.cache
def backend_for(card: Card) -> CudaBackend:
    return CudaBackend(Memory(Gpu(card)))
