"""The running CPU as a back end."""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..core import fork
from ..core.arrays import Array, Spec, host_array, native_copy
from ..core.backend import Purpose
from ..core.kernel import Kernel
from ..core.problem import Problem
from ..core.quantized import Operand
from ..core.selection import select
from .gemm.kernel import CpuKernel
from .host import machine, openmp, threads
from .host.memory import result_maker
from .planning.launch import Team
from .planning.plan import CpuPlan, job_for
from .planning.split_k import cut_into_slabs, joined
from .planning.table import CpuTable
from .runtime.entry import runtime
from .weights import Panels, matrices, pack_panels

_OVERLAP_EFFORT: Any = 1000  # for NumPy's exact test; when it gives up, the input is copied


class CpuBackend(CpuTable):
    def threads(self) -> int:
        return threads.get_num_threads()

    def revision(self) -> Hashable:
        return threads.this_thread.requested

    def pack(self, b: Operand, purpose: Purpose) -> Panels:
        home = self.home_of(b.spec.dtype, *matrices(b.spec.shape)[1:], purpose)
        return pack_panels(b, home.layout, home.multiplier.isa, CpuBackend._team(self, self.threads()))

    def plan(self, problem: Problem, kernel: Kernel, threads: int) -> CpuPlan:
        assert isinstance(kernel, CpuKernel)
        schedule, team = self.schedule(problem, kernel), self._team(threads)
        slabs = cut_into_slabs(self.cpu, problem, kernel)
        if slabs is None:
            return CpuPlan(problem, schedule.blocking.route, job_for(schedule, team))
        adder, _ = select(self, slabs.adding, threads)
        assert isinstance(adder, CpuKernel)
        multiply = job_for(self.schedule(slabs.multiplying, kernel), team, slabs.shortfall)
        add = job_for(self.schedule(slabs.adding, adder), team)
        return CpuPlan(problem, schedule.blocking.route, joined(slabs, multiply, add))

    def _team(self, count: int) -> Team:
        runtime(self.driver_isa).expect_threads(count)
        return Team(runtime(self.driver_isa), count)

    def empty(self, spec: Spec, like: Array | None) -> Array:
        return Array(result_maker(spec.shape, spec.dtype.carrier)(), spec)

    def copy(self, array: Array, like: Array | None) -> Array:
        return host_array(native_copy(array.handle), array.spec.dtype)

    def overlaps(self, first: Array, second: Array) -> bool:
        return bool(np.may_share_memory(first.handle, second.handle, _OVERLAP_EFFORT))

    def describe(self) -> dict[str, Any]:
        cpu = self.cpu
        return {
            "name": cpu.name,
            "architecture": cpu.architecture,
            "instruction_sets": self.instruction_sets,
            "caches": cpu.caches._asdict(),
            "threads": self.threads(),
            "kernels": len(self.kernels()),
        }


class _OpenMpBackend(CpuBackend):
    """Between torch's operators its threads spin, so a second pool would fight them for the cores."""

    def __init__(self, host: CpuBackend, count: int) -> None:
        vars(self).update(vars(host))
        self._count = min(count, threads.MOST_THREADS)

    def threads(self) -> int:
        return self._count

    def revision(self) -> Hashable:
        return _forked

    def _team(self, count: int) -> Team:
        # A forked child inherits OpenMP's record of its threads but not the threads, and would wait for ever.
        return super()._team(count)._replace(openmp=None if _forked else openmp.torch_entries())


_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


fork.in_child(_note_fork)


@functools.cache
def host_backend() -> CpuBackend:
    return CpuBackend(machine.detect(), os.environ.get("GEMMSMITH_MAX_ISA"))


@functools.cache
def openmp_backend(count: int) -> CpuBackend:
    return _OpenMpBackend(host_backend(), count)
