import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.verify.case import ROUNDINGS
from tests.support import assert_right

ONE = np.array([[1]], np.int8)


def requantized(sums, stage, device="cpu", **options):
    """Any int32 sums through an output stage: the product is zero and the bias holds them."""
    zeros = np.zeros((1, len(sums)), np.int8)
    return (
        gs.matmul(ONE, zeros, bias=np.int32(sums), requantize=stage, device=device, **options)
        .data[0]
        .tolist()
    )


@pytest.mark.usual("cpu-*", "cuda-*", "opencl-nearest_even*", "opencl-ruy*")
@pytest.mark.parametrize(
    ("rounding", "wanted"),
    [
        ("nearest_even", [0, 0, -2, 2]),
        ("gemmlowp", [1, -1, -2, 3]),
        ("double_half_up", [1, 0, -1, 3]),
        ("ruy", [0, 0, -1, 3]),
    ],
)
def test_roundings_at_a_quarter(rounding, wanted, device):
    assert requantized([1, -2, -6, 10], gs.Requantize(4.0, rounding=rounding), device) == wanted


@pytest.mark.usual("cpu-*", "cuda-*", "opencl-gemmlowp")
@pytest.mark.parametrize("rounding", ROUNDINGS[1:])
def test_every_shift_with_sums_of_every_size(rounding, device, rng):
    shifts = np.arange(-40, 64)
    multipliers = rng.integers(2**30, 2**31, shifts.size)
    stage = gs.Requantize.fixed_point(multipliers, shifts, -7, "int16", rounding=rounding)
    sums = rng.integers(-(2**31), 2**31, (128, shifts.size)) >> rng.integers(0, 32, (128, shifts.size))
    sums[:2] = [[-(2**31)], [2**31 - 1]]
    a, b = np.ones((128, 1), np.int8), np.ones((1, shifts.size), np.int8)
    for bias in (np.int32(sums), np.int32(sums >> 2)):  # with and without a total past int32
        result = gs.matmul(a, b, bias=bias, requantize=stage, device=device)
        assert_right(result, reference.matmul(a, b, bias=bias, requantize=stage))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("scale", "wanted"), [(1e-30, [-128, 0, 127]), (1e30, [0, 0, 0])])
def test_extreme_multipliers_saturate_or_vanish(rounding, scale, wanted):
    assert requantized([-(2**30), 0, 2**30], gs.Requantize(scale, rounding=rounding)) == wanted


@pytest.mark.parametrize(
    ("activation", "bounds", "wanted"),
    [
        (None, None, [0, 8, 14, 30, 255]),
        (None, (9, 20), [9, 9, 14, 20, 20]),
        ("relu", None, [10, 10, 14, 30, 255]),
        ("relu6", None, [10, 10, 14, 22, 22]),
        ("relu6", (12, 200), [12, 12, 14, 22, 22]),
        (gs.Activation("clamp", -2, 3), None, [6, 8, 14, 16, 16]),
    ],
)
def test_clamping_activations_narrow_the_bounds(activation, bounds, wanted):
    stage = gs.Requantize(0.5, 10, "uint8", bounds=bounds)
    assert requantized([-999, -1, 2, 10, 999], stage, activation=activation) == wanted


def test_the_result_carries_its_parameters():
    a, b = gs.Quantized(ONE, 0.5), gs.Quantized(np.array([[64, 32]], np.int8), [0.25, 0.125])
    out = np.zeros((1, 2), np.int16)
    result = gs.matmul(a, b, requantize=gs.Requantize(2.0, -3, "int16"), out=out)
    assert result.data is out
    assert (out.tolist(), result.scale, result.zero_point) == ([[1, -2]], 2, -3)
    result = gs.matmul(a, b, requantize=gs.Requantize.fixed_point(2**30, [1, 0], 5))
    assert result.scale.tolist() == [0.5, 0.125]
    assert result.dequantize().tolist() == [[8, 2]]


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_sums_past_int32_requantise_rightly(rounding):
    a = np.full((1, 70_000), 255, np.uint8)
    assert gs.matmul(a, a.T, requantize=gs.Requantize(2.0**26, rounding=rounding)).data == 68


def test_a_result_feeds_the_next_product(rng):
    a, b = gs.quantize(rng.normal(size=(4, 9)), "uint8"), gs.quantize(rng.normal(size=(9, 9)), per="column")
    hidden = gs.matmul(a, b, requantize=gs.Requantize(0.05, 3))
    assert_right(gs.matmul(hidden, b), reference.matmul(hidden, b))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: gs.Requantize(0), ValueError, "scale holds 0"),
        (lambda: gs.Requantize(-1), ValueError, "scale holds -1"),
        (lambda: gs.Requantize(np.inf), ValueError, "scale holds inf"),
        (lambda: gs.Requantize(np.ones((2, 2))), ValueError, "scale has shape"),
        (lambda: gs.Requantize(1, 128), ValueError, "zero_point holds 128"),
        (lambda: gs.Requantize(1, 0, "int32"), TypeError, "dtype is int32"),
        (lambda: gs.Requantize(1, rounding="up"), ValueError, "rounding 'up'.*gemmlowp"),
        (lambda: gs.Requantize(1, bounds=(5, 4)), ValueError, "bounds"),
        (lambda: gs.Requantize.fixed_point(2**31, 0), ValueError, "multiplier holds 2147483648"),
        (lambda: gs.Requantize.fixed_point(2**30, 0.5), ValueError, "shift holds 0.5"),
        (lambda: gs.Requantize.integer_scale(3, -1), ValueError, "shift holds -1"),
        (lambda: gs.Requantize.integer_scale([3, 4], [1, 2, 3]), ValueError, "but shift has shape"),
        (lambda: gs.Requantize.float_scale(1, np.nan), ValueError, "offset holds nan"),
        (lambda: gs.Requantize(1).apply([1]), ValueError, "apply needs"),
        (lambda: gs.Requantize.float_scale(1).apply(np.ones(2)), TypeError, "sums has type float64"),
        (lambda: gs.Requantize.float_scale(1).apply([1], bias=0.5), TypeError, "bias is float64"),
        (lambda: gs.Requantize.float_scale([1, 2]).apply([1, 2, 3]), ValueError, "multiplier has shape"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
