"""Sizes past 32 bits work, and sizes past memory are refused at once."""

import mmap

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference
from tests.support import able_kernels, assert_right, linux_only, run_python

pytestmark = linux_only

FAR = 2**32 + 64
MAP_NORESERVE = 0x4000


def sparse(shape, strides, dtype):
    """Zeros that take memory only where they are written."""
    size = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) + 8
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), 0, strides)


def spread(values, axis):
    """A copy whose stride along `axis` is past 2³² bytes."""
    strides = list(values.strides)
    strides[axis] = FAR
    copy = sparse(values.shape, strides, values.dtype)
    copy[...] = values
    return copy


@pytest.mark.parametrize(("dtype", "sums"), [("float32", "float32"), ("int8", "int32")])
@pytest.mark.parametrize("axis", range(3))
def test_strides_past_32_bits(dtype, sums, axis, rng):
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in ((2, 7, 5), (2, 5, 3)))
    bias = rng.integers(-9, 9, (2, 7, 3)).astype(sums)
    expected = reference.matmul(a, b, bias=bias)
    far_a, far_b, far_bias = (spread(values, axis) for values in (a, b, bias))
    for left, right in ((far_a, far_b), (far_a, b), (a, far_b), (far_a, gs.pack(far_b))):
        options = {"bias": far_bias, "out": spread(np.zeros_like(bias), axis)}
        for kernel in able_kernels(left, right, **options):
            options["out"][...] = 0
            assert_right(gs.matmul(left, right, kernel=kernel, **options), expected)


@pytest.mark.parametrize("axis", range(3))
def test_convolution_with_strides_past_32_bits(axis, rng):
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((2, 4, 4, 3), (3, 3, 3, 5)))
    assert_right(gs.Conv2d(w, padding=1)(spread(x, axis)), reference.conv2d(x, w, padding=1))


@pytest.mark.parametrize("side", ["a", "b"])
def test_an_operand_past_31_bits_of_elements(side):
    rows, depth = 2**16 + 3, 2**15
    large, vector = sparse((rows, depth), (depth, 1), np.int8), np.ones(depth, np.int8)
    large[0, 0], large[-1, -1] = 5, 7
    result = gs.matmul(large, vector) if side == "a" else gs.matmul(vector, large.T)
    assert (result[0], result[-1], result.sum()) == (5, 7, 12)


@pytest.mark.exhaustive
def test_a_result_past_31_bits_of_elements():
    a, b = np.ones((2**16 + 3, 1), np.int8), np.ones((1, 2**15), np.int8)
    a[-1] = 7
    result = gs.matmul(a, b, requantize=gs.Requantize(1.0)).data
    assert result[:-1].min() == result[:-1].max() == 1
    assert (result[-1] == 7).all()


@pytest.mark.exhaustive
def test_k_past_31_bits():
    vector = np.broadcast_to(np.int8(-128), 2**31 + 5)
    assert gs.matmul(vector, vector, out_dtype="int64") == 2**14 * (2**31 + 5)


def test_what_cannot_be_allocated_is_refused_at_once():
    run_python(
        """
        import resource, time

        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)

        too_large = {
            "result": lambda size: gs.matmul(ones(size, 1), ones(1, size)),
            "result of a layer": lambda size: gs.Gemm(ones(1, 1000))(ones(size, size, 1)),
            "broadcast": lambda size: gs.matmul(ones(size, 1, 2, 2), ones(size, 2, 2)),
            "weights": lambda size: gs.pack(ones(size, size)),
            "quantised copy": lambda size: gs.quantize(ones(size, size)),
            "padding": lambda size: gs.Conv2d(ones(1, 1, 1, 1), padding=size)(ones(1, 1, 1, 1)),
        }
        for call in too_large.values():
            call(3)
        resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
        for name, call in too_large.items():
            for size in (10**6, 10**9):
                start = time.process_time()
                try:
                    call(size)
                    raise AssertionError(f"{name} was not refused")
                except (MemoryError, ValueError):
                    assert time.process_time() - start < 2, name
            call(3)
    """,
        GEMMSMITH_NUM_THREADS=2,
        OPENBLAS_NUM_THREADS=1,
    )
