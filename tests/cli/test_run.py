import errno
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import gemmsmith as gs
from tests.support import posix_only


@pytest.fixture
def operands(command, rng):
    a, w, bias = (rng.standard_normal(shape, np.float32) for shape in [(5, 7), (3, 7), 3])
    np.save("a.npy", a)
    np.save("b.npy", w.T)
    save_file({"dense.weight": w, "dense.bias": bias}, "model.safetensors")
    return a, w, bias


def test_a_model_s_layer(command, operands):
    a, w, bias = operands
    words = "a.npy model.safetensors:dense.weight --transpose-b --bias model.safetensors:dense.bias"
    summary = command("run", *words.split(), "--activation", "relu", "-o", "d.npy", "--json").json()
    np.testing.assert_allclose(np.load("d.npy"), np.maximum(a @ w.T + bias, 0), atol=1e-5)
    assert (summary["shape"], summary["dtype"]) == ([5, 3], "float32")


@pytest.mark.parametrize("activation", ["clamp(-1, 0.5)", "clamp:-1,0.5", "Clamp -1 .5"])
def test_activations_take_parameters(command, operands, activation):
    a, w, _ = operands
    assert (
        command("run", "a.npy", "b.npy", "--alpha", 2, "--activation", activation, "-o", "d.npy").status == 0
    )
    np.testing.assert_allclose(np.load("d.npy"), np.clip(2 * a @ w.T, -1, 0.5), atol=1e-5)


@pytest.mark.parametrize("dtype", [">f4", "f2", "f8", "i1", "i8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", "CF")
def test_arrays_as_numpy_saves_them(command, rng, dtype, order):
    a = rng.integers(-4, 4, (2, 6, 6))
    np.save("my data: 1.npy", a.astype(dtype, order=order))
    assert command("run", "my data: 1.npy", "my data: 1.npy", "-o", "my data: 1.npy").status == 0
    np.testing.assert_array_equal(np.load("my data: 1.npy"), a @ a)


def test_a_file_of_one_tensor_needs_no_name(command, operands):
    a, w, _ = operands
    narrow = np.ascontiguousarray(w.T).astype(ml_dtypes.bfloat16)
    save_file({"only": narrow}, "one.safetensors")
    assert command("run", "a.npy", "one.safetensors", "-o", "d.npy").status == 0
    np.testing.assert_allclose(np.load("d.npy"), a @ narrow.astype(np.float32), atol=1e-5)


@pytest.mark.parametrize(
    ("words", "causes"),
    [
        ("a.npy missing.npy", ["missing.npy", "No such file"]),
        ("a.npy .", ["directory"]),
        ("a.npy short.npy", ["short.npy", "truncated"]),
        ("a.npy empty.npy", ["empty.npy", "truncated"]),
        ("a.npy objects.npy", ["objects.npy", "pickled"]),
        ("a.npy pickle.npy", ["pickle.npy", "not a .npy file"]),
        ("a.npy archive.npz", ["archive.npz", "not a .npy file"]),
        ("a.npy text.npy", ["b has type str"]),
        ("a.npy model.safetensors:dense.wieght", ["dense.wieght", "dense.weight"]),
        ("a.npy model.safetensors", ["tensor's name", "dense.weight"]),
        ("a.npy short.safetensors:dense.weight", ["short.safetensors", "truncated"]),
        ("a.npy model.safetensors:dense.weight", ["K differs", "add --transpose-b"]),
        ("b.npy a.npy", ["K"]),
        ("a.npy b.npy --bias a.npy", ["bias"]),
        ("a.npy b.npy --activation gelo", ["gelo", "gelu"]),
        ("a.npy b.npy --activation clamp:a,b", ["clamp:a,b"]),
        ("a.npy b.npy --kernel fastest", ["fastest"]),
        ("a.npy b.npy --device tpu", ["tpu"]),
        ("a.npy b.npy -o nowhere/d.npy", [str(Path("nowhere/d.npy")), "No such file"]),
        ("a.npy b.npy -o -", ["standard output"]),
        ("a.npy b.npy -o .", ["not a regular file"]),
    ],
)
def test_bad_input_leaves_the_output_alone(command, operands, words, causes):
    Path("short.npy").write_bytes(Path("b.npy").read_bytes()[:-5])
    Path("short.safetensors").write_bytes(Path("model.safetensors").read_bytes()[:-5])
    Path("empty.npy").touch()
    Path("pickle.npy").write_bytes(pickle.dumps(operands[1]))
    np.save("objects.npy", np.array([{}], object))
    np.save("text.npy", np.full((7, 3), "1"))
    np.savez("archive.npz", operands[1])
    Path("d.npy").write_text("earlier")
    before = sorted(Path().iterdir())
    command("run", "-o", "d.npy", *words.split()).assert_refused(*causes)
    assert Path("d.npy").read_text() == "earlier"
    assert sorted(Path().iterdir()) == before


def test_an_interruption_leaves_the_output_alone(command, operands, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    Path("d.npy").write_text("earlier")
    monkeypatch.setattr(gs, "matmul", interrupt)
    assert command("run", "a.npy", "b.npy", "-o", "d.npy").status == 130
    assert Path("d.npy").read_text() == "earlier"
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model.safetensors:d", "d.NPZ", "d.csv", "d.tif", "weights.bin"]
)
def test_another_formats_name_or_file_is_refused(command, operands, name):
    Path("weights.bin").write_bytes(b"weights")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    command("run", "a.npy", "b.npy", "-o", name).assert_refused(name, ".npy")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("name", ["d", "d.out"])
def test_a_name_that_claims_no_format_is_written_and_replaced(command, operands, name):
    for _ in range(2):
        assert command("run", "a.npy", "b.npy", "-o", name).status == 0
    assert np.load(name).shape == (5, 3)


@pytest.mark.parametrize("alpha", ["-1e-3", "-.1E-2", "-1.e-3", "−0.001"])
def test_negative_numbers_as_people_type_them(command, operands, alpha):
    a, w, _ = operands
    assert command("run", "a.npy", "b.npy", "--alpha", alpha, "--beta", "-1e3", "-o", "d.npy").status == 0
    np.testing.assert_allclose(np.load("d.npy"), -1e-3 * a @ w.T, atol=1e-8)


@posix_only
@pytest.mark.parametrize("name", ["stream.npy", "stream.safetensors"])
def test_an_operand_from_a_pipe(command, operands, name):
    os.mkfifo(name)
    command("run", "a.npy", name, "-o", "d.npy").assert_refused(name, "is a pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        gs.load(name)


@posix_only
def test_an_output_that_is_an_unnamed_pipe(command, operands):
    reading, writing = os.pipe()
    with open(reading), open(writing, "w"):
        command("run", "a.npy", "b.npy", "-o", f"/dev/fd/{writing}").assert_refused("not a regular file")


def test_a_full_disk_names_the_output(command, operands, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    command("run", "a.npy", "b.npy", "-o", "d.npy").assert_refused("d.npy: No space")
