"""Stream a small language model's answer from a 4-bit ONNX file, with no torch.

pip install "gemmsmith[onnx]" tokenizers
python examples/onnx_generate.py smollm2 "Why is the sky blue?"

The folder comes from ONNX Runtime GenAI's model builder, which may run on another machine:

python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2 -p int4 -e cpu \
    --extra_options hf_token=false prune_lm_head=true
"""

import argparse
import json
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from time import perf_counter

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from gemmsmith.onnx import InferenceSession

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"  # of SmolLM2 and Qwen


def generate(session: InferenceSession, prompt: list[int], most: int, depth: int) -> Iterator[int]:
    """Greedily. Each cache is both an input and an output, so it grows in place."""
    room = len(prompt) + most
    pasts = {
        each.name: np.zeros((1, each.shape[1], room, depth), "f2" if "16" in each.type else "f4")
        for each in session.get_inputs()
        if each.name.startswith("past_key_values")
    }
    presents = {name.replace("past_key_values", "present"): cache for name, cache in pasts.items()}
    tokens = prompt
    for length in range(len(prompt), room):
        feed = {"input_ids": [tokens], "attention_mask": np.ones((1, length), np.int64), **pasts}
        (logits,) = session.run(["logits"], feed, out=presents)
        tokens = [int(logits[0, -1].argmax())]
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text greedily.")
    parser.add_argument("folder", type=Path, help="from ONNX Runtime GenAI's model builder")
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    arguments = parser.parse_args()
    for name in ("genai_config.json", "tokenizer.json"):
        if not (arguments.folder / name).is_file():
            parser.error(f"{arguments.folder} has no {name}")

    settings = json.loads((arguments.folder / "genai_config.json").read_bytes())["model"]
    tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    session = InferenceSession(arguments.folder / settings["decoder"]["filename"])
    text = (
        arguments.prompt if tokenizer.token_to_id("<|im_start|>") is None else CHAT.format(arguments.prompt)
    )
    tokens = generate(session, tokenizer.encode(text).ids, arguments.tokens, settings["decoder"]["head_size"])

    stream, ends, times = DecodeStream(skip_special_tokens=True), np.ravel(settings["eos_token_id"]), []
    for token in takewhile(lambda token: token not in ends, tokens):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        times.append(perf_counter())
    if len(times) > 1:
        print(f"\n[{len(times)} tokens, {1 / np.median(np.diff(times)):.0f} a second]")


if __name__ == "__main__":
    main()
