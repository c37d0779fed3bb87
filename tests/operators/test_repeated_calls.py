"""A repeated call takes a shortcut, which must notice all that the first call would."""

import weakref
from typing import Any

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.operators.product import Site


def whole(rng, shape, dtype="float32"):
    return rng.integers(-3, 4, shape).astype(dtype)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("columns", [1, 9])
def test_every_array_is_read_anew_without_the_long_way(packed, columns, rng, monkeypatch):
    for _ in range(3):
        a, b, bias, out = (whole(rng, s) for s in ((5, 7), (7, columns), columns, (5, columns)))
        expected = np.maximum(2 * a @ b + bias + out, 0)
        options: dict[str, Any] = {"bias": bias, "alpha": 2, "activation": "relu", "accumulate": True}
        assert gs.matmul(a, gs.pack(b) if packed else b, out=out, **options) is out
        np.testing.assert_array_equal(out, expected)
        monkeypatch.delattr(Site, "run", raising=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_tensors_take_the_shortcut_too(dtype, torch, rng, monkeypatch):
    for _ in range(3):
        a, b, bias = (torch.from_numpy(whole(rng, s)).to(getattr(torch, dtype)) for s in ((5, 7), (7, 9), 9))
        torch.testing.assert_close(gs.matmul(a, b, bias=bias), a @ b + bias, rtol=0, atol=0)
        monkeypatch.delattr(Site, "run", raising=False)


@pytest.mark.parametrize("dtype", ["float64", "float16", ">f4", "int32"])
def test_a_bias_that_needs_converting_is_converted_every_time(dtype, rng):
    for _ in range(3):
        a, b, bias = whole(rng, (5, 7)), whole(rng, (7, 9)), whole(rng, 9, dtype)
        np.testing.assert_array_equal(gs.matmul(a, b, bias=bias), a @ b + bias)


def test_an_integer_bias_that_grows_widens_the_sums():
    a, stage = gs.Quantized(np.full((2, 4), 100, np.int8), 1.0), gs.Requantize(1000.0)
    for size in (0, 0, 2**31 - 1):
        result = gs.matmul(a, a.T, bias=np.full(2, size, np.int32), requantize=stage)
        np.testing.assert_array_equal(result.data, 127 if size else 40)


@pytest.mark.parametrize("how", [{"per": "column"}, {"block": 32}])
@pytest.mark.parametrize("dtype", ["int8", "uint4"])
def test_quantised_weights_keep_their_own_parameters(how, dtype, rng):
    a = whole(rng, (3, 64))
    weights = [gs.quantize(rng.normal(0, size, (64, 9)), dtype, **how) for size in (1, 5)]
    for b in (*weights, *weights):
        for given in (b, gs.pack(b)):
            np.testing.assert_allclose(gs.matmul(a, given), a @ b.dequantize(), atol=1e-3)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("entry", ["matmul", "vector", "layer", "out", "int32", "torch"])
def test_new_scales_of_a_take_the_shortcut(entry, per_row, rng, monkeypatch, request):
    b = whole(rng, 40 if entry == "vector" else (40, 9), "int8")
    weights = gs.Quantized(b, 0.5, 1)
    layer = gs.Gemm(weights, out_dtype="int32" if entry == "int32" else None)
    for _ in range(4):
        shape = (7, 1) if per_row else ()
        scale, zero_point = 2.0 ** rng.integers(-4, 4, shape), rng.integers(1, 99, shape)
        data = whole(rng, (7, 40), "int8")
        expected = ((data - zero_point) * (1 if entry == "int32" else scale / 2)) @ (b - 1)
        if entry == "torch":
            data = request.getfixturevalue("torch").from_numpy(data)
        a, out = gs.Quantized(data, scale, zero_point), np.empty((7, 9), "f4") if entry == "out" else None
        result = gs.matmul(a, weights) if entry in ("matmul", "vector") else layer(a, out=out)
        assert type(result) is type(data)
        np.testing.assert_array_equal(result, expected)
        monkeypatch.delattr(Site, "run", raising=False)


def test_a_convolution_pads_with_each_new_zero_point(rng):
    w = whole(rng, (3, 3, 4, 5), "int8")
    layer, exact = gs.Conv2d(gs.Quantized(w, 1.0), padding=1), gs.Conv2d(w.astype("f4"), padding=1)
    for zero_point in (3, 5, 0, -7):
        x = gs.Quantized(whole(rng, (1, 6, 6, 4), "int8"), 2.0**zero_point, zero_point)
        np.testing.assert_array_equal(layer(x), exact(x.dequantize()))


@pytest.mark.parametrize("scale", [-1.0, 0.0, [[1.0], [-1.0]]])
def test_a_scale_that_is_no_longer_positive_is_refused(scale):
    data = np.ones((2, 4), np.int8)
    layer = gs.Gemm(gs.Quantized(data.T, 1.0))
    layer(gs.Quantized(data, np.ones_like(scale)))
    with pytest.raises(ValueError, match="must be positive"):
        layer(gs.Quantized(data, scale))


@pytest.mark.parametrize("shared", ["a", "b", "bias"])
def test_an_out_that_has_begun_to_overlap_is_noticed(shared, rng):
    given = {name: whole(rng, (70, 70)) for name in ("a", "b", "bias")}
    expected = given["a"] @ given["b"] + given["bias"].T
    for out in (np.empty((70, 70), np.float32), given[shared]):
        gs.matmul(given["a"], given["b"], bias=given["bias"].T, out=out)
        np.testing.assert_array_equal(out, expected)


def test_an_out_that_has_become_read_only_is_refused(rng):
    a, out = whole(rng, (4, 4)), np.empty((4, 4), np.float32)
    layer = gs.Gemm(a)
    layer(a, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        layer(a, out=out)


def test_autograd_is_checked_and_told_every_time(torch):
    a, out = torch.ones(4, 4, requires_grad=True), torch.empty(4, 4)
    with torch.no_grad():
        for _ in range(3):
            version = out._version
            gs.matmul(a, a, out=out)
            assert out._version > version
    with pytest.raises(ValueError, match="requires gradients"):
        gs.matmul(a, a, out=out)


def test_a_lazily_negated_tensor_is_not_taken_for_a_plain_one(torch):
    a = torch.ones(4, 4)
    gs.matmul(a, a)
    assert gs.matmul(a._neg_view(), a).eq(-4).all()


@pytest.mark.parametrize("step", [1, 2])
def test_a_convolution_repeats_into_out(step, rng):
    layer = gs.Conv2d(whole(rng, (3, 3, 4, 5)), padding=1)
    for _ in range(3):
        x, out = whole(rng, (1, 6, 6, 4 * step))[..., ::step], np.empty((1, 6, 6, 5), np.float32)
        np.testing.assert_array_equal(layer(x, out=out), layer(x.copy()))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("operator", [gs.Gemm, gs.Conv2d])
def test_a_requantised_result_keeps_its_parameters(operator, dtype):
    weights = np.ones((4, 3) if operator is gs.Gemm else (1, 1, 4, 3), np.int8)
    layer = operator(weights, requantize=gs.Requantize(0.5, 10))
    for _ in range(3):
        np.testing.assert_array_equal(layer(np.ones((1, 2, 2, 4), dtype)).dequantize(), 4)


def test_shortcuts_do_not_hoard_the_scales_of_dropped_weights():
    a, data, scales = np.ones((1, 4), np.float32), np.ones((4, 50_000), np.int8), []
    for _ in range(40):
        b = gs.Quantized(data, np.ones(50_000))
        gs.matmul(a, b)
        scales.append(weakref.ref(b.scale))
    assert sum(scale() is not None for scale in scales) <= 10
