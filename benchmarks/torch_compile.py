"""`torch.compile(backend="gemmsmith")` where `gemmsmith bench models -w compiled` does not reach.

    python benchmarks/torch_compile.py [generate] [experts] [first] [lengths]

Weights are random, in the shapes of SmolLM2-135M and MiniLM-L6. Times are medians of interleaved rounds.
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


def variants(eager: Any, **options: Any) -> dict[str, Any]:
    fast = copy.deepcopy(eager.eval())
    fast.forward = torch.compile(fast.forward, backend=backend, options=options)
    accelerated = accelerate(copy.deepcopy(eager), **options)
    return {"eager float32": eager, "accelerated int8": accelerated, "compiled int8": fast}


def generating() -> Iterator[str]:
    models = variants(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2)), weights="int8")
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


def experts() -> Iterator[str]:
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 4}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
    config = transformers.Qwen3MoeConfig(
        vocab_size=4096, num_hidden_layers=2, use_cache=False, **sizes, **heads
    )
    models = variants(transformers.Qwen3MoeForCausalLM(config), weights="int8", quantize_input="row")
    cases = {
        tokens: {label: partial(model, ids) for label, model in models.items()}
        for tokens in (1, 128)
        for ids in [torch.randint(4096, (1, tokens))]
    }
    for calls in cases.values():
        median_seconds(calls, 2, 0)
    yield "two layers of 32 experts, 4 chosen; input quantised by row"
    for tokens, calls in cases.items():
        times = median_seconds(calls, 5, 0.05)
        for label, seconds in times.items():
            yield f"{tokens} tokens, {label}: {1e3 * seconds:.2f} ms, {times['eager float32'] / seconds:.2f}×"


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
    parts = {"generate": generating, "experts": experts, "first": first_compilation, "lengths": new_lengths}
    run_parts("Time torch.compile with gemmsmith as its back end.", parts)
