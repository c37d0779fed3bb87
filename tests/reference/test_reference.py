"""The reference judges everything else, so it is held to worked examples and to other libraries."""

from typing import Any

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.reference.activations import FUNCTIONS
from gemmsmith.reference.rounding import fixed_point, scale_and_round
from gemmsmith.verify.case import WINDOWS
from tests.support import assert_right

TORCH_ACTIVATIONS: dict[str, Any] = {
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "softplus": lambda x: functional.softplus(x, threshold=100),
    "clamp": torch.clamp,
    "linear": lambda x, a, b: torch.add(torch.tensor(float(b)), x, alpha=a),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activations_agree_with_torch(name):
    x = np.linspace(0 if name == "sqrt" else -30, 30, 601)
    parameters = (-1, 2) if name in ("clamp", "linear") else ()
    theirs: Any = TORCH_ACTIVATIONS.get(name) or getattr(functional, name, None) or getattr(torch, name)
    np.testing.assert_allclose(
        FUNCTIONS[name](x, *parameters), theirs(torch.tensor(x), *parameters), atol=1e-12
    )


@pytest.mark.parametrize("window", WINDOWS)
def test_convolution_agrees_with_torch(window, rng):
    taps, stride, padding, dilation = WINDOWS[window]
    x, w = rng.normal(size=(2, 7, 8, 3)), rng.normal(size=(*taps, 3, 4))
    left_right_top_bottom = {
        "same": (1, 1, 1, 1),
        "strided": (1, 1, 1, 1),
        "strided_same": (1, 1, 0, 1),
        "dilated": (1, 1, 2, 2),
        "lopsided": (3, 0, 0, 4),
        "overpadded": (2, 5, 4, 0),
        "large": (2, 2, 3, 3),
        "line": (18, 18, 0, 0),
    }.get(window, (0, 0, 0, 0))
    padded = functional.pad(torch.tensor(x).permute(0, 3, 1, 2), left_right_top_bottom)
    theirs = functional.conv2d(padded, torch.tensor(w).permute(3, 2, 0, 1), None, stride, 0, dilation)
    ours = reference.conv2d(x, w, stride=stride, padding=padding, dilation=dilation).value
    np.testing.assert_allclose(ours, theirs.permute(0, 2, 3, 1), atol=1e-12)


@pytest.mark.parametrize(
    ("rounding", "wanted"),
    [("gemmlowp", [1, -1, -2, 3]), ("double_half_up", [1, 0, -1, 3]), ("ruy", [0, 0, -1, 3])],
)
def test_roundings_at_a_quarter(rounding, wanted):
    assert [scale_and_round(rounding, x, *fixed_point(0.25)) for x in (1, -2, -6, 10)] == wanted


def test_a_multiplier_that_rounds_up_to_one_stays_in_range():
    assert fixed_point(1 - 2.0**-40) == (2**30, -1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bounds_admit_other_orders_of_summing(dtype, rng):
    a, b = rng.normal(size=(9, 500)).astype(dtype), rng.normal(size=(500, 7)).astype(dtype)
    expected = reference.matmul(a, b)
    assert_right(a @ b, expected)
    assert_right(np.cumsum(a[:, ::-1, None] * b[::-1], axis=1)[:, -1], expected)


@pytest.mark.parametrize(
    "fault",
    [
        lambda a, b: a[:, :-1] @ b[:-1],
        lambda a, b: a.astype(np.float16).astype(np.float32) @ b,
        lambda a, b: (a @ b).astype(np.float64),
        lambda a, b: (a @ b).T,
        lambda a, b: np.where(np.eye(9, 7), np.float32("nan"), a @ b),
    ],
    ids=["a lost term", "a rounded operand", "another type", "transposed", "NaN"],
)
def test_bounds_exclude_faults(fault, rng):
    a, b = rng.normal(size=(9, 100)).astype(np.float32), rng.normal(size=(100, 7)).astype(np.float32)
    assert reference.matmul(a, b).mismatch(fault(a, b))


def test_whole_numbers_stay_sharp_at_long_k():
    ones = np.ones((1, 40_000), np.float32)
    assert reference.matmul(ones, ones.T).mismatch(np.array([[39_999]], np.float32))


def test_a_narrow_result_must_be_the_nearest():
    expected = reference.matmul(
        np.array([[1 + 3 / 512]], np.float32), np.array([[1]], np.float32), out_dtype="bfloat16"
    )
    assert_right(np.array([[1 + 1 / 128]], ml_dtypes.bfloat16), expected)
    assert expected.mismatch(np.array([[1]], ml_dtypes.bfloat16))


def test_only_fast_math_may_round_operands(rng):
    a, b = rng.normal(size=(2, 8, 8)).astype(np.float32)
    rounded_a, rounded_b = (x.astype(ml_dtypes.bfloat16).astype(np.float32) for x in (a, b))
    assert_right(rounded_a @ rounded_b, reference.matmul(a, b, fast_math=True))
    assert reference.matmul(a, b).mismatch(rounded_a @ rounded_b)


def test_quantised_input_is_not_the_float_product(rng):
    a, b = rng.normal(size=(4, 64)).astype(np.float32), gs.quantize(rng.normal(size=(64, 5)))
    expected = reference.matmul(a, b, quantize_input="row")
    assert_right(gs.quantize(a, per="row").dequantize() @ b.dequantize(), expected)
    assert expected.mismatch(a @ b.dequantize())


def test_a_hidden_nan_is_wrong():
    assert reference.matmul(
        np.array([[np.nan]], np.float32), np.array([[1]], np.float32), activation="relu"
    ).mismatch(np.array([[0]], np.float32))
