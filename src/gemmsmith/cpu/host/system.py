"""The seam to the operating system: all that is particular to Linux or macOS is here."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
from pathlib import Path
from typing import NamedTuple

from .linux_cores import given_cores, quotas, read

_CPUS = Path("/sys/devices/system/cpu")
_IS_LINUX = sys.platform == "linux"


_HWCAP, _HWCAP2 = 16, 26
# Each feature's name in LLVM, whose own detection misses most; then Linux's word and bit, and macOS's name.
_ARM_FEATURES = {
    "neon": (_HWCAP, 1, "hw.optional.neon"),
    "dotprod": (_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "sve": (_HWCAP, 22, "hw.optional.arm.FEAT_SVE"),
    "i8mm": (_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
    "bf16": (_HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
    "sme2": (_HWCAP2, 37, "hw.optional.arm.FEAT_SME2"),
}


class Caches(NamedTuple):
    """Bytes of data cache at each level; the defaults stand for a system that does not say."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


@functools.cache
def libc() -> ctypes.CDLL:
    """The symbols that the process has loaded: the C library, threads and libm."""
    return ctypes.CDLL(None, use_errno=True)


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(given_cores()) if _IS_LINUX else os.cpu_count() or 1
    return max(1, min([cores, *map(math.ceil, quotas())]))


def worker_affinity() -> bytes:
    """The mask that new workers should take; empty if the calling thread's, which they inherit, is right."""
    if not _IS_LINUX or (cores := given_cores()) == os.sched_getaffinity(0):
        return b""
    return sum(1 << core for core in cores).to_bytes(max(cores) // 64 * 8 + 8, "little")


def settle_on_core(index: int) -> None:
    """Keep the calling thread on one of the usable cores, where the system allows that."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(given_cores())
        os.sched_setaffinity(0, {cores[index % len(cores)]})


def caches() -> Caches:
    sizes = {}
    if _IS_LINUX:
        for folder in (_CPUS / "cpu0" / "cache").glob("index*"):
            size = read(folder / "size")
            if size.endswith("K") and read(folder / "type") != "Instruction":
                sizes[f"l{read(folder / 'level')}"] = int(size[:-1]) << 10
    else:
        sizes = {
            "l1": sysctl("hw.l1dcachesize"),
            "l2": sysctl("hw.l2cachesize"),
            "l3": sysctl("hw.l3cachesize"),
        }
    return Caches(**{level: size for level, size in sizes.items() if size and level in Caches._fields})


def threads_per_core() -> int:
    """How many hardware threads share the first core's caches."""
    siblings = read(_CPUS / "cpu0" / "topology" / "thread_siblings").replace(",", "")
    return max(1, int(siblings or "1", 16).bit_count())


def sysctl(name: str) -> int:
    """An integer setting of macOS; 0 if there is no such setting."""
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    failed = libc().sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return 0 if failed else value.value


def enable_amx() -> bool:
    """Ask Linux to save AMX tile state for this process, without which the instructions trap."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return _IS_LINUX and libc().syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0


def arm_features() -> set[str]:
    if not _IS_LINUX:
        return {feature for feature, (*_, setting) in _ARM_FEATURES.items() if sysctl(setting)}
    read_word = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", libc()))
    return {feature for feature, (word, bit, _) in _ARM_FEATURES.items() if read_word(word) >> bit & 1}


def arm_vector_bytes() -> tuple[int, int]:
    """The calling thread's SVE and SME vector lengths; 0 for one that the CPU lacks."""
    if not _IS_LINUX:
        return 0, sysctl("hw.optional.arm.sme_max_svl_b")
    get_sve_length, get_sme_length = 51, 64
    sve, sme = (
        max(libc().prctl(option, *[ctypes.c_ulong(0)] * 4), 0) & 0xFFFF
        for option in (get_sve_length, get_sme_length)
    )
    return sve, sme


def private_pages(size: int, page: int) -> mmap.mmap:
    """`size` zeroed bytes from a multiple of `page`, on huge pages if offered: they spare the TLB."""
    pages = mmap.mmap(-1, size + page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % page
    if HUGE_PAGE_ADVICE:
        with contextlib.suppress(OSError):  # a kernel built without them
            pages.madvise(HUGE_PAGE_ADVICE, start, size - size % page)  # a part-used one would waste memory
    return pages


HUGE_PAGE_ADVICE: int = getattr(mmap, "MADV_HUGEPAGE", 0)
