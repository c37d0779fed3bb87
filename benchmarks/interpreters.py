"""Time the same products in this Python and in another on the same machine, in turns.

python benchmarks/interpreters.py .tools/windows/python
"""

import json
import subprocess
import sys
from statistics import geometric_mean, median
from time import perf_counter

import numpy as np

import gemmsmith as gs

ROUNDS = 5
SECONDS = 0.06  # for each product in each round


def products():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((768, 768), np.float32), rng.standard_normal((768, 3072), np.float32)
    levels = gs.quantize(x).data
    large = np.tile(w, (4, 2))
    blocks = gs.quantize(w, "int4", block=32)
    yield "float32 8×8×8", gs.Gemm(w[:8, :8]), x[:8, :8]
    yield "float32 1×6144×3072", gs.Gemm(large), w[:1]
    yield "float32 16×3072×768", gs.Gemm(w), x[:16]
    yield "float32 128×768×768", gs.Gemm(x), x[:128]
    yield "matmul 768×768×768", lambda a: gs.matmul(a, x), x
    yield "int8 128×768×768", gs.Gemm(levels), levels[:128]
    yield "int4 1×3072×768", gs.Gemm(blocks, quantize_input="block"), x[:1]


def seconds_of(product, a):
    product(a)
    times, end, batch = [], perf_counter() + SECONDS, 100 if a.size < 100 else 1
    while (start := perf_counter()) < end:
        for _ in range(batch):
            product(a)
        times.append((perf_counter() - start) / batch)
    return median(times)


def measure():
    times = {}
    for name, product, a in products():
        for threads in sorted({1, gs.get_num_threads()}):
            with gs.num_threads(threads):
                times[f"{name} | {threads}"] = seconds_of(product, a)
    return times


def compare(other):
    rounds = [
        [json.loads(subprocess.check_output([python, __file__])) for python in (sys.executable, other)]
        for _ in range(ROUNDS)
    ]
    print("| product | threads | here, µs | there, µs | speed there |\n|---|--:|--:|--:|--:|")
    ratios = []
    for name in rounds[0][0]:
        here, there = (median(pair[side][name] for pair in rounds) * 1e6 for side in (0, 1))
        ratios.append(here / there)
        print(f"| {name} | {here:,.1f} | {there:,.1f} | {ratios[-1]:.2f}× |")
    print(f"Geometric mean: {geometric_mean(ratios):.2f}×")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        compare(sys.argv[1])
    else:
        print(json.dumps(measure()))
