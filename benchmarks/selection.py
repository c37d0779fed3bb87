"""How often the selector's choice is within 5% of the best kernel that shares the layer's arithmetic."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import gemmsmith as gs

TOLERANCE, TARGET_SHARE = 1.05, 0.95
MOST_PRODUCTS = 1e8  # so that every candidate can be timed many times
HOPELESS = 1.5  # a kernel this much slower in the first rounds is timed no further
ROUNDS, ROUND_SECONDS = 12, 5e-4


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
            if round_number >= 3 and best[name] > HOPELESS * min(best.values()):
                continue
            end = time.perf_counter() + ROUND_SECONDS
            while True:
                start = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - start)
                if start > end:
                    break
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float32", "float16", "int8"), default="float32")
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    gs.set_num_threads(arguments.threads)
    rng = np.random.default_rng(arguments.seed)
    values = rng.uniform(-100, 100, 1 << 16).astype(arguments.dtype)
    losses = []
    for _ in range(arguments.shapes):
        m, n, k = random_shape(rng)
        a, weights = np.resize(values, (m, k)), gs.pack(np.resize(values, (k, n)))
        explanation = gs.explain(a, weights)
        names = [candidate.name for candidate in explanation.candidates if not candidate.rejected]
        seconds = quickest({name: partial(gs.Gemm(weights, kernel=name), a) for name in names})
        best = min(seconds, key=seconds.__getitem__)
        losses.append(seconds[explanation.chosen] / seconds[best])
        if losses[-1] > TOLERANCE:
            print(f"{m}×{n}×{k}: {explanation.chosen} takes {losses[-1]:.2f}× the time of {best}")
    share = np.mean(np.array(losses) <= TOLERANCE)
    print(
        f"Within 5% of the best on {share:.1%} of {len(losses)} shapes (target {TARGET_SHARE:.0%}); "
        f"mean loss {np.exp(np.mean(np.log(losses))) - 1:.1%}"
    )


if __name__ == "__main__":
    main()
