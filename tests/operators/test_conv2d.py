import pickle

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.verify import Case, check, legal
from gemmsmith.verify.case import LAYOUTS, WINDOWS
from tests.support import assert_right, assert_same_bits

X, W = np.ones((1, 5, 5, 3), np.float32), np.ones((3, 3, 3, 4), np.float32)
QUANTISED = {"a_scale": "tensor", "a_zero": "tensor", "b_scale": "column", "b_zero": "column"}
TYPES = [
    Case(bias="row", activation="relu"),
    Case(a="bfloat16", b="bfloat16"),
    Case(a="float64", b="float64"),
    Case(b="int8", b_scale="column"),
    Case(a="uint8", b="int8", bias="row", rounding="gemmlowp").but(**QUANTISED),
    Case(a="int8", b="uint8", out="int32", accumulate=True).but(**QUANTISED),
]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(
    pairs(1, 9),
    pairs(1, 4),
    pairs(1, 4),
    pairs(1, 3),
    st.just("same") | st.tuples(pairs(0, 5), pairs(0, 5)),
    st.integers(1, 9),
)
def test_any_geometry(size, taps, stride, dilation, padding, channels):
    room = np.add(size, np.sum(padding, 1)) if padding != "same" else np.inf
    assume(np.all(room > np.multiply(np.subtract(taps, 1), dilation)))
    random = np.random.default_rng(0)
    x, w = (
        random.normal(size=shape).astype(np.float32) for shape in ((2, *size, channels), (*taps, channels, 5))
    )
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    expected = reference.conv2d(x, w, **geometry)
    layer = gs.Conv2d(w, **geometry)
    for result in (layer(x), layer(x)):
        assert result.shape == expected.value.shape
        assert_right(result, expected)


@pytest.mark.parametrize("typed", TYPES, ids=str)
def test_types_windows_and_layouts(typed):
    for index, window in enumerate(WINDOWS):
        for channels, edge in ((3, "end"), (37, "start"), (300, "end")):
            layout = LAYOUTS[(index + channels) % len(LAYOUTS)]
            case = legal(typed.but(entry="conv", window=window, k=channels, edge=edge, a_layout=layout))
            assert check(case) is None, case.command


def test_same_puts_the_odd_pixel_last():
    x, w = (
        np.array([1, 2, 3, 4], np.float32).reshape(1, 1, 4, 1),
        np.array([1, 10], np.float32).reshape(1, 2, 1, 1),
    )
    assert gs.Conv2d(w, padding="same")(x).ravel().tolist() == [21, 32, 43, 4]
    assert gs.Conv2d(w, padding="same", stride=3)(x).ravel().tolist() == [21, 4]


def test_padding_is_each_inputs_own_zero_point():
    layer = gs.Conv2d(np.ones((3, 3, 1, 1), np.int8), padding=1, out_dtype="int32")
    for zero_point in (100, 7, 0, 100):
        assert layer(gs.Quantized(np.full((1, 1, 1, 1), zero_point + 2, np.uint8), 1.0, zero_point)) == 2


def test_one_layer_takes_images_of_any_size(rng):
    w = rng.normal(size=W.shape).astype(np.float32)
    layer = gs.Conv2d(w, padding=1, stride=2)
    for shape in [(1, 5, 9, 3), (3, 9, 5, 3), (0, 5, 5, 3), (1, 60, 60, 3), (1, 5, 9, 3)]:
        x = rng.normal(size=shape).astype(np.float32)
        assert_right(layer(x), reference.conv2d(x, w, padding=1, stride=2))


def test_out_may_be_the_input(rng):
    x, layer = rng.normal(size=(1, 20, 20, 3)).astype(np.float32), gs.Conv2d(W[..., :3], padding=1)
    wanted = layer(x)
    assert_same_bits(layer(x, out=x), wanted)


def test_pickles_with_its_geometry():
    layer = gs.Conv2d(W, stride=(1, 2), padding=((0, 3), (2, 1)), dilation=(2, 1), bias=[1, 2, 3, 4])
    assert_same_bits(pickle.loads(pickle.dumps(layer))(X), layer(X))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"w": W[0]}, ValueError, r"w has shape \(3, 3, 4\).*KH, KW, C, N"),
        ({"w": W[:0]}, ValueError, "0×3 taps"),
        ({"w": gs.Quantized(W.astype(np.int8), np.ones((3, 1)))}, ValueError, "w's scale"),
        ({"stride": 0}, ValueError, "stride is 0"),
        ({"stride": 1.5}, TypeError, "stride is 1.5"),
        ({"stride": (1, 1, 1)}, ValueError, "stride"),
        ({"stride": 2**70}, ValueError, "stride"),
        ({"dilation": -1}, ValueError, "dilation is -1"),
        ({"dilation": 3}, ValueError, "x is 5 high.*spans 7"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": "full"}, ValueError, "padding is 'full'.*same"),
        ({"padding": (1, 1, 1, 1)}, ValueError, "padding"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\)"),
        ({"w": gs.quantize(W), "quantize_input": "block"}, gs.UnsupportedError, "multiple of 32 channels"),
        ({"x": X[0]}, ValueError, "x has shape.*NHWC"),
        ({"x": X.transpose(0, 3, 1, 2)}, ValueError, "x has shape.*C = 3"),
        ({"x": X[:, :, :2]}, ValueError, "x is 2 wide"),
        ({"x": gs.quantize(X, per="row"), "w": gs.quantize(W)}, ValueError, "x's scale"),
    ],
)
def test_bad_input(arguments, error, message):
    arguments = {"w": W, "x": X} | arguments
    x, out = arguments.pop("x"), np.full((1, 3, 3, 4), 7, np.float32)
    with pytest.raises(error, match=message):
        gs.Conv2d(**arguments)(x, out=out)
    assert (out == 7).all()
