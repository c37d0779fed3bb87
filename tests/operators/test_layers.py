"""Packed weights, and the layers built on them."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.cpu.gemm.layout import PanelLayout
from tests.support import assert_right, assert_same_bits

WEIGHTS = {
    **{name: lambda w, name=name: w.astype(name) for name in ("float32", "float16", "bfloat16", "float64")},
    "int8": lambda w: (w * 30).astype(np.int8),
    "int8 per column": lambda w: gs.quantize(w, per="column"),
    "uint8 per tensor": lambda w: gs.quantize(w, "uint8"),
    "int8 in blocks": lambda w: gs.quantize(w, block=64),
    "int4 per column": lambda w: gs.quantize(w, "int4", per="column"),
    "int4 in blocks": lambda w: gs.quantize(w, "int4", block=32),
    "uint4 in blocks": lambda w: gs.quantize(w, "uint4", block=32),
}


@pytest.fixture
def a(rng):
    return rng.normal(size=(5, 70)).astype(np.float32)


@pytest.fixture
def b(rng):
    return rng.normal(size=(70, 19)).astype(np.float32)


def real(weights):
    return weights.dequantize() if isinstance(weights, gs.Quantized) else weights


@pytest.mark.parametrize("kind", WEIGHTS)
def test_packing_loses_nothing(kind, b):
    weights = WEIGHTS[kind](b)
    packed = gs.pack(weights)
    assert (packed.shape, packed.dtype) == (weights.shape, weights.dtype)
    assert type(packed.unpack()) is type(weights)
    assert_same_bits(real(packed.unpack()), real(weights))


@pytest.mark.parametrize("shape", [(7,), (3, 7, 5), (2, 1, 7, 5), (0, 5), (7, 0)])
def test_vectors_batches_and_empty_weights_pack(shape, rng):
    b = rng.normal(size=shape).astype(np.float32)
    assert_same_bits(gs.pack(b).unpack(), b)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_layers_and_weights_pickle_by_value(kind, a, b):
    layer = gs.Gemm(WEIGHTS[kind](b), bias=b[0], alpha=2, activation=gs.Activation("clamp", -np.inf, 3))
    for clone in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert_same_bits(clone(a), layer(a))
    assert_same_bits(real(pickle.loads(pickle.dumps(layer.weights)).unpack()), real(layer.weights.unpack()))


@pytest.mark.parametrize(
    "stage", [gs.Requantize(0.1, 3, bounds=(-50, 60)), gs.Requantize.fixed_point(2**30 + 5, 7)]
)
def test_requantising_layers_pickle(stage, a, b):
    layer = gs.Gemm(gs.quantize(b, per="column"), bias=np.arange(19), requantize=stage)
    assert_same_bits(pickle.loads(pickle.dumps(layer))(gs.quantize(a)).data, layer(gs.quantize(a)).data)


def test_layers_take_a_snapshot(a, b):
    bias = b[0].copy()
    expected = reference.matmul(a, b, bias=bias)
    layer, packed = gs.Gemm(b, bias=bias), gs.pack(b)
    original_bias = bias.copy()
    b[:] = bias[:] = packed.unpack()[:] = np.nan
    assert_right(layer(a), expected)
    assert_right(gs.matmul(a, packed, bias=original_bias), expected)


def test_quantised_layers_take_a_snapshot(a):
    data, scale = np.ones((70, 3), np.int8), np.ones(3, np.float32)
    layer = gs.Gemm(gs.Quantized(data, scale))
    data[:] = scale[:] = 5
    assert_right(layer(a), reference.matmul(a, np.ones((70, 3), np.int8)))


def test_nothing_keeps_the_callers_arrays_alive():
    arrays = [np.ones(shape, np.float32) for shape in ((4, 8), (8, 3), (3,), (4, 3))]
    layer = gs.Gemm(arrays[1], bias=arrays[2])
    for _ in range(2):
        layer(arrays[0])
        layer(arrays[0], out=arrays[3])
        gs.matmul(arrays[0], arrays[1])
        gs.matmul(arrays[0], arrays[1], bias=arrays[2], out=arrays[3])
    references = list(map(weakref.ref, arrays))
    arrays.clear()
    gc.collect()
    assert [alive() for alive in references] == [None] * 4
    assert (layer(np.ones((4, 8), np.float32)) == 9).all()


def test_packed_weights_are_shared(b):
    packed = gs.pack(b)
    assert gs.Gemm(packed).weights is gs.Gemm(packed, activation="relu").weights is gs.pack(packed) is packed


def test_layers_inherit_fast_math_from_their_weights(a, b):
    packed = gs.pack(b, fast_math=True)
    assert_same_bits(gs.Gemm(packed)(a), gs.Gemm(b, fast_math=True)(a))
    assert_right(gs.matmul(a, packed), reference.matmul(a, b, fast_math=True))


def test_one_layer_takes_any_number_of_rows_and_any_float(b, rng):
    layer = gs.Gemm(b, bias=b[0], activation="gelu")
    for rows, dtype in [(1, "float32"), (300, "float32"), (0, "float32"), (7, "bfloat16"), (1, "float16")]:
        a = rng.normal(size=(rows, 70)).astype(dtype)
        assert_right(layer(a), reference.matmul(a, b, bias=b[0], activation="gelu"))


def test_one_quantised_layer_takes_float_and_quantised_input(a, b):
    weights = gs.quantize(b, per="column")
    layer = gs.Gemm(weights)
    size = layer.weights.nbytes
    for given in (a, gs.quantize(a), gs.quantize(a, "uint8", per="row"), a):
        assert_right(layer(given), reference.matmul(given, weights))
    assert layer.weights.nbytes == size


@pytest.mark.parametrize("shape", [(256, 256), (257, 257), (769, 300), (1001, 1001)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_packed_floats_are_compact(shape, dtype):
    weights = np.ones(shape, dtype)
    packed = gs.pack(weights)
    layout = packed._storage.layout
    assert isinstance(layout, PanelLayout)
    # AMX reads bfloat16 in whole tiles, so there K counts in multiples of 32.
    depth = layout.padded_depth(shape[0]) if dtype == "bfloat16" else shape[0]
    assert depth < shape[0] + 32
    assert packed.nbytes <= 1.1 * weights.nbytes * depth / shape[0]


@pytest.mark.parametrize("shape", [(256, 256), (769, 300), (1001, 1001)])
@pytest.mark.parametrize(("kind", "bits"), [("int8 per column", 8.8), ("int4 in blocks", 5.5)])
def test_packed_quantised_weights_are_compact(shape, kind, bits):
    assert gs.pack(WEIGHTS[kind](np.ones(shape, np.float32))).nbytes * 8 / np.prod(shape) <= bits
