import json
import mmap
import pickle
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import gemmsmith as gs
from gemmsmith.operators import tensor_file
from tests.support import DATA, assert_same_bits, run_python

FORMAT_1 = DATA / "layers_format_1.safetensors"
FORMAT_2 = DATA / "layers_format_2.safetensors"


def values(*shape):
    """Small multiples of 1/8, whose products and sums are exact in float32."""
    index = np.arange(np.prod(shape), dtype=np.int64)
    return ((index * index * 7 + index * 3) % 127 % 15 - 7).reshape(shape).astype(np.float32) / 8


def sample_layers():
    """The layers in `FORMAT_1`, which `gs.save` wrote on an AVX2 machine. Neither may ever change."""
    w, bias = values(70, 19), values(19)
    whole, scales = (8 * w).astype(np.int8), 2.0 ** -(np.arange(19) % 3)
    blocks = np.tile(scales, (3, 1))
    quantized = gs.Quantized(whole, scales)
    return {
        "float32": gs.Gemm(w, bias=bias, alpha=2, beta=0.5, activation=gs.Activation("clamp", -3, np.inf)),
        "float16": gs.Gemm(w.astype(np.float16), activation="relu"),
        "bfloat16": gs.Gemm(w.astype(ml_dtypes.bfloat16), bias=bias.astype(ml_dtypes.bfloat16)),
        "batch": gs.Gemm(values(2, 70, 19), out_dtype="float16"),
        "int8 weights": gs.Gemm(quantized, bias=bias),
        "int4": gs.Gemm(gs.Quantized(whole.astype(ml_dtypes.int4), blocks, block=32)),
        "uint4": gs.Gemm(gs.Quantized((whole + 7).astype(ml_dtypes.uint4), blocks, 6, block=32)),
        "8-bit": gs.Gemm(gs.Quantized((whole + 100).astype(np.uint8), 0.5, 99), out_dtype="int32"),
        "8-bit, requantised": gs.Gemm(quantized, requantize=gs.Requantize(2.0, 3, rounding="ruy")),
        "8-bit, fixed point": gs.Gemm(
            whole, requantize=gs.Requantize.fixed_point(3 << 29, 2, bounds=(-9, 90))
        ),
        "convolution": gs.Conv2d(values(3, 2, 5, 19), stride=(2, 1), padding="same", bias=bias),
    }


def later_sample_layers():
    """Those in `FORMAT_2`, likewise."""

    def octets(*shape):
        """No two of them make a float16 that is not finite."""
        return (np.arange(np.prod(shape)) ** 2 * 7 % 251).astype(np.uint8).reshape(shape) & 0xBB

    sizes = {"Q4_0": 144, "Q4_1": 160, "Q5_0": 176, "Q5_1": 192, "Q8_0": 272, "Q4_K": 144, "Q5_K": 176}
    sizes |= {"Q6_K": 210, "IQ4_NL": 144, "IQ4_XS": 136, "MXFP4": 136}
    weights = {
        name: gs.Quantized.from_gguf(SimpleNamespace(tensor_type=name, data=octets(7, size)))
        for name, size in sizes.items()
    }
    words, groups = octets(33, 32).view("<i4").astype(np.int32), np.arange(128) * 5 % 128 // 64
    weights["act-order"] = gs.Quantized.from_gptq(words[:16], words[16:18, :1], values(2, 8), groups)
    weights["fractional"] = gs.Quantized.from_matmulnbits(
        octets(7, 3, 8), values(7, 3), values(7, 3) + 7, k=48, block=16
    )
    weights["float8"] = gs.Quantized(values(70, 7).astype(ml_dtypes.float8_e4m3fn), values(3, 7), block=32)
    return {name: gs.Gemm(each) for name, each in weights.items()} | {
        "linear": gs.Gemm(values(70, 7), activation=gs.Activation("linear", 2, 0.5)),
        "8-bit": gs.Gemm(
            (8 * values(70, 7)).astype(np.int8), requantize=gs.Requantize.integer_scale(3, 5, -9)
        ),
        "convolution": gs.Conv2d(values(3, 3, 1, 10), groups=5, padding=1, winograd=True),
    }


def result_of(name, layer):
    if name.startswith("8-bit"):
        result = layer(gs.Quantized((8 * values(5, 70)).astype(np.int8), 0.25, 1))
        return result.data if isinstance(result, gs.Quantized) else result
    return layer(values(1, 6, 7, 5) if name == "convolution" else values(5, 70))


def assert_like_the_samples(loaded):
    expected = sample_layers()
    assert list(loaded) == list(expected)
    for name, layer in expected.items():
        assert type(loaded[name]) is type(layer)
        np.testing.assert_array_equal(
            result_of(name, loaded[name]), result_of(name, layer), name, strict=True
        )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layers.safetensors"


def test_a_dict_of_layers_comes_back(path):
    gs.save(path, sample_layers())
    assert_like_the_samples(gs.load(path))


def test_format_2_stays_readable(exhaustive):
    loaded, expected = gs.load(FORMAT_2), later_sample_layers()
    assert list(loaded) == list(expected)
    for name, layer in expected.items():
        if name in ("linear", "8-bit", "convolution"):
            assert_same_bits(result_of(name, loaded[name]), result_of(name, layer))
            continue
        assert_same_bits(*(each.weights.unpack().dequantize() for each in (loaded[name], layer)))
        if exhaustive:
            assert_same_bits(*(each(values(1, layer.weights.shape[0])) for each in (loaded[name], layer)))


def test_format_1_stays_readable():
    assert_like_the_samples(gs.load(FORMAT_1))


def test_one_layer_or_packed_weights_or_nothing(path):
    layer = gs.Gemm(values(70, 19), quantize_input=None, activation="gelu")
    gs.save(str(path), layer)
    assert_same_bits(gs.load(str(path))(values(3, 70)), layer(values(3, 70)))
    gs.save(path, layer.weights)
    assert_same_bits(gs.load(path).unpack(), values(70, 19))
    gs.save(path, {"empty": gs.Gemm(values(0, 4))})
    assert gs.load(path)["empty"](values(2, 0)).tolist() == [[0] * 4] * 2
    gs.save(path, {})
    assert gs.load(path) == {}


def test_a_loaded_layer_outlives_its_file_and_pickles(path):
    gs.save(path, sample_layers())
    loaded = gs.load(path)
    gs.save(path, loaded)
    assert_like_the_samples(gs.load(path))
    path.unlink()
    assert_like_the_samples(loaded)
    assert_like_the_samples(pickle.loads(pickle.dumps(loaded)))


def test_weights_are_mapped_in_place_on_cache_lines(path):
    gs.save(path, sample_layers())
    for name, layer in gs.load(path).items():
        largest = max(layer.weights._state()[1].values(), key=lambda array: array.nbytes)
        assert largest.ctypes.data % 64 == 0
        while isinstance(largest, np.ndarray | memoryview):
            largest = largest.base if isinstance(largest, np.ndarray) else largest.obj
        assert isinstance(largest, mmap.mmap), name
        assert len(largest) == path.stat().st_size, name


def test_shared_weights_are_written_once(path):
    packed = gs.pack(values(256, 256))
    gs.save(path, {"plain": gs.Gemm(packed), "relu": gs.Gemm(packed, activation="relu")})
    assert path.stat().st_size < 1.1 * packed.nbytes


def test_a_file_from_another_kind_of_cpu_is_repacked(path, tmp_path):
    gs.save(path, sample_layers())
    other = tmp_path / "other.safetensors"
    run_python(f"gs.save({str(other)!r}, gs.load({str(path)!r}))", GEMMSMITH_MAX_ISA="generic")
    assert_like_the_samples(gs.load(other))


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fill_the_disk(file, tensors, metadata):
        file.write(b"half")
        raise OSError("no space left")

    path.write_text("earlier")
    monkeypatch.setattr(tensor_file, "write_tensors", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        gs.save(path, sample_layers())
    assert path.read_text() == "earlier"
    assert list(path.parent.iterdir()) == [path]


def test_bad_arguments(path):
    layer = gs.Gemm(values(4, 4))
    cases: list[Any] = [([layer], "list"), ({1: layer}, "strings"), ({"w": values(4, 4)}, "ndarray")]
    for layers, cause in cases:
        with pytest.raises(TypeError, match=cause):
            gs.save(path, layers)
    with pytest.raises(TypeError, match="first argument"):
        gs.save(layer, path)  # type: ignore[arg-type]
    with pytest.raises(FileNotFoundError):
        gs.load(path)


@pytest.mark.parametrize("length", [0, 7, 100, -1])
def test_a_truncated_file_is_refused(path, length):
    gs.save(path, sample_layers())
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        gs.load(path)


def test_foreign_files_are_refused(path):
    save_file({"weight": values(4, 4)}, path)
    with pytest.raises(ValueError, match=r"not one that gs\.save wrote"):
        gs.load(path)
    path.write_bytes(pickle.dumps(gs.Gemm(values(4, 4))))
    with pytest.raises(ValueError, match="not a safetensors file"):
        gs.load(path)


def read(path):
    with safe_open(path, "numpy") as file:
        return load_file(path), file.metadata()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": "3"}, "version 3.*upgrade"),
        ({"layers": "[{"}, "damaged"),
        ({"layers": "[" * 100_000}, "damaged"),
        ({"layers": '[{"name": "x", "kind": "Lstm", "settings": {}, "arrays": {}}]'}, "'x'.*Lstm"),
    ],
    ids=["newer", "cut short", "nested", "unknown kind"],
)
def test_a_newer_or_damaged_file_is_refused(path, change, cause):
    gs.save(path, gs.Gemm(values(4, 4)))
    tensors, metadata = read(path)
    save_file(tensors, path, metadata | change)
    with pytest.raises(ValueError, match=cause):
        gs.load(path)


def places(tree):
    """Every (container, key) in a JSON value."""
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


@pytest.fixture(scope="module")
def saved_samples(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "layers.safetensors"
    gs.save(path, sample_layers())
    return path, *read(path)


@settings(max_examples=400)
@given(data=strategies.data())
def test_any_changed_setting_gives_a_working_layer_or_a_plain_error(saved_samples, data):
    path, tensors, metadata = saved_samples
    record = data.draw(strategies.sampled_from(json.loads(metadata["layers"])))
    name = record["name"]
    container, key = data.draw(strategies.sampled_from(list(places(record))))
    strange: list[Any] = [
        None,
        True,
        -1,
        0,
        1,
        3,
        64,
        2**40,
        2**70,
        0.5,
        "",
        "int8",
        "0.bias",
        [],
        [1],
        [2**31] * 2,
        {},
    ]
    container[key] = data.draw(strategies.sampled_from(strange))
    path = path.with_stem(uuid4().hex)  # the last one may still be mapped
    save_file(tensors, path, metadata | {"layers": json.dumps([record])})
    try:
        loaded = gs.load(path)
    except ValueError as error:
        assert "damaged" in str(error)
        return
    try:
        result_of(name, next(iter(loaded.values())) if isinstance(loaded, dict) else loaded)
    except (ValueError, TypeError, gs.UnsupportedError) as error:
        assert str(error)
