"""Selection for devices that are not here."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from gemmsmith.core.arrays import Spec, dense_strides
from gemmsmith.core.dtypes import BY_NAME
from gemmsmith.core.options import Options
from gemmsmith.core.problem import describe
from gemmsmith.core.rules import Side
from gemmsmith.core.selection import select

pytest.importorskip("pyopencl")

from gemmsmith.opencl import cost
from gemmsmith.opencl.profile import Profile, read_profile
from gemmsmith.opencl.recipe import part_depth
from gemmsmith.opencl.search import neighbours
from gemmsmith.opencl.table import make_rows

RADEON = Profile("desktop", 60, 1.1e11, 7e11, local_bytes=1 << 15)
HOPPER = Profile("desktop", 132, 2.5e11, 3.7e12, 1024, 49152, dot="ptx", compute_capability=(9, 0))
MALI = Profile("mobile", 7, 2.7e10, 1.2e10, image_size=(4096, 65536), dot="arm")
MALI_MMUL = replace(MALI, arm_matrix_multiply=True)
PROFILES = [RADEON, HOPPER, MALI, MALI_MMUL]


@dataclass
class Table:
    profile: Profile
    device = "opencl"

    def kernels(self):
        return make_rows(self.profile)

    def estimate(self, problem, kernel, threads):
        return cost.estimate(problem, kernel.config, self.profile)

    def arithmetic(self, problem, able):
        return None


def chosen(profile, problem):
    name = select(Table(profile), problem, 1)[0].name
    return next(row.config for row in make_rows(profile) if row.name == name)


def pose(dtype, m, n, k, **options):
    dtype = BY_NAME[dtype]
    a, b = (
        Side(Spec(shape, dense_strides(shape, dtype.itemsize), dtype), None) for shape in ((m, k), (k, n))
    )
    return describe(a, b, None, False, Options(**options))


@pytest.mark.parametrize(
    ("profile", "dtype", "rows", "method"),
    [
        (HOPPER, "float32", 4096, "reshaped_local"),
        (HOPPER, "bfloat16", 4096, "mmul_ptx"),
        (HOPPER, "int8", 4096, "mmul_ptx"),
        (HOPPER, "float16", 1, "gemv"),
        (RADEON, "float16", 4096, "reshaped_local"),
        (MALI, "float32", 4096, "reshaped"),
        (MALI, "int8", 1, "gemv"),
        (MALI_MMUL, "float32", 4096, "mmul_arm"),
    ],
)
def test_each_kind_of_device_gets_its_family(profile, dtype, rows, method):
    assert chosen(profile, pose(dtype, rows, 4096, 4096)).method == method


def test_a_kernel_whose_scratch_cannot_be_allocated_is_avoided():
    problem = pose("float32", 4096, 4096, 4096)
    assert chosen(replace(RADEON, largest_buffer=1 << 20), problem).method in ("native", "gemv")


def test_float32_reaches_tensor_cores_only_under_fast_math():
    assert chosen(HOPPER, pose("float32", 4096, 4096, 4096, fast_math=True)).arithmetic == "tf32"


@pytest.mark.parametrize("profile", PROFILES)
def test_an_instruction_is_emulated_where_it_is_missing_and_then_only_by_name(profile):
    rows = make_rows(profile)
    assert len({row.name for row in rows}) == len(rows)
    for method, present in (("mmul_arm", profile.arm_matrix_multiply), ("mmul_ptx", profile.tensor_cores)):
        kinds = {(row.config.emulated, row.automatic) for row in rows if row.config.method == method}
        assert kinds == {(not present, present)}


@pytest.mark.parametrize("profile", PROFILES)
def test_candidates_fit_the_device(profile):
    for row in make_rows(profile):
        near = list(neighbours(row.config, profile))
        assert near
        assert all(c.items <= profile.largest_group and c.local_bytes <= profile.local_bytes for c in near)


@pytest.mark.parametrize("k", [33_100, 100_000, 10**7])
def test_exact_sums_are_cut_before_int32_overflows(k):
    problem = pose("uint8", 4096, 4096, k, out_dtype=BY_NAME["int64"])
    for row in make_rows(HOPPER):
        if row.config.arithmetic == "s8" and row.config.method != "gemv":
            depth = part_depth(k, cost.best_parts(problem, row.config, HOPPER))
            assert 255 * 255 * depth <= np.iinfo(np.int32).max


@pytest.mark.parametrize(("version", "language"), [("OpenCL 3.0 NEO", "CL3.0"), ("OpenCL 2.1", "CL1.2")])
def test_the_khronos_dot_product_is_built_in_a_language_that_has_it(version, language, queue):
    class Device(SimpleNamespace):
        def __getattr__(self, name):
            return getattr(queue.device, name)

    profile = read_profile(Device(version=version, extensions="cl_khr_integer_dot_product"))
    assert (profile.dot, profile.language) == ("khr", language)
