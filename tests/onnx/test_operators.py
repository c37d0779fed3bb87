"""What onnx's own cases leave out: open sizes, and the ways that exporters spell things."""

import numpy as np
import pytest

from gemmsmith.onnx import InferenceSession
from tests.onnx.building import Builder, assert_close, by_reference, check, feed_for


def readings(session):
    """How often the model has been read."""
    (stage,) = session._stages
    return sum(len(model._graphs) for (model,) in stage._models.values())


def check_fallback(model, op):
    with pytest.warns(UserWarning, match=op):
        session = InferenceSession(model)
    assert_close(session.run(None, feed_for(session)), by_reference(model)(feed_for(session)))


def assignment(g, x, slices):
    """x[slices] = −x[slices], as torch's older exporter writes it."""
    part, lines = x, []
    for axis, (start, stop, step) in enumerate(slices):
        part = g.Slice(part, [start], [stop], [axis], [step])
        line = g.Slice(g.Range(0, g.Gather(g.Shape(x), axis), 1), [start], [stop], [0], [step])
        lines.append(g.Reshape(line, [-1] + [1] * (len(slices) - 1 - axis)))
    grid = g.Shape(part, end=len(slices))
    return g.ScatterND(
        x, g.Concat(*(g.Unsqueeze(g.Expand(i, grid), [-1]) for i in lines), axis=-1), g.Neg(part)
    )


WHOLE = 0, 1 << 62, 1


@pytest.mark.parametrize("shape", [["n", "m", 6], [3, 7, 6]], ids=str)
@pytest.mark.parametrize(
    "slices", [[(1, 3, 1)], [WHOLE, WHOLE, (1, 6, 2)], [(0, 1, 1), (-3, 99, 1), (4, 5, 1)]], ids=str
)
def test_assigning_to_slices(slices, shape):
    g = Builder()
    session = check(g.model(assignment(g, g.input("x", shape), slices)), n=[5, 6, 7], m=[7, 6, 8])
    assert readings(session) <= 2  # one was at a guess


def test_scattering_rows():
    g = Builder()
    model = g.model(g.ScatterND(g.input("x", [5, 2]), g.input("at", [3, 1], np.int64), g.weight(3, 2)))
    x = np.ones((5, 2), np.float32)
    session = check(model, {"x": x, "at": np.array([[3], [-1], [0]])})
    with pytest.raises(IndexError, match="ScatterND"):
        session.run(None, {"x": x, "at": [[3], [5], [0]]})


def test_scattering_points_is_left_to_the_reference():
    g = Builder()
    check_fallback(g.model(g.ScatterND(g.input("x", [3, 3]), [[0, 1], [2, 0]], [5.0, 6.0])), "ScatterND")


def test_one_hot():
    g = Builder()
    model = g.model(g.OneHot(g.input("x", ["n", 2], np.int64), 3, [0.5, 2.0], axis=1))
    check(model, {"x": np.array([[0, -1], [2, 1], [-3, 1]])})


def test_position_embeddings_are_resized_without_reading_the_model_again():
    g = Builder()
    x = g.input("x", [1, 3, "height", "width"])
    model = g.model(g.Add(x, g.Resize(g.weight(1, 3, 4, 4), None, None, g.Shape(x), mode="cubic")))
    assert readings(check(model, height=[5, 7], width=[6, 8])) == 1


@pytest.mark.usual("patches")
@pytest.mark.parametrize(
    "geometry",
    [{"strides": [2, 3, 3]}, {"pads": [1, 0, 1, 2, 1, 0], "dilations": [2, 1, 1], "strides": [2, 1, 2]}],
    ids=["patches", "padded"],
)
def test_volumes_are_convolved(geometry):
    g = Builder()
    x = g.input("x", ["n", 4, "depth", 6, 6])
    check(g.model(g.Conv(x, g.weight(5, 4, 2, 3, 3), g.weight(5), **geometry)), n=[2, 2], depth=[5, 6])


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.MaxPool(x, kernel_shape=[2] * 3, strides=[2] * 3),
        lambda g, x: g.ConvTranspose(x, g.weight(1, 1, 2, 2, 2), strides=[2] * 3),
        lambda g, x: g.Conv(x, g.weight(1, 1, 3, 3, 3), strides=[1] * 3, auto_pad="SAME_UPPER"),
    ],
)
def test_other_work_on_volumes_is_left_to_the_reference(build):
    g = Builder()
    check_fallback(g.model(build(g, g.input("x", [1, 1, 4, 4, 4]))), g.nodes[-1].op_type)


def test_integers_are_scaled_and_given_an_identity():
    g = Builder()
    x = g.input("x", ["n", "n"], np.int32)
    check(g.model(g.Gemm(x, x, g.EyeLike(x, k=1), alpha=3.0, beta=-2.0)), n=[5])


def test_bytes_are_interpolated():
    g = Builder()
    x = g.input("x", [1, 3, 4, "width"], np.uint8)
    check(g.model(g.Resize(x, None, [1.0, 1.0, 2.0, 2.0], mode="linear")), levels=1, width=[5])


def test_an_output_that_nothing_reads_needs_no_step():
    g = Builder()
    peaks, _indices = g.MaxPool(g.input("x", [1, 4, 6, 6]), kernel_shape=[2, 2], outputs=2)
    check(g.model(peaks))
