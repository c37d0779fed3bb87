"""Whole models beside eager PyTorch: speed, and what quantisation costs in accuracy.

    python benchmarks/models.py [--only encoder|decoder] [--json]

Accelerated layers run on torch's own threads, so all variants share this process. Their rounds are
interleaved, and times are medians. The text is Python's language reference, from `pydoc_data`.
"""

import argparse
import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from time import perf_counter
from typing import Any

import torch
import transformers

from gemmsmith.bench.report import print_report
from gemmsmith.bench.results import Figure, Report, Section
from gemmsmith.cli import terminal
from gemmsmith.cpu import describe
from gemmsmith.torch import accelerate

EAGER = "eager float32"
ENCODER_BATCHES = ((1, 16), (16, 64))
PROMPT_TOKENS = 16
PASSAGE_TOKENS = 512


@dataclass(frozen=True)
class Variant:
    """A way to call `accelerate`, and the least that `--json` says to expect of it."""

    name: str
    weights: str | None = None
    quantize_input: str | None = None
    least_speed_up: float | None = None
    accuracy_limit: float | None = None
    """The least cosine for the encoder; the largest rise of perplexity, in percent, for the decoder."""


ENCODER_VARIANTS = (
    Variant("float32", least_speed_up=1.05),
    Variant("int8, input per row", "int8", "row", least_speed_up=1.3, accuracy_limit=0.993),
)
DECODER_VARIANTS = (
    Variant("float32", least_speed_up=1.4),
    Variant("bfloat16", "bfloat16"),
    Variant("int8", "int8", least_speed_up=2.2, accuracy_limit=2.0),
    Variant("int4", "int4"),
    Variant("uint4", "uint4"),
    Variant("int4, input per block", "int4", "block"),
)


def paragraphs() -> list[str]:
    """Distinct paragraphs of prose, without the grammar and the code between them."""
    pieces = (piece for name in sorted(topics) for piece in topics[name].split("\n\n"))
    prose = (" ".join(piece.split()) for piece in pieces if piece[:1].isalpha() and piece.endswith("."))
    return list(dict.fromkeys(prose))


def make_variants(model: Any, variants: tuple[Variant, ...]) -> dict[str, Any]:
    return {EAGER: model} | {
        variant.name: accelerate(
            copy.deepcopy(model), weights=variant.weights, quantize_input=variant.quantize_input
        )
        for variant in variants
    }


def median_seconds(
    calls: Mapping[str, Callable[[], Any]], rounds: int, round_seconds: float
) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples: list[float] = []
            while not samples or sum(samples) < round_seconds:
                start = perf_counter()
                call()
                samples.append(perf_counter() - start)
            times[name].append(median(samples))
    return {name: median(values) for name, values in times.items()}


def speed_figures(seconds: dict[str, float], variants: tuple[Variant, ...], unit: str) -> Iterator[Figure]:
    yield Figure(EAGER, 1e3 * seconds[EAGER], unit)
    for variant in variants:
        name = f"{variant.name} ({1e3 * seconds[variant.name]:.3g} {unit})"
        yield Figure(name, seconds[EAGER] / seconds[variant.name], "× eager", at_least=variant.least_speed_up)


def measure_encoder(name: str, arguments: argparse.Namespace) -> Iterator[Section]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    models = make_variants(
        transformers.AutoModel.from_pretrained(name, dtype=torch.float32), ENCODER_VARIANTS
    )
    texts = paragraphs()
    with torch.inference_mode():
        for sentences, tokens in ENCODER_BATCHES:
            batch = tokenizer(
                texts[:sentences],
                padding="max_length",
                truncation=True,
                max_length=tokens,
                return_tensors="pt",
            )
            calls = {label: partial(model, **batch) for label, model in models.items()}
            median_seconds(calls, 1, 0.1)
            seconds = median_seconds(calls, 3 * arguments.rounds, 0.1)
            figures = tuple(speed_figures(seconds, ENCODER_VARIANTS, "ms"))
            yield Section("encoder", name, f"{sentences}×{tokens} tokens", figures=figures)

        if not arguments.passages:
            return
        batch = tokenizer(
            texts[: 32 * arguments.passages],
            padding=True,
            truncation=True,
            max_length=64,
            return_tensors="pt",
        )
        pooled = {
            label: (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1).double()
            for label, model in models.items()
        }
    cosines = {
        variant: torch.cosine_similarity(pooled[variant.name], pooled[EAGER]) for variant in ENCODER_VARIANTS
    }
    figures = tuple(
        Figure(
            f"{variant.name} (mean {cosine.mean():.5f})",
            float(cosine.min()),
            "lowest cosine",
            variant.accuracy_limit,
        )
        for variant, cosine in cosines.items()
    )
    yield Section(
        "encoder", name, f"embeddings of {len(batch.input_ids)} paragraphs beside eager's", figures=figures
    )


def measure_decoder(name: str, arguments: argparse.Namespace) -> Iterator[Section]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    eager = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    models = make_variants(eager, DECODER_VARIANTS)
    text = tokenizer("\n\n".join(paragraphs()), return_tensors="pt", verbose=False).input_ids[0]

    def generators(tokens: int) -> dict[str, Callable[[], Any]]:
        prompt = text[None, :PROMPT_TOKENS]
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
        return {
            label: partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **options)
            for label, model in models.items()
        }

    with torch.inference_mode():
        if arguments.tokens:
            median_seconds(generators(2), 1, 0)
            seconds = median_seconds(generators(arguments.tokens), arguments.rounds, 0)
            per_token = {label: value / arguments.tokens for label, value in seconds.items()}
            setting = f"{arguments.tokens} tokens generated greedily after a prompt of {PROMPT_TOKENS}"
            yield Section(
                "decoder",
                name,
                setting,
                figures=tuple(speed_figures(per_token, DECODER_VARIANTS, "ms a token")),
            )
        if not arguments.passages:
            return
        passages = text[: arguments.passages * PASSAGE_TOKENS].view(-1, 1, PASSAGE_TOKENS)
        perplexity = {
            label: math.exp(sum(float(model(ids, labels=ids).loss) for ids in passages) / len(passages))
            for label, model in models.items()
        }
    figures = [Figure(EAGER, perplexity[EAGER], "perplexity")]
    for variant in DECODER_VARIANTS:
        rise = 100 * (perplexity[variant.name] / perplexity[EAGER] - 1)
        label = f"{variant.name} ({perplexity[variant.name]:.2f})"
        figures.append(Figure(label, rise, "% higher", at_most=variant.accuracy_limit))
    yield Section("decoder", name, f"perplexity over {passages.numel()} tokens", figures=tuple(figures))


def main() -> None:
    measures = {"encoder": measure_encoder, "decoder": measure_decoder}
    parser = argparse.ArgumentParser(description="Time whole models beside eager PyTorch.")
    parser.add_argument("--only", choices=measures, help="(default: both)")
    parser.add_argument(
        "--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    parser.add_argument("--decoder", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--rounds", type=terminal.count, default=5)
    parser.add_argument(
        "--tokens", type=int, default=32, help="to generate in each round; 0 leaves out the timing"
    )
    parser.add_argument("--passages", type=int, default=8, help="of text for accuracy; 0 leaves that out")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()

    kinds = [arguments.only] if arguments.only else list(measures)
    sections: list[Section] = []
    with terminal.progress_bar() as progress:
        for index, kind in enumerate(kinds):
            progress(index / len(kinds), getattr(arguments, kind))
            sections += measures[kind](getattr(arguments, kind), arguments)
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    report = Report(f"{describe()['name']}, {torch.get_num_threads()} threads", tuple(sections), versions)
    if arguments.json:
        terminal.print_json(report.to_json())
    else:
        print_report(report, terminal.console())


if __name__ == "__main__":
    main()
