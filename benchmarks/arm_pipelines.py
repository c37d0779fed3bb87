"""Judge the Arm kernels' inner loops without Arm hardware: their spills, and their rate under llvm-mca.

    python benchmarks/arm_pipelines.py

It runs on any machine. llvm-mca models a core's pipes and not its caches, so the rates are upper bounds.
"""

import functools
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from gemmsmith.core.kernel import needs, objections
from gemmsmith.cpu.compiler import jit
from gemmsmith.cpu.gemm.kernel import CpuKernel
from gemmsmith.cpu.host.machine import Cpu
from gemmsmith.cpu.planning.code import generators_for
from gemmsmith.cpu.planning.route import route
from gemmsmith.cpu.planning.table import LEVELS, CpuTable
from gemmsmith.verify import Trial, legal, probes

TARGET = 0.9
LENGTHS = (16, 32, 64)  # bytes in the SVE and SME vectors of existing CPUs
_OLDEST_LLVM = 17  # the first with models of all these cores
_ITERATIONS = 200


class Core(NamedTuple):
    """`pipes` is how many multiplications of this kind it starts in a cycle, by Arm's optimisation guides."""

    name: str
    pipes: int
    scalable_bytes: int = 16


N1, V1, V2 = Core("neoverse-n1", 2), Core("neoverse-v1", 4), Core("neoverse-v2", 4)
V1_SVE = Core("neoverse-v1", 2, scalable_bytes=32)

# The kernels that large products run on.
MAIN_KERNELS = [
    *((name, core) for name in ("neon_hybrid_f32_6x16", "neondot_hybrid_s8_6x16") for core in (N1, V1)),
    *((name, core) for name in ("neon_interleaved_bf16_6x16", "neondot_hybrid_u8_6x16") for core in (N1, V1)),
    ("sve_hybrid_f32_5x32", V1_SVE),
    ("sve_hybrid_s8_5x32", V1_SVE),
    ("sve_hybrid_f32_5x16", V2),
    ("sve_hybrid_s8_5x16", V2),
    *(
        (name, core)
        for name in ("i8mm_interleaved_s8_8x12", "bf16_interleaved_bf16bf16_8x12")
        for core in (V1, V2)
    ),
]

_MULTIPLICATION = re.compile(r"(fmla|fmad|[su]dot|u?s?mmla|bfmmla)\b")
_STACK = re.compile(r"\[sp\b|Spill|Reload")


@functools.cache
def arm_kernels(vector_bytes: int) -> dict[str, CpuKernel]:
    """Every Arm row, for a CPU whose SVE and SME vectors have this length."""
    features = {
        name for level in LEVELS if level.isa.architecture == "aarch64" for name in level.isa.features
    }
    table = CpuTable(
        Cpu("aarch64", frozenset(features), scalable_bytes=vector_bytes, streaming_bytes=vector_bytes)
    )
    return {kernel.name: kernel for kernel in table.kernels() if kernel.multiplier.isa.architecture}


def microkernels(kernel: CpuKernel) -> Iterator[jit.Generator]:
    """Each form of a row's microkernel: for every type, with and without zero points, and convolving."""
    cases = {case for types in kernel.types for case in probes.pairings(kernel, types, "cpu")}
    seen = set()
    for typed in sorted(cases, key=str):
        for changes in ({}, {"b_zero": typed.b_scale}, {"entry": "conv"}):
            problem = Trial(legal(typed.but(m=1, n=1, k=32, **changes))).problem()
            if not any(objections(kernel, problem, needs(problem))):
                unit = generators_for(problem, kernel, route(problem, kernel)).multiply
                if unit not in seen:
                    seen.add(unit)
                    yield unit


@functools.cache
def inner_loops(unit: jit.Generator) -> list[list[str]]:
    """The instructions of each innermost loop, from all the blocks that LLVM's comments assign to it."""
    blocks = re.split(r"^(?=\.?LBB\w+:|(?://|;) %bb\.)", jit.assembly_of(unit), flags=re.MULTILINE)
    loops = []
    for header in (block for block in blocks if "This Inner Loop Header" in block):
        membership = f"in Loop: Header={header.partition(':')[0].lstrip('.L')} "
        body = "".join(block for block in blocks if block is header or membership in block)
        loops.append(re.findall(r"^\t([a-z].*)", body, re.MULTILINE))
    return loops


def _runs_along_k(loop: list[str]) -> bool:
    """It multiplies, unlike a copy of an edge's lanes; so do those that finish ZA's rows or prefetch them."""
    text = "\n".join(loop)
    multiplies = re.search(r"^\w*(ml[as]l?2?|mull?2?|madd?|dot|mopa)\b", text, re.MULTILINE)
    reads_za = re.search(r"^mova?\tz\d.*, za", text, re.MULTILINE)
    only_prefetches = "prfm" in text and not re.search(r"\b[qvz]\d", text)
    return bool(multiplies) and not reads_za and not only_prefetches


def spills(unit: jit.Generator) -> list[str]:
    """The uses of the stack in loops along K."""
    loops = list(filter(_runs_along_k, inner_loops(unit)))
    assert loops, f"found no inner loop in {unit}"
    return [line for loop in loops for line in loop if _STACK.search(line)]


def find_llvm_mca() -> str | None:
    """The newest on the path, by the versioned name that Debian and Ubuntu give it."""
    found = (shutil.which(f"llvm-mca-{version}") for version in range(40, _OLDEST_LLVM - 1, -1))
    return next(filter(None, found), None)


def share_of_peak(llvm_mca: str, name: str, core: Core) -> tuple[int, float, float]:
    """The multiplications in a pass of the kernel's main loop, its cycles, and its share of the peak."""
    kernel = arm_kernels(core.scalable_bytes)[name]

    def multiplications(loop: list[str]) -> int:
        return sum(bool(_MULTIPLICATION.match(line)) for line in loop)

    # A ragged tile of full width has the same loop as a whole one, so take the slower.
    loops = inner_loops(next(microkernels(kernel)))
    count = max(map(multiplications, loops))
    cycles = max(_cycles(llvm_mca, core, loop) for loop in loops if multiplications(loop) == count)
    return count, cycles, count / core.pipes / cycles


def _cycles(llvm_mca: str, core: Core, loop: list[str]) -> float:
    command = [llvm_mca, "-mtriple=aarch64", f"-mcpu={core.name}", f"-iterations={_ITERATIONS}"]
    report = subprocess.run(command, input="\n".join(loop), capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles:\s*(\d+)", report)[0]) / _ITERATIONS


def main() -> int:
    llvm_mca = find_llvm_mca()
    if llvm_mca is None:
        sys.exit(f"this needs llvm-mca {_OLDEST_LLVM} or later, as in Debian's llvm-19")
    print(f"| kernel | core | multiplications | cycles by {llvm_mca.rpartition('/')[2]} | of peak |")
    print("|---|---|--:|--:|--:|")
    shares = []
    for name, core in MAIN_KERNELS:
        count, cycles, share = share_of_peak(llvm_mca, name, core)
        shares.append(share)
        print(f"| `{name}` | {core.name} | {count} | {cycles:.1f} | {share:.0%} |", flush=True)
    kernels = [kernel for length in LENGTHS for kernel in arm_kernels(length).values()]
    units = {unit: kernel.name for kernel in kernels for unit in microkernels(kernel)}
    spilling = sorted({name for unit, name in units.items() if spills(unit)})
    print(
        f"\n{len(units)} microkernels at 128, 256 and 512 bits; with spills: {', '.join(spilling) or 'none'}"
    )
    return int(bool(spilling) or min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
