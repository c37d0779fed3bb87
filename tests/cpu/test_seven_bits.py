"""Weights within ±64, for which x86's saturating byte instruction is exact."""

import pickle

import numpy as np
import pytest

import gemmsmith as gs

KERNELS = [kernel.name for kernel in gs.kernels() if "_s8s7_" in kernel.name]
pytestmark = pytest.mark.skipif(not KERNELS, reason="this CPU has no such instruction")


@pytest.mark.parametrize("level", [-64, 64])
def test_the_largest_are_exact_after_pickling(level):
    layer = pickle.loads(pickle.dumps(gs.Gemm(np.full((600, 40), level, np.int8), kernel=KERNELS[0])))
    assert (layer(np.full((7, 600), 255, np.uint8)) == 600 * 255 * level).all()


@pytest.mark.parametrize("level", [-65, 65])
def test_one_larger_pair_rules_it_out(level):
    a, b = np.full((7, 600), 255, np.uint8), np.zeros((600, 40), np.int8)
    b[-2:, -1] = level
    assert gs.Gemm(b)(a)[0, -1] == 2 * 255 * level
    with pytest.raises(gs.UnsupportedError, match="within ±64"):
        gs.Gemm(b, kernel=KERNELS[0])(a)
