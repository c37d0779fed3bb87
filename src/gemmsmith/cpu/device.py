"""The running CPU as a back end."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..core import fork
from ..core.arrays import Array, Kind, Spec, host_array, native_copy
from ..core.attention import Attention, AttentionExplanation
from ..core.backend import Purpose, State, Storage
from ..core.kernel import Kernel
from ..core.problem import Problem
from ..core.quantized import Operand
from ..core.rules import Side
from ..core.threads import this_thread
from .attention.plan import explain_attention, plan_attention
from .host import machine, openmp, threads
from .host.memory import new_result
from .plan import CpuPlan
from .planning.table import CpuTable
from .runtime.entry import runtime
from .runtime.program import Threads
from .weights import Panels, matrices, pack_panels
from .window.table import WholeTable

_OVERLAP_EFFORT: Any = 1000  # for NumPy's exact test; when it gives up, the input is copied


class CpuBackend(CpuTable):
    @fork.cached_property
    def table(self) -> WholeTable:
        return WholeTable(self)

    def threads(self) -> int:
        return threads.get_num_threads()

    def revision(self) -> Hashable:
        return this_thread.requested

    def pack(self, b: Operand, purpose: Purpose) -> Panels:
        home = self.home_of(b.spec.dtype, *matrices(b.spec.shape)[1:], purpose)
        # Always on our own threads: OpenMP's would not survive a fork after loading.
        threads = CpuBackend.program_threads(self, self.threads())
        return pack_panels(b, home.layout, home.multiplier.isa, self.driver_isa, threads)

    def plan(self, problem: Problem, kernel: Kernel, threads: int) -> CpuPlan:
        return CpuPlan(self, problem, kernel, self.program_threads(threads))

    def plan_attention(self, attention: Attention, kind: Kind) -> Callable[..., Any]:
        return plan_attention(self, attention, self.program_threads(self.threads()), kind)

    def explain_attention(self, attention: Attention) -> AttentionExplanation:
        return explain_attention(self, attention, self.threads())

    def program_threads(self, count: int) -> Threads:
        runtime(self.driver_isa).expect_threads(count)
        return Threads(runtime(self.driver_isa), count)

    def classifier(self) -> Callable[..., Hashable]:
        return runtime(self.driver_isa).classify

    def on_openmp_threads(self, count: int) -> CpuBackend:
        return openmp_backend(count)

    def state_of(self, storage: Storage) -> State:
        assert isinstance(storage, Panels)
        return storage.state()

    def restore(self, side: Side, state: State) -> Panels:
        return Panels.restore(side, *state)

    def prefers(self, storage: Storage, fast_math: bool) -> bool:
        assert isinstance(storage, Panels)
        home = self.home_of(storage.weights.dtype, *matrices(storage.shape)[1:], Purpose(fast_math))
        return storage.layout.serves(home.layout) and storage.layout.depth_unit <= 64

    def empty(self, spec: Spec, like: Array | None) -> Array:
        return Array(new_result(spec.shape, spec.dtype.carrier), spec)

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
            "kernels": len(self.table.kernels()),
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

    def program_threads(self, count: int) -> Threads:
        # A forked child inherits OpenMP's record of its threads but not the threads, and would wait for ever.
        return super().program_threads(count)._replace(openmp=None if _forked else openmp.torch_entries())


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
