"""Conv2d reads its images in place, in every family that declares it."""

import pytest

from gemmsmith.verify import Case, check, legal
from gemmsmith.verify.case import WINDOWS
from tests.opencl.cases import ZERO_POINTS, row_named

FLOAT16 = {"a": "float16", "b": "float16", "activation": "relu"}
REQUANTISED = {"a": "uint8", "b": "int8", "rounding": "gemmlowp", **ZERO_POINTS}


@pytest.mark.usual("reshaped_rhs_f32-8-*", "mmul_ptx-48-*")
@pytest.mark.parametrize(
    ("family", "channels", "fields"),
    [
        ("reshaped_rhs_f32", 8, FLOAT16),
        ("reshaped_rhs_s8", 3, REQUANTISED),
        ("mmul_ptx", 3, FLOAT16),
        ("mmul_ptx", 48, REQUANTISED),
        ("mmul_ptx", 24, FLOAT16),
        ("mmul_ptx", 5, REQUANTISED),
        ("mmul_arm", 16, REQUANTISED),
        ("gemv_f32", 5, {"b": "int4", "b_scale": "column"}),
        ("gemv_s8", 5, {"b": "int8", "b_scale": "column", "quantize_input": "row"}),
        ("depthwise_s8", 1, REQUANTISED | {"groups": 35}),
        ("depthwise_f32", 2, FLOAT16 | {"groups": 7}),
        ("reshaped_rhs_f32", 4, FLOAT16 | {"groups": 5}),
    ],
)
def test_every_window(family, channels, fields, memory, exhaustive):
    arithmetic = "" if family[:4] != "mmul" else "_s8" if fields is REQUANTISED else "_f16"
    kernel = row_named(family, arithmetic)
    for window in WINDOWS if exhaustive else ("strided", "dilated", "lopsided"):  # these share a program
        case = Case("opencl", kernel, "conv", m=7, n=35, k=channels, window=window, bias="row", **fields)
        assert check(legal(case), memory) is None, legal(case).command
