"""`torch.compile(backend="gemmsmith")` where `gemmsmith bench models -w compiled` does not reach.

    python benchmarks/torch_compile.py [generate] [first] [lengths]

Weights are random, in the shapes of SmolLM2-135M and MiniLM-L6. Times of `generate` are medians.
"""

import copy
import multiprocessing
import os
import random
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
import transformers
from models import PROMPT_TOKENS, median_seconds
from torch_modules import run_parts

from gemmsmith.bench.models.suite import torch_model
from gemmsmith.torch import accelerate
from gemmsmith.torch.compiler import backend

SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
NEW_TOKENS = 32
SPAWN = multiprocessing.get_context("spawn")


def generating() -> Iterator[str]:
    eager = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2)).eval()
    fast = copy.deepcopy(eager)
    fast.forward = torch.compile(fast.forward, backend=backend, options={"weights": "int8"})
    accelerated = accelerate(copy.deepcopy(eager), weights="int8")
    models = {"eager float32": eager, "accelerated int8": accelerated, "compiled int8": fast}
    prompt = torch.randint(3, 1000, (1, PROMPT_TOKENS))

    def generate(model: Any, tokens: int = NEW_TOKENS) -> None:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **lengths)

    for label, model in models.items():
        start = perf_counter()
        generate(model, 4)
        yield f"SmolLM2, {label}: the first call of generate takes {perf_counter() - start:.1f} s"
    times = median_seconds({label: partial(generate, model) for label, model in models.items()}, 3, 0)
    for label, seconds in times.items():
        yield f"SmolLM2, {label}: {1e3 * seconds / NEW_TOKENS:.1f} ms a token, with the prompt"


def text(tokens: int) -> tuple[torch.Tensor, ...]:
    ids = torch.randint(1000, (1, tokens))
    return ids, torch.ones_like(ids), torch.zeros_like(ids)


def first_call(name: str) -> float:
    model, start = torch_model("minilm"), perf_counter()
    with torch.no_grad():
        torch.compile(model, backend=backend if name == "gemmsmith" else name)(*text(16))
    return perf_counter() - start


def first_compilation() -> Iterator[str]:
    for name in ("gemmsmith", "inductor"):
        with tempfile.TemporaryDirectory() as folder:
            # Inductor keeps precompiled headers in the temporary folder, wherever its cache is.
            caches = dict.fromkeys(("GEMMSMITH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
            for state in ("empty", "warm"):
                with patch.dict(os.environ, caches), ProcessPoolExecutor(1, SPAWN) as pool:
                    seconds = pool.submit(first_call, name).result()
                yield f"first call of MiniLM compiled by {name}, {state} caches: {seconds:.1f} s"


def new_lengths() -> Iterator[str]:
    """Each length once, and then again after itself."""
    fast = torch.compile(torch_model("minilm"), backend=backend, dynamic=True)
    models = {"accelerated": accelerate(torch_model("minilm")), "compiled": fast}
    for model in models.values():
        for tokens in (15, 16, 31, 32, 63, 64):
            model(*text(tokens))
    yield "MiniLM has met two lengths of each size class"
    for label, model in models.items():
        totals = [0.0, 0.0]
        for tokens in random.Random(0).sample(sorted({*range(9, 63)} - {15, 16, 31, 32}), 50):
            inputs = text(tokens)
            for turn in (0, 1):
                start = perf_counter()
                model(*inputs)
                totals[turn] += perf_counter() - start
        yield f"MiniLM, {label}: new lengths take {totals[0] / totals[1]:.3f}× the time of repeated ones"


if __name__ == "__main__":
    parts = {"generate": generating, "first": first_compilation, "lengths": new_lengths}
    run_parts("Time torch.compile with gemmsmith as its back end.", parts)
