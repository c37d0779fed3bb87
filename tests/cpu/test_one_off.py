"""Large one-off products: K outermost, and half of a symmetric result."""

import numpy as np
import pytest

import gemmsmith as gs
from tests.support import assert_same_bits


def whole(rng, *shape, dtype="float32"):
    return rng.integers(-2, 3, shape).astype(dtype)


@pytest.mark.parametrize("order", "CF")
def test_groups_of_columns_through_several_blocks_of_k(order, rng):
    a, b, bias = whole(rng, 1030, 530).copy(order), whole(rng, 530, 1500), whole(rng, 1500)
    np.testing.assert_array_equal(gs.matmul(a, b, bias=bias), a @ b + bias)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("shape", [(700, 333), (99, 830), (4500, 150), (3, 200, 170)])
def test_a_matrix_by_its_own_transpose(shape, dtype, threads, rng):
    x = (rng.normal(size=shape) * (1 + 2j if dtype == "complex64" else 1)).astype(dtype)
    results = []
    for count in (1, 2, 5, 16):
        threads(count)
        results.append(gs.matmul(x.mT, x))
        assert_same_bits(results[-1], results[0])
    np.testing.assert_array_equal(results[0], results[0].mT)
    np.testing.assert_allclose(results[0], x.mT @ x, rtol=1e-4, atol=1e-2)


def test_a_plan_for_a_symmetric_product_serves_no_other(rng):
    x, y = whole(rng, 2, 301, 200)
    for left, right in [(x, x), (x, y), (y, y), (y, x), (x[1:], x[:-1]), (x, x[:, :-1]), (x, x)] * 2:
        np.testing.assert_array_equal(gs.matmul(left.T, right), left.T @ right)
    bias = whole(rng, 200)
    np.testing.assert_array_equal(gs.matmul(x.T, x, bias=bias), x.T @ x + bias)
