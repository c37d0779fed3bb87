"""Experts against torch's loop over them, and what a residual or a gate adds to a layer's time.

python benchmarks/around_products.py {experts,elementwise} [--dtype bfloat16]
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from statistics import geometric_mean, median

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np

import gemmsmith as gs
from gemmsmith.bench.report import print_report
from gemmsmith.bench.results import Comparison, Figure, Measurement, Report, Section, Target
from gemmsmith.bench.shapes import SUITES
from gemmsmith.cli import terminal
from gemmsmith.cpu import describe

MIXTURES = ((64, 2048, 768, 8), (8, 1024, 3584, 2))  # experts, K, N, and how many are chosen
TOKENS = (1, 32, 512)
DENSE_ROWS = 32
ROUTINGS = 16  # taken in turn, so that a call does not find its weights in cache
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}  # of the largest result
SETTLING = 0.01  # seconds, for the last contender's threads to stop spinning
RNG = np.random.default_rng(0)


def race(calls: list[Callable[[], object]], rounds: int, seconds: float, pause: float = 0) -> list[float]:
    """The median time of each call, over interleaved rounds."""
    times: list[list[float]] = [[] for _ in calls]
    for _, (call, record) in itertools.product(range(rounds), zip(calls, times, strict=True)):
        time.sleep(pause)
        count, start = 0, time.perf_counter()
        while not count or time.perf_counter() - start < seconds / rounds:
            call()
            count += 1
        record.append((time.perf_counter() - start) / count)
    return [median(record) for record in times]


def uniform(*shape: int, dtype: str = "float32") -> np.ndarray:
    return (RNG.random(shape, np.float32) - np.float32(0.5)).astype(dtype, copy=False)


def routings(tokens: int, count: int, chosen: int, skew: float) -> Iterator[np.ndarray]:
    """Distinct experts for each token. Under a `skew` of 1, the nth most popular is drawn 1/n as often."""
    scores = RNG.gumbel(size=(ROUTINGS, tokens, count)) - skew * np.log(np.arange(1, count + 1))
    return itertools.cycle([RNG.permutation(count)[np.argsort(-each)[:, :chosen]] for each in scores])


def experts(dtype: str, arguments: argparse.Namespace) -> Section:
    import torch

    def tensor(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(torch, dtype))

    def torch_loop(x: torch.Tensor, weights: torch.Tensor, routing: np.ndarray) -> torch.Tensor:
        choices = torch.from_numpy(routing).flatten()
        result = x.new_empty(len(choices), weights.shape[1])
        for expert, rows in enumerate(choices.argsort().split(choices.bincount().tolist())):
            if len(rows):
                result[rows] = torch.nn.functional.linear(x[rows // routing.shape[1]], weights[expert])
        return result.view(*routing.shape, -1)

    def compare(layer: gs.Gemm, weights: torch.Tensor, tokens: int, chosen: int, skew: float) -> Comparison:
        count, n, k = weights.shape
        x, turns = uniform(tokens, k, dtype=dtype), routings(tokens, count, chosen, skew)
        theirs, routing = tensor(x), next(turns)
        exact = (weights[routing[-1]].double() @ theirs[-1].double()).numpy()
        answers = layer(x, experts=routing)[-1], torch_loop(theirs, weights, routing)[-1].float().numpy()
        right = [bool(abs(answer - exact).max() < TOLERANCES[dtype] * abs(exact).max()) for answer in answers]
        calls = [lambda: layer(x, experts=next(turns)), lambda: torch_loop(theirs, weights, next(turns))]
        seconds = race(calls, arguments.rounds, arguments.seconds, SETTLING)
        ours, peer = map(Measurement, ("gemmsmith", "torch"), seconds, right)
        name = f"{tokens} × {chosen} of {count} × {k}×{n}{', skewed' * bool(skew)}"
        return Comparison(name, 2 * tokens * chosen * k * n, ours, (peer,))

    def dense_share(layer: gs.Gemm, chosen: int) -> Figure:
        """Against the same weights as a batch, each with its own block of rows."""
        count, k, n = layer.weights.shape
        tokens = DENSE_ROWS * count // chosen
        x, blocks = uniform(tokens, k, dtype=dtype), uniform(count, DENSE_ROWS, k, dtype=dtype)
        turns = routings(tokens, count, chosen, 0)
        calls = [lambda: layer(x, experts=next(turns)), lambda: layer(blocks)]
        for call in calls:
            call()
        routed, dense = race(calls, arguments.rounds, arguments.seconds)
        name = f"{count} × {k}×{n} at {DENSE_ROWS} rows an expert"
        return Figure(name, 100 * dense / routed, "% of the dense rate", at_least=75)

    torch.set_num_threads(gs.get_num_threads())
    comparisons, figures = [], []
    for count, k, n, chosen in MIXTURES:
        weights = uniform(count, n, k, dtype=dtype)
        layer = gs.Gemm(weights.swapaxes(1, 2))
        cases = [*((tokens, 0) for tokens in TOKENS), (TOKENS[-1], 1)]
        comparisons += [compare(layer, tensor(weights), tokens, chosen, skew) for tokens, skew in cases]
        figures.append(dense_share(layer, chosen))
    return Section(
        "experts", f"Experts in {dtype}", threads(), tuple(comparisons), (Target(1.3, 1.0),), tuple(figures)
    )


def elementwise(dtype: str, arguments: argparse.Namespace) -> Section:
    def ratios(m: int, n: int, k: int) -> list[float]:
        layer, x, other = (
            gs.Gemm(uniform(k, n, dtype=dtype)),
            uniform(m, k, dtype=dtype),
            uniform(m, n, dtype=dtype),
        )
        calls = [lambda: layer(x), lambda: layer(x, residual=other), lambda: layer(x, gate=other)]
        for call in calls:
            call()
        plain, *others = race(calls, 5 * arguments.rounds, arguments.seconds / 2)
        return [seconds / plain for seconds in others]

    measured = {str(shape): geometric_mean(ratios(shape.m, shape.n, shape.k)) for shape in SUITES["layers"]}
    measured["Geometric mean"] = geometric_mean(measured.values())
    figures = [Figure(name, 100 * (ratio - 1), "% longer", at_most=5) for name, ratio in measured.items()]
    return Section("elementwise", f"A residual or a gate in {dtype}", threads(), figures=tuple(figures))


def threads() -> str:
    return f"{gs.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time experts, residuals and gates.")
    parser.add_argument("part", choices=("experts", "elementwise"))
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    parser.add_argument("--rounds", type=terminal.count, default=5)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each contender on each shape")
    arguments = parser.parse_args()
    section = (experts if arguments.part == "experts" else elementwise)(arguments.dtype, arguments)
    print_report(Report(describe()["name"], (section,)), terminal.console())


if __name__ == "__main__":
    main()
