"""Linux."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
from pathlib import Path

from ...compiler.ir import I32, I64, Value, call, constant, when
from .base import AFFINITY_BYTES, Caches
from .linux_cores import given_cores, quotas, read
from .posix import HUGE_PAGE, Posix, PosixCalls

_FIRST_CPU = Path("/sys/devices/system/cpu/cpu0")
_MADV_HUGEPAGE = 14
_HWCAP, _HWCAP2 = 16, 26
_ARM_FEATURES = {  # the word of the auxiliary vector, and the bit
    "neon": (_HWCAP, 1),
    "dotprod": (_HWCAP, 20),
    "sve": (_HWCAP, 22),
    "i8mm": (_HWCAP2, 13),
    "bf16": (_HWCAP2, 14),
    "sme2": (_HWCAP2, 37),
}


class _LinuxCalls(PosixCalls):
    def allocate(self, size: int) -> Value:
        memory = super().allocate(size)
        with when(memory != 0):  # a huge last page would be resident for the sake of a few counters
            call("madvise", I32, memory, constant(I64, size - HUGE_PAGE), constant(I32, _MADV_HUGEPAGE))
        return memory

    def _set_affinity(self, thread: Value, mask: Value) -> None:
        # An empty mask is refused, which leaves the inherited one.
        call("pthread_setaffinity_np", I32, thread, constant(I64, AFFINITY_BYTES), mask)


class Linux(Posix):
    calls = _LinuxCalls()

    def usable_cores(self) -> int:
        return max(1, min([len(given_cores()), *map(math.ceil, quotas())]))

    def caches(self) -> Caches:
        sizes = {}
        for folder in (_FIRST_CPU / "cache").glob("index*"):
            level, size = read(folder / "level"), read(folder / "size")
            if level.isdecimal() and size.endswith("K") and read(folder / "type") != "Instruction":
                sizes[int(level)] = int(size[:-1]) << 10
        return Caches.of(sizes)

    def threads_per_core(self) -> int:
        siblings = read(_FIRST_CPU / "topology" / "thread_siblings").replace(",", "")
        return max(1, int(siblings or "1", 16).bit_count())

    def enable_amx(self) -> bool:
        arch_prctl, request_permission, tile_data = 158, 0x1023, 18
        return not self._libc.syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data)))

    def arm_features(self) -> set[str]:
        read_word = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", self._libc))
        return {feature for feature, (word, bit) in _ARM_FEATURES.items() if read_word(word) >> bit & 1}

    def arm_vector_bytes(self) -> tuple[int, int]:
        get_sve_length, get_sme_length = 51, 64
        sve, sme = (
            max(self._libc.prctl(option, *[ctypes.c_ulong(0)] * 4), 0) & 0xFFFF
            for option in (get_sve_length, get_sme_length)
        )
        return sve, sme

    def worker_affinity(self) -> bytes:
        if (cores := given_cores()) == os.sched_getaffinity(0):
            return b""
        return sum(1 << core for core in cores).to_bytes(AFFINITY_BYTES, "little")

    def settle_on_core(self, index: int) -> None:
        cores = sorted(given_cores())
        os.sched_setaffinity(0, {cores[index % len(cores)]})

    def private_pages(self, size: int, alignment: int) -> mmap.mmap:
        pages = super().private_pages(size, alignment)
        start = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % alignment
        if whole := size - size % HUGE_PAGE:  # a part-used one would waste memory
            with contextlib.suppress(OSError):  # a kernel built without them
                pages.madvise(_MADV_HUGEPAGE, start, whole)
        return pages
