"""Unusual arguments, and calls that follow one another."""

import pickle

import numpy as np
import pytest
import torch

import gemmsmith as gs


def test_each_packed_gets_its_own_second_layout():
    a = np.ones((2, 3), np.int32)
    for value in (1, 2):
        assert (gs.matmul(a, gs.pack(np.full((3, 4), value, np.float32))) == 3 * value).all()


def test_rounded_weights_take_an_integer_input():
    layer = gs.Gemm(np.ones((40, 40), np.float32), fast_math=True)
    assert (layer(np.full((2, 40), 1001, np.int16)) == 40040).all()


def test_a_requantised_vector_has_parameters_that_fit_it():
    a, b = gs.quantize(np.ones(8)), gs.quantize(np.ones((8, 4)), per="column")
    result = gs.matmul(a, b, requantize=gs.Requantize.fixed_point(2**30, 10))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(result)).dequantize(), [8] * 4, rtol=0.01)


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_relu_comes_before_an_unsigned_result(dtype):
    a, b = np.array([[-1], [3]], np.int32), np.array([[2]], np.int32)
    assert gs.matmul(a, b, out_dtype=dtype, activation="relu").tolist() == [[0], [6]]


def test_a_filter_quantised_by_output_channel(rng):
    w, x = rng.normal(size=(3, 3, 4, 8)), rng.normal(size=(1, 5, 5, 4)).astype(np.float32)
    filters = gs.quantize(w.reshape(-1, 8), per="column").reshape(w.shape)
    np.testing.assert_allclose(gs.Conv2d(filters)(x), gs.Conv2d(filters.dequantize())(x), atol=1e-4)
    with pytest.raises(ValueError, match="cannot follow a reshape"):
        filters.reshape(-1, 4)


@pytest.mark.parametrize("name", ["cpu:0", " CPU", torch.device("cpu")])
def test_every_spelling_of_a_device_names_the_same_weights(name):
    packed = gs.pack(np.ones((2, 2), np.float32))
    assert gs.Gemm(packed, device=name).weights is packed
    assert (gs.matmul(np.ones((1, 2), np.float32), packed, device=name) == 2).all()


def test_a_list_is_narrowed_only_for_narrow_weights():
    assert gs.Gemm(np.ones((1, 1), np.int32))([[16777217]]).item() == 16777217
    with pytest.raises(TypeError, match="float64"):
        gs.Gemm(np.ones((1, 1), np.int32))([[16777217.0]])
    assert gs.matmul([[1.5]], gs.Quantized(np.ones((1, 1), np.int8), 2.0)).item() == 3


def test_an_empty_slice_of_a_quantised_array_multiplies():
    a = gs.quantize(np.ones((4, 4)), per="row")[:, :0]
    assert gs.matmul(a, np.ones((0, 2), np.int8)).tolist() == [[0, 0]] * 4


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"alpha": np.complex64(1 + 1j)}, TypeError, "alpha"),
        ({"alpha": 10**400}, ValueError, "alpha"),
        ({"beta": 1e300}, ValueError, "beta"),
        ({"bias": 2**63 - 1, "requantize": gs.Requantize(1.0)}, ValueError, "bias"),
    ],
)
def test_values_that_would_overflow_are_refused(options, error, match):
    with pytest.raises(error, match=match):
        gs.matmul(np.ones((1, 1), np.int8), np.ones((1, 1), np.int8), **options)


def test_a_layer_refuses_impossible_options_at_once():
    with pytest.raises(TypeError, match="quantize_input"):
        gs.Gemm(np.ones((2, 2), np.float32), quantize_input="row")
    with pytest.raises(ValueError, match="N = 2"):
        gs.Gemm(np.ones((2, 2), np.int8), requantize=gs.Requantize([1.0, 2.0, 3.0]))


def test_autograd_learns_that_out_was_written():
    x, w = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    loss = (w * x).sum()
    gs.matmul(torch.ones(2, 2), torch.ones(2, 2), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_negated_view_is_no_out():
    out = torch.zeros(2, 2, dtype=torch.complex64).conj().imag
    with pytest.raises(ValueError, match="out is a lazily negated view"):
        gs.matmul(torch.ones(2, 2), torch.ones(2, 2), out=out)


def test_a_bfloat16_dlpack_producer():
    class Producer:
        tensor = torch.full((2, 3), 2.0, dtype=torch.bfloat16)
        __dlpack__, __dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    assert gs.matmul(Producer(), np.ones((3, 1), np.float32)).tolist() == [[6], [6]]
