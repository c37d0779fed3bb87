"""Each refusal has the documented type, names its cause, and comes before anything is written."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import gemmsmith as gs

A, B = np.ones((2, 64), np.float32), np.ones((64, 3), np.float32)
QA, QB = gs.quantize(A), gs.quantize(B)
BLOCKS = gs.quantize(B, "int4", block=32)


def sevens(shape=(2, 3), dtype="float32"):
    return np.full(shape, 7, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


SUMS = {"a": QA.data, "b": QB.data, "out": sevens(dtype="int32")}
REQUANTISED = {"a": QA, "b": QB, "out": sevens(dtype="int8"), "requantize": gs.Requantize(1.0)}
FIXED = REQUANTISED | {"requantize": gs.Requantize(1.0, rounding="ruy")}

REFUSALS = [
    ({"b": B[1:]}, ValueError, "K is 64 in a but 63 in b"),
    ({"fast_math": "spilt"}, ValueError, "fast_math is 'spilt'"),
    ({"b": B.T}, ValueError, r"w\.T"),
    ({"a": np.float32(1)}, ValueError, "a is a scalar"),
    ({"b": 2.0}, ValueError, "b is a scalar"),
    ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, ValueError, "do not broadcast"),
    ({"a": [[1.0], [1.0, 2.0]]}, ValueError, "a is not a rectangular array"),
    ({"a": A.astype(bool), "b": QB}, TypeError, "a has type bool"),
    ({"a": QA, "b": B.astype(complex)}, TypeError, "b has type complex"),
    ({"a": A.astype(object)}, TypeError, "a has type object"),
    ({"a": "weights.npy"}, TypeError, "a has type"),
    ({"b": None}, TypeError, "b has type"),
    ({"a": np.ma.masked_equal(A, 1)}, TypeError, "a is a masked array"),
    ({"out": sevens((3, 2))}, ValueError, r"out has shape \(3, 2\).*\(2, 3\)"),
    ({"out": sevens((2, 2, 3))}, ValueError, "out has shape"),
    ({"out": sevens((6,))}, ValueError, "out has shape"),
    ({"out": read_only(sevens())}, ValueError, "out is read-only"),
    ({"out": as_strided(sevens(), (2, 3), (0, 4))}, ValueError, "overlap"),
    ({"out": as_strided(sevens(), (2, 3), (8, 4))}, ValueError, "overlap"),
    ({"out": as_strided(sevens(), (2, 3), (12, 2))}, ValueError, "overlap"),
    ({"out": sevens().tolist()}, TypeError, "out is a list"),
    ({"out": sevens(dtype="int32")}, TypeError, "out is int32"),
    ({"out": sevens(dtype="complex64"), "b": QB}, TypeError, "out has type complex64"),
    ({"out": None, "accumulate": True}, ValueError, "out is None"),
    ({"out_dtype": "float16"}, TypeError, "out_dtype is float16 but out's dtype is float32"),
    ({"out_dtype": "flaot"}, TypeError, "out_dtype is 'flaot'"),
    ({"bias": np.ones(2)}, ValueError, r"bias has shape \(2,\)"),
    ({"bias": np.ones((4, 2, 3))}, ValueError, r"bias has shape \(4, 2, 3\)"),
    ({"bias": 1j}, TypeError, "bias has type complex"),
    ({"alpha": "2"}, TypeError, "alpha is '2'"),
    ({"beta": np.ones(3)}, TypeError, "beta is"),
    ({"activation": "rleu"}, ValueError, "activation 'rleu'.*relu"),
    ({"kernel": "fastest"}, gs.UnsupportedError, "kernel 'fastest'"),
    ({"kernel": 3}, TypeError, "kernel is 3"),
    ({"device": "tpu"}, ValueError, "device 'tpu'"),
    ({"requantize": 0.5}, TypeError, "requantize is 0.5"),
    ({"quantize_input": "row"}, TypeError, "quantize_input needs.*quantised b"),
    ({"b": QB, "quantize_input": "column"}, ValueError, "quantize_input is 'column'"),
    ({"a": QA, "b": QB, "quantize_input": "row"}, TypeError, "quantize_input needs"),
    ({"a": A.astype(float), "b": QB}, TypeError, r"astype\('float32'\)"),
    ({"a": QA}, TypeError, "a is quantised but b is float32"),
    ({"a": gs.quantize(A, per="column"), "b": QB}, ValueError, "a's scale.*varies along K"),
    ({"b": gs.quantize(B, per="row")}, ValueError, "b's scale.*varies along K"),
    ({"b": gs.Quantized(QB.data, 1, np.arange(64)[:, None])}, ValueError, "b's zero_point.*varies along K"),
    ({"a": gs.Quantized(QA.data, -1), "b": QB}, ValueError, "a's scale holds -1"),
    ({"a": gs.Quantized(QA.data, 0), "b": QB}, ValueError, "a's scale holds 0"),
    ({"a": gs.quantize(A, block=32), "b": QB}, ValueError, "a has block scales"),
    ({"a": A.astype(ml_dtypes.int4), "b": QB}, TypeError, "a has type int4"),
    ({"b": gs.Quantized(B.astype(np.int16), 1)}, TypeError, "int16"),
    (SUMS | {"b": BLOCKS}, TypeError, "out is int32"),
    (SUMS | {"out": sevens(dtype="int8")}, TypeError, "out is int8.*requantize"),
    (SUMS | {"alpha": 2}, ValueError, "alpha is 2"),
    (SUMS | {"bias": 1, "beta": 2}, ValueError, "beta is 2"),
    (SUMS | {"bias": 0.5}, TypeError, "bias is float64"),
    (SUMS | {"activation": "gelu"}, ValueError, "activation is 'gelu'"),
    (REQUANTISED | {"accumulate": True}, ValueError, "accumulate.*requantize"),
    (REQUANTISED | {"alpha": 2}, ValueError, "alpha is 2"),
    (REQUANTISED | {"out": sevens(dtype="uint8")}, TypeError, "int8 but out's dtype is uint8"),
    (
        REQUANTISED | {"requantize": gs.Requantize.fixed_point([2**30] * 2, 0)},
        ValueError,
        "multiplier has shape",
    ),
    (FIXED | {"a": A}, ValueError, "float a.*nearest_even"),
    (FIXED | {"a": gs.quantize(A, per="row")}, ValueError, "more than one scale.*nearest_even"),
    (FIXED | {"bias": 0.5}, ValueError, "float bias.*nearest_even"),
    (FIXED | {"activation": "gelu"}, ValueError, "gelu.*nearest_even"),
]


def through_a_layer(a, b, out, accumulate=False, **options):
    return gs.Gemm(b, **options)(a, out=out, accumulate=accumulate)


@pytest.mark.parametrize("call", [gs.matmul, through_a_layer])
@pytest.mark.parametrize(("changes", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusals(call, changes, error, message):
    arguments = {"a": A, "b": B, "out": sevens()} | changes
    before = np.copy(arguments["out"])
    with pytest.raises(error, match=message):
        call(**arguments)
    np.testing.assert_array_equal(arguments["out"], before)


def test_float64_against_packed_weights_names_the_cast():
    for call in (gs.Gemm(B), lambda a: gs.matmul(a, gs.pack(B))):
        with pytest.raises(TypeError, match=r"a\.astype\('float32'\)"):
            call(A.astype(np.float64))


def test_a_warm_layer_still_checks():
    layer = gs.Gemm(QB)
    layer(QA, out=sevens())
    with pytest.raises(ValueError, match="read-only"):
        layer(QA, out=read_only(sevens()))
    with pytest.raises(ValueError, match="a's scale"):
        layer(gs.Quantized(QA.data, -1), out=sevens())


def test_packed_weights_are_only_b():
    with pytest.raises(TypeError, match="only be used as b"):
        gs.matmul(gs.pack(A), B)
