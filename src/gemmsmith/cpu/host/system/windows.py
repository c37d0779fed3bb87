"""Windows on x86-64. Generated code calls kernel32 only, since a process may hold several C runtimes."""

from __future__ import annotations

import ctypes
import math
import mmap
import struct
from ctypes import byref, c_size_t, c_uint32, c_void_p

from ...compiler.ir import F64, I32, I64, PTR, VOID, Function, Value, call, constant, stack, when
from .base import Caches, Calls, System

_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_NOACCESS, _PAGE_READWRITE = 1, 4
_INFINITE = _FLS_OUT_OF_INDEXES = -1
_PROCESS_SUSPEND_RESUME = 0x800
_XSTATE_AMX_TILE_DATA = 1 << 18
_JOB_CPU_RATE_CONTROL, _ENABLED_WITH_HARD_CAP = 15, 0x5
_CURRENT_PROCESS, _CURRENT_THREAD = c_void_p(-1), c_void_p(-2)
# SYSTEM_LOGICAL_PROCESSOR_INFORMATION: processors, their relation, and a cache's level, size and type.
_RELATION = struct.Struct("<Qi4xB3xIi4x")
_CORE, _CACHE, _INSTRUCTION_CACHE = 0, 2, 1


class _WindowsCalls(Calls):
    def now(self) -> Value:
        ticks, rate = stack(8), stack(8)
        call("QueryPerformanceCounter", I32, ticks)
        call("QueryPerformanceFrequency", I32, rate)
        nanoseconds: Value = (ticks.load(I64).to(F64) * 1e9 / rate.load(I64).to(F64)).to(I64)
        return nanoseconds

    def yield_core(self) -> None:
        call("SwitchToThread", I32)

    def allocate(self, size: int) -> Value:
        kind, access = constant(I32, _MEM_COMMIT_AND_RESERVE), constant(I32, _PAGE_READWRITE)
        return call("VirtualAlloc", PTR, constant(PTR, 0), constant(I64, size), kind, access)

    def free(self, memory: Value) -> None:
        call("VirtualFree", I32, memory, constant(I64, 0), constant(I32, _MEM_RELEASE))

    def thread_value(self, key: Value) -> Value:
        return call("FlsGetValue", PTR, key.to(I32))

    def set_thread_value(self, key: Value, pointer: Value) -> None:
        call("FlsSetValue", I32, key.to(I32), pointer)

    def start_thread(self, function: Function, argument: Value, affinity: Value) -> Value:
        # A new thread takes its process's affinity, whatever its creator's.
        null, usual_stack, flags = constant(PTR, 0), constant(I64, 0), constant(I32, 0)
        handle = call("CreateThread", PTR, null, usual_stack, function.address, argument, flags, null)
        started: Value = handle != 0
        with when(started):
            call("CloseHandle", I32, handle)
        return started

    def initialise(self, lock: Value, condition: Value) -> None:
        """Zeros are ready for use."""

    def lock(self, lock: Value) -> None:
        call("AcquireSRWLockExclusive", VOID, lock)

    def unlock(self, lock: Value) -> None:
        call("ReleaseSRWLockExclusive", VOID, lock)

    def wait(self, condition: Value, lock: Value) -> None:
        call("SleepConditionVariableSRW", I32, condition, lock, constant(I32, _INFINITE), constant(I32, 0))

    def signal(self, condition: Value) -> None:
        call("WakeConditionVariable", VOID, condition)


class Windows(System):
    calls = _WindowsCalls()
    reuses_freed_memory = False

    def __init__(self) -> None:
        self._kernel = ctypes.CDLL("kernel32")
        self._kernel.OpenProcess.restype = c_void_p

    def usable_cores(self) -> int:
        own, present = self._affinity()
        # The masks describe one group of up to 64 processors, or none if the process spans several.
        cores = self.machine_cores() if own == present else own.bit_count()
        limit = (c_uint32 * 2)()  # flags, and the share of the machine in hundredths of a per cent
        found = self._kernel.QueryInformationJobObject(None, _JOB_CPU_RATE_CONTROL, limit, 8, None)
        if found and limit[0] & _ENABLED_WITH_HARD_CAP == _ENABLED_WITH_HARD_CAP:
            cores = min(cores, math.ceil(self.machine_cores() * limit[1] / 10_000))
        return max(cores, 1)

    def caches(self) -> Caches:
        caches = self._of_first_processor(_CACHE)
        return Caches.of({level: size for _, _, level, size, kind in caches if kind != _INSTRUCTION_CACHE})

    def threads_per_core(self) -> int:
        return max((mask.bit_count() for mask, *_ in self._of_first_processor(_CORE)), default=1)

    def enable_amx(self) -> bool:
        return bool(self._kernel.GetEnabledXStateFeatures() & _XSTATE_AMX_TILE_DATA)

    def settle_on_core(self, index: int) -> None:
        own, _ = self._affinity()
        if cores := [core for core in range(64) if own >> core & 1]:
            self._kernel.SetThreadAffinityMask(_CURRENT_THREAD, c_size_t(1 << cores[index % len(cores)]))

    def private_pages(self, size: int, alignment: int) -> mmap.mmap:
        return mmap.mmap(-1, size + alignment)  # large pages need a privilege that users lack

    def forbid_access(self, address: int, size: int) -> None:
        if not self._kernel.VirtualProtect(
            c_void_p(address), c_size_t(size), _PAGE_NOACCESS, byref(c_uint32())
        ):
            raise OSError("cannot protect a guard page")

    def thread_key(self, destructor: int) -> int:
        key: int = self._kernel.FlsAlloc(c_void_p(destructor))
        if key == _FLS_OUT_OF_INDEXES:
            raise MemoryError("the process has no thread-local keys left")
        return key

    def set_paused(self, process: int, paused: bool) -> None:
        handle = c_void_p(self._kernel.OpenProcess(_PROCESS_SUSPEND_RESUME, False, process))
        if not handle:
            raise ProcessLookupError(f"there is no process {process}")
        getattr(ctypes.CDLL("ntdll"), "NtSuspendProcess" if paused else "NtResumeProcess")(handle)
        self._kernel.CloseHandle(handle)

    def _affinity(self) -> tuple[int, int]:
        """The masks of the process's processors, and of all that are present."""
        own, present = c_size_t(), c_size_t()
        self._kernel.GetProcessAffinityMask(_CURRENT_PROCESS, byref(own), byref(present))
        return own.value, present.value

    def _of_first_processor(self, relation: int) -> list[tuple[int, ...]]:
        size = c_uint32(0)
        self._kernel.GetLogicalProcessorInformation(None, byref(size))
        records = ctypes.create_string_buffer(size.value)
        self._kernel.GetLogicalProcessorInformation(records, byref(size))
        return [
            record for record in _RELATION.iter_unpack(records.raw) if record[0] & 1 and record[1] == relation
        ]
