"""macOS. Apple's cores come in levels of speed, and a setting without a level describes the slowest."""

from __future__ import annotations

import ctypes

from .base import Caches
from .posix import Posix

_ARM_FEATURES = {
    "dotprod": "FEAT_DotProd",
    "i8mm": "FEAT_I8MM",
    "bf16": "FEAT_BF16",
    "sme2": "FEAT_SME2",
}


class MacOs(Posix):
    def machine_cores(self) -> int:
        """Without the efficiency cores, on which a thread would keep all the others waiting."""
        levels = [f"hw.perflevel{level}" for level in range(self._number("hw.nperflevels"))]
        # The second level of an M5 Pro is called "Performance". Early systems name no level.
        fast = levels[:1] + [name for name in levels[1:] if self.sysctl(f"{name}.name") == b"Performance\0"]
        return sum(self._number(f"{name}.logicalcpu") for name in fast) or self._number("hw.logicalcpu") or 1

    def caches(self) -> Caches:
        l1, l2, l3 = (self._of_fastest(f"{name}cachesize") for name in ("l1d", "l2", "l3"))
        # A cluster of cores shares its L2, and has no L3. So a core's part serves as L2, and the whole as L3.
        cluster = max(self._number("hw.perflevel0.cpusperl2") // self.threads_per_core(), 1)
        return Caches.of({1: l1, 2: l2 // cluster, 3: l3 or l2})

    def threads_per_core(self) -> int:
        return max(self._of_fastest("logicalcpu") // max(self._of_fastest("physicalcpu"), 1), 1)

    def arm_features(self) -> set[str]:
        found = {
            feature for feature, name in _ARM_FEATURES.items() if self._number(f"hw.optional.arm.{name}")
        }
        return {"neon", *found}

    def arm_vector_bytes(self) -> tuple[int, int]:
        return 0, self._number("hw.optional.arm.sme_max_svl_b")

    def sysctl(self, name: str) -> bytes:
        """A short setting; empty if there is none of that name."""
        value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
        failed = self._libc.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
        return b"" if failed else value.raw[: size.value]

    def _number(self, name: str) -> int:
        return int.from_bytes(self.sysctl(name), "little")

    def _of_fastest(self, name: str) -> int:
        return self._number(f"hw.perflevel0.{name}") or self._number(f"hw.{name}")
