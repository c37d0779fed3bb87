"""Cases that others wrote: onnx's, from the installed package, and Arm Compute Library's."""

import importlib
from typing import Any

import numpy as np
import pytest
from onnx.backend.test.case import node as onnx_cases
from onnx.helper import get_attribute_value

import gemmsmith as gs
from gemmsmith import reference
from tests.compute_library import RECORDINGS, compute_library_call
from tests.support import assert_right


def collect_onnx_cases():
    # Each module registers its cases as it is imported; onnx's own collector would import all 200.
    for name in ("gemm", "matmul", "matmulinteger", "qlinearmatmul", "conv", "convinteger", "qlinearconv"):
        importlib.import_module(f"{onnx_cases.__name__}.{name}")
    return [case for case in onnx_cases._NodeTestCases if not case.name.endswith("_expanded")]


def gemm(a, b, c=None, *, transA=0, transB=0, **factors):
    return gs.matmul(a.mT if transA else a, b.mT if transB else b, bias=c, **factors)


def matmul_integer(a, b, a_zero, b_zero):
    return gs.matmul(gs.Quantized(a, 1, a_zero), gs.Quantized(b, 1, b_zero), out_dtype="int32")


def qlinear_matmul(a, a_scale, a_zero, b, b_scale, b_zero, scale, zero):
    stage = gs.Requantize(scale.item(), zero.item(), zero.dtype)
    return gs.matmul(
        gs.Quantized(a, a_scale, a_zero), gs.Quantized(b, b_scale, b_zero), requantize=stage
    ).data


def conv(
    x,
    w,
    x_parts=(),
    w_parts=(),
    *,
    pads=(0, 0, 0, 0),
    strides=(1, 1),
    auto_pad=None,
    kernel_shape=None,
    **options,
):
    x, w = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)
    if x_parts:
        x, w = gs.Quantized(x, *x_parts), gs.Quantized(w, *w_parts)
    # In the one case with auto_pad the padding is even, so SAME_LOWER is "same".
    result = gs.Conv2d(w, stride=strides, padding="same" if auto_pad else (pads[::2], pads[1::2]), **options)(
        x
    )
    return (result.data if isinstance(result, gs.Quantized) else result).transpose(0, 3, 1, 2)


def conv_integer(x, w, x_zero, w_zero=0, **attributes):
    return conv(x, w, (1, x_zero), (1, w_zero), out_dtype="int32", **attributes)


def qlinear_conv(x, x_scale, x_zero, w, w_scale, w_zero, scale, zero):
    return conv(x, w, (x_scale, x_zero), (w_scale, w_zero), requantize=gs.Requantize(scale, zero, zero.dtype))


OPERATORS: dict[str, Any] = {
    "Gemm": gemm,
    "MatMul": gs.matmul,
    "MatMulInteger": matmul_integer,
    "QLinearMatMul": qlinear_matmul,
    "Conv": conv,
    "ConvInteger": conv_integer,
    "QLinearConv": qlinear_conv,
}
ONNX_CASES = [case for case in collect_onnx_cases() if case.model.graph.node[0].op_type in OPERATORS]


def test_onnx_has_cases_for_every_operator():
    assert {case.model.graph.node[0].op_type for case in ONNX_CASES} == set(OPERATORS)


@pytest.mark.parametrize("case", ONNX_CASES, ids=lambda case: case.name)
def test_onnx(case):
    (node,), ((inputs, (wanted,)),) = case.model.graph.node, case.data_sets
    result = OPERATORS[node.op_type](*inputs, **{a.name: get_attribute_value(a) for a in node.attribute})
    assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(
        result, wanted, rtol=0 if wanted.dtype.kind in "iu" else case.rtol, atol=case.atol
    )


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_compute_library(path, device):
    recorded = dict(np.load(path))
    a, b, options = compute_library_call(recorded)
    # An integer result has no tolerance, so this ties both libraries to the same bits.
    expected = reference.matmul(a, b, **options)
    assert_right(recorded["dst"], expected)
    assert_right(gs.matmul(a, b, device=device, **options), expected)
    assert_right(gs.Gemm(b, device=device, **options)(a), expected)
