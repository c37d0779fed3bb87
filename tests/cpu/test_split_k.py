"""On a machine with many cores, some one-off products share K among the threads."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu import device
from gemmsmith.cpu.planning import split_k, steps
from gemmsmith.cpu.small import kernel as small
from gemmsmith.operators import matmul, product
from gemmsmith.verify import Placed
from tests.support import assert_same_bits


@pytest.fixture
def part_counts(monkeypatch):
    """Pretend that there are 16 cores, and record how many parts each problem is given."""
    many_cores = device.CpuBackend(replace(device.host_backend().cpu, cores=16))
    monkeypatch.setattr(device, "host_backend", lambda: many_cores)
    monkeypatch.setattr(matmul, "_SITE", product.Site(constant=False))
    counts = []

    def recording(problem, parts):
        counts.append(parts)
        return split_k.split_k(problem, parts)

    for module in (steps, small):
        monkeypatch.setattr(module, "split_k", recording)
    return counts


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (5, 7, 100_003, np.float32),
        (33, 1, 70_001, np.float64),
        (20, 31, 20_011, np.float16),
        (3, 40, 40_009, ml_dtypes.bfloat16),
    ],
)
def test_the_whole_formula_on_a_ragged_last_part(m, n, k, dtype, part_counts, rng):
    # Small whole numbers sum exactly in any order.
    a, b = (rng.integers(-2, 3, shape).astype(np.float64) for shape in ((m, k), (k, n)))
    bias, before = (rng.integers(-9, 9, (m, n)).astype(np.float32) for _ in range(2))
    out = before.copy()
    operands = (Placed(side.astype(dtype), "dense").array for side in (a, b))
    gs.matmul(*operands, bias=bias, alpha=2.0, beta=3.0, activation="relu", out=out, accumulate=True)
    assert max(part_counts) > 1
    np.testing.assert_array_equal(out, np.maximum(2 * a @ b + 3 * bias + before, 0))


def test_nothing_is_read_after_an_odd_k(part_counts):
    k = 20_001
    padded = np.full((24, k + 1), np.nan, np.float32)
    padded[:, :k] = 1
    assert (gs.matmul(padded[:, :k], np.ones((k, 32), ml_dtypes.bfloat16)) == k).all()
    assert max(part_counts) > 1


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(2, 9, 300_001, np.float32), (16, 48, 30_007, np.float32), (3, 300, 8193, ml_dtypes.bfloat16)],
)
def test_the_same_bits_at_every_thread_count(m, n, k, dtype, part_counts, threads, rng):
    a, b = rng.normal(size=(m, k)).astype(np.float32), rng.normal(size=(k, n)).astype(dtype)
    results = []
    for count in (1, 3, 16):
        threads(count)
        results.append(gs.matmul(a, b))
        assert_same_bits(results[-1], results[0])
    assert max(part_counts) > 1
    np.testing.assert_allclose(results[0], a.astype(np.float64) @ b.astype(np.float64), atol=1e-2)
