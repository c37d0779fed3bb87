"""What version 0.1.0 stored opens whole. Its files were written by running this module with that version."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from tests.operators.test_saving import assert_like_the_samples, sample_layers, values
from tests.support import DATA

PICKLES = DATA / "pickles_0.1.0.pickle"
SAVED = DATA / "layers_0.1.0.safetensors"


def more_layers():
    w = values(64, 8)
    levels = gs.Quantized((8 * w).astype(np.int8), 0.5)
    return {
        "float64": gs.Gemm(w.astype(np.float64), activation=gs.Activation("leaky_relu", 0.25)),
        "row input": gs.Gemm(levels, quantize_input="row"),
        "tanh": gs.Gemm(w, activation="tanh"),
        "silu": gs.Gemm(w, activation="silu", fast_math=True),
        "packed": gs.pack(w),
        "packed blocks": gs.pack(gs.Quantized((8 * w).astype(ml_dtypes.int4), np.ones((2, 8)), block=32)),
    }


def sample_values():
    w = values(64, 8)
    return {
        "activations": [gs.Activation(*given) for given in [("tanh",), ("silu",), ("clamp", -1, 2)]],
        "quantized": [
            gs.Quantized((8 * w + 9).astype(np.uint8), 0.5, 3),
            gs.Quantized((8 * w).astype(np.int8), np.arange(1, 9)),
            gs.Quantized((8 * w + 7).astype(ml_dtypes.uint4), np.ones((2, 8)) / 4, 6, block=32),
        ],
        "requantize": [
            gs.Requantize(2.0, 3, rounding="ruy"),
            gs.Requantize(0.5, 100, "uint8"),
            gs.Requantize.fixed_point(3 << 29, 2, bounds=(-9, 90)),
        ],
    }


def assert_like_more_layers(loaded):
    a = values(5, 64)
    assert list(loaded) == list(more_layers())
    for name, fresh in more_layers().items():
        old, new = (gs.matmul(a, b) if isinstance(b, gs.Packed) else b(a) for b in (loaded[name], fresh))
        np.testing.assert_array_equal(old, new, name, strict=True)


@pytest.fixture(scope="module")
def unpickled():
    return pickle.loads(PICKLES.read_bytes())


def test_pickled_layers(unpickled):
    assert_like_the_samples(unpickled["layers"])
    assert_like_more_layers(unpickled["more layers"])


def test_saved_layers():
    assert_like_more_layers(gs.load(SAVED))


def test_pickled_values(unpickled):
    fresh = sample_values()
    assert unpickled["activations"] == fresh["activations"]
    for old, new in zip(unpickled["quantized"], fresh["quantized"], strict=True):
        np.testing.assert_array_equal(old.dequantize(), new.dequantize(), strict=True)
    levels = gs.Quantized((8 * values(9, 9)).astype(np.int8), 0.25)
    for pair in zip(unpickled["requantize"], fresh["requantize"], strict=True):
        old, new = (gs.matmul(levels, levels, requantize=stage) for stage in pair)
        np.testing.assert_array_equal(getattr(old, "data", old), getattr(new, "data", new), strict=True)


if __name__ == "__main__":
    assert gs.__version__ == "0.1.0"
    gs.save(SAVED, more_layers())
    PICKLES.write_bytes(
        pickle.dumps(sample_values() | {"layers": sample_layers(), "more layers": more_layers()})
    )
