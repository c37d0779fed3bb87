"""The scripts that take a model, on tiny random ones. The exhaustive test downloads the real MiniLM."""

import json
import os
import string
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.onnx.families import FirstOutput

NAMES = ["input_ids", "attention_mask"]
SENTENCES = ["a cat sits on the mat", "shares fell", ""]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def save_tiny(folder, family, **settings):
    pieces = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    vocabulary = {
        word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces])
    }
    transformers.BertTokenizer(vocabulary, **settings).save_pretrained(folder)
    torch.manual_seed(0)
    model = family(family.config_class(vocab_size=len(vocabulary), initializer_range=0.2, **SIZES))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("encoder"), transformers.BertModel)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    return save_tiny(folder, transformers.LlamaForCausalLM, model_input_names=["input_ids", "attention_mask"])


def embeddings_by_transformers(model):
    batch = transformers.AutoTokenizer.from_pretrained(model)(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        tokens = transformers.AutoModel.from_pretrained(model)(**batch).last_hidden_state
    return torch.nn.functional.normalize((tokens * batch.attention_mask[..., None]).sum(1)).numpy()


def printed_similarities(capsys):
    return [[float(word) for word in line.split()[:3]] for line in capsys.readouterr().out.splitlines()]


@pytest.fixture(scope="module")
def exported(encoder):
    """The same folder, with an ONNX file."""
    model = FirstOutput(transformers.AutoModel.from_pretrained(encoder), NAMES).eval()
    (path := Path(encoder, "onnx", "model.onnx")).parent.mkdir()
    axes = {name: {0: "batch", 1: "length"} for name in NAMES}
    with warnings.catch_warnings(action="ignore"):
        example = tuple(torch.ones(2, 2, 5, dtype=torch.int64))
        torch.onnx.export(model, example, path, input_names=NAMES, dynamic_axes=axes, dynamo=False)
    return encoder


def test_minilm_agrees_with_transformers(script, exported, capsys):
    script("examples/minilm.py", *SENTENCES, "--model", exported).main()
    actual, expected = printed_similarities(capsys), embeddings_by_transformers(exported)
    np.testing.assert_allclose(actual, expected @ expected.T, atol=1e-3)


def test_minilm_on_dask_workers_without_torch(exported, tmp_path, request):
    (text := tmp_path / "in.txt").write_text("\n".join(SENTENCES * 20) + "\n", "utf-8-sig", newline="\r\n")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    arguments = "--model", exported, "--file", text, "--workers", "2", "-o", tmp_path / "out.npy"
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, request.config.rootpath / "examples/minilm.py", *arguments]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
    expected = np.tile(embeddings_by_transformers(exported), (20, 1))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)


@pytest.mark.exhaustive
def test_the_real_minilm_agrees_with_transformers(script):
    example = script("examples/minilm.py")
    expected = embeddings_by_transformers("sentence-transformers/all-MiniLM-L6-v2")
    np.testing.assert_allclose(example.Encoder()(SENTENCES), expected, atol=1e-4)
    assert (example.Encoder(int8=True)(SENTENCES) * expected).sum(1)[:2].min() > 0.993  # "" has 0.986


def test_minilm_names_what_a_folder_lacks(script, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        script("examples/minilm.py", "--model", tmp_path).main()
    assert "model.onnx" in capsys.readouterr().err


@pytest.mark.parametrize(("options", "tolerance"), [((), 1e-3), (("--int8",), 0.03)])
def test_torch_embeddings(script, encoder, capsys, options, tolerance):
    script("examples/torch_embeddings.py", *SENTENCES, "--model", encoder, *options).main()
    actual, expected = printed_similarities(capsys), embeddings_by_transformers(encoder)
    np.testing.assert_allclose(actual, expected @ expected.T, atol=tolerance)


def test_torch_generate(script, decoder, capsys):
    script(
        "examples/torch_generate.py", "a cat", "--model", decoder, "--weights", "float32", "--tokens", 5
    ).main()
    tokenizer = transformers.AutoTokenizer.from_pretrained(decoder)
    batch = tokenizer("a cat", return_tensors="pt")
    tokens = transformers.AutoModelForCausalLM.from_pretrained(decoder).generate(**batch, max_new_tokens=5)
    answer = tokenizer.decode(tokens[0, batch.input_ids.shape[1] :], skip_special_tokens=True)
    assert answer and capsys.readouterr().out.splitlines()[0] == answer


def test_the_model_benchmark(script, encoder, decoder, capsys):
    arguments = "--encoder", encoder, "--decoder", decoder, "--rounds", 1, "--tokens", 2, "--passages", 1
    script("benchmarks/models.py", *arguments, "--json").main()
    *_, cosines, _, perplexities = json.loads(capsys.readouterr().out)["sections"]
    float32, int8 = (figure["value"] for figure in cosines["figures"])
    assert 0.98 < int8 < float32 == pytest.approx(1)
    eager, float32, *_, int4 = (figure["value"] for figure in perplexities["figures"])
    assert eager > 1 and abs(float32) < 0.01 < abs(int4)
