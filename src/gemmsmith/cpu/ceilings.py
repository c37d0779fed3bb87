"""What this CPU can do at best, measured: the yardsticks of the benchmark."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from ..core.dtypes import BFLOAT16, FLOAT32, INT8
from .compiler import jit
from .compiler.ir import I64, PTR, VOID, Module, Value, Variable, call, constant, loop
from .compiler.isa import Isa
from .device import host_backend
from .gemm.multipliers import Multiplier
from .host import system
from .host.memory import CACHE_LINE, zeroed_for_weights

_Probe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_READ_STREAMS = 8
_TRIALS = 7


@dataclass(frozen=True)
class _Peak:
    """Multiplications of operands that are already in registers."""

    multiplier: Multiplier
    exports: ClassVar[tuple[str, ...]] = ("probe",)

    @property
    def isa(self) -> Isa:
        return self.multiplier.isa

    def build(self, module: Module) -> None:
        multiplier = self.multiplier
        multiplier.define_exports(module)
        with module.function("probe", PTR, I64, exported=True, attributes=multiplier.attributes) as function:
            memory, passes = function.arguments
            for name in multiplier.exports[:1]:
                call(name, VOID, memory)
            multiplier.saturate(memory, passes)
            for name in multiplier.exports[1:]:
                call(name, VOID, memory)


@dataclass(frozen=True)
class _Read:
    isa: Isa
    exports: ClassVar[tuple[str, ...]] = ("probe",)

    def build(self, module: Module) -> None:
        with module.function("probe", PTR, I64, exported=True) as function:
            memory, length = function.arguments
            line = I64 * (CACHE_LINE // 8)
            total = Variable(constant(line, 0))
            with loop(0, length, CACHE_LINE) as offset:
                for stream in range(_READ_STREAMS):
                    address: Value = memory + (length * stream + offset)
                    (address + 1024).prefetch(2)
                    total.add(address.load(line))
            memory.store(total.value)


def multiply_add_rate(kind: str) -> float:
    """Operations per second of the quickest exact instruction for "float32", "bfloat16" or "int8"."""
    backend = host_backend()
    dtype = {"float32": FLOAT32, "bfloat16": BFLOAT16, "int8": INT8}[kind]
    kernels = (k for k in backend.kernels() if k.automatic and dtype in k.stores)
    multiplier = next(k.multiplier for k in kernels if k.multiplier.sums.is_float == dtype.is_float)
    probe = _Probe(jit.load(_Peak(multiplier))["probe"])
    products = multiplier.saturating_rows * multiplier.lanes * multiplier.depth
    passes = int(2e7 / (multiplier.saturating_rows * multiplier.cycles))
    buffers = [zeroed_for_weights(4096) for _ in range(backend.threads())]
    for buffer in buffers:
        buffer[:] = 0x3C  # an ordinary number in every type; zeros would draw less power and run faster
    seconds = _quickest(lambda thread: probe(buffers[thread].ctypes.data, passes), len(buffers))
    return 2 * products * passes * len(buffers) / seconds


def read_bandwidth() -> float:
    """Bytes per second that the current threads read from memory, past the caches."""
    backend = host_backend()
    threads = backend.threads()
    probe = _Probe(jit.load(_Read(backend.kernels()[0].multiplier.isa))["probe"])
    total = min(max(4 * backend.cpu.caches.l3, 256 << 20), 1 << 30)
    length = total // threads // _READ_STREAMS // 4096 * 4096 + 9 * CACHE_LINE
    buffers = [zeroed_for_weights(length * _READ_STREAMS) for _ in range(threads)]
    _quickest(lambda thread: buffers[thread].fill(1), threads, trials=1)

    def read_twice(thread: int) -> None:
        for _ in range(2):
            probe(buffers[thread].ctypes.data, length)

    return 2 * length * _READ_STREAMS * threads / _quickest(read_twice, threads)


def _quickest(work: Callable[[int], object], threads: int, trials: int = _TRIALS) -> float:
    """The least time in which every thread did its work, from the first start to the last end."""
    barrier = threading.Barrier(threads)
    spans: list[list[tuple[float, float]]] = [[] for _ in range(trials)]

    def take_part(thread: int) -> None:
        system.running().settle_on_core(thread)
        for trial in spans:
            barrier.wait()
            start = time.perf_counter()
            work(thread)
            trial.append((start, time.perf_counter()))

    team = [threading.Thread(target=take_part, args=(thread,)) for thread in range(threads)]
    for member in team:
        member.start()
    for member in team:
        member.join()
    return min(max(end for _, end in trial) - min(start for start, _ in trial) for trial in spans)
