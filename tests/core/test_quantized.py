import pickle

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs

DATA = np.arange(12, dtype=np.int8).reshape(3, 4)


def test_real_is_scale_times_data_less_zero_point():
    q = gs.Quantized(np.array([[0, 255], [10, 20]], np.uint8), [0.5, -2], [255, 10])
    assert q.dequantize().tolist() == [[-127.5, -490], [-122.5, -20]]
    assert q.dequantize().dtype == q.scale.dtype == np.float32


def test_the_last_block_may_be_short():
    q = gs.Quantized(np.full((33, 1), 3, ml_dtypes.uint4), [[1], [5]], [[0], [1]], block=32)
    assert q.dequantize()[:, 0].tolist() == [3] * 32 + [10]


@pytest.mark.parametrize("shape", [(), (4,), (1, 4), (3, 1)])
@pytest.mark.parametrize(
    "index", [np.s_[1:], np.s_[:, ::-2], np.s_[1], np.s_[..., 2], np.s_[[2, 0]], np.s_[None]], ids=str
)
def test_slices_and_transposes_like_an_array(shape, index, rng):
    q = gs.Quantized(DATA, rng.uniform(1, 2, shape), rng.integers(-5, 5, shape))
    np.testing.assert_array_equal(q[index].dequantize(), q.dequantize()[index])
    np.testing.assert_array_equal(q.T.dequantize(), q.dequantize().T)


def test_slices_and_transposes_remain_valid_operands(rng):
    x = gs.quantize(rng.normal(size=(6, 40)), per="row")
    np.testing.assert_allclose(
        gs.matmul(x[[4, 1]], x[2:].T), (x.dequantize() @ x.dequantize().T)[[4, 1], 2:], atol=1e-4
    )


def test_blocks_cannot_be_sliced_or_transposed():
    q = gs.quantize(np.ones((64, 2)), block=32)
    for attempt in (lambda: q.T, lambda: q[1:]):
        with pytest.raises(ValueError, match="block"):
            attempt()


@pytest.mark.parametrize("options", [{}, {"dtype": "uint4", "block": 32}])
def test_pickles_by_value(options, rng):
    q = gs.quantize(rng.normal(size=(40, 3)), **options)
    copy = pickle.loads(pickle.dumps(q))
    assert (copy.dtype, copy.block) == (q.dtype, q.block)
    np.testing.assert_array_equal(copy.dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"data": DATA.astype(np.float32)}, TypeError, "data has type float32"),
        ({"data": DATA.astype(np.int32)}, TypeError, "data has type int32"),
        ({"scale": np.nan}, ValueError, "scale holds nan"),
        ({"scale": [1, 1, np.inf, 1]}, ValueError, "scale holds inf"),
        ({"scale": 1e300}, ValueError, "scale holds inf"),
        ({"scale": np.ones(3)}, ValueError, r"scale has shape \(3,\)"),
        ({"zero_point": 128}, ValueError, "zero_point holds 128"),
        ({"zero_point": 0.5}, ValueError, "zero_point holds 0.5"),
        ({"data": DATA.view(np.uint8), "zero_point": -1}, ValueError, "zero_point holds -1"),
        ({"data": DATA.astype(ml_dtypes.int4), "zero_point": 8}, ValueError, "zero_point holds 8"),
        ({"block": 0}, ValueError, "block is 0"),
        ({"block": 48}, ValueError, "block is 48"),
        ({"block": 32.0}, TypeError, "block is 32.0"),
        ({"block": 32, "scale": np.ones((2, 4))}, ValueError, r"scale has shape \(2, 4\).*\(1, 4\)"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        gs.Quantized(**{"data": DATA, "scale": 1.0} | arguments)
