"""The Arm CPUs that the tests emulate, and what gemmsmith should detect of each."""

from typing import NamedTuple

from gemmsmith.cpu.host.machine import Cpu, detect
from gemmsmith.cpu.planning.table import CpuTable


class Model(NamedTuple):
    name: str
    qemu_cpu: str
    features: str
    scalable_bytes: int = 0
    streaming_bytes: int = 0
    triple: str = ""  # to compile for, if not that of Linux

    @property
    def cpu(self):
        return Cpu(
            "aarch64",
            frozenset(self.features.split()),
            scalable_bytes=self.scalable_bytes,
            streaming_bytes=self.streaming_bytes,
        )

    def kernels(self):
        return [kernel for kernel in CpuTable(self.cpu).kernels() if kernel.multiplier.isa.architecture]

    def has(self, feature):
        return feature in self.features.split()


# Pointer authentication only slows the emulator. With FA64, NEON would wrongly be legal in streaming mode.
_MAX = "max,pauth=off"
_SME = f"{_MAX},sme_fa64=off"
_ARMV8_6 = "neon dotprod i8mm bf16"

CORTEX_A53 = Model("cortex-a53", "cortex-a53", "neon")
NEOVERSE_N1 = Model("neoverse-n1", "neoverse-n1", "neon dotprod")
GRAVITON_3 = Model("graviton3", f"{_MAX},sve256=on,sme=off", f"{_ARMV8_6} sve", 32)
NEOVERSE_N2 = Model("neoverse-n2", "neoverse-n2,pauth=off", f"{_ARMV8_6} sve", 16)
A64FX = Model("a64fx", "a64fx", "neon sve", 64)
APPLE_M4 = Model(
    "apple-m4", f"{_SME},sve=off,sme512=on", f"{_ARMV8_6} sme2", 0, 64, "arm64-apple-darwin24.0.0"
)
# Their two vector lengths differ, so code that took one for the other would fail.
SME_128 = Model("sme128", f"{_SME},sve256=on,sme128=on", f"{_ARMV8_6} sve sme2", 32, 16)
SME_256 = Model("sme256", f"{_SME},sve128=on,sme256=on", f"{_ARMV8_6} sve sme2", 16, 32)
SME_512 = Model("sme512", f"{_SME},sve128=on,sme512=on", f"{_ARMV8_6} sve sme2", 16, 64)
SVE_2048 = Model(
    "sve2048", f"{_MAX},sve2048=on,sve-default-vector-length=256,sme=off", f"{_ARMV8_6} sve", 256
)

_USUAL = [CORTEX_A53, GRAVITON_3, APPLE_M4]
ALL = [CORTEX_A53, NEOVERSE_N1, GRAVITON_3, APPLE_M4, NEOVERSE_N2, A64FX, SME_128, SME_256, SME_512, SVE_2048]

_HOST = detect()
THIS_MACHINE = Model(
    "native", "", " ".join(sorted(_HOST.features)), _HOST.scalable_bytes, _HOST.streaming_bytes
)

# Where code runs at every change, and where it runs in an exhaustive test.
USUAL, RUNNABLE = ([THIS_MACHINE], [THIS_MACHINE]) if _HOST.architecture == "aarch64" else (_USUAL, ALL)
