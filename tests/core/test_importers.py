import pickle
from types import SimpleNamespace

import gguf
import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.verify.case import GGUF_TYPES
from tests.support import assert_right

GGML = gguf.GGMLQuantizationType
Q4_0 = GGML.Q4_0


def gguf_tensor(name, shape, rng):
    """Random bytes, in which each block whose values are not all finite is replaced by one whose are."""
    values, size = gguf.GGML_QUANT_SIZES[GGML[name]]
    blocks = rng.integers(0, 256, (np.prod(shape) // values, size), np.uint8)
    with np.errstate(all="ignore"):
        finite = (np.abs(gguf.dequantize(blocks, GGML[name])) < 1e30).all(axis=1)
    blocks[~finite] = blocks[finite][0]
    return SimpleNamespace(tensor_type=GGML[name], data=blocks.reshape(*shape[:-1], -1))


def run_matmulnbits(a, tensors, **attributes):
    node = helper.make_node("MatMulNBits", ["a", *tensors], ["y"], domain="com.microsoft", **attributes)
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "ay")
    constants = [numpy_helper.from_array(value, name) for name, value in tensors.items()]
    graph = helper.make_graph([node], "product", next(ends), next(ends), constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"a": a})[0]


@pytest.mark.parametrize("form", [np.asarray, np.ravel, np.ndarray.tobytes])
def test_q4_0_decodes_as_gguf_does(form, rng):
    w = rng.normal(size=(7, 96)).astype(np.float32)
    w[2, :32] = 0
    blocks = gguf.quantize(w, Q4_0)
    q = gs.Quantized.from_q4_0(form(blocks), w.shape)
    assert (q.shape, q.block) == ((96, 7), 32)
    np.testing.assert_array_equal(q.dequantize(), gguf.dequantize(blocks, Q4_0).T)


def test_q4_0_weights_multiply(rng):
    blocks = gguf.quantize(rng.normal(size=(19, 96)).astype(np.float32), Q4_0)
    a = rng.normal(size=(3, 96)).astype(np.float32)
    result = gs.Gemm(gs.Quantized.from_q4_0(blocks, (19, 96)))(a)
    np.testing.assert_allclose(result, a @ gguf.dequantize(blocks, Q4_0).T, atol=1e-4)


@pytest.mark.parametrize(
    ("k", "block"), [(64, 32), (96, 32), (70, 32), (200, 64), (100, 128), (48, 16), (70, 16)]
)
@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(4, None), (4, "packed"), (4, "whole"), (4, "fractional"), (8, None), (8, "packed")],
)
def test_matmulnbits_decodes_as_onnx_runtime_does(k, block, bits, zero_points, rng):
    n, blocks = 5, -(-k // block)
    tensors = {
        "b": rng.integers(0, 256, (n, blocks, block * bits // 8), np.uint8),
        "scales": rng.normal(size=n * blocks).astype(np.float32),
    }
    if zero_points == "packed":
        tensors["zero_points"] = rng.integers(0, 256, n * -(-blocks * bits // 8), np.uint8)
    elif zero_points:
        values = rng.uniform(0, 15, n * blocks).astype(np.float32)
        tensors["zero_points"] = values.round() if zero_points == "whole" else values
    q = gs.Quantized.from_matmulnbits(**tensors, k=k, block=block, bits=bits)
    identity = np.eye(k, dtype=np.float32)
    theirs = run_matmulnbits(identity, tensors, K=k, N=n, block_size=block, bits=bits)
    assert_right(theirs, reference.matmul(identity, q))
    np.testing.assert_allclose(q.dequantize(), theirs, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(gs.pack(q).unpack().dequantize(), q.dequantize())


@pytest.mark.parametrize("zero_points", [None, np.full(256 * 16, 0x79, "u1"), np.full(256 * 32, 7.5, "f2")])
def test_matmulnbits_keeps_its_float16_scales(zero_points, rng):
    given = rng.integers(0, 256, (256, 32, 8), np.uint8), rng.normal(size=256 * 32).astype("f2"), zero_points
    packed = gs.pack(gs.Quantized.from_matmulnbits(*given, k=512, block=16))
    assert packed.nbytes <= 1.15 * sum(part.nbytes for part in given if part is not None)


@pytest.mark.parametrize(
    ("blocks", "shape", "error", "message"),
    [
        (np.zeros(17, np.uint8), (1, 32), ValueError, "blocks has 17 bytes"),
        (np.zeros(18, np.uint8), (1, 31), ValueError, "multiple of 32"),
        (np.zeros(18, np.uint8), (32,), ValueError, "shape"),
        (np.zeros(18, np.float32), (1, 32), TypeError, "blocks has dtype float32"),
        (np.full(18, 255, np.uint8), (1, 32), ValueError, "scale holds nan"),
    ],
)
def test_bad_q4_0(blocks, shape, error, message):
    with pytest.raises(error, match=message):
        gs.Quantized.from_q4_0(blocks, shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block": 8}, "block is 8"),
        ({"k": 0}, "k is 0"),
        ({"k": 96}, "scales has 4 values"),
        ({"b": np.zeros(63, np.uint8)}, "b has 63 bytes"),
        ({"zero_points": np.zeros(4, np.uint8)}, "zero_points has 4 bytes"),
        ({"zero_points": np.zeros(3)}, "zero_points has 3 values"),
        ({"zero_points": np.full(4, np.nan)}, "zero_points holds nan"),
        ({"scales": np.full(4, np.inf)}, "scales holds inf"),
        ({"bits": 8}, "b has 64 bytes"),
    ],
)
def test_bad_matmulnbits(change, message):
    good = {"b": np.zeros((2, 2, 16), np.uint8), "scales": np.ones(4), "k": 64, "block": 32}
    with pytest.raises(ValueError, match=message):
        gs.Quantized.from_matmulnbits(**good | change)


@pytest.mark.parametrize(
    ("stored", "shape", "cause"),
    [
        ((32, 36), (64, 32), r"reverse it to \(32, 64\)"),
        ((64, 18), (32, 64), r"reverse it to \(64, 32\)"),
        ((32, 2, 18), (64, 32), "reverse"),
        ((4, 72), (8, 64), "needs 8 rows"),
    ],
)
def test_a_shape_that_the_bytes_contradict(stored, shape, cause):
    with pytest.raises(ValueError, match=cause):
        gs.Quantized.from_q4_0(np.zeros(stored, "u1"), shape)


@pytest.mark.parametrize("stored", [(288,), (1, 288), (8, 36), (8, 2, 18), (16, 18), (2, 4, 36)])
def test_bytes_may_be_grouped_by_row_or_by_block(stored):
    assert gs.Quantized.from_q4_0(np.zeros(stored, "u1"), (8, 64)).shape == (64, 8)


@pytest.mark.parametrize(
    ("scales", "zero_points", "k", "name"),
    [((32,), None, 64, "b"), ((4, 8), None, 128, "scales"), ((8, 4), (4, 8), 128, "zero_points")],
)
def test_matmulnbits_axes_that_contradict_k(scales, zero_points, k, name):
    with pytest.raises(ValueError, match=f"{name} has shape"):
        gs.Quantized.from_matmulnbits(
            np.zeros((8, 4, 16), "u1"), np.ones(scales), zero_points and np.ones(zero_points), k=k, block=32
        )


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_gguf_is_read_as_its_package_reads_it_and_never_rounded(name, rng):
    tensor = gguf_tensor(name, (2, 67, 512), rng)
    theirs = gguf.dequantize(tensor.data, tensor.tensor_type).swapaxes(-1, -2)
    q = gs.Quantized.from_gguf(tensor)
    assert (q.shape, q.format) == ((2, 512, 67), name)
    for copy in (q, pickle.loads(pickle.dumps(q)), pickle.loads(pickle.dumps(gs.pack(q))).unpack()):
        np.testing.assert_array_equal(copy.dequantize(), theirs)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_packed_gguf_is_about_the_size_of_its_source(name, rng):
    tensor = gguf_tensor(name, (256, 512), rng)
    assert gs.pack(gs.Quantized.from_gguf(tensor)).nbytes <= 1.06 * tensor.data.nbytes


def test_tensors_of_a_gguf_file(tmp_path, rng):
    w = rng.normal(size=(5000, 128)).astype(np.float32)  # more than is decoded at once
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for kind in (GGML.Q5_1, GGML.MXFP4, GGML.F16):
        writer.add_tensor(kind.name, gguf.quantize(w, kind), raw_dtype=kind)
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    *quantised, plain = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    for tensor in quantised:
        theirs = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(gs.Quantized.from_gguf(tensor).dequantize(), theirs.T)
    with pytest.raises(gs.UnsupportedError, match=r"tensor 'F16' has the GGUF type F16.*tensor\.data"):
        gs.Quantized.from_gguf(plain)


def test_every_power_of_two_of_mxfp4():
    blocks = np.full((255, 17), 0x11, np.uint8)
    blocks[:, 0] = np.arange(255)
    q = gs.Quantized.from_gguf(SimpleNamespace(tensor_type=GGML.MXFP4, data=blocks))
    np.testing.assert_array_equal(gs.Gemm(q)(np.eye(32, dtype="f4")[0]), 2.0 ** np.arange(-128, 127))


def with_byte(size, place, value):
    data = np.zeros((1, size), np.uint8)
    data[0, place] = value
    return data


@pytest.mark.parametrize(
    ("kind", "parts", "error", "message"),
    [
        ("Q2_K", {"data": np.zeros((1, 84), "u1")}, gs.UnsupportedError, "type Q2_K"),
        ("Q4_K", {"data": np.zeros((2, 18), "u1")}, ValueError, "Q4_K needs.*144 bytes"),
        ("Q4_0", {"data": np.zeros(18, "u1")}, ValueError, r"shape \(18,\)"),
        ("Q4_0", {"data": np.zeros((2, 18), "u1"), "shape": (64, 2)}, ValueError, "declares the shape"),
        ("Q4_0", {"data": np.zeros((2, 18), "f4")}, TypeError, "data of float32"),
        ("Q8_0", {"data": with_byte(34, 1, 0x7C)}, ValueError, "a scale holds inf"),
        ("Q6_K", {"data": with_byte(210, 209, 0x7C)}, ValueError, "a scale holds nan"),
        ("Q4_K", {"data": with_byte(144, 3, 0xFF)}, ValueError, "an offset holds nan"),
        ("MXFP4", {"data": with_byte(17, 0, 0xFF)}, ValueError, "a scale holds nan"),
    ],
)
def test_bad_gguf(kind, parts, error, message):
    with pytest.raises(error, match=message):
        gs.Quantized.from_gguf(SimpleNamespace(tensor_type=GGML[kind], **parts))


def in_words(values, order=range(8)):
    """Each eight values of a row in an int32, with value `order[i]` in nibble i."""
    eights = values.reshape(len(values), -1, 8).astype(np.uint32) & 15
    return sum(eights[..., value] << 4 * nibble for nibble, value in enumerate(order)).view(np.int32)


def checkpoint(rng, k, group, symmetric=False):
    groups = -(-k // group)
    zeros = np.full((groups, 24), 8) if symmetric else rng.integers(0, 16, (groups, 24))
    return rng.integers(0, 16, (k, 24)), zeros, rng.normal(size=(groups, 24)).astype(np.float16)


@pytest.mark.parametrize(("k", "group"), [(256, 128), (320, 128), (96, 32), (48, 16), (72, 72)])
@pytest.mark.parametrize("rows", ["implied", "in turn", "shuffled"])
@pytest.mark.parametrize(("version", "symmetric"), [(1, False), (2, False), (1, True)])
def test_gptq(k, group, rows, version, symmetric, rng):
    codes, zeros, scales = checkpoint(rng, k, group, symmetric)
    g_idx = (rng.permutation(k) if rows == "shuffled" else np.arange(k)) // group
    given = (
        in_words(codes.T).T,
        in_words(zeros - (version == 1)),
        scales,
        None if rows == "implied" else g_idx,
    )
    q = gs.Quantized.from_gptq(*given, version=version)
    real = (codes - zeros[g_idx]) * scales[g_idx].astype(np.float64)
    for copy in (q, pickle.loads(pickle.dumps(q)), pickle.loads(pickle.dumps(gs.pack(q))).unpack()):
        np.testing.assert_array_equal(copy.dequantize(), real)
    if version == 2:
        a = rng.normal(size=(2, k)).astype(np.float32)
        np.testing.assert_allclose(gs.Gemm(q)(a), a @ real, atol=1e-3)


def test_awq_from_tensors(rng):
    codes, zeros, scales = checkpoint(rng, 128, 64)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    q = gs.Quantized.from_awq(
        *map(torch.from_numpy, (in_words(codes, order), in_words(zeros, order), scales))
    )
    np.testing.assert_array_equal(
        q.dequantize(), (codes - zeros.repeat(64, 0)) * scales.repeat(64, 0).astype("f8")
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"qweight": np.zeros((8, 8), "i8")}, TypeError, "qweight has type int64"),
        ({"qweight": np.zeros((64, 1), "i4")}, ValueError, "scales has shape"),
        ({"qzeros": np.zeros((2, 2), "i4")}, ValueError, "qzeros has shape"),
        ({"scales": np.full((2, 8), np.nan)}, ValueError, "scales holds nan"),
        ({"g_idx": np.zeros(63, int)}, ValueError, "g_idx is int.. of shape"),
        ({"g_idx": np.arange(64) % 3}, ValueError, "g_idx must share the rows evenly"),
        ({"g_idx": np.arange(64) // 32 - 1}, ValueError, "g_idx must share the rows evenly"),
        ({"g_idx": np.arange(64) // 40}, gs.UnsupportedError, "groups of 40 rows"),
        ({"version": 3}, ValueError, "version is 3"),
    ],
)
def test_bad_gptq(change, error, message):
    good = {"qweight": np.zeros((8, 8), "i4"), "qzeros": np.zeros((2, 1), "i4"), "scales": np.ones((2, 8))}
    with pytest.raises(error, match=message):
        gs.Quantized.from_gptq(**good | change)
