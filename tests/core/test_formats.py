import gguf
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import gemmsmith as gs
from gemmsmith import reference
from tests.support import assert_right

Q4_0 = gguf.GGMLQuantizationType.Q4_0


def run_matmulnbits(a, tensors, **attributes):
    node = helper.make_node(
        "MatMulNBits", ["a", *tensors], ["y"], domain="com.microsoft", bits=4, **attributes
    )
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


@pytest.mark.parametrize(("k", "block"), [(64, 32), (96, 32), (70, 32), (200, 64), (100, 128)])
@pytest.mark.parametrize("zero_points", [None, "packed", "float"])
def test_matmulnbits_decodes_as_onnx_runtime_does(k, block, zero_points, rng):
    n, blocks = 5, -(-k // block)
    tensors = {
        "b": rng.integers(0, 256, (n, blocks, block // 2), np.uint8),
        "scales": rng.normal(size=n * blocks).astype(np.float32),
    }
    if zero_points == "packed":
        tensors["zero_points"] = rng.integers(0, 256, n * -(-blocks // 2), np.uint8)
    elif zero_points == "float":
        tensors["zero_points"] = rng.integers(0, 16, n * blocks).astype(np.float32)
    q = gs.Quantized.from_matmulnbits(**tensors, k=k, block=block)
    identity = np.eye(k, dtype=np.float32)
    assert_right(
        run_matmulnbits(identity, tensors, K=k, N=n, block_size=block), reference.matmul(identity, q)
    )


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
        ({"block": 16}, "block is 16"),
        ({"k": 0}, "k is 0"),
        ({"k": 96}, "scales has 4 values"),
        ({"b": np.zeros(63, np.uint8)}, "b has 63 bytes"),
        ({"zero_points": np.zeros(4, np.uint8)}, "zero_points has 4 bytes"),
        ({"zero_points": np.zeros(3)}, "zero_points has 3 values"),
        ({"zero_points": np.full(4, 7.5)}, "zero_points holds a fraction"),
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
