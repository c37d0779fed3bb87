"""`accelerate` beside eager PyTorch where it is hardest to win, and what loading and calibration cost.

    python benchmarks/torch_modules.py [layers] [networks] [load] [calibration]

Rounds are interleaved, and times are medians. Weights are random, but for `load` and `calibration`, which use
SmolLM2. It is calibrated on this project's manual, and judged on Python's language reference.
"""

import argparse
import copy
import math
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import torch
import transformers
from models import PASSAGE_TOKENS, median_seconds, paragraphs
from torch import nn

from gemmsmith.torch import accelerate, load, save

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_PASSAGES = 16


def compare(name: str, eager: nn.Module, x: torch.Tensor) -> str:
    models = {"eager": eager.eval(), "fast": accelerate(copy.deepcopy(eager))}
    calls = {label: partial(model, x) for label, model in models.items()}
    for _ in range(3):
        median_seconds(calls, 1, 0)
    times = median_seconds(calls, 5, 0.02)
    slow, fast = 1e3 * times["eager"], 1e3 * times["fast"]
    return f"{name:52} eager {slow:8.4g} ms   accelerated {fast:8.4g} ms   {slow / fast:.2f}×"


def layers() -> Iterator[str]:
    for size, rows in ((8, 1), (64, 4), (128, 1), (384, 16)):
        yield compare(f"Linear({size}, {size}), {rows} rows", nn.Linear(size, size), torch.randn(rows, size))
    for layer, shape in (
        (nn.Conv2d(64, 256, 1), (1, 64, 56, 56)),
        (nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56)),
        (nn.Conv2d(128, 128, 3, padding=1, groups=32), (1, 128, 56, 56)),
        (nn.Conv2d(144, 144, 3, padding=1, groups=144), (1, 144, 56, 56)),
        (nn.Conv2d(384, 384, 7, padding=3, groups=384), (1, 384, 14, 14)),
        (nn.Conv1d(1, 512, 10, 5), (1, 1, 16000)),
        (nn.Conv1d(512, 512, 3, 2), (1, 512, 1600)),
        (nn.Conv1d(768, 768, 128, padding=64, groups=16), (1, 768, 100)),
        (nn.Conv1d(1536, 1536, 4, padding=3, groups=1536), (1, 1536, 128)),
    ):
        name = f"{type(layer).__name__} {tuple(layer.weight.shape)} on {shape}"
        yield compare(name, layer, torch.randn(shape))


def networks() -> Iterator[str]:
    for name in ("ResNet", "MobileNetV2"):
        for layout in (torch.contiguous_format, torch.channels_last):
            config = getattr(transformers, f"{name}Config")(initializer_range=0.1)
            model = transformers.AutoModel.from_config(config).to(memory_format=layout)
            image = torch.randn(1, 3, 224, 224).contiguous(memory_format=layout)
            yield compare(f"{name}, {str(layout).removeprefix('torch.')}", model, image)
    encoder = transformers.WavLMModel(transformers.WavLMConfig(num_hidden_layers=1)).encoder
    for frames in (8, 200):
        yield compare(f"one WavLM layer, {frames} frames", encoder.layers[0], torch.randn(1, frames, 768))


def resident_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0])


def load_in_a_new_process(path: Path) -> str:
    config = transformers.AutoConfig.from_pretrained(DECODER)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    before, start = resident_bytes(), perf_counter()
    load(model, path)
    seconds, loaded, size = perf_counter() - start, resident_bytes() - before, path.stat().st_size
    with torch.no_grad():
        model(torch.tensor([[1]]))
    return (
        f"load of 4-bit SmolLM2, {size / 1e6:.0f} MB: {seconds:.2f} s; resident memory grows by "
        f"{loaded / size:.2f}× the file, and by {(resident_bytes() - before) / size:.2f}× after a token"
    )


def loading() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
        path = Path(folder, "model.safetensors")
        save(
            accelerate(
                transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32),
                weights="int4",
            ),
            path,
        )
        yield pool.apply(load_in_a_new_process, [path])


def calibration() -> Iterator[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)

    def passages(text: str, count: int) -> Any:
        ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
        return list(ids[: count * PASSAGE_TOKENS].view(-1, 1, PASSAGE_TOKENS))

    def perplexity() -> float:
        return math.exp(sum(float(model(ids, labels=ids).loss) for ids in text) / len(text))

    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    sample = passages("\n".join(page.read_text(encoding="utf-8") for page in pages), SAMPLE_PASSAGES)
    text = passages("\n\n".join(paragraphs()), 8)
    eager, start, start_of_work = perplexity(), perf_counter(), process_time()
    accelerate(model, weights="uint4", calibration=sample)
    seconds, work = perf_counter() - start, process_time() - start_of_work
    calibrated = perplexity()
    yield (
        f"uint4 calibrated on {SAMPLE_PASSAGES * PASSAGE_TOKENS} tokens in {seconds:.0f} s "
        f"({work:.0f} s of CPU): perplexity {calibrated:.2f}, eager {eager:.2f} "
        f"({calibrated / eager - 1:+.1%})"
    )


def run_parts(description: str, parts: Mapping[str, Callable[[], Iterator[str]]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(parts)} (default: all)")
    names = parser.parse_args().parts or parts
    if unknown := set(names) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    with torch.no_grad():
        for name in names:
            for line in parts[name]():
                print(line, flush=True)


if __name__ == "__main__":
    parts = {"layers": layers, "networks": networks, "load": loading, "calibration": calibration}
    run_parts("Time accelerate beside eager PyTorch.", parts)
