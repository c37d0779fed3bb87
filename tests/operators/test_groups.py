"""Grouped and depthwise convolutions, as layers."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.operators.embedding import convolution_of
from gemmsmith.verify import Case, check, legal
from tests.support import assert_right, assert_same_bits

QUANTISED = {"a_scale": "tensor", "a_zero": "tensor", "b_scale": "column", "b_zero": "column"}


def whole(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def test_each_filter_reads_its_own_group():
    x, w = np.float32([1, 2, 30, 40]).reshape(1, 1, 1, 4), np.float32([[1, 2, 3, 4], [0, 1, 0, 1]])
    assert gs.Conv2d(w[None, None], groups=2)(x).ravel().tolist() == [1, 4, 90, 160]
    assert gs.Conv2d(w.reshape(1, 1, 1, 8), groups=4)(x).ravel().tolist() == [1, 2, 6, 8, 0, 30, 0, 40]


@settings(max_examples=12)
@given(*[st.tuples(st.integers(1, most), st.integers(1, most)) for most in (6, 3, 3)], st.integers(1, 3))
def test_any_depthwise_geometry(taps, stride, dilation, multiplier):
    rng = np.random.default_rng(0)
    x, w = whole(rng, 2, 9, 19, 18), whole(rng, *taps, 1, 18 * multiplier)
    geometry = {"stride": stride, "dilation": dilation, "padding": "same", "groups": 18}
    layer = gs.Conv2d(w, **geometry)
    assert "depthwise" in layer.explain(x).chosen
    assert_right(layer(x), reference.conv2d(x, w, **geometry))


@pytest.mark.parametrize("window", ["pointwise", "strided"])
@pytest.mark.parametrize(
    "case",
    [
        Case(bias="full"),
        Case(b="int8", b_scale="column", b_zero="column", out_layout="strided"),
        Case(b="int8", b_scale="column", quantize_input="row", k=1, n=3),
        Case(a="uint8", b="int8", bias="row", rounding="gemmlowp").but(**QUANTISED),
        Case(alpha=0.0, bias="row", values="nan"),
    ],
    ids=str,
)
def test_groups_as_batches_of_products(case, window):
    assert check(legal(case.but(entry="conv", window=window, groups=3, repeated=True))) is None


@pytest.mark.parametrize("channels", [1, 2, 24])
def test_a_group_is_not_touched_by_another_groups_nan(channels, rng):
    x, w = whole(rng, 1, 5, 5, 3 * channels), whole(rng, 3, 3, channels, 6)
    x[..., channels : 2 * channels] = np.nan
    assert np.isnan(gs.Conv2d(w, groups=3)(x)).all((0, 1, 2)).tolist() == [0, 0, 1, 1, 0, 0]
    assert not np.isnan(gs.Conv2d(w, groups=3)(x)[..., [0, 1, 4, 5]]).any()


@pytest.mark.parametrize("channels", [1, 24])
def test_one_layer_on_changing_images_with_a_residual_in_place(channels, rng):
    w = whole(rng, 3, 3, channels, 20)
    groups = 20 // min(channels, 10)
    layer = gs.Conv2d(w, groups=groups, padding=1, activation="relu")
    for shape in ((1, 9, 16), (1, 16, 9), (1, 13, 14), (0, 5, 5), (3, 1, 11)):
        x, out, gate = (
            whole(rng, *shape, groups * channels),
            whole(rng, *shape, 20),
            whole(rng, shape[0], 1, 1, 20),
        )
        expected = reference.conv2d(
            x, w, groups=groups, padding=1, activation="relu", residual=out, gate=gate
        )
        assert_right(layer(x, out=out, residual=out, gate=gate), expected)


def test_an_out_whose_lines_are_split_unevenly(rng):
    x, w = whole(rng, 1, 4, 6, 8), whole(rng, 3, 3, 1, 8)
    layer, out = gs.Conv2d(w, groups=8, padding=1), np.empty((1, 4, 2, 5, 8), np.float32)[..., :3, :]
    np.testing.assert_array_equal(layer(x, out=out).reshape(x.shape), layer(x))


@pytest.mark.parametrize("shape", [(1, 57, 45, 40), (1, 3, 3, 2000), (1, 1, 3000, 17)])
def test_the_same_bits_on_any_number_of_threads(shape, threads, rng):
    x = rng.standard_normal(shape, np.float32)
    layer = gs.Conv2d(rng.standard_normal((3, 3, 1, shape[3]), np.float32), groups=shape[3], padding=1)
    threads(1)
    alone = layer(x)
    for count in (3, 16):
        threads(count)
        assert_same_bits(layer(x), alone)


@pytest.mark.parametrize(("channels", "groups"), [(1, 24), (12, 2)])
def test_saving_pickling_and_sharing(channels, groups, rng, tmp_path):
    x, w = whole(rng, 1, 6, 6, 24), whole(rng, 3, 3, channels, 48)
    layer = gs.Conv2d(w, groups=groups, padding=1)
    result = layer(x)
    gs.save(tmp_path / "layer", layer)
    shared = convolution_of(layer.weights, (3, 3), 1, 1, 1, groups)
    for copy in (gs.load(tmp_path / "layer"), pickle.loads(pickle.dumps(layer)), shared):
        assert_same_bits(copy(x), result)
    np.testing.assert_array_equal(layer.weights.unpack(), w.reshape(-1, 48))
    rows = whole(rng, 2, 9 * channels)
    np.testing.assert_array_equal(gs.matmul(rows, layer.weights), rows @ w.reshape(-1, 48))


@pytest.mark.parametrize(
    ("groups", "channels", "error", "message"),
    [
        (4, 8, ValueError, "groups is 4, which does not divide w's N = 6"),
        (3, 7, ValueError, "C = 6 for groups = 3"),
        (3, 2, ValueError, "C = 6 for groups = 3"),
        (0, 6, ValueError, "groups is 0"),
        (1.5, 3, TypeError, "groups is 1.5"),
    ],
)
def test_groups_that_do_not_fit(groups, channels, error, message):
    out = np.full((1, 3, 3, 6), 7, np.float32)
    with pytest.raises(error, match=message):
        gs.Conv2d(np.ones((3, 3, 2, 6), np.float32), groups=groups)(
            np.ones((1, 5, 5, channels), np.float32), out=out
        )
    assert (out == 7).all()


def test_a_plan_refuses_other_channels_of_its_size_class(rng):
    layer = gs.Conv2d(whole(rng, 3, 3, 1, 12), groups=12)
    for _ in range(2):
        layer(whole(rng, 1, 5, 5, 12))
    with pytest.raises(ValueError, match="C = 12"):
        layer(whole(rng, 1, 5, 5, 13))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8"])
@pytest.mark.parametrize("groups", [1, 35])
def test_nchw_arrays_give_the_same_bits(dtype, groups, rng):
    layer = gs.Conv2d(rng.integers(0, 9, (3, 3, 35 // groups, 35)).astype(dtype), groups=groups, padding=1)
    for width, margin in ((33, 0), (50, 0), (41, 2)):
        x = rng.integers(0, 9, (2, 35, 7, width + margin)).astype(dtype)[..., :width].transpose(0, 2, 3, 1)
        wanted = layer(np.ascontiguousarray(x))
        out = np.zeros((2, 35, 7, width + margin), wanted.dtype)
        layer(x, out=out[..., :width].transpose(0, 2, 3, 1))
        assert_same_bits(out[..., :width].transpose(0, 2, 3, 1).copy(), wanted)
        assert not out[..., width:].any()
