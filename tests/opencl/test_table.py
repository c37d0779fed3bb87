"""Every row of the table against the reference, with views cut on the device."""

import pytest

from gemmsmith import opencl
from gemmsmith.core.arrays import as_array
from gemmsmith.verify import Case, OpenClMemory, check, check_kernel, check_random
from tests.opencl.cases import ZERO_POINTS, around_edges, row_named, rows

each_row = pytest.mark.parametrize("row", rows(), ids=lambda row: row.name)


def assert_all_right(cases, memory):
    for case in cases:
        assert check(case, memory) is None, case.command


def test_every_family_is_listed_for_floats_and_for_8_bits(queue):
    listed = {(row.config.method, row.config.arithmetic) for row in rows()}
    for method in ("native", "reshaped_rhs", "reshaped", "reshaped_local", "gemv", "mmul_arm"):
        assert {(method, "f32"), (method, "s8")} <= listed
    assert {("mmul_ptx", "f16"), ("mmul_ptx", "s8")} <= listed


@pytest.mark.usual("*native_f32*", "*image_f32*", "*arm_emulated_s8*", "*mmul_ptx_emulated_f16*")
@each_row
def test_edges(row, memory):
    assert_all_right(around_edges(row), memory)


@pytest.mark.exhaustive
@each_row
def test_everything_that_a_row_declares(row, memory):
    report = check_kernel(row, "opencl", "quick", memory)
    assert report.ok, report


@pytest.mark.exhaustive
def test_random_cases(memory):
    report = check_random(range(200), "opencl", memory)
    assert report.ok, report


@pytest.mark.exhaustive
def test_the_rows_of_a_desktop_gpu(pretend):
    import pyopencl.array

    queue = pretend(kind="desktop")
    resident = as_array(pyopencl.array.empty(queue, 1, "float32"), "a")
    for row in opencl.backend(None, [resident]).kernels():
        assert_all_right(around_edges(row), OpenClMemory(queue))


@pytest.mark.usual("a")
@pytest.mark.parametrize("view", ["a", "out"])
def test_row_sums_with_planes_on_one_side(view, memory):
    """The row sums are indexed by logical row, whatever the padding between planes and batches."""
    case = Case(
        "opencl", row_named("native_s8"), a="uint8", b="int8", out="int32", m=2, batch="both", view=view
    )
    assert_all_right([case.but(b_scale="tensor", b_zero="tensor", **{f"{view}_layout": "padded"})], memory)


@pytest.mark.usual("gemv_f32_1: entry*", "reshaped_rhs_f32: a=*")
@pytest.mark.parametrize(
    "case",
    [
        "gemv_f32_1: entry=layer a=float16 b=int4 b_scale=block b_zero=block m=1 k=352",
        "gemv_f32_1: b=int8 b_scale=column b_zero=column m=1 n=72 k=96",
        "gemv_f32_1: b=uint4 b_scale=block block=96 quantize_input=block m=2 k=200",
        "gemv_s8_1: entry=layer b=int4 b_scale=column b_zero=column quantize_input=row m=2 k=77",
        "reshaped_rhs_f32: entry=layer b=uint4 b_scale=block b_zero=block m=21 k=150",
        "reshaped_rhs_f32: a=uint8 a_scale=row a_zero=row b=int8 b_scale=block m=21 k=70",
    ],
)
def test_quantised_weights(case, memory):
    kernel, _, fields = case.partition(":")
    assert_all_right([Case.parse(f"device=opencl kernel={row_named(kernel)} {fields}")], memory)


@pytest.mark.usual("a=float16 b=int4*")
@pytest.mark.parametrize(
    "fields",
    [
        "a=float16 b=int4 b_scale=block",
        "a=float16 b=int8 b_scale=column b_zero=column",
        "a=bfloat16 b=int4 b_scale=block b_zero=block",
        "a=bfloat16 b=uint8 b_scale=block b_zero=block",
        "a=float16 b=uint8 b_scale=block block=64",
    ],
)
def test_narrow_weights_on_tensor_cores(fields, memory):
    case = Case.parse(f"device=opencl kernel={row_named('gemv_ptx')} entry=layer {fields}")
    assert_all_right([case.but(m=1, n=40, k=1100), case.but(m=11, n=7, k=77)], memory)


def test_a_matrix_by_its_own_transpose(memory):
    case = Case("opencl", row_named("native_f32"), m=17, n=17, symmetric=True)
    assert_all_right([case.but(a_layout="transposed", b_layout="transposed")], memory)


def test_sums_past_int32(memory):
    case = Case("opencl", row_named("gemv_s8_1"), a="uint8", b="uint8", out="int64", m=2, n=3, k=70_001)
    assert_all_right([case.but(values=values, **ZERO_POINTS) for values in ("max_max", "min_max")], memory)


@pytest.mark.exhaustive
def test_arm_dot_products_of_mixed_signs(pretend, monkeypatch):
    """Mali's instruction takes one sign. Plain OpenCL C stands in for it, with the same two overloads."""
    from gemmsmith.opencl import step

    stand_in = "".join(
        f"__attribute__((overloadable)) {sign}int arm_dot({sign}char4 a, {sign}char4 b)"
        "{ return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }\n"
        for sign in ("", "u")
    )
    read = step._kernel_file
    monkeypatch.setattr(step, "_kernel_file", lambda name: stand_in * (name == "multiply") + read(name))
    case = Case("opencl", row_named("gemv_s8_1"), a="uint8", b="int8", out="int32").but(**ZERO_POINTS)
    assert_all_right([case, case.but(values="max_min")], OpenClMemory(pretend(dot="arm")))


def test_grids_are_cut_to_the_devices_limit(pretend):
    case = Case("opencl", row_named("reshaped_rhs_f32"), m=37, n=150, k=40, batch="both")
    assert_all_right([case], OpenClMemory(pretend(largest_grid=256)))
