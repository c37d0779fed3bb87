"""What may change between calls that share a plan: addresses, their alignment, and what overlaps."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import verify
from gemmsmith.operators import product
from tests.cuda.emulation import HostArray


def whole(rng, *shape, dtype=np.float16):
    return rng.integers(-3, 4, shape).astype(dtype)


def shifted(place, values, elements):
    """`values` at an address that is `elements` past a multiple of 16 bytes."""
    buffer = np.concatenate([np.zeros(elements, values.dtype), values.ravel()]).view(np.uint8)
    view = verify.View(values.dtype, values.shape, values.strides, elements * values.itemsize)
    return place.memory.cut(place.memory.upload(buffer, "start"), view)


@pytest.mark.parametrize("method", ["persistent", "masked"])
def test_alignment_changes_between_calls(method, place, rng):
    names = [kernel.name for kernel in gs.kernels(place.device) if f"{method}_f16_" in kernel.name]
    if not names:
        pytest.skip("not a method for this card")
    for a_at, b_at, bias_at, out_at in [(0, 0, 0, 0), (1, 0, 0, 3), (0, 5, 1, 0), (0, 0, 0, 0)]:
        a, b, bias = whole(rng, 8, 16), whole(rng, 16, 24), whole(rng, 24)
        out = shifted(place, whole(rng, 8, 24), out_at)
        operands = shifted(place, a, a_at), shifted(place, b, b_at)
        gs.matmul(*operands, bias=shifted(place, bias, bias_at), out=out, kernel=names[-1])
        np.testing.assert_array_equal(place.memory.download(out), a @ b + bias)


def test_a_repeated_call_sees_new_values_options_and_overlaps(place, rng):
    for alpha, in_place in [(1, False), (1, False), (2, False), (2, True)]:
        a, b = whole(rng, 70, 70), whole(rng, 70, 70)
        left, right = place.array(a), place.array(b)
        out = left if in_place else place.array(np.zeros_like(a))
        assert gs.matmul(left, right, alpha=alpha, out=out) is out
        np.testing.assert_array_equal(place.memory.download(out), alpha * (a @ b))


def test_a_repeated_call_sees_new_scales(place, rng):
    a, b = whole(rng, 2, 64, dtype=np.int8), whole(rng, 64, 5, dtype=np.int8)
    layer = gs.Gemm(b, device=place.device)
    for scale in (1.0, 1.0, 2.0):
        wanted = scale * (a.astype(np.float32) @ b)
        blocked = gs.Quantized(place.array(b), np.full((2, 5), scale), block=32)
        results = (
            layer(gs.Quantized(place.array(a), scale)),
            gs.matmul(place.array(a.astype(np.float32)), blocked),
        )
        for result in results:
            np.testing.assert_array_equal(place.memory.download(result), wanted)


def test_a_warm_call_reads_no_arguments_and_uploads_nothing(emulated, rng, monkeypatch):
    a = gs.Quantized(emulated.array(whole(rng, 2, 32, dtype=np.int8)), 0.5)
    b = gs.Quantized(emulated.array(whole(rng, 32, 4, dtype=np.int8)), [1, 2, 3, 4])
    layer, bias = gs.Gemm(b, bias=np.ones(4)), emulated.array(np.ones(4, np.float32))
    cold = [layer(a).get(), gs.matmul(a, b, bias=bias).get()]
    uploads = emulated.backend.memory.gpu.uploads
    monkeypatch.delattr(product.Site, "run")
    np.testing.assert_array_equal([layer(a).get(), gs.matmul(a, b, bias=bias).get()], cold)
    assert emulated.backend.memory.gpu.uploads == uploads


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8", "int4", "uint4"])
@pytest.mark.parametrize("shape", [(70, 19), (2, 33, 3), (5,), (0, 4), (4, 0)])
def test_packing_keeps_the_weights(dtype, shape, place, rng):
    data = rng.integers(-8 if dtype == "int4" else 0, 8, shape).astype(getattr(ml_dtypes, dtype, dtype))
    packed = gs.pack(np.asfortranarray(data), device=place.device)
    np.testing.assert_array_equal(packed.unpack(), data, strict=True)


def test_layers_survive_pickling_and_saving(place, rng, monkeypatch, tmp_path):
    monkeypatch.setattr("gemmsmith.cuda.devices", lambda: [place.device])
    weights = gs.quantize(rng.normal(size=(100, 19)).astype(np.float32), "uint4", block=64)
    layer, x = gs.Gemm(weights, bias=whole(rng, 19), device=place.device), whole(rng, 3, 100)
    gs.save(tmp_path / "layer", layer)
    for restored in (pickle.loads(pickle.dumps(layer)), gs.load(tmp_path / "layer")):
        assert restored.weights.device == place.device
        np.testing.assert_array_equal(restored.weights.unpack().dequantize(), weights.dequantize())
        np.testing.assert_array_equal(restored(x), layer(x))


def test_refusals(emulated):
    ones = np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match=r"a is on cuda:99, b is on cpu; move them"):
        gs.matmul(emulated.array(ones), ones)
    with pytest.raises(gs.UnsupportedError, match=r"float64.*device='cpu'"):
        gs.pack(np.ones((2, 2)), device="cuda")
    with pytest.raises(gs.UnsupportedError, match="device='cpu'"):
        gs.matmul(np.ones((2, 2)), np.ones((2, 2)), device="cuda")
    with pytest.raises(ValueError, match=r"a starts at an address.*a\.copy\(\)"):
        gs.matmul(HostArray(verify.Placed(ones, "unaligned", "start").array), emulated.array(ones))
