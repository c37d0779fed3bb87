"""Nodes for which `onnx.reference` would give a wrong result."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.onnx import InferenceSession
from tests.onnx.building import Builder, assert_close, by_onnxruntime, check, feed_for, open_natively

pytestmark = pytest.mark.filterwarnings("ignore:gemmsmith has no native step")

ML = "ai.onnx.ml"


def check_against_onnxruntime(model, feed=None):
    session = InferenceSession(model)
    feed = feed or feed_for(session)
    assert_close(session.run(None, feed), by_onnxruntime(model)(feed))


@pytest.mark.parametrize(
    ("op", "shape", "attributes"),
    [
        ("MaxPool", [1, 2, "n"], {"kernel_shape": [3], "strides": [2], "auto_pad": "SAME_LOWER"}),
        ("MaxPool", [1, 1, 3, "n", 4], {"kernel_shape": [1, 1, 2], "pads": [0, 0, 1, 0, 0, 0]}),
        ("AveragePool", [1, 2, "n"], {"kernel_shape": [3], "strides": [3], "ceil_mode": 1}),
        (
            "AveragePool",
            [1, 2, "n", 4],
            {
                "kernel_shape": [3, 2],
                "strides": [3, 1],
                "pads": [1, 1, 0, 0],
                "ceil_mode": 1,
                "count_include_pad": 1,
            },
        ),
    ],
    ids=["same", "volume", "overhanging", "counting"],
)
def test_float64_is_pooled_as_float32_is(op, shape, attributes):
    def model(dtype):
        g = Builder(19)
        return g.model(g.node(op, g.input("x", shape, dtype), **attributes))

    session, judge = open_natively(model(np.float64)), by_onnxruntime(model(np.float32))
    for size in (7, 6):
        x = feed_for(session, n=size)["x"]
        (wanted,) = judge({"x": x.astype(np.float32)})
        assert_close(session.run(None, {"x": x}), [wanted.astype(np.float64)])


def test_a_dilated_volume_keeps_its_windows_in_place():
    g = Builder(19)
    window = {"kernel_shape": [3, 1, 2], "strides": [3, 1, 1], "dilations": [1, 1, 2]}
    model = g.model(g.AveragePool(g.input("x", [1, 1, 7, 1, 3]), ceil_mode=1, count_include_pad=1, **window))
    (means,) = open_natively(model).run(None, {"x": np.arange(21, dtype=np.float32).reshape(1, 1, 7, 1, 3)})
    assert_close([means.ravel()], [np.float32([4, 13, (18 + 20) / 6])])


@pytest.mark.parametrize(("op", "function"), [("MaxPool", np.max), ("AveragePool", np.mean)])
def test_four_axes_are_pooled(op, function):
    g = Builder()
    session = open_natively(g.model(g.node(op, g.input("x", [1, 2, 2, 3, 2, 2]), kernel_shape=[2, 3, 2, 2])))
    feed = feed_for(session)
    assert_close(session.run(None, feed), [function(feed["x"], (2, 3, 4, 5), keepdims=True)])


@pytest.mark.parametrize(
    "attributes",
    [{"pads": [1, 0, 2, 1]}, {"p": 3, "strides": [3, 2], "ceil_mode": 1}],
    ids=["padded", "overhanging"],
)
def test_a_norm_counts_only_what_is_inside_the_image(attributes):
    g = Builder()
    model = g.model(g.LpPool(g.input("x", [1, 2, "n", 5]), kernel_shape=[3, 2], **attributes))
    check(model, judge=by_onnxruntime, n=[7, 8])


@pytest.mark.parametrize(
    ("op", "function", "attributes"),
    [
        ("Add", np.add, {"broadcast": 1, "axis": 1}),
        ("Pow", np.power, {"broadcast": 1, "axis": 1}),
        ("PRelu", lambda x, slope: np.where(x < 0, x * slope, x), {}),
    ],
    ids=["Add", "Pow", "PRelu"],
)
def test_old_operators_broadcast_along_the_channels(op, function, attributes):
    g, row = Builder(6), np.float32([1, 2, 3])
    session = InferenceSession(g.model(g.node(op, g.input("x", [2, 3, 3, 3]), row, **attributes)))
    feed = feed_for(session)
    assert_close(session.run(None, feed), [function(feed["x"], row[:, None, None])])


def test_a_crop_reaches_the_edge():
    g = Builder()
    how = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    check_against_onnxruntime(g.model(g.Resize(g.input("x", [8, 8]), [0.2, 0.2, 1, 1], None, [9, 11], **how)))


@pytest.mark.parametrize("position", [-2, -1, 0, 1, 2, None])
def test_a_tensor_is_inserted_anywhere_in_a_sequence(position):
    g = Builder()
    parts = g.SequenceInsert(g.SplitToSequence(g.input("x", [2])), [9.0], position)
    check_against_onnxruntime(g.model(g.ConcatFromSequence(parts, axis=0)))


def test_an_empty_batch_has_no_peaks():
    g = Builder(11)
    check_against_onnxruntime(g.model(g.Hardmax(g.input("x", [0, 3]))))


@pytest.mark.parametrize("dtype", ["int64", "float64"])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Scaler", {"offset": [1.0], "scale": [0.3]}),
        ("Normalizer", {"norm": "L2"}),
        ("OneHotEncoder", {"cats_int64s": [0, 1, -2]}),
    ],
    ids=["Scaler", "Normalizer", "OneHotEncoder"],
)
def test_features_become_float32(op, attributes, dtype):
    g = Builder()
    model = g.model(g.node(op, g.input("x", [1, 3], dtype), domain=ML, **attributes))
    check_against_onnxruntime(model, {"x": np.array([[1.5, -2.25, 7]]).astype(dtype)})


def test_large_scores_still_decide_the_label():
    g = Builder()
    weights = {"coefficients": [20.0, 30.0, -1.0], "intercepts": [0.0] * 3, "classlabels_ints": [4, 5, 6]}
    x = g.input("x", [1, 1])
    results = g.LinearClassifier(x, post_transform="LOGISTIC", outputs=2, domain=ML, **weights)
    check_against_onnxruntime(g.model(*results), {"x": np.float32([[2]])})


def test_strings_are_objects():
    g = Builder()
    (text,) = InferenceSession(g.model(g.Cast(g.input("x", [2], np.int64), to=8))).run(None, {"x": [3, -12]})
    assert (text.dtype, text.tolist()) == (object, ["3", "-12"])


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Normalizer", {"norm": "MAX"}),
        ("LinearClassifier", {"coefficients": [1.0, 2.0], "intercepts": [0.5], "classlabels_ints": [0, 1]}),
    ],
    ids=["Normalizer", "LinearClassifier"],
)
def test_what_cannot_be_corrected_is_refused(op, attributes):
    g = Builder()
    with pytest.raises(gs.UnsupportedError, match=op):
        InferenceSession(g.model(g.node(op, g.input("x", [1, 2]), domain=ML, **attributes)))
