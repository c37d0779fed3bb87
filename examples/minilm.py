"""Sentence embeddings from all-MiniLM-L6-v2's ONNX file, with neither torch nor ONNX Runtime.

pip install "gemmsmith[onnx]" huggingface_hub tokenizers "dask[distributed]"
python examples/minilm.py "A cat sits on the mat." "A kitten rests on a rug." "Shares fell today."
python examples/minilm.py --file sentences.txt --workers 4 --int8 -o embeddings.npy
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import gemmsmith as gs
from gemmsmith.onnx import InferenceSession

MODEL = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256
BATCH = 32
SENTENCES = ["A cat sits on the mat.", "A kitten rests on a rug.", "Shares fell sharply today."]


class Encoder:
    """A sentence encoder, from a folder or by its name on the Hugging Face Hub. It pickles."""

    def __init__(self, model: str = MODEL, int8: bool = False) -> None:
        def path_of(name: str) -> str:
            return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

        self.session = InferenceSession(
            path_of("onnx/model.onnx"),
            weights="int8" if int8 else None,
            quantize_input="row" if int8 else None,
        )
        self.tokenizer = Tokenizer.from_buffer(Path(path_of("tokenizer.json")).read_bytes())
        self.tokenizer.enable_truncation(MOST_TOKENS)
        self.tokenizer.enable_padding()

    def __call__(self, sentences: list[str]) -> NDArray[Any]:
        """One unit vector for each sentence: the mean over its tokens."""
        encodings = self.tokenizer.encode_batch(sentences)
        ids = np.array([each.ids for each in encodings], np.int64)
        mask = np.array([each.attention_mask for each in encodings], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self.session.run(None, {each.name: inputs[each.name] for each in self.session.get_inputs()})[
            0
        ]
        sums = gs.matmul(mask[:, None, :].astype(np.float32), tokens)[:, 0]
        units: NDArray[Any] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return units


def embed(encoder: Encoder, sentences: list[str], workers: int = 0) -> NDArray[Any]:
    """In batches of like lengths, which need little padding; here, or on Dask workers."""
    order = np.argsort([len(sentence) for sentence in sentences], kind="stable")
    batches = [[sentences[i] for i in order[start : start + BATCH]] for start in range(0, len(order), BATCH)]
    parts = on_workers(encoder, batches, workers) if workers else list(map(encoder, batches))
    return np.concatenate(parts)[np.argsort(order)]


def on_workers(encoder: Encoder, batches: list[list[str]], workers: int) -> Any:
    """Each worker gets the packed model once, and runs one batch at a time on its share of the cores."""
    import dask
    from dask.distributed import Client

    # Otherwise Dask drops the copies of the model from workers that are idle for a moment.
    dask.config.set({"distributed.scheduler.active-memory-manager.start": False})
    share = {"GEMMSMITH_NUM_THREADS": str(max(1, gs.get_num_threads() // workers))}
    with Client(n_workers=workers, threads_per_worker=1, env=share, dashboard_address=None) as client:
        [shared] = client.scatter([encoder], broadcast=True, hash=False)
        return client.gather([client.submit(Encoder.__call__, shared, batch) for batch in batches])


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Print the cosines between sentences, or save their vectors."
    )
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--file", type=Path, help="read the sentences from here instead, one a line")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--int8", action="store_true", help="multiply in 8 bits")
    parser.add_argument("--workers", type=int, default=0, help="run on this many local Dask workers")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.npy", help="save the embeddings")
    arguments = parser.parse_args()
    try:
        sentences = arguments.sentences
        if arguments.file:
            with arguments.file.open(encoding="utf-8-sig") as file:
                sentences = [line.removesuffix("\n") for line in file]
        if not sentences:
            raise ValueError(f"{arguments.file} is empty")
        encoder = Encoder(arguments.model, arguments.int8)
    except (OSError, ValueError) as error:
        parser.exit(2, f"cannot start: {' '.join(str(error).split())}\n")
    embeddings = embed(encoder, sentences, arguments.workers)
    if arguments.output:
        np.save(arguments.output, embeddings)
        return
    for similarities, sentence in zip(gs.matmul(embeddings, embeddings.T), sentences, strict=True):
        print(*(f"{similarity:6.3f}" for similarity in similarities), "", sentence)


if __name__ == "__main__":
    main()
