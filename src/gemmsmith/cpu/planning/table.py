"""The CPU's kernel table, as a pure function of its description."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, cast

from ...core.backend import Purpose
from ...core.dtypes import BFLOAT16, FLOAT32, DType
from ...core.kernel import Capability, Kernel
from ...core.problem import Problem
from ..compiler.isa import Isa
from ..gemm.complex_numbers import as_real
from ..gemm.kernel import CpuKernel
from ..host.machine import Cpu
from ..isa import amx, amx_blocks, arm, avx2, avx512, generic, neon, neon_matrix, sme, sve, x86
from .cost import CLOCK, needed_share
from .schedule import Schedule
from .split_k import count_parts, split_k

_ADDING_PARTS = 4e-6  # seconds
_NEAR = 1.2  # a kernel estimated within this factor of the best is its rival


class Level(NamedTuple):
    isa: Isa
    kernels: Callable[[Cpu], Iterator[CpuKernel]]


# Oldest first within each architecture, which is the order that `GEMMSMITH_MAX_ISA` cuts.
LEVELS = (
    Level(generic.GENERIC, generic.kernels),
    Level(avx2.AVX2, avx2.kernels),
    Level(avx2.AVX_VNNI, avx2.vnni_kernels),
    Level(avx512.AVX512, avx512.kernels),
    Level(avx512.AVX512_VNNI, avx512.vnni_kernels),
    Level(avx512.AVX512_BF16, avx512.bf16_kernels),
    Level(amx.AMX, lambda cpu: chain(amx.kernels(cpu), amx_blocks.kernels(cpu))),
    Level(arm.NEON, neon.kernels),
    Level(neon.NEON_DOT, neon.dot_kernels),
    Level(sve.SVE, sve.kernels),
    Level(neon_matrix.I8MM, neon_matrix.i8mm_kernels),
    Level(neon_matrix.BF16, neon_matrix.bf16_kernels),
    Level(sme.SME2, sme.kernels),
)
# What the driver is compiled for: it needs no vectors, but must pause and set the floating-point mode.
_DRIVER_ISAS = {"x86_64": x86.BASELINE, "aarch64": arm.NEON}
# What steps other than products are compiled for: the levels that add ordinary vector instructions.
_VECTOR_ISAS = (generic.GENERIC, avx2.AVX2, avx512.AVX512, arm.NEON)


def _levels(cpu: Cpu, newest: str | None) -> list[Level]:
    levels = [level for level in LEVELS if level.isa.architecture in ("", cpu.architecture)]
    names = [level.isa.name for level in levels]
    if newest:
        wanted = newest.strip().lower().replace("_", "").replace("-", "")
        if wanted not in names:
            raise ValueError(
                f"GEMMSMITH_MAX_ISA is {newest!r}; on {cpu.architecture} use one of {', '.join(names)}"
            )
        levels = levels[: names.index(wanted) + 1]
    return [level for level in reversed(levels) if cpu.features.issuperset(level.isa.features)]


class CpuTable:
    """Rows come newest instruction set first, which is the order of preference for layouts and arithmetic."""

    device = "cpu"

    def __init__(self, cpu: Cpu, newest: str | None = None) -> None:
        levels = _levels(cpu, newest)
        self.cpu = cpu
        self.instruction_sets = [level.isa.name for level in levels]
        self.driver_isa: Isa = _DRIVER_ISAS.get(cpu.architecture, generic.GENERIC)
        self.vector_isa: Isa = next(level.isa for level in levels if level.isa in _VECTOR_ISAS)
        self._kernels = tuple(kernel for level in levels for kernel in level.kernels(cpu))
        self._schedules: tuple[Problem | None, dict[CpuKernel, Schedule]] = None, {}

    def kernels(self) -> Sequence[CpuKernel]:
        return self._kernels

    def estimate(self, problem: Problem, kernel: Kernel, threads: int) -> float:
        assert isinstance(kernel, CpuKernel)
        if problem.empty:
            return 0.0
        parts = count_parts(self.cpu, problem, kernel)
        seconds = (
            needed_share(problem, kernel.tile[0] + kernel.tile[1] // problem.sums.parts) / CLOCK
        )  # for each cycle
        if parts == 1:
            return self.schedule(problem, kernel).grid(threads).cycles * seconds
        multiplying = Schedule(self.cpu, as_real(split_k(problem, parts).multiplying), kernel)
        return multiplying.grid(threads).cycles * seconds + _ADDING_PARTS

    def schedule(self, problem: Problem, kernel: CpuKernel) -> Schedule:
        """A kernel's `Schedule`. Selection asks for each repeatedly, so the latest problem's are kept."""
        latest, schedules = self._schedules
        if latest is not problem:
            self._schedules = latest, schedules = problem, {}
        if kernel not in schedules:
            schedules[kernel] = Schedule(self.cpu, as_real(problem), kernel)
        return schedules[kernel]

    def arithmetic(self, problem: Problem, able: Sequence[Kernel]) -> str:
        if problem.packed and not (problem.block or problem.split):
            return able[0].arithmetic  # whatever the rows, so that a layer's bits do not depend on them
        if all(kernel.arithmetic == able[0].arithmetic for kernel in able):
            return able[0].arithmetic
        if problem.split:  # each thread splits its own operands, so a gain on one may be a loss on many
            return min(able, key=lambda kernel: self.estimate(problem, kernel, self.cpu.cores)).arithmetic
        alone = {cast(CpuKernel, kernel): self.estimate(problem, kernel, 1) for kernel in able}
        best = min(alone, key=alone.__getitem__)
        # It may not vary with the threads, so among near rivals it has to suit all of them as well as one.
        rivals = [
            k for k in alone if k.multiplier.isa == best.multiplier.isa and alone[k] <= _NEAR * alone[best]
        ]
        return min(rivals, key=lambda k: alone[k] * self.estimate(problem, k, self.cpu.cores)).arithmetic

    def home_of(self, dtype: DType, depth: int, columns: int, purpose: Purpose) -> CpuKernel:
        """The kernel in whose layout such weights are packed."""
        stored = BFLOAT16 if purpose.fast_math and dtype is FLOAT32 else dtype
        problem, named = purpose.problem, purpose.kernel

        def suits(kernel: CpuKernel) -> bool:
            if Capability.PACKED_B not in kernel.capabilities:
                return False
            if problem is None:
                return stored in kernel.stores or (kernel is named and dtype in kernel.stores)
            may_round = kernel is named and purpose.fast_math
            return any(types.cover(problem) and (may_round or not types.fast_math) for types in kernel.types)

        if isinstance(named, CpuKernel) and suits(named):
            return named
        homes = [
            kernel
            for kernel in self._kernels
            if kernel.automatic and not kernel.multiplier.splits and suits(kernel)
        ]
        panels = next(kernel for kernel in homes if not kernel.method.along_k)
        if problem is None and 4 * columns <= panels.layout.width <= depth // 4:
            # Most of a panel would be padding, so keep each column whole and run along it.
            dots = (k for k in homes if k.method.along_k and k.multiplier.isa == panels.multiplier.isa)
            return next(dots, panels)
        return panels
