"""Sentence embeddings from all-MiniLM-L6-v2 in NumPy, with every product done by gemmsmith.

pip install huggingface_hub tokenizers
python examples/minilm.py "A cat sits on the mat." "A kitten rests on a rug." "Shares fell today."
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import gemmsmith as gs

Array = NDArray[Any]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
MOST_TOKENS = 256
SENTENCES = ["A cat sits on the mat.", "A kitten rests on a rug.", "Shares fell sharply today."]


class LayerNorm:
    def __init__(self, tensors: dict[str, Array], name: str, epsilon: float) -> None:
        self.gain, self.offset = tensors[f"{name}.LayerNorm.weight"], tensors[f"{name}.LayerNorm.bias"]
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        x = x - x.mean(-1, keepdims=True)
        x /= np.sqrt(np.square(x).mean(-1, keepdims=True) + self.epsilon)
        x *= self.gain
        x += self.offset
        return x


class Block:
    def __init__(self, tensors: dict[str, Array], name: str, config: dict[str, Any]) -> None:
        def linear(*parts: str, activation: str | None = None) -> gs.Gemm:
            weight = np.concatenate([tensors[f"{name}.{part}.weight"] for part in parts])
            bias = np.concatenate([tensors[f"{name}.{part}.bias"] for part in parts])
            return gs.Gemm(weight.T, bias=bias, activation=activation)

        self.heads = config["num_attention_heads"]
        self.project = linear("attention.self.query", "attention.self.key", "attention.self.value")
        self.mix = linear("attention.output.dense")
        self.expand = linear("intermediate.dense", activation=config["hidden_act"])
        self.contract = linear("output.dense")
        self.attention_norm = LayerNorm(tensors, f"{name}.attention.output", config["layer_norm_eps"])
        self.output_norm = LayerNorm(tensors, f"{name}.output", config["layer_norm_eps"])

    def __call__(self, x: Array, padding_penalty: Array) -> Array:
        sentences, tokens, _ = x.shape
        # Heads are strided views, which gemmsmith reads and writes in place.
        projected = self.project(x).reshape(sentences, tokens, 3, self.heads, -1)
        queries, keys, values = projected.transpose(2, 0, 3, 1, 4)
        scores = gs.matmul(queries, keys.mT, alpha=queries.shape[-1] ** -0.5, bias=padding_penalty)
        attention = np.exp(scores - scores.max(-1, keepdims=True))
        attention /= attention.sum(-1, keepdims=True)
        context = np.empty_like(x)
        gs.matmul(attention, values, out=context.reshape(sentences, tokens, self.heads, -1).swapaxes(1, 2))

        # `accumulate` adds each product to the residual stream.
        x = self.attention_norm(self.mix(context, out=x, accumulate=True))
        return self.output_norm(self.contract(self.expand(x), out=x, accumulate=True))


class Encoder:
    """A BERT sentence encoder, from a folder or by its name on the Hugging Face Hub."""

    def __init__(self, model: str = MODEL) -> None:
        folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=FILES))
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise FileNotFoundError(f"it has no {', '.join(missing)}")
        config = json.loads((folder / "config.json").read_bytes())
        if config.get("model_type") != "bert":
            raise ValueError(f"it is a {config.get('model_type')} model, and this example computes BERT")
        stored = load_file(folder / "model.safetensors")
        tensors = {name.removeprefix("bert."): value.astype(np.float32) for name, value in stored.items()}

        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_truncation(min(MOST_TOKENS, config["max_position_embeddings"]))
        self.tokenizer.enable_padding(pad_id=config["pad_token_id"])
        self.words = tensors["embeddings.word_embeddings.weight"]
        first_segment = tensors["embeddings.token_type_embeddings.weight"][0]
        self.positions = tensors["embeddings.position_embeddings.weight"] + first_segment
        self.norm = LayerNorm(tensors, "embeddings", config["layer_norm_eps"])
        self.blocks = [
            Block(tensors, f"encoder.layer.{i}", config) for i in range(config["num_hidden_layers"])
        ]

    def __call__(self, sentences: list[str]) -> Array:
        """One unit vector per sentence: the mean over its tokens."""
        encodings = self.tokenizer.encode_batch(sentences)
        tokens = np.array([encoding.ids for encoding in encodings])
        present = np.array([encoding.attention_mask for encoding in encodings], np.float32)
        padding_penalty = (present[:, None, None, :] - 1) * 1e30
        x = self.norm(self.words[tokens] + self.positions[: tokens.shape[1]])
        for block in self.blocks:
            x = block(x, padding_penalty)
        pooled: Array = gs.matmul(present[:, None, :], x)[:, 0]
        pooled /= np.sqrt(np.square(pooled).sum(-1, keepdims=True))
        return pooled


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the cosine similarities of some sentences.")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.npy", help="also save the embeddings")
    arguments = parser.parse_args()
    try:
        encoder = Encoder(arguments.model)
    except (OSError, ValueError) as error:
        parser.exit(2, f"cannot load {arguments.model}: {' '.join(str(error).split())}\n")
    embeddings = encoder(arguments.sentences)
    for similarities, sentence in zip(gs.matmul(embeddings, embeddings.T), arguments.sentences, strict=True):
        print(*(f"{similarity:6.3f}" for similarity in similarities), "", sentence)
    if arguments.output:
        np.save(arguments.output, embeddings)


if __name__ == "__main__":
    main()
