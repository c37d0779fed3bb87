"""What onnx's own cases leave out: open sizes, and the ways that exporters spell things."""

import numpy as np
import pytest

from gemmsmith.onnx import InferenceSession
from tests.onnx.building import (
    Builder,
    assert_close,
    by_onnxruntime,
    by_reference,
    check,
    element_type,
    feed_for,
    kinds,
)


def readings(session):
    """How often the model has been read."""
    (stage,) = session._stages
    return sum(len(model._graphs) for (model,) in stage._models.values())


def check_fallback(model, op, judge=by_reference):
    with pytest.warns(UserWarning, match=op):
        session = InferenceSession(model)
    assert_close(session.run(None, feed_for(session)), judge(model)(feed_for(session)))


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


@pytest.mark.parametrize("length", ["n", 1_000_000])
@pytest.mark.parametrize("part", [(1, 1 << 62, 1), (-2, 4, -3)], ids=str)
def test_assigning_to_a_long_slice_takes_no_search(part, length):
    g = Builder()
    model = g.model(assignment(g, g.input("x", [length]), [part]))
    session = check(model, judge=by_onnxruntime, tolerance=0, n=[1_000_000])
    assert not any("reduction" in kind for kind in kinds(session, n=1_000_000))


@pytest.mark.parametrize("length", ["n", 9])
@pytest.mark.parametrize("rows", [[4, 0, 4, 2], [-1, 3]], ids=str)
def test_scattering_to_constant_rows(rows, length):
    g = Builder()
    model = g.model(g.ScatterND(g.input("x", [length, 2]), np.c_[rows], g.weight(len(rows), 2)))
    session = check(model, tolerance=0, n=[9, 5, 12])
    if length == "n":
        with pytest.raises(IndexError, match="ScatterND"):
            session.run(None, feed_for(session, n=3))


def test_scattering_many_rows_among_many_is_left_to_the_reference():
    g = Builder()
    x, at = g.input("x", [50_000]), g.input("at", [1000, 1], np.int64)
    check_fallback(g.model(g.ScatterND(x, at, g.weight(1000))), "ScatterND")


def test_scattering_points_is_left_to_the_reference():
    g = Builder()
    check_fallback(g.model(g.ScatterND(g.input("x", [3, 3]), [[0, 1], [2, 0]], [5.0, 6.0])), "ScatterND")


def test_an_empty_batch_is_split_into_heads():
    g = Builder()
    session = InferenceSession(g.model(g.Reshape(g.input("x", ["n", 3, 8]), [0, 0, -1, 2])))
    assert session.run(None, feed_for(session, n=0))[0].shape == (0, 3, 4, 2)


def test_a_wide_maximum_takes_one_axis_at_a_time():
    g = Builder()
    x = g.input("x", [2, 5, "height", 14])
    model = g.model(g.MaxPool(x, kernel_shape=[5, 7], pads=[2, 1, 0, 3], dilations=[1, 2]))
    assert kinds(check(model, judge=by_onnxruntime, tolerance=0, height=[9]), height=9).count("pooling") == 2


@pytest.mark.usual("1-max", "3-linear")
@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("MaxPool", [], {"kernel_shape": [3, 2], "pads": [1, 0, 2, 1], "dilations": [1, 2]}),
        (
            "AveragePool",
            [],
            {"kernel_shape": [3, 4], "pads": [1, 2, 0, 1], "strides": [1, 2], "ceil_mode": 1},
        ),
        ("AveragePool", [], {"kernel_shape": [2, 3], "pads": [1, 2, 0, 1], "count_include_pad": 1}),
        ("Resize", [None, [1, 1, 0.5, 2.5]], {"mode": "linear"}),
        ("Resize", [None, [1, 1, 1.5, 1.0]], {"coordinate_transformation_mode": "pytorch_half_pixel"}),
    ],
    ids=["max", "average", "counting", "linear", "nearest"],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_few_channels_take_one_axis_at_a_time(channels, op, operands, attributes):
    g = Builder(19)
    model = g.model(g.node(op, g.input("x", ["n", channels, "h", "w"]), *operands, **attributes))
    session = check(model, judge=by_onnxruntime, n=[2, 1, 3], h=[9, 20, 6], w=[70, 5, 18])
    assert kinds(session, n=2, h=9, w=70).count("resizing" if op == "Resize" else "pooling") == 2


@pytest.mark.usual("unit-float32", "padded-float*")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ([2, 3, "n", 6], {"kernel_shape": [1, 1]}),
        ([2, 3, "n", 6], {"kernel_shape": [3, 2], "pads": [1, 0, 2, 1], "dilations": [1, 2]}),
        ([2, 3, "n", 6], {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1, "storage_order": 1}),
        ([2, 3, "n"], {"kernel_shape": [4], "auto_pad": "SAME_LOWER"}),
        ([2, 2, 4, "n", 5], {"kernel_shape": [2, 3, 2], "strides": [2, 1, 2], "storage_order": 1}),
    ],
    ids=["unit", "padded", "by columns", "signal", "volume"],
)
def test_the_indices_of_maxima(shape, attributes, dtype):
    g = Builder()
    x = g.Cast(g.Round(g.input("x", shape)), to=element_type(dtype))  # so that there are ties
    check(g.model(*g.MaxPool(x, outputs=2, **attributes)), judge=by_onnxruntime, tolerance=0, n=[7, 8])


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


@pytest.mark.usual("up")
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("ConvTranspose", {"strides": [2, 2, 2]}),
        ("ConvTranspose", {"strides": [3, 1, 2], "pads": [1, 0, 1, 0, 1, 1], "output_padding": [2, 0, 1]}),
        ("ConvTranspose", {"strides": [2, 1, 1], "dilations": [2, 1, 1]}),
        ("ConvTranspose", {"strides": [2, 2, 2], "auto_pad": "SAME_LOWER"}),
        ("Conv", {"strides": [2, 1, 2], "auto_pad": "SAME_UPPER"}),
        ("MaxPool", {"kernel_shape": [2, 3, 2], "strides": [2, 1, 2], "ceil_mode": 1}),
        ("AveragePool", {"kernel_shape": [3, 3, 2], "pads": [1, 1, 0, 2, 0, 1]}),
        ("AveragePool", {"kernel_shape": [3, 3, 2], "pads": [1, 1, 0, 2, 0, 1], "count_include_pad": 1}),
    ],
    ids=["up", "cut", "dilated", "same up", "same", "max", "average", "counting"],
)
def test_other_work_on_volumes(op, attributes):
    g = Builder()
    operands = [g.weight(3, 3, 3, 2, 2), g.weight(3)] if "Conv" in op else []
    model = g.model(g.node(op, g.input("x", [2, 3, "depth", 5, 4]), *operands, **attributes))
    check(model, judge=by_onnxruntime, depth=[5, 6])


@pytest.mark.exhaustive
def test_volumes_of_bytes_are_padded_with_their_zero_point():
    g = Builder()
    x, w = g.input("x", [1, 2, 4, 5, 3], np.uint8), g.weight(3, 2, 2, 2, 2, dtype=np.uint8)
    check(g.model(g.ConvInteger(x, w, np.uint8(7), np.uint8(99), pads=[1] * 6)), judge=by_onnxruntime)


@pytest.mark.usual("groups", "depthwise")
@pytest.mark.parametrize(
    ("shape", "filters", "attributes"),
    [
        (
            [2, 4, "n", 6],
            [6, 2, 3, 2],
            {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]},
        ),
        (
            [2, 4, "n", 6],
            [4, 1, 3, 2],
            {"group": 4, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]},
        ),
        ([2, 3, "n"], [3, 1, 4], {"group": 3, "strides": [2]}),
        ([2, 3, "n"], [5, 3, 4], {"auto_pad": "SAME_LOWER"}),
        ([1, 2, 3, "n", 4], [3, 2, 2, 2, 2], {}),
    ],
    ids=["groups", "depthwise", "depthwise signal", "signal", "volume"],
)
def test_filters_may_be_inputs(shape, filters, attributes):
    g = Builder()
    model = g.model(g.Conv(g.input("x", shape), g.input("w", filters), g.weight(filters[0]), **attributes))
    assert readings(check(model, judge=by_onnxruntime, n=[7, 7, 7])) <= 2


@pytest.mark.usual("tensorflow", "smoothed")
@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (11, {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}),
        (19, {"mode": "linear", "antialias": 1}),
        (19, {"mode": "cubic", "antialias": 1}),
        (19, {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5}),
        (19, {"mode": "linear", "coordinate_transformation_mode": "half_pixel_symmetric"}),
        (10, {}),
    ],
    ids=["tensorflow", "smoothed", "smoothed cubic", "inside", "symmetric", "old"],
)
def test_ways_of_resizing(opset, attributes):
    g = Builder(opset)
    region = [np.zeros(0, np.float32)] * (opset > 10)
    model = g.model(g.Resize(g.input("x", [1, 2, 9, "n"]), *region, [1, 1, 0.4, 1.7], **attributes))
    check(model, judge=by_onnxruntime, n=[7])


@pytest.mark.parametrize("shape", [(1, 1, -1), (-1,)], ids=["image", "line"])
@pytest.mark.parametrize(
    ("mode", "size", "middle"), [("round_prefer_floor", 19, 6), ("round_prefer_ceil", 39, 7)]
)
def test_a_tie_between_pixels_survives_rounding(shape, mode, size, middle):
    x, g = np.arange(14, dtype=np.float32).reshape(shape), Builder()
    model = g.model(g.Resize(g.input("x", list(x.shape)), None, None, [*shape[:-1], size], nearest_mode=mode))
    assert InferenceSession(model).run(None, {"x": x})[0].flat[size // 2] == middle


@pytest.mark.usual("linear-zeros-0")
@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grids_are_sampled(mode, padding, aligned):
    g = Builder(20)
    x, grid = g.input("x", [2, 3, 5, "n"]), g.input("grid", [2, 4, 6, 2])
    model = g.model(g.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=aligned))
    check(model, judge=by_onnxruntime, n=[7])


@pytest.mark.usual("Conv")
@pytest.mark.parametrize(
    ("op", "opset", "operands", "attributes"),
    [
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 3.0]}),
        ("Conv", 6, [np.ones((2, 3, 1, 1), np.float32)], {}),
        ("Clip", 6, [], {"min": -0.5, "max": 0.5}),
    ],
    ids=["Upsample", "Conv", "Clip"],
)
def test_operators_keep_their_old_meanings(op, opset, operands, attributes):
    g = Builder(opset)
    check(g.model(g.node(op, g.input("x", [2, 3, 4, 4]), *operands, **attributes)), judge=by_onnxruntime)


def test_so_do_those_left_to_the_reference():
    g = Builder(10)
    boxes = g.RoiAlign(g.input("x", [1, 2, 8, 8]), [[0.0, 1.0, 5.0, 5.0]], [0], output_height=2)
    model = g.model(g.Scatter(boxes, [[[[1]]]], [[[[9.0]]]], axis=1), g.Hardmax(boxes))
    check_fallback(model, "Hardmax, RoiAlign, Scatter", by_onnxruntime)


@pytest.mark.parametrize("shape", [[2, 90], [2, 90, 1]], ids=str)
def test_a_real_signal_needs_no_axis_for_its_parts(shape):
    g = Builder()
    spectra = g.STFT(g.input("x", shape), 5, g.weight(16), 16)
    check_fallback(g.model(spectra), "STFT", by_onnxruntime)


@pytest.mark.parametrize("shape", [[0], [3, 2]], ids=str)
def test_the_top_none_are_taken(shape):
    g = Builder()
    check_fallback(g.model(*g.TopK(g.input("x", shape), [0], axis=0, outputs=2)), "TopK", by_onnxruntime)


@pytest.mark.usual("float32-*")
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 0, 2, 1)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "int64", "bool"])
def test_transpositions_copy_squares(dtype, order):
    g = Builder()
    model = g.model(g.Transpose(g.input("x", ["n", "c", "h", "w"], dtype), perm=order))
    sizes = {"n": [2, 2, 1], "c": [81, 67, 70], "h": [33, 35, 17], "w": [67, 69, 5]}
    session = check(model, tolerance=0, **sizes)
    feed = {"x": feed_for(session, n=2, c=81, h=33, w=67)["x"][::-1, ::-1]}
    assert_close(session.run(None, feed), [feed["x"].transpose(order)], 0)
    (step,) = session.explain(feed)
    assert step.kernel.endswith("transposing")


def test_a_product_takes_a_diagonal():
    g = Builder()
    check(
        g.model(g.Einsum(g.input("x", ["n", 2, "n"]), g.input("y", ["n", 4]), equation="ibi,ij->bj")), n=[3]
    )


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
