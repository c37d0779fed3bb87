import numpy as np
import pytest

from gemmsmith.bench.operands import Weights, find_error, random_input
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.workloads import Recipe

SHAPE = Shape(100, 90, 256)


def operands(recipe, shape=SHAPE):
    return random_input(recipe, shape), Weights(recipe, shape)


@pytest.mark.parametrize("error", [0.01, np.nan, np.inf])
def test_an_error_in_the_last_corner_is_found(error):
    a, weights = operands(Recipe())
    result = a @ weights.data
    assert find_error(result, a, weights, SHAPE) is None
    result[-1, -1] += error
    assert find_error(result, a, weights, SHAPE)


def test_float32_that_was_rounded_to_16_bits_is_wrong():
    a, weights = operands(Recipe())
    assert find_error(a.astype(np.float16).astype(np.float32) @ weights.data, a, weights, SHAPE)


def test_the_data_exposes_saturating_pairs():
    a, weights = operands(Recipe("uint8", "int8"))
    products = a.astype(np.int32)[:, :, None] * weights.data
    pairs = products[:, ::2] + products[:, 1::2]
    assert find_error(pairs.sum(1), a, weights, SHAPE) is None
    assert find_error(pairs.clip(-32768, 32767).sum(1), a, weights, SHAPE)


def test_large_weights_have_no_equal_rows():
    weights = Weights(Recipe(), Shape(1, 1024, 2048))
    assert len({row.tobytes() for row in weights.data}) == 2048
