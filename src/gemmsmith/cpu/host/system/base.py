"""What gemmsmith needs of an operating system."""

from __future__ import annotations

import mmap
import os
from abc import ABC, abstractmethod
from typing import NamedTuple

from ...compiler.ir import Function, Value

AFFINITY_BYTES = 1024  # of a mask of cores


class Caches(NamedTuple):
    """Bytes of data cache at each level; the defaults stand for a system that does not say."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20

    @staticmethod
    def of(sizes: dict[int, int]) -> Caches:
        """From the sizes that a system gave, by level."""
        return Caches(*(sizes.get(level) or default for level, default in enumerate(Caches(), 1)))


class Calls(ABC):
    """Emits the system calls of generated code.

    A lock and a condition each take at most 64 bytes, which start as zeros.
    """

    @abstractmethod
    def now(self) -> Value:
        """Nanoseconds on a steady clock."""

    @abstractmethod
    def yield_core(self) -> None: ...

    @abstractmethod
    def allocate(self, size: int) -> Value:
        """Memory that starts on a page, and takes none until it is touched; null if there is none."""

    @abstractmethod
    def free(self, memory: Value) -> None: ...

    @abstractmethod
    def thread_value(self, key: Value) -> Value:
        """The calling thread's pointer under a key from `System.thread_key`; at first null."""

    @abstractmethod
    def set_thread_value(self, key: Value, pointer: Value) -> None: ...

    @abstractmethod
    def start_thread(self, function: Function, argument: Value, affinity: Value) -> Value:
        """Whether a thread has started. `affinity` points to a `System.worker_affinity`, then zeros."""

    @abstractmethod
    def initialise(self, lock: Value, condition: Value) -> None: ...

    @abstractmethod
    def lock(self, lock: Value) -> None: ...

    @abstractmethod
    def unlock(self, lock: Value) -> None: ...

    @abstractmethod
    def wait(self, condition: Value, lock: Value) -> None: ...

    @abstractmethod
    def signal(self, condition: Value) -> None: ...


class System(ABC):
    """The processor as the system describes it, and the services that Python has no portable name for."""

    calls: Calls
    reuses_freed_memory = True  # malloc keeps large blocks, so that a new result's pages are already mapped

    def machine_cores(self) -> int:
        """The cores that are worth a thread each, however many of them this process may use."""
        return os.cpu_count() or 1

    def usable_cores(self) -> int:
        """Those that this process may use, by its affinity and its container's quota."""
        return self.machine_cores()

    @abstractmethod
    def caches(self) -> Caches: ...

    def threads_per_core(self) -> int:
        """How many hardware threads share the first core's caches."""
        return 1

    def enable_amx(self) -> bool:
        """Whether the system will save AMX's tiles for this process, without which the instructions trap."""
        return False

    def arm_features(self) -> set[str]:
        """By their names in LLVM, whose own detection misses most."""
        return set()

    def arm_vector_bytes(self) -> tuple[int, int]:
        """The calling thread's SVE and SME vector lengths; 0 for one that the CPU lacks."""
        return 0, 0

    def worker_affinity(self) -> bytes:
        """The mask of cores that new workers should take; empty if what they inherit is right."""
        return b""

    def settle_on_core(self, index: int) -> None:  # noqa: B027
        """Keep the calling thread on one of the usable cores, where the system allows that."""

    @abstractmethod
    def private_pages(self, size: int, alignment: int) -> mmap.mmap:
        """Room for `size` zeroed bytes from a multiple of `alignment`, on huge pages if offered."""

    def release_pages(self, pages: mmap.mmap, start: int, size: int) -> None:  # noqa: B027
        """Give back part of `private_pages` that will not be used again, where the system allows that."""

    @abstractmethod
    def forbid_access(self, address: int, size: int) -> None:
        """Make whole pages from `private_pages` fault when they are touched."""

    @abstractmethod
    def thread_key(self, destructor: int) -> int:
        """A new key. When a thread ends, the native function `destructor` gets its value under the key."""

    @abstractmethod
    def set_paused(self, process: int, paused: bool) -> None:
        """Stop or continue all the threads of another process."""
