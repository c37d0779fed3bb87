import numpy as np
import pytest
import torch

import gemmsmith as gs
from gemmsmith.operators.calibration import Gram

K = 100


@pytest.fixture
def inputs(rng):
    """Correlated, and some far larger than others, as in a network."""
    mixing = rng.normal(size=(12, K)) * rng.lognormal(size=K)
    return (rng.normal(size=(1200, 12)) @ mixing + 0.3 * rng.normal(size=(1200, K))).astype(np.float32)


def error(x, w, q):
    return np.linalg.norm(x @ (w - q.dequantize()))


@pytest.mark.parametrize("dtype", ["uint4", "int4", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("grouping", [{"block": 32}, {"per": "column"}, {}], ids=str)
def test_the_product_is_closer_on_inputs_outside_the_sample(dtype, grouping, inputs, rng):
    w = rng.normal(size=(K, 24)).astype(np.float32)
    plain = gs.quantize(w, dtype, **grouping)
    calibrated = gs.quantize(w, dtype, **grouping, calibration=inputs[:1000].reshape(10, 100, K))
    assert (calibrated.dtype, calibrated.block) == (plain.dtype, plain.block)
    assert calibrated.scale.shape == plain.scale.shape
    assert error(inputs[1000:], w, calibrated) < 0.5 * error(inputs[1000:], w, plain)


def test_batches_of_samples_and_of_weights(inputs, rng):
    w, gram = rng.normal(size=(2, K, 8)).astype(np.float32), Gram(K)
    for batch in np.split(inputs, 3):
        gram.add(torch.from_numpy(batch))
    together = gs.quantize(w, "uint4", block=32, calibration=gram)
    for matrix, values in zip(w, together.dequantize(), strict=True):
        np.testing.assert_array_equal(
            gs.quantize(matrix, "uint4", block=32, calibration=gram).dequantize(), values
        )
    assert error(inputs, w, together) < 0.5 * error(inputs, w, gs.quantize(w, "uint4", block=32))


@pytest.mark.parametrize("samples", [np.zeros((5, K)), np.ones(K), np.full((3, K), 1e-30)])
def test_a_sample_that_says_little_does_little_harm(samples, rng):
    w = rng.normal(size=(K, 8)).astype(np.float32)
    calibrated, plain = (gs.quantize(w, "uint4", block=32, calibration=x) for x in (samples, None))
    assert error(np.eye(K), w, calibrated) < 1.5 * error(np.eye(K), w, plain)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (np.ones((4, K + 1)), {}, "calibration has shape"),
        (np.ones((0, K)), {}, "calibration has 0 samples"),
        (np.full((4, K), np.nan), {}, "calibration holds NaN"),
        (np.full((4, K), 1e30), {}, "calibration holds values whose squares overflow"),
        (np.ones((4, K)), {"per": "row"}, "calibration is for K×N weights"),
    ],
)
def test_bad_samples(samples, options, message):
    with pytest.raises(ValueError, match=message):
        gs.quantize(np.ones((K, 2)), "int4", calibration=samples, **options)
