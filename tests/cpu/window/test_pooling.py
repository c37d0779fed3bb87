import itertools

import ml_dtypes
import numpy as np
import pytest

from gemmsmith.cpu.window.pixels import Levels
from gemmsmith.cpu.window.pooling import Pooling, add_pooling
from tests.cpu.window.steps import PLACES, planned, result_of


def pooled(x, pooling, levels=Levels(), **how):  # noqa: B008
    def add(program, backend, x, out):
        add_pooling(program, backend, pooling, x, out, PLACES, levels)

    return result_of(add, x, pooling.outputs(x.shape[1:3]), **how)


def expected(x, pooling):
    starts, x = [], x.astype(np.float64)
    for size, taps, stride, dilation, (before, after) in zip(x.shape[1:3], *pooling[1:5], strict=True):
        last = size + after - (taps - 1) * dilation - 1
        stop = min(last + stride, size) if pooling.ceil_mode else last + 1
        starts.append([start + dilation * np.arange(taps) for start in range(-before, stop, stride)])
    out = np.empty((len(x), *map(len, starts), x.shape[3]))
    for (i, ys), (j, xs) in itertools.product(*map(enumerate, starts)):
        real = x[:, ys[(ys >= 0) & (ys < x.shape[1])]][:, :, xs[(xs >= 0) & (xs < x.shape[2])]]
        count = real.shape[1] * real.shape[2]
        if pooling.count_padding:
            count = (ys < x.shape[1] + pooling.padding[0][1]).sum()
            count *= (xs < x.shape[2] + pooling.padding[1][1]).sum()
        maximum = real.max((1, 2), initial=-np.inf)
        out[:, i, j] = maximum if pooling.kind == "max" else real.sum((1, 2)) / max(count, 1)
    return out


@pytest.mark.parametrize("kind", ["max", "average"])
def test_any_geometry(kind, rng):
    for _ in range(60):
        taps, stride, dilation = (tuple(rng.integers(1, most, 2).tolist()) for most in (5, 4, 3))
        padding = tuple(map(tuple, rng.integers(0, 3, (2, 2)).tolist()))
        pooling = Pooling(kind, taps, stride, dilation, padding, *(rng.random(2) < 0.5))
        x = rng.normal(size=(2, *rng.integers(7, 13, 2), rng.choice([1, 5, 16, 67, 130]))).astype(np.float32)
        x.flat[rng.integers(x.size)] = np.nan
        np.testing.assert_allclose(pooled(x, pooling), expected(x, pooling), atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (np.float32, "transposed"),
        (np.float16, "swapped"),
        (ml_dtypes.bfloat16, "reversed"),
        (np.int8, "padded"),
    ],
)
def test_any_type_and_strides(dtype, layout, rng):
    x, pooling = rng.normal(0, 30, (2, 9, 8, 21)).astype(dtype), Pooling("max", (3, 3), (2, 2))
    np.testing.assert_array_equal(pooled(x, pooling, layout=layout).astype(float), expected(x, pooling))


def test_bytes_are_rescaled_and_padding_stands_for_zero(rng):
    x = rng.integers(0, 256, (1, 6, 7, 19)).astype(np.uint8)
    pooling = Pooling("average", (2, 2), padding=((1, 1), (1, 1)), count_padding=True)
    wanted = np.clip(np.rint(expected(x.astype(int) - 100, pooling) * 1.5) - 3, -128, 127)
    np.testing.assert_array_equal(pooled(x, pooling, Levels(1.5, 100, -3), dtype=np.int8), wanted)


def test_one_global_plan_serves_its_size_class(rng):
    def add(program, backend, x, out):
        add_pooling(program, backend, Pooling("average", x.shape[1:3]), x, out, PLACES)

    out = np.empty((1, 1, 1, 70), np.float32)
    run = planned(add, np.empty((1, 150, 200, 70), np.float32), out)
    for size in ((129, 256), (256, 131)):
        x = 1 + rng.random((1, *size, 70), np.float32)
        assert run(x, out)
        np.testing.assert_allclose(out, x.mean((1, 2), np.float64, keepdims=True), rtol=2e-6)
