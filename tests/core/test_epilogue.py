"""The formula around the product, and the accuracy of its activations."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.core.activation import NAMES
from gemmsmith.reference.activations import FUNCTIONS
from gemmsmith.verify.memory import guarded
from tests.support import assert_right

ACTIVATIONS = [gs.Activation(name) for name in NAMES if name not in ("clamp", "linear")] + [
    gs.Activation("clamp", -1.5, 2.5),
    gs.Activation("leaky_relu", -3),
    gs.Activation("elu", 100),
    gs.Activation("linear", -0.75, 2),
    gs.Activation("tanh", 1.7159, 2 / 3),
    gs.Activation("swish", 1.702),
    gs.Activation("silu", -0.001),
    gs.Activation("hardsigmoid", 0.2),
]
MAGNITUDES = np.geomspace(1e-37, 3.4e38, 3000)
POINTS = np.concatenate([np.linspace(-20, 20, 20_001), MAGNITUDES, -MAGNITUDES])


def assert_accurate(activation, dtype, device):
    x = np.append(POINTS, np.nan).astype(dtype)
    got = gs.matmul(np.ones((1, 1), dtype), x[None], activation=activation, device=device)[0]
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[activation.name](x.astype(np.float64), *activation.parameters)
        finite = np.isfinite(exact.astype(np.float32))
    error = np.abs(got[finite] - exact[finite]) / np.maximum(1, np.abs(exact[finite]))
    assert error.max() <= 2e-6, f"at {x[finite][error.argmax()]}"
    np.testing.assert_array_equal(np.isnan(got), np.isnan(exact))


def test_the_reference_knows_the_same_activations():
    assert set(FUNCTIONS) == set(NAMES)


@pytest.mark.parametrize(("name", "defaults"), [("tanh", (1, 1)), ("silu", (1.0,))])
def test_default_parameters_give_the_plain_function(name, defaults):
    plain = gs.Activation(name, *defaults)
    assert (plain, plain.parameters, repr(plain)) == (gs.Activation(name), (), f"Activation({name!r})")
    assert gs.Activation(name, 2) != plain
    assert gs.Activation(" Swish", 2) == gs.Activation("silu", 2)


@pytest.mark.usual("cpu-*", "cuda-*", "opencl-*gelu*", "opencl-*elu*100*", "opencl-*tanh*1.7*")
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activations_are_accurate_across_float32(activation, device):
    assert_accurate(activation, np.float32, device)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activations_in_float64(activation):
    assert_accurate(activation, np.float64, "cpu")


@pytest.mark.parametrize("shape", [(), (1,), (7,), (1, 7), (5, 1), (5, 7), (3, 1, 1), (3, 1, 7), (3, 5, 7)])
@pytest.mark.parametrize("b_batch", [(), (3,)])
def test_any_bias_that_broadcasts(shape, b_batch, rng):
    a, b, bias, out = (
        rng.normal(size=s).astype(np.float32) for s in ((3, 5, 9), (*b_batch, 9, 7), shape, (3, 5, 7))
    )
    options = {"bias": bias, "alpha": -0.5, "beta": 3.0, "activation": "relu"}
    expected = reference.matmul(a, b, previous=out, **options)
    assert_right(gs.matmul(a, b, out=out, accumulate=True, **options), expected)


@pytest.mark.parametrize("bias", [2, 2.0, [2, 2], np.float16(2), np.array([2], np.int64)], ids=repr)
def test_bias_of_any_type_leaves_the_results_type_alone(bias):
    result = gs.matmul(np.ones((1, 3), np.float32), np.ones((3, 2), np.float32), bias=bias)
    assert (result.dtype, result.tolist()) == (np.float32, [[5, 5]])


def test_zero_beta_never_reads_the_bias():
    unmapped = np.lib.stride_tricks.as_strided(guarded(4).view(np.float32), (2,), (4,))[1:]
    assert gs.matmul(np.array([[2]], np.float32), np.array([[3]], np.float32), bias=unmapped, beta=0) == 6


@pytest.mark.parametrize("activation", [None, "relu", "relu6", gs.Activation("clamp", 0, 1)])
@pytest.mark.parametrize("rows", [2, 40])
def test_nan_stays_in_its_row_and_column(activation, rows):
    a, b = np.ones((rows, 21), np.float32), np.ones((21, 35), np.float32)
    a[-1, 20] = b[0, 34] = np.nan
    wanted = np.isnan(a).any(1, keepdims=True) | np.isnan(b).any(0)
    for result in (gs.matmul(a, b, activation=activation), gs.Gemm(b, activation=activation)(a)):
        np.testing.assert_array_equal(np.isnan(result), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize("rows", [1, 40])
def test_infinity_does_not_meet_padding(dtype, rows):
    a, b = np.ones((rows, 21), dtype), np.ones((21, 3), dtype)
    a[0, -1] = b[-1, -1] = np.inf
    for result in (gs.matmul(a, b), gs.Gemm(b)(a), gs.matmul(a, np.asfortranarray(b))):
        assert_right(result, reference.matmul(a, b))


def test_empty_k_leaves_the_rest_of_the_formula():
    out = np.array([[1, -9]], np.float32)
    gs.matmul(
        np.ones((1, 0), "f"),
        np.ones((0, 2), "f"),
        bias=2,
        beta=3,
        activation="relu",
        out=out,
        accumulate=True,
    )
    assert out.tolist() == [[7, 0]]


def test_with_a_float_result_an_integer_bias_is_in_real_units():
    a, b = gs.Quantized(np.array([[4]], np.int8), 0.5), gs.Quantized(np.array([[8]], np.int8), 0.25)
    assert gs.matmul(a, b, bias=np.array([100], np.int32)) == 104
    assert gs.matmul(a, b, bias=np.array([100], np.int32), out_dtype="int32") == 132


def test_integer_results_take_relu_and_clamp():
    a, b = np.array([[1]], np.int8), np.array([[-5, 3, 100]], np.int8)
    assert gs.matmul(a, b, activation="relu").tolist() == [[0, 3, 100]]
    assert gs.matmul(a, b, activation=gs.Activation("clamp", -2, 50)).tolist() == [[-2, 3, 50]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("gleu",), ValueError, "'gleu' is unknown.*gelu"),
        (("clamp",), ValueError, "lo, hi"),
        (("clamp", 2, 1), ValueError, "lo must not exceed hi"),
        (("relu", 1), ValueError, "1 parameters"),
        (("elu", np.nan), ValueError, "NaN"),
        (("elu", "1"), TypeError, "give a number"),
        ((np.tanh,), TypeError, "activation is"),
    ],
)
def test_bad_activations(arguments, error, message):
    with pytest.raises(error, match=message):
        gs.Activation(*arguments)


def test_an_activations_parameters_may_be_keywords():
    assert gs.Activation("tanh", b=3).parameters == (1.0, 3)
    assert (
        gs.Activation("linear", 2, b=1) == gs.Activation("linear", b=1, a=2) == gs.Activation("linear", 2, 1)
    )
    with pytest.raises(TypeError, match="repeated a="):
        gs.Activation("linear", 2, a=1)
    with pytest.raises(ValueError, match="got 1 parameters"):
        gs.Activation("linear", b=1)
