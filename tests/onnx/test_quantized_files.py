"""Files from ONNX Runtime's quantisers, and their operators one by one."""

import logging
from functools import partial

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from tests.onnx import building
from tests.onnx.building import MICROSOFT, Builder, by_onnxruntime, encoder, feed_for, open_natively

check = partial(building.check, judge=by_onnxruntime)
INPUT, OUTPUT = (0.03, np.uint8(110)), (0.05, np.uint8(130))  # a scale and a zero point


def convolutional():
    g = Builder(17)
    x = g.Relu(g.Conv(g.input("x", ["batch", 3, 12, 12]), g.weight(16, 3, 3, 3, scale=0.2), g.weight(16)))
    x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = g.Conv(x, g.weight(16, 1, 3, 3, scale=0.3), g.weight(16), group=16, pads=[1] * 4)
    x = g.GlobalAveragePool(g.Add(x, g.Conv(y, g.weight(16, 16, 1, 1, scale=0.25))))
    return g.model(g.Gemm(g.Flatten(x), g.weight(10, 16, scale=0.25), g.weight(10), transB=1))


def quantized(model, path, how, signed=False, per_channel=True):
    """`how` is "dynamic", "QOperator" or "QDQ"."""
    model, types = onnx.shape_inference.infer_shapes(model), quantization.QuantType
    feeds = (feed_for(open_natively(model), seed, batch=2, length=7) for seed in range(3))
    kind = types.QInt8 if signed else types.QUInt8

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    onnx.save(model, path)
    logging.disable(logging.WARNING)
    try:
        if how == "dynamic":
            quantization.quantize_dynamic(
                path, path, per_channel=per_channel, reduce_range=True, weight_type=kind
            )
        else:
            form, chosen = quantization.QuantFormat[how], ["MatMul", "Gather"] * (len(model.graph.input) > 1)
            quantization.quantize_static(path, path, Samples(), form, chosen, per_channel, True, kind)
    finally:
        logging.disable(logging.NOTSET)
    return path


@pytest.mark.usual("encoder-dynamic-True-True", "convolutional-Q*-False-True")
@pytest.mark.parametrize(("signed", "per_channel"), [(False, True), (True, True), (False, False)])
@pytest.mark.parametrize("how", ["dynamic", "QOperator", "QDQ"])
@pytest.mark.parametrize("model", [encoder, convolutional])
def test_a_quantized_file_multiplies_bytes(model, how, signed, per_channel, tmp_path):
    signed &= (model, how) != (convolutional, "dynamic")  # which older ONNX Runtimes cannot run
    path = quantized(model(), tmp_path / "model.onnx", how, signed, per_channel)
    session = check(path, tolerance=0.03, batch=[2], length=[7])  # a level may round the other way
    steps = session.explain(feed_for(session, batch=2, length=7))
    products = [step.kernel for step in steps if step.kind in ("product", "convolution")]
    assert products and not any("float" in kernel or "f32" in kernel for kernel in products)


@pytest.mark.usual("False")
@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantisation_takes_few_steps(per_channel, tmp_path):
    def steps(model):
        session = open_natively(quantized(model, tmp_path / "model.onnx", "dynamic", False, per_channel))
        return building.kinds(session, batch=2, length=7)

    assert steps(encoder(2)).count("product") <= steps(encoder(1)).count("product") + 2  # q, k and v are one
    assert steps(convolutional()).count("reduction") <= 2 * 4 + 2  # for each of its layers, and its pooling


def byte_image(g, name="x"):
    return g.input(name, ["batch", 4, 6, 6], np.uint8)


def qlinear(op, **attributes):
    return lambda g: g.node(op, byte_image(g), *INPUT, *OUTPUT, domain=MICROSOFT, **attributes)


def of_two(op):
    return lambda g: g.node(op, byte_image(g), *INPUT, byte_image(g, "y"), *OUTPUT, *OUTPUT, domain=MICROSOFT)


def levels(g, *shape):
    """Of 7 bits, since ONNX Runtime's sums of full bytes saturate on AVX2."""
    return g.weight(*shape, dtype=np.int8, scale=0.5)


def weights(g, *shape):
    """With a scale for each of 4 columns or filters."""
    return levels(g, *shape), [0.001, 0.002, 0.003, 0.004], np.zeros(4, np.int8)


OPERATORS = {
    "QLinearAdd": of_two("QLinearAdd"),
    "QLinearMul": of_two("QLinearMul"),
    "QLinearSigmoid": qlinear("QLinearSigmoid"),
    "QLinearLeakyRelu": qlinear("QLinearLeakyRelu", alpha=0.2),
    "QLinearGlobalAveragePool": qlinear("QLinearGlobalAveragePool", channels_last=1),
    "QLinearAveragePool": qlinear("QLinearAveragePool", kernel_shape=[3, 3], pads=[1] * 4),
    "QLinearSoftmax": lambda g: g.QLinearSoftmax(
        byte_image(g), *INPUT, 1 / 256, np.uint8(0), axis=1, opset=13, domain=MICROSOFT
    ),
    "QLinearConcat": lambda g: g.QLinearConcat(
        *OUTPUT, byte_image(g), *INPUT, byte_image(g, "y"), *OUTPUT, axis=1, domain=MICROSOFT
    ),
    "QLinearMatMul": lambda g: g.QLinearMatMul(byte_image(g), *INPUT, *weights(g, 6, 4), *OUTPUT),
    "QLinearConv": lambda g: g.QLinearConv(
        byte_image(g),
        *INPUT,
        *weights(g, 4, 2, 3, 3),
        *OUTPUT,
        np.int32([900, -5, 0, 70]),
        group=2,
        pads=[1] * 4,
    ),
    "QGemm": lambda g: g.QGemm(
        g.Flatten(byte_image(g), axis=3),
        *INPUT,
        *weights(g, 4, 6),
        np.int32([900] * 4),
        transB=1,
        domain=MICROSOFT,
    ),
    "ConvInteger": lambda g: g.ConvInteger(
        byte_image(g),
        g.weight(4, 4, 3, 3, dtype=np.uint8),
        g.input("zero", [], np.uint8),
        np.uint8(9),
        pads=[1] * 4,
    ),
    "DynamicQuantizeMatMul": lambda g: g.DynamicQuantizeMatMul(
        g.input("x", ["batch", 6]), *weights(g, 6, 4), g.weight(4), domain=MICROSOFT
    ),
    "MatMulIntegerToFloat": lambda g: g.MatMulIntegerToFloat(
        byte_image(g), levels(g, 6, 4), 0.1, 0.01, np.uint8(7), np.int8(-3), domain=MICROSOFT
    ),
    "QAttention": lambda g: g.QAttention(
        g.input("x", ["batch", 7, 32], np.uint8),
        *(levels(g, 32, 96), g.weight(96), 0.02, 0.002, None, np.uint8(128), np.int8(0)),
        num_heads=2,
        domain=MICROSOFT,
    ),
}


@pytest.mark.usual("QLinearAdd", "QLinearConcat")
@pytest.mark.parametrize("op", OPERATORS)
def test_an_operator(op):
    g = Builder()
    check(g.model(OPERATORS[op](g)), levels=op.startswith("QLinear"), batch=[2, 1])
