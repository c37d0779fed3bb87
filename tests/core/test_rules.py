"""The table of types."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.verify.case import BYTES, FLOATS, WIDE
from tests.support import assert_right


def operands(a_type, b_type):
    return np.array([[1, 2]], a_type), np.array([[3], [4]], b_type)


def assert_eleven(result, dtype):
    assert (result.dtype, result.tolist()) == (np.dtype(dtype), [[11]])


@pytest.mark.parametrize(("a", "b"), list(itertools.product(FLOATS, FLOATS)))
def test_floats_keep_a_common_type(a, b):
    assert_eleven(gs.matmul(*operands(a, b)), a if a == b else "float32")


@pytest.mark.parametrize(("a", "b"), list(itertools.product(BYTES, BYTES)))
def test_bytes_give_int32_unless_quantised(a, b):
    left, right = operands(a, b)
    assert_eleven(gs.matmul(left, right), "int32")
    left, right = gs.Quantized(left, 2.0), gs.Quantized(right, 0.5)
    assert_eleven(gs.matmul(left, right), "float32")
    assert_eleven(gs.matmul(left, right, out_dtype="int32"), "int32")


@pytest.mark.parametrize("a", FLOATS)
def test_weights_only_gives_the_inputs_type(a):
    left, right = operands(a, "int8")
    assert_eleven(gs.matmul(left, right), a)
    assert_eleven(gs.matmul(left, gs.Quantized(right.astype(ml_dtypes.int4), 1.0)), a)


@pytest.mark.parametrize(
    ("a", "b"),
    [(name, name) for name in WIDE]
    + [
        ("int8", "int16"),
        ("uint16", "int16"),
        ("int64", "uint64"),
        ("float32", "int32"),
        ("float32", "float64"),
    ]
    + [("uint8", "float32"), ("float64", "float16")],
)
def test_other_mixes_follow_numpy(a, b):
    assert_eleven(gs.matmul(*operands(a, b)), np.result_type(a, b))


@pytest.mark.parametrize("dtype", WIDE[1:])
def test_wide_integers_wrap_as_in_numpy(dtype, rng):
    a, b = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 19, 19), dtype)
    np.testing.assert_array_equal(gs.matmul(a, b), a @ b)


def test_out_dtype_comes_from_the_option_or_from_out():
    a, b = operands("float16", "float16")
    assert_eleven(gs.matmul(a, b, out_dtype=np.float32), "float32")
    assert_eleven(gs.matmul(a, b, out=np.empty((1, 1), ml_dtypes.bfloat16)), "bfloat16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_sum_in_float32_however_long_k_is(dtype):
    a, b = np.ones((7, 10_240), dtype), np.ones((10_240, 17), dtype)
    for result in (gs.matmul(a, b), gs.Gemm(b)(a), gs.Gemm(b)(a[:1])):
        assert (result == 10_240).all()


@pytest.mark.parametrize("k", [32_768, 33_026, 100_000])
def test_only_an_int32_result_wraps(k):
    a = gs.Quantized(np.full((2, k), 255, np.uint8), 1.0)
    b = gs.Quantized(np.full((k, 3), -128, np.int8), 1.0, 127)
    true = -255 * 255 * k
    for product in (lambda **options: gs.matmul(a, b, **options), lambda **options: gs.Gemm(b, **options)(a)):
        assert (product(out_dtype="int64") == true).all()
        assert (product(out_dtype="int32") == (true + 2**31) % 2**32 - 2**31).all()
        assert (product() == np.float32(true)).all()


def test_float32_is_not_rounded_without_fast_math(rng):
    a, identity = rng.normal(size=(64, 64)).astype(np.float32), np.eye(64, dtype=np.float32)
    np.testing.assert_array_equal(gs.matmul(a, identity), a)
    np.testing.assert_array_equal(gs.Gemm(a)(identity), a)
    assert_right(gs.matmul(a, a, fast_math=True), reference.matmul(a, a, fast_math=True))


def test_float16_subnormals_count():
    tiny = np.full((9, 4), 2.0**-24, np.float16)
    assert (gs.matmul(tiny, tiny.T, out_dtype="float32") == 2.0**-46).all()


@pytest.mark.parametrize("grouping", ["row", "block"])
def test_quantised_input_keeps_zero_rows_and_nan_rows(grouping, rng):
    a, b = rng.normal(size=(5, 70)).astype(np.float32), gs.quantize(rng.normal(size=(70, 9)), per="column")
    a[1], a[2, 40], a[3], a[4] = 0, np.nan, a[3] * 1e-30, a[4] * 1e30
    assert_right(gs.Gemm(b, quantize_input=grouping)(a), reference.matmul(a, b, quantize_input=grouping))
