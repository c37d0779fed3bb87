"""The scripts that run GenAI decoders, on a tiny random one."""

import numpy as np
import pytest
import tokenizers

from benchmarks.decoder_files import Sizes, write_genai
from tests.onnx.building import by_onnxruntime
from tests.support import run_python

SIZES = Sizes(layers=1, hidden=128, intermediate=96, heads=4, kv_heads=2, vocabulary=50)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    write_genai(folder, SIZES)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(50)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    return folder


def test_onnx_generate_streams_what_onnx_runtime_chooses(script, folder, capsys):
    script("examples/onnx_generate.py", folder, "7 30 11", "--tokens", 4).main()
    run, tokens = by_onnxruntime(folder / "model.onnx"), [7, 30, 11]
    empty = {f"past_key_values.0.{part}": np.zeros((1, 2, 0, 32), "f4") for part in ("key", "value")}
    for _ in range(4):
        logits = run({"input_ids": [tokens], "attention_mask": [[1] * len(tokens)], **empty})[0]
        tokens.append(int(logits.argmax()))
    assert capsys.readouterr().out.splitlines()[0].split() == list(map(str, tokens[3:]))


@pytest.mark.exhaustive
def test_onnx_generate_needs_no_torch(folder, request):
    path = request.config.rootpath / "examples/onnx_generate.py"
    run_python(f"""
        import runpy, sys
        sys.argv[1:] = {str(folder)!r}, "7 30"
        runpy.run_path({str(path)!r}, run_name="__main__")
        assert "torch" not in sys.modules
    """)


@pytest.mark.exhaustive
def test_the_decoder_benchmark(script, folder, capsys, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    script("benchmarks/decoders.py", folder, "--prompts", 8, "--tokens", 2, "--rounds", 1).main()
    printed = capsys.readouterr().out
    assert "token after 8" in printed and "×" in printed and "WRONG" not in printed
