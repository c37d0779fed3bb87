"""The quality of the Arm kernels' inner loops, which any machine can compile and read."""

from dataclasses import replace

import pytest

from benchmarks import arm_pipelines
from benchmarks.arm_pipelines import MAIN_KERNELS, arm_kernels, microkernels, spills
from tests.support import unavailable


@pytest.mark.usual("neon*_hybrid_[fs]*-n1", "*-neoverse-v2")
@pytest.mark.parametrize(("name", "core"), MAIN_KERNELS, ids=lambda value: getattr(value, "name", value))
def test_a_main_kernel_fills_the_multiply_pipes(name, core):
    llvm_mca = arm_pipelines.find_llvm_mca() or unavailable("no recent llvm-mca; install llvm-19")
    *_, share = arm_pipelines.share_of_peak(llvm_mca, name, core)
    assert arm_pipelines.TARGET <= share <= 1


def each_row():
    """Rows of fixed length are the same code at every length."""
    for length in arm_pipelines.LENGTHS:
        for name, kernel in arm_kernels(length).items():
            if kernel.multiplier.isa.scalable_bytes or length == 16:
                yield pytest.param(kernel, id=f"{name}-{length}")


@pytest.mark.usual(
    "neon*_hybrid_[fs]*_6x16-16", "i8mm_interleaved_s8_*", "sme2_*_f32_2vlx2vl-64", "sve_*_f32_5x16-*"
)
@pytest.mark.parametrize("kernel", list(each_row()))
def test_no_inner_loop_spills(kernel):
    found = [spills(unit) for unit in microkernels(kernel)]
    assert found
    assert not any(found)


def test_a_tile_too_large_for_the_registers_is_seen_to_spill():
    assert spills(next(microkernels(replace(arm_kernels(16)["neon_hybrid_f32_6x16"], rows=8))))
