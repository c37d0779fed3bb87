"""Decoders in 4 bits: gemmsmith beside ONNX Runtime, its GenAI library, and llama.cpp.

All get the same weights and tokens, quantise their input, and grow their cache in place. Peers that are not
installed are left out. llama-cpp-python must be built from source, for this CPU.

    python -m benchmarks.decoders [135M | 1.1B | FOLDER …] [--threads N] [--prompts 128 2048]

A folder holds SmolLM2 from GenAI's model builder. Give that `prune_lm_head=true`, since llama.cpp has logits
for a prompt's last token only.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import gemmsmith as gs
from benchmarks import decoder_files
from gemmsmith.bench import service
from gemmsmith.bench.processes import Worker
from gemmsmith.cpu import ceilings

CHECKED_PROMPT, CHECKED_TOKENS = 24, 2
LEAST_COSINE = 0.98  # between logits; each runtime rounds its input in its own way


class Gemmsmith:
    """A runtime's `start` empties its cache, and `append` gives the logits after some more tokens."""

    module = "gemmsmith"

    def __init__(self, folder, gguf, threads, room):
        decoder = decoder_files.read_settings(folder)["decoder"]
        self.session, self.mask = self.open(folder / "model.onnx", threads), np.ones((1, room), np.int64)
        shape = 1, decoder["num_key_value_heads"], room, decoder["head_size"]
        self.pasts = {each.name: np.ones(shape, np.float32) for each in self.session.get_inputs()[2:]}
        names = (each.name for each in self.session.get_outputs()[1:])
        self.presents = dict(zip(names, self.pasts.values(), strict=True))

    def open(self, path, threads):
        from gemmsmith.onnx import InferenceSession

        gs.set_num_threads(threads)
        return InferenceSession(path)

    def start(self):
        self.length = 0

    def append(self, tokens):
        self.length += len(tokens)
        return self.run({"input_ids": tokens[None], "attention_mask": self.mask[:, : self.length]})[0, -1]

    def run(self, feed):
        return self.session.run(["logits"], feed | self.pasts, out=self.presents)[0]


class OnnxRuntime(Gemmsmith):
    module, binding = "onnxruntime", None

    def open(self, path, threads):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(self, feed):
        if self.binding is None:
            self.binding = self.session.io_binding()
            self.binding.bind_output("logits")
            for past, (present, cache) in zip(self.pasts, self.presents.items(), strict=True):
                self.binding.bind_cpu_input(past, cache)
                self.binding.bind_output(present, "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
        self.binding.bind_output("logits")
        for name, values in feed.items():
            self.binding.bind_cpu_input(name, values)
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[0].numpy()


class GenAi:
    module = "onnxruntime_genai"

    def __init__(self, folder, gguf, threads, room):
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}})
        )
        self.genai, self.model = genai, genai.Model(config)
        self.parameters = genai.GeneratorParams(self.model)
        self.parameters.set_search_options(max_length=room + 1)
        self.generator = genai.Generator(self.model, self.parameters)

    def start(self):
        self.generator.rewind_to(0)

    def append(self, tokens):
        self.generator.append_tokens(tokens.astype(np.int32))
        return self.generator.get_logits()[0, -1]


class LlamaCpp:
    module = "llama_cpp"

    def __init__(self, folder, gguf, threads, room):
        import llama_cpp as llama

        llama.llama_log_set(quiet := llama.llama_log_callback(lambda *_: None), None)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(gguf), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = room
        options.n_threads = options.n_threads_batch = threads
        self.llama, self.quiet, self.context = llama, quiet, llama.llama_init_from_model(model, options)
        self.vocabulary = decoder_files.read_settings(folder)["vocab_size"]

    def start(self):
        self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), False)

    def append(self, tokens):
        llama, ids = self.llama, np.ctypeslib.as_ctypes(tokens.astype(np.int32))
        if status := llama.llama_decode(self.context, llama.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self.context, -1), [self.vocabulary])


RUNTIMES = {"gemmsmith": Gemmsmith, "onnxruntime": OnnxRuntime, "genai": GenAi, "llama.cpp": LlamaCpp}


class Service:
    """The commands of one runtime's process."""

    def __init__(self, name):
        self.kind = RUNTIMES[name]

    def load(self, folder, gguf, threads, room):
        """Gives logits to check."""
        self.runtime = self.kind(folder, gguf, threads, room)
        self.tokens = np.random.default_rng(0).integers(
            3, decoder_files.read_settings(folder)["vocab_size"], room
        )
        self.runtime.start()
        stops = range(CHECKED_PROMPT, CHECKED_PROMPT + CHECKED_TOKENS + 1)
        return np.array([self.runtime.append(part).copy() for part in np.split(self.tokens, stops)[:-1]])

    def plan(self, length):
        """Only gemmsmith has a first call that is not like the others."""
        self.time(length, 0)

    def time(self, length, tokens):
        """Of the prompt, then of each token."""
        self.runtime.start()
        with service._a_core_for_each_thread():
            marks = [perf_counter()]
            for part in np.split(self.tokens, range(length, length + tokens + 1))[:-1]:
                self.runtime.append(part)
                marks.append(perf_counter())
        return np.diff(marks).tolist()


def race(folder, gguf, names, options):
    """Each runtime's seconds for each measure, and how near its logits are to ONNX Runtime's."""
    room = max(*options.prompts, CHECKED_PROMPT) + options.tokens + CHECKED_TOKENS
    with ExitStack() as stack:
        workers = {name: Worker(name, options.threads, "benchmarks.decoders") for name in names}
        for worker in workers.values():
            stack.callback(worker.close)
            worker.send("load", folder, gguf, options.threads, room)
        logits = {name: worker.receive().ravel() for name, worker in workers.items()}
        times = {}
        for index, length in enumerate(options.prompts):
            workers["gemmsmith"].ask("plan", length)
            for _ in range(options.long_rounds if index else options.rounds):
                for name, worker in workers.items():
                    prompt, *tokens = worker.ask("time", length, options.tokens)
                    times.setdefault(f"prompt of {length}", {}).setdefault(name, []).append(prompt)
                    times.setdefault(f"token after {length}", {}).setdefault(name, []).append(median(tokens))
    right = logits.get("onnxruntime", logits["gemmsmith"])
    return times, {
        name: each @ right / np.linalg.norm(each) / np.linalg.norm(right) for name, each in logits.items()
    }


def report(title, times, cosines, bandwidth_seconds):
    print(f"\n{title:<20}", *(f"{name:>12}" for name in cosines), "  ratio")
    print(
        f"{'cosine of logits':<20}",
        *(f"{c:12.4f}" if c >= LEAST_COSINE else f"WRONG {c:6.3f}" for c in cosines.values()),
    )
    for measure, rounds in times.items():
        ours, *peers = seconds = list(map(median, rounds.values()))
        right = [
            each
            for each, cosine in zip(peers, [*cosines.values()][1:], strict=True)
            if cosine >= LEAST_COSINE
        ]
        ratio = f"{min(right) / ours:6.2f}×" if right else ""
        share = f"{bandwidth_seconds / ours:4.0%} of the bandwidth" if measure.startswith("token") else ""
        print(
            f"{measure + ', ms':<20}", *(f"{each * 1e3:12.2f}" for each in seconds), ratio, share, flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(decoder_files.SIZES), metavar="MODEL")
    parser.add_argument("--threads", type=int, default=gs.get_num_threads())
    parser.add_argument("--prompts", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--tokens", type=int, default=32, help="after each prompt")
    parser.add_argument("--rounds", type=int, default=5, help="of the first prompt")
    parser.add_argument("--long-rounds", type=int, default=1, help="of the other prompts")
    parser.add_argument("--peers", nargs="*", choices=[*RUNTIMES][1:], default=[*RUNTIMES][1:])
    options = parser.parse_args()
    names = [
        name for name in ("gemmsmith", *options.peers) if importlib.util.find_spec(RUNTIMES[name].module)
    ]
    gs.set_num_threads(options.threads)
    bandwidth = ceilings.read_bandwidth()
    print(f"{options.threads} threads read {bandwidth / 1e9:.1f} GB/s; shares count the weights as Q4_0")
    for model in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder, gguf = (
                Path(scratch if model in decoder_files.SIZES else model),
                Path(scratch, "model.gguf"),
            )
            if model in decoder_files.SIZES:
                decoder_files.write_genai(folder, decoder_files.SIZES[model])
            if "llama.cpp" in names:
                decoder_files.write_gguf(folder, gguf)
            report(
                Path(model).name,
                *race(folder, gguf, names, options),
                decoder_files.q4_0_bytes(folder) / bandwidth,
            )


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in RUNTIMES:
        service.serve(Service)
    else:
        main()
