"""How often the selector's choice is within 5% of the best kernel that shares the layer's arithmetic."""

import argparse
import math
import pickle
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gemmsmith as gs
from gemmsmith.cpu.device import host_backend

TOLERANCE = 1.05
MOST_PRODUCTS = 1e8  # so that every candidate can be timed many times
HOPELESS = 1.5  # a kernel this much slower in the first rounds is timed no further
ROUNDS, ROUND_SECONDS = 5, 5e-4
PASSES = 4  # over all the shapes, since a shared core can be slow for longer than one shape takes


def random_shape(rng: np.random.Generator) -> tuple[int, int, int]:
    """M from 1 to 1024, and N and K from 16 to 4096, each uniform in its logarithm."""
    while True:
        m, n, k = (round(2 ** rng.uniform(*bounds)) for bounds in ((0, 10), (4, 12), (4, 12)))
        if m * n * k <= MOST_PRODUCTS:
            return m, n, k


def quickest(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The least time of each call, over interleaved rounds."""
    best = dict.fromkeys(calls, math.inf)
    for call in calls.values():
        call()
    for round_number in range(ROUNDS):
        for name, call in calls.items():
            if round_number >= 2 and best[name] > HOPELESS * min(best.values()):
                continue
            end = time.perf_counter() + ROUND_SECONDS
            while True:
                start = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - start)
                if start > end:
                    break
    return best


def time_candidates(shape: tuple[int, int, int], values: NDArray[Any]) -> dict[str, float]:
    """The seconds of each kernel that the selector may choose, starting with its choice."""
    m, n, k = shape
    a, weights = np.resize(values, (m, k)), gs.pack(np.resize(values, (k, n)))
    names = [candidate.name for candidate in gs.explain(a, weights).candidates if not candidate.rejected]
    return quickest({name: partial(gs.Gemm(weights, kernel=name), a) for name in names})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float32", "float16", "int8"), default="float32")
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="keep the timings in this file, for fit_costs.py")
    arguments = parser.parse_args()
    gs.set_num_threads(arguments.threads)
    rng = np.random.default_rng(arguments.seed)
    values = rng.uniform(-100, 100, 1 << 16).astype(arguments.dtype)
    shapes = [random_shape(rng) for _ in range(arguments.shapes)]
    passes = [[time_candidates(shape, values) for shape in shapes] for _ in range(PASSES)]
    losses, kept = [], {}
    for (m, n, k), timings in zip(shapes, zip(*passes, strict=True), strict=True):
        seconds = kept[m, n, k] = {name: min(timing[name] for timing in timings) for name in timings[0]}
        chosen, best = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
        losses.append(seconds[chosen] / seconds[best])
        if losses[-1] > TOLERANCE:
            print(f"{m}×{n}×{k}: {chosen} takes {losses[-1]:.2f}× the time of {best}")
    if arguments.save:
        arguments.save.write_bytes(pickle.dumps((host_backend().cpu, arguments.dtype, kept)))
    share = np.mean(np.array(losses) <= TOLERANCE)
    print(
        f"Within 5% of the best on {share:.1%} of {len(losses)} shapes; "
        f"mean loss {np.exp(np.mean(np.log(losses))) - 1:.1%}"
    )


if __name__ == "__main__":
    main()
