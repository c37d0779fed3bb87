"""The rows of this CPU's table, and random cases, against the reference."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.verify import check_kernel, check_random
from gemmsmith.verify.sampling import FAMILY_SIZE


def usual_kernels():
    """The first row for each method, type and kind of multiplier, whatever its instruction set and tile."""
    first = {}
    for kernel in gs.kernels():
        kind = *kernel.name.split("_")[1:-1], type(getattr(kernel, "multiplier", None))
        first.setdefault(kind, kernel.name)
    return first.values()


@pytest.mark.usual(*usual_kernels(), "generic_hybrid_f32_*")
@pytest.mark.parametrize("kernel", gs.kernels(), ids=lambda kernel: kernel.name)
def test_kernel_does_all_that_it_declares(kernel, exhaustive):
    report = check_kernel(kernel, level="full" if exhaustive else "quick")
    assert report.ok, report


@pytest.mark.usual("0", "3")
@pytest.mark.parametrize("part", range(4))
def test_random_cases(part, exhaustive, threads):
    threads(1 + part)
    count = FAMILY_SIZE * (200 if exhaustive else 8)
    report = check_random(range(part * count, (part + 1) * count))
    assert report.ok, report


@pytest.mark.parametrize("rows", [1, 7, 8, 19, 32])
@pytest.mark.parametrize("shared", ["", "a", "b"])
def test_tiny_batches_step_by_their_own_strides(rows, shared, rng):
    def batch(name, *shape):
        values = rng.integers(-3, 4, (2 * 700, shape[0] + 1, shape[1])).astype(np.float32)[::-2, 1:]
        return np.broadcast_to(values[0], values.shape) if name == shared else values

    a, b, out = batch("a", rows, 9), batch("b", 9, 13), batch("out", rows, 13)
    bias = np.arange(13, dtype=np.float32)
    for kernel in [None, *(k.name for k in gs.kernels() if "_direct_f32" in k.name)]:
        out[...] = np.nan
        np.testing.assert_array_equal(gs.matmul(a, b, bias=bias, out=out, kernel=kernel), a @ b + bias)


@pytest.mark.parametrize("kernel", [k.name for k in gs.kernels() if "_dot_f32" in k.name])
@pytest.mark.parametrize("depth", [3, 100, 9001])
@pytest.mark.parametrize("order", ["<", ">"])
def test_dot_kernels_transpose_a_few_columns(kernel, depth, order, rng):
    a = rng.integers(-3, 4, (3, 21, depth)).astype(np.float32)
    for columns in (2, 5, 8):
        b = rng.integers(-3, 4, (3, depth, columns)).astype(f"{order}f4")
        np.testing.assert_array_equal(gs.matmul(a, b, kernel=kernel), a @ b)


@pytest.mark.parametrize("depth", [3, 5, 147, 2049])
def test_what_follows_a_row_of_odd_length_stays_out_of_it(depth):
    a = np.full((7, depth + 1), np.nan, "bfloat16")[:, :depth]
    a[...] = 1
    layer = gs.Gemm(np.ones((depth, 70), "bfloat16"), out_dtype="float32")
    np.testing.assert_array_equal(layer(a), depth)
