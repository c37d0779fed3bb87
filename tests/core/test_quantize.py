import numpy as np
import pytest
import torch

import gemmsmith as gs

TYPES = ["int8", "uint8", "int4", "uint4"]
GROUPINGS = [
    {},
    {"per": "tensor"},
    {"per": "row"},
    {"per": "column"},
    {"block": 32},
    {"block": 64},
    {"block": 128},
]


@pytest.mark.parametrize(
    ("dtype", "x", "data", "scale", "zero_point"),
    [
        ("int8", [-254, 1, 3, 5, -1, 100], [-127, 0, 2, 2, 0, 50], 2, 0),
        ("int4", [16, 1, 3, -16 + 0.5], [-8, 0, -2, 7], -2, 0),
        ("int4", [-16, 5, 13], [-8, 2, 6], 2, 0),
        ("uint8", [-10, 0, 500], [0, 5, 255], 2, 5),
        ("uint8", [255, 510], [128, 255], 2, 0),
        ("uint4", [-30, -3], [0, 13], 2, 15),
    ],
)
def test_worked_examples(dtype, x, data, scale, zero_point):
    q = gs.quantize(x, dtype)
    assert (q.data.dtype.name, q.scale.dtype.name) == (dtype, "float32")
    assert (q.data.astype(int).tolist(), q.scale, q.zero_point) == (data, scale, zero_point)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("grouping", GROUPINGS, ids=str)
def test_each_value_is_within_half_of_its_groups_step(dtype, grouping, rng):
    x = (rng.normal(size=(70, 9)) * rng.lognormal(0, 2, (70, 1)) * rng.lognormal(0, 2, 9)).astype(np.float32)
    q = gs.quantize(x, dtype, **grouping)
    step = np.abs(np.repeat(q.scale, q.block, 0)[:70] if q.block else q.scale)
    # int4 reaches 8 steps one way but only 7 the other.
    allowed = np.where(q.data.astype(int) == 7, 1, 0.5) if dtype == "int4" else 0.5
    assert (np.abs(q.dequantize() - x) <= 1.0001 * allowed * step).all()


def test_groups_have_their_own_scales(rng):
    x = rng.normal(size=(70, 9)).astype(np.float32)
    peaks = np.abs(x) / np.float32(127)
    np.testing.assert_array_equal(gs.quantize(x, per="row").scale, peaks.max(1, keepdims=True))
    np.testing.assert_array_equal(gs.quantize(x, per="column").scale, peaks.max(0, keepdims=True))
    np.testing.assert_array_equal(gs.quantize(x, block=32).scale, np.maximum.reduceat(peaks, [0, 32, 64]))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("grouping", GROUPINGS, ids=str)
def test_zeros_stay_zeros_under_a_positive_scale(dtype, grouping):
    q = gs.quantize(np.zeros((40, 3)), dtype, **grouping)
    assert not q.dequantize().any()
    assert (q.scale > 0).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", [3e38, 1e-44])
def test_the_ends_of_float32_give_a_usable_scale(dtype, size):
    q = gs.quantize(np.array([-size, 0, size], np.float32), dtype)
    assert np.isfinite(q.scale) and q.scale != 0
    assert q.data[1] == q.zero_point


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize("grouping", GROUPINGS, ids=str)
def test_empty_input(shape, grouping):
    assert gs.quantize(np.zeros(shape), **grouping).dequantize().shape == shape


def test_takes_a_bfloat16_parameter():
    q = gs.quantize(torch.nn.Parameter(torch.tensor([[127.0, -3]], dtype=torch.bfloat16)))
    assert torch.equal(q.data, torch.tensor([[127, -3]], dtype=torch.int8))


@pytest.mark.parametrize(
    ("x", "arguments", "error", "message"),
    [
        ([np.nan], {}, ValueError, "NaN"),
        ([-np.inf], {}, ValueError, "infinity"),
        ([1e300], {}, ValueError, "beyond float32"),
        ([1j], {}, TypeError, "complex"),
        ([1.0], {"dtype": "int16"}, TypeError, "dtype is int16"),
        ([1.0], {"per": "channel"}, ValueError, "per is 'channel'"),
        ([1.0], {"per": "column"}, ValueError, r"shape \(1,\)"),
        ([1.0], {"block": 32}, ValueError, r"shape \(1,\)"),
        ([[1.0]], {"block": 48}, ValueError, "block is 48"),
        ([[1.0]], {"block": 32, "per": "row"}, ValueError, "per is 'row'"),
    ],
)
def test_bad_input(x, arguments, error, message):
    with pytest.raises(error, match=message):
        gs.quantize(x, **arguments)
