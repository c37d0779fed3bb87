"""The CPU's whole kernel table: the products, and the rows that serve convolutions only."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.dtypes import FLOAT32
from ...core.kernel import Kernel
from ...core.problem import Problem
from ..isa.avx2 import AVX_VNNI
from ..isa.avx512 import AVX512_VNNI
from ..planning.schedule import LEAST_SECONDS
from ..planning.table import CpuTable
from ..small.kernel import SmallKernel, small_kernels
from .depthwise import Depthwise, depthwise_kernels
from .rows import WindowKernel
from .winograd import Winograd, winograd_kernels

_VNNI = (AVX512_VNNI, AVX_VNNI)
_WORTH_TRANSFORMING = 1.15  # the speed-up that repays the memory which transformed filters take


class WholeTable:
    device = "cpu"

    def __init__(self, products: CpuTable) -> None:
        self._products = products
        isa = products.vector_isa
        alike = [k for k in products.kernels() if k.multiplier.isa.vector_bytes == isa.vector_bytes]
        cycles = next(k.multiplier.cycles for k in alike if k.multiplier.isa == isa and FLOAT32 in k.stores)
        integer_isa = next((k.multiplier.isa for k in alike if k.multiplier.isa in _VNNI), isa)
        self._kernels = (
            *products.kernels(),
            *small_kernels(products.cpu, isa),
            *depthwise_kernels(isa, integer_isa, cycles),
            *winograd_kernels(isa, cycles, products.cpu.near_l3),
        )

    def kernels(self) -> Sequence[Kernel]:
        return self._kernels

    def estimate(self, problem: Problem, kernel: Kernel, threads: int) -> float:
        if isinstance(kernel, WindowKernel | SmallKernel):
            return 0.0 if problem.empty else kernel.estimate(problem, threads)
        return self._products.estimate(problem, kernel, threads)

    def arithmetic(self, problem: Problem, able: Sequence[Kernel]) -> str:
        for kernel in able:
            if isinstance(kernel, Depthwise):
                return kernel.arithmetic
        own: list[Kernel] = [kernel for kernel in able if isinstance(kernel, Winograd | SmallKernel)]
        costs = {kernel: self._cost(problem, kernel) for kernel in own}
        if costs and min(costs.values()) < LEAST_SECONDS:
            return min(own, key=costs.__getitem__).arithmetic  # which spares estimating the others
        direct = self._products.arithmetic(problem, [kernel for kernel in able if kernel not in own])
        if not own:
            return direct
        costs |= {kernel: self._cost(problem, kernel) for kernel in able if kernel.arithmetic == direct}
        return min(costs, key=costs.__getitem__).arithmetic

    def _cost(self, problem: Problem, kernel: Kernel) -> float:
        """The choice may not vary with the threads, so it has to suit all the cores as well as one."""
        times = (self.estimate(problem, kernel, count) for count in (1, self._products.cpu.cores))
        seconds = math.sqrt(math.prod(times))
        if isinstance(kernel, SmallKernel) and not problem.empty:
            return seconds / kernel.advantage(problem)
        return seconds * (_WORTH_TRANSFORMING if isinstance(kernel, Winograd) else 1)
