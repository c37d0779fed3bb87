"""Bad input gets an error that says what to do, and nothing falls back to the CPU."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.opencl.cases import row_named
from tests.support import run_python

ONES = np.ones((8, 8), np.float32)
REFUSAL = """
assert not [name for name in gs.devices() if "opencl" in name]
try:
    gs.matmul(np.ones((2, 2), np.float32), np.ones((2, 2), np.float32), device="opencl")
except gs.UnsupportedError as error:
    print(error)
"""


def to_device(queue, values):
    import pyopencl.array

    return pyopencl.array.to_device(queue, values)


def test_without_pyopencl():
    assert "gemmsmith[opencl]" in run_python("import sys; sys.modules['pyopencl'] = None" + REFUSAL)


def test_without_a_platform(queue, tmp_path):
    assert "install your GPU's OpenCL driver" in run_python(
        REFUSAL, OCL_ICD_VENDORS=tmp_path, OCL_ICD_FILENAMES=None
    )


def test_an_unknown_device(queue):
    with pytest.raises(gs.UnsupportedError, match=r"no device opencl:99; use opencl:0 \("):
        gs.matmul(ONES, ONES, device="opencl:99")


def test_arrays_from_different_contexts(queue, pretend):
    here, there = to_device(queue, ONES), to_device(pretend(), ONES)
    with pytest.raises(ValueError, match="different OpenCL contexts"):
        gs.matmul(here, there)
    with pytest.raises(ValueError, match="another context"):
        gs.Gemm(here)(there)


def test_buffers_larger_than_the_device_allows(pretend):
    queue = pretend(largest_buffer=1000)
    column, row = to_device(queue, ONES.reshape(64, 1)), to_device(queue, ONES.reshape(1, 64))
    with pytest.raises(gs.UnsupportedError, match=r"needs 16,384 bytes.*split the product"):
        gs.matmul(column, row, kernel=row_named("native_f32"))
    with pytest.raises(gs.UnsupportedError, match="needs 4,000 bytes"):
        gs.matmul(row[:, :10], np.ones((10, 100), np.float32), device="opencl")


def test_weights_larger_than_an_image(pretend):
    queue = pretend(image_size=(4, 2))
    ones, kernel = to_device(queue, ONES), row_named("reshaped_rhs_image_f32")
    with pytest.raises(gs.UnsupportedError, match="largest image"):
        gs.Gemm(ones, kernel=kernel)(ones)


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_types_that_only_the_cpu_takes(dtype, queue):
    wide = ONES.astype(dtype)
    with pytest.raises(gs.UnsupportedError, match="device='cpu'"):
        gs.matmul(wide, wide, device="opencl")
    with pytest.raises(gs.UnsupportedError, match="device='cpu'"):
        gs.pack(wide, device="opencl")


def test_a_float64_result(queue):
    with pytest.raises(gs.UnsupportedError, match="float64"):
        gs.matmul(ONES, ONES, out_dtype="float64", device="opencl")


def test_a_device_array_that_is_not_aligned_to_its_type(queue):
    aligned = to_device(queue, ONES)
    shifted = type(aligned)(queue, (4, 8), np.float32, data=aligned.data, offset=2)
    with pytest.raises(ValueError, match="a starts at byte 2"):
        gs.matmul(shifted, aligned)


def test_a_forked_child_is_refused_instead_of_hanging(queue):
    code = """
    import os
    gs.kernels("opencl")
    if os.fork() == 0:
        try:
            gs.matmul(np.ones((2, 2), np.float32), np.ones((2, 2), np.float32), device="opencl")
        except gs.UnsupportedError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    """
    assert "spawn" in run_python(code)
