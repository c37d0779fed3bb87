"""A zero factor hides its operands, and extreme factors that cancel give an ordinary result."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference
from tests.support import assert_right


def hundreds(*shape):
    return np.full(shape, 100, np.int8)


def poisoned(*shape):
    return np.resize(np.float32([np.nan, np.inf, -np.inf]), shape)


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        (poisoned(1, 1), np.float32([[1]]), {}),
        (poisoned(2, 9, 70), poisoned(2, 70, 33), {}),
        (poisoned(40, 70), poisoned(70, 1), {}),
        (poisoned(9, 64), gs.quantize(np.ones((64, 33)), "uint4", block=32), {}),
        (poisoned(9, 64), gs.Quantized(hundreds(64, 33), 2.0, 1), {"quantize_input": "row"}),
        (gs.Quantized(hundreds(9, 64), 1e35, 3), gs.Quantized(hundreds(64, 33), 1e35, 1), {}),
    ],
    ids=["one", "batches", "a column", "blocks", "quantised input", "huge scales"],
)
def test_a_zero_alpha_reads_neither_operand(a, b, options, device, exhaustive):
    if device == "opencl" and isinstance(b, gs.Quantized) and not exhaustive:
        pytest.skip("slow to compile")
    options = options | {"alpha": 0, "bias": np.arange(1, b.shape[-1] + 1, dtype=np.float32)}
    for result in (gs.matmul(a, b, device=device, **options), gs.Gemm(b, device=device, **options)(a)):
        assert result.shape == (*a.shape[:-1], b.shape[-1])
        assert (result == options["bias"]).all()
        assert_right(result, reference.matmul(a, b, **options))


def test_a_zero_alpha_in_a_convolution():
    conv = gs.Conv2d(poisoned(3, 3, 4, 5), padding=1, alpha=-0.0, bias=np.float32(2))
    out = np.ones((2, 6, 6, 5), np.float32)
    assert (conv(poisoned(2, 6, 6, 4), out=out, accumulate=True) == 3).all()


@pytest.mark.parametrize(
    ("a_scale", "b_scale", "alpha"),
    [
        (1e-35, 1e35, 1),
        (1e35, 1e-35, 1),
        (1e35, 1, 1e-35),
        (1e35, 1, 1e-7),
        (1, -1e35, 1e-35),
        (1e30, 1e30, 1e-37),
        (1e-30, 1e-30, 1e37),
        (1e-37, 1e30, 1e30),
    ],
)
def test_factors_that_cancel(a_scale, b_scale, alpha, device):
    a, b = gs.Quantized(hundreds(3, 64), a_scale), gs.Quantized(hundreds(64, 5), b_scale)
    wanted = 640_000 * a_scale * b_scale * alpha
    np.testing.assert_allclose(gs.matmul(a, b, alpha=alpha, device=device), wanted, rtol=1e-6)


def test_each_element_has_its_own_order(device):
    rows, columns = np.array([[1e-35], [1], [1e35]]), np.array([1e35, 1, 1e-35, 1e35])
    levels = hundreds(64, 4) * np.int8([1, 1, 1, 0])
    result = gs.matmul(gs.Quantized(hundreds(3, 64), rows), gs.Quantized(levels, columns), device=device)
    with np.errstate(over="ignore"):
        wanted = np.float32(6400.0 * levels[0] * rows * columns)
    np.testing.assert_allclose(result, wanted, rtol=1e-6)


@pytest.mark.parametrize(("quantize_input", "scale"), [(None, 1e35), ("row", 1e35), ("row", 1e-35)])
def test_float_input_against_extreme_scales(quantize_input, scale):
    a, b = np.full((3, 64), 100 / scale, np.float32), gs.Quantized(hundreds(64, 5), scale)
    np.testing.assert_allclose(gs.Gemm(b, quantize_input=quantize_input)(a), 640_000, rtol=1e-5)


@pytest.mark.parametrize(
    ("scale", "result_scale", "steps"), [(2.0**65, 2.0**127, 8), (2.0**-75, 2.0**-149, 5)]
)
def test_requantising_where_the_scales_product_leaves_float32(scale, result_scale, steps):
    a, b = gs.Quantized(np.int8([[1]]), scale), gs.Quantized(np.int8([[1 if scale > 1 else 10]]), scale)
    stage = gs.Requantize(result_scale)
    assert gs.matmul(a, b, requantize=stage).data.item() == steps
    assert_right(gs.matmul(a, b, requantize=stage), reference.matmul(a, b, requantize=stage))
