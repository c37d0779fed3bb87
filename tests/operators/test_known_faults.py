"""Kinds of fault that other GEMM libraries have shipped, each at its smallest, on every device.

Those of processes and the cache are in tests/cpu.
"""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.verify import Placed, memory_for
from tests.support import able_kernels


@pytest.fixture
def products(device, exhaustive):
    """The results of `matmul` and of a layer, and of every CPU kernel that can be named for either."""

    def results(a, b, **options):
        found = []
        for given in (b, gs.pack(b, device=device)):
            able = able_kernels(a, given, device=device, **options)
            for kernel in able if device == "cpu" or exhaustive else [None]:
                result = gs.matmul(a, given, device=device, kernel=kernel, **options)
                found.append(result.data if isinstance(result, gs.Quantized) else result)
        return np.array(found)

    return results


def test_mixed_signs_have_no_16_bit_intermediate(products):
    assert (
        products(np.array([[210, 198, 234]], np.uint8), np.array([[-81], [-80], [127]], np.int8)) == -3132
    ).all()


def test_signed_bytes_have_no_16_bit_intermediate(products):
    lowest = np.full((1, 16), -128, np.int8)
    assert (products(lowest, lowest.T) == 262_144).all()


def test_sign_of_a_zero_point(products):
    a, b = (gs.Quantized(np.array([[value]], np.uint8), 1.0, 128) for value in (130, 125))
    assert (products(a, b, out_dtype="int32") == -6).all()


def test_requantising_saturates(products):
    assert (
        products(np.array([[100]], np.int8), np.array([[2]], np.int8), requantize=gs.Requantize(1.0)) == 127
    ).all()


@pytest.mark.parametrize(("rounding", "wanted"), [("gemmlowp", 12), ("ruy", 11)])
def test_rounding_rule(rounding, wanted, products):
    stage = gs.Requantize.fixed_point(1583594044, 9, rounding=rounding)
    assert (
        products(np.array([[79, 84]], np.int8), np.array([[100], [1]], np.int8), requantize=stage) == wanted
    ).all()


def test_the_accumulator_is_wide(products):
    ones = np.ones((8, 1024), ml_dtypes.bfloat16)
    assert (products(ones, ones.T) == 1024).all()


def test_no_silent_loss_of_precision(products):
    assert (products(np.array([[1024.5]], np.float32), np.array([[1]], np.float32)) == 1024.5).all()


def test_stale_output_is_never_read(device):
    memory = memory_for(device)
    a, b, out = (
        Placed(np.full(shape, value, np.float32), memory=memory)
        for shape, value in (((13, 7), 1), ((7, 19), 1), ((13, 19), np.nan))
    )
    gs.matmul(a.array, b.array, out=out.array)
    assert (out.current == 7).all()


def test_relu_does_not_hide_nan(products):
    assert np.isnan(
        products(np.array([[np.nan]], np.float32), np.array([[1]], np.float32), activation="relu")
    ).all()


def test_order_of_the_epilogue(products):
    assert (
        products(
            np.array([[2]], np.float32), np.array([[3]], np.float32), bias=np.float32(5), alpha=2, beta=3
        )
        == 27
    ).all()


def test_empty_k(products):
    results = products(np.ones((3, 2, 0), np.float32), np.ones((3, 0, 3), np.float32))
    assert results.shape[1:] == (3, 2, 3)
    assert (results == 0).all()


def test_aliasing(device):
    a, b = (
        Placed(np.array(values, np.float32), memory=memory_for(device)) for values in ([[1, 1]], np.eye(2))
    )
    gs.matmul(a.array, b.array, out=a.array)
    assert a.current.tolist() == [[1, 1]]


def test_weights_changed_in_place_are_seen(device):
    a, b = np.ones((2, 2), np.float32), np.ones((2, 2), np.float32)
    for value in (1, 2, 3):
        b[:] = value
        assert (gs.matmul(a, b, device=None if device == "cpu" else device) == 2 * value).all()


def test_no_reading_past_the_end():
    a, b = (Placed(np.ones(shape), "transposed", "end").array for shape in ((126, 126), (126, 1)))
    for kernel in able_kernels(a, b):
        assert (gs.matmul(a, b, kernel=kernel) == 126).all()


def test_more_batches_than_a_grid_holds(device):
    a = np.arange(131_072, dtype=np.float32).reshape(-1, 1, 1)
    np.testing.assert_array_equal(gs.matmul(a, np.full_like(a, 2), device=device), 2 * a)


def test_batches_into_one_place_are_refused(device):
    a = np.ones((2, 3, 3), np.float32)
    out = np.lib.stride_tricks.as_strided(np.zeros((3, 3), np.float32), (2, 3, 3), (0, 12, 4))
    with pytest.raises(ValueError, match="overlap"):
        gs.matmul(a, a, out=out, device=device)


def test_concurrent_callers(device):
    a, b = np.ones((1, 25_000), np.float32), np.ones((25_000, 4), np.float32)
    with ThreadPoolExecutor(4) as pool:
        assert (np.array(list(pool.map(lambda _: gs.matmul(a, b, device=device), range(40)))) == 25_000).all()
