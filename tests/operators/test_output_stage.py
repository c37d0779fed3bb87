"""The stages that have an offset, and `Requantize.apply`."""

import pickle

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.verify import Placed, memory_for
from tests.support import assert_right, assert_same_bits

COLUMNS = 65
STAGES = {
    "integer_scale": gs.Requantize.integer_scale(
        np.resize([2**31 - 1, 3, 1 - 2**31], COLUMNS),
        np.arange(COLUMNS),
        np.resize([-(2**31), 5], COLUMNS),
        "int16",
    ),
    "float_scale": gs.Requantize.float_scale(-(1.41 ** -np.arange(COLUMNS)), 100, "uint8", bounds=(3, 250)),
    "fixed_point": gs.Requantize.fixed_point(2**30 + 12345, np.arange(COLUMNS) - 8, -3),
}
each_stage = pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)


def test_integer_scale_rounds_down_and_does_not_wrap():
    assert gs.Requantize.integer_scale(3, 2, -1).apply([0, 1, 2, 4, 999]).tolist() == [-1, 0, 0, 2, 127]
    assert gs.Requantize.integer_scale(2**30, 56, 2**31 - 1).apply(2**31 - 1, bias=2**31 - 1) == 95


def test_float_scale_rounds_each_step_and_then_ties_away():
    halved = gs.Requantize.float_scale(0.5, 1).apply([-7, -5, -3, -1, 1, 3])
    assert halved.tolist() == [-3, -2, -1, 1, 2, 3]
    assert gs.Requantize.float_scale(0.49999997).apply([1, -1]).tolist() == [0, 0]
    # The product is just under 1.5, and rounds to it; a fused multiply-add would keep it under.
    assert gs.Requantize.float_scale(np.float32(1.5 / 41), -1).apply(41) == 1
    assert float(np.float32(1.5 / 41)) * 41 < 1.5


@each_stage
@pytest.mark.parametrize("biased", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_fused_and_separate_give_the_same_bits(stage, biased, device, rng):
    sums = np.int32(rng.integers(-(2**31), 2**31, (40, COLUMNS)) >> rng.integers(0, 32, (40, COLUMNS)))
    sums[:2] = [[-(2**31)], [2**31 - 1]]
    a, b = np.zeros((40, 1), np.int8), np.zeros((1, COLUMNS), np.int8)
    placed = Placed(sums, "dense", memory=memory_for(device)).array
    bias = np.int32(rng.integers(-999, 999, COLUMNS)) if biased else None
    total = sums if bias is None else sums.astype(np.int64) + bias
    fused = gs.matmul(a, b, bias=total, requantize=stage, device=device)
    assert_right(fused, reference.matmul(a, b, bias=total, requantize=stage))
    separate = stage.apply(placed, bias=bias)
    assert type(separate) is type(placed)
    assert_same_bits(gs.Quantized(separate, 1).dequantize(), gs.Quantized(fused.data, 1).dequantize())


@each_stage
def test_layers_keep_their_stage(stage, rng, tmp_path):
    a, w = gs.quantize(rng.normal(size=(5, 30)), "uint8"), gs.quantize(rng.normal(size=(30, COLUMNS)))
    options = {"requantize": stage, "activation": "relu6", "bias": np.arange(COLUMNS, dtype=np.int32)}
    layer = gs.Gemm(w, **options)
    gs.save(tmp_path / "layer", layer)
    for copy in (layer, pickle.loads(pickle.dumps(layer)), gs.load(tmp_path / "layer")):
        assert_right(copy(a), reference.matmul(a, w, **options))
    assert repr(pickle.loads(pickle.dumps(stage))) == repr(stage)


def test_the_result_stands_for_the_real_product():
    a, b = gs.Quantized(np.array([[8]], np.int8), 0.5), gs.Quantized(np.array([[4, -4]], np.int8), 0.25)
    for stage in (gs.Requantize.integer_scale(1, 2, 40), gs.Requantize.float_scale(0.25, 10)):
        result = gs.matmul(a, b, requantize=stage)
        assert (result.data.tolist(), result.dequantize().tolist()) == ([[18, 2]], [[4, -4]])
        assert gs.matmul(a, b, requantize=stage, activation="relu").data.tolist() == [[18, 10]]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (7,), (2, 3, 5)])
def test_sums_of_any_shape_and_strides(shape, rng):
    sums = rng.integers(-200, 200, shape[::-1], np.int32).T
    assert_same_bits(gs.Requantize.integer_scale(1, 1).apply(sums), np.int8(sums >> 1))
