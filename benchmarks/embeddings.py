"""How far 8-bit arithmetic moves a BERT-like model's sentence embeddings, here and in ONNX Runtime.

An embedding is the mean of a sentence's tokens. The text is Python's language reference, from `pydoc_data`.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

from gemmsmith.onnx import InferenceSession

SENTENCES = 32
# ONNX Runtime's 8-bit products saturate on AVX2 unless the weights have 7 bits.
QUANTIZERS = {
    "per tensor": {"reduce_range": True},
    "per channel": {"reduce_range": True, "per_channel": True},
}


class Embedder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.model(tokens)[0].mean(1)


def embed(session: Any, sentences: list[Any]) -> Any:
    """One at a time, so that no sentence's range affects another's."""
    vectors = np.concatenate([session.run(None, {"tokens": tokens})[0] for tokens in sentences])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google-bert/bert-base-uncased")
    name = parser.parse_args().model
    texts = re.findall(r"[A-Z][a-z ,-]{60,200}\.", " ".join(" ".join(topics.values()).split()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sentences = [np.array([tokenizer.encode(text)]) for text in list(dict.fromkeys(texts))[:SENTENCES]]
    with TemporaryDirectory() as folder:
        path, quantized = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        example, axes = (torch.from_numpy(sentences[0]),), {"tokens": {1: "length"}}
        torch.onnx.export(
            Embedder(name).eval(), example, path, input_names=["tokens"], dynamic_axes=axes, dynamo=False
        )
        exact = embed(onnxruntime.InferenceSession(path), sentences)

        def report(title: str, session: Any) -> None:
            cosines = (embed(session, sentences) * exact).sum(axis=1)
            print(f"{title}: mean cosine {cosines.mean():.4f}, lowest {cosines.min():.4f}")

        report("gemmsmith", InferenceSession(path, weights="int8", quantize_input="row"))
        for title, options in QUANTIZERS.items():
            quantize_dynamic(path, quantized, ["MatMul"], **options)
            report(f"ONNX Runtime, {title}", onnxruntime.InferenceSession(quantized))


if __name__ == "__main__":
    main()
