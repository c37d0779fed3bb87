"""Search a memory-mapped int8 corpus of a million vectors, in memory that does not grow with the corpus.

python examples/int8_search.py
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gemmsmith as gs

Array = NDArray[Any]

DIMENSIONS = 384
CHUNK_ROWS = 16384
RECORD = np.dtype([("vector", np.int8, DIMENSIONS), ("scale", np.float32)])


def write_corpus(path: Path, chunks: Iterator[Array]) -> None:
    """Store float vectors as int8 with a scale each, in a quarter of the bytes."""
    with path.open("wb") as file:
        for vectors in chunks:
            quantized = gs.quantize(vectors, "int8", per="row")
            records = np.empty(len(vectors), RECORD)
            records["vector"], records["scale"] = quantized.data, quantized.scale[:, 0]
            records.tofile(file)


def read_corpus(path: Path) -> Iterator[tuple[int, gs.Quantized]]:
    """Each chunk and its first row. Only one is mapped at a time, and gemmsmith reads it in place."""
    rows = path.stat().st_size // RECORD.itemsize
    for start in range(0, rows, CHUNK_ROWS):
        records = np.memmap(path, RECORD, "r", start * RECORD.itemsize, min(CHUNK_ROWS, rows - start))
        yield start, gs.Quantized(records["vector"], records["scale"][:, None])


def search(path: Path, queries: Array, count: int) -> tuple[Array, Array]:
    """For each query, the rows with the `count` largest dot products, and those products, best first."""
    # The queries are the small operand, so they are the one to pack.
    score = gs.Gemm(gs.quantize(queries.T, "int8", per="column"))
    best_rows = np.zeros((len(queries), count), np.int64)
    best_scores = np.full((len(queries), count), -np.inf, np.float32)
    for start, chunk in read_corpus(path):
        scores = score(chunk).T
        for query in np.flatnonzero(scores.max(axis=1) > best_scores[:, -1]):
            better = np.flatnonzero(scores[query] > best_scores[query, -1])
            rows = np.concatenate([best_rows[query], start + better])
            candidates = np.concatenate([best_scores[query], scores[query, better]])
            kept = np.argsort(-candidates, kind="stable")[:count]
            best_rows[query], best_scores[query] = rows[kept], candidates[kept]
    return best_rows, best_scores


def random_unit_vectors(rows: int) -> Iterator[Array]:
    generator = np.random.default_rng(0)
    for start in range(0, rows, CHUNK_ROWS):
        vectors = generator.random((min(CHUNK_ROWS, rows - start), DIMENSIONS), np.float32) - 0.5
        yield vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Find noisy copies of some rows in a random corpus.")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=32)
    arguments = parser.parse_args()

    originals = next(random_unit_vectors(arguments.rows))[: arguments.queries]
    queries = originals + np.random.default_rng(1).normal(0, 0.03, originals.shape).astype(np.float32)
    with TemporaryDirectory() as folder:
        path = Path(folder, "corpus")
        write_corpus(path, random_unit_vectors(arguments.rows))
        start = perf_counter()
        rows, _ = search(path, queries, count=10)
        seconds = perf_counter() - start
    found = np.count_nonzero(rows[:, 0] == np.arange(len(queries)))
    print(f"Searched {arguments.rows:,} vectors in {seconds:.2f} s")
    print(f"{found} of {len(queries)} queries found their own row first")


if __name__ == "__main__":
    main()
