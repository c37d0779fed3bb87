"""Time the likely cuts of random layers on a card, and fit the costs of `cuda/waves.py` to the times.

python benchmarks/cuda_tiles.py measure times.pickle float16=60 int8=40 conv=23
python benchmarks/cuda_tiles.py fit times.pickle
"""

import argparse
import math
import multiprocessing
import pickle
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from gemmsmith.bench.gpu_workloads import WORKLOADS
from gemmsmith.bench.shapes import Shape, convolution, random_layers
from gemmsmith.core.dtypes import FLOAT8
from gemmsmith.core.kernel import needs, objections
from gemmsmith.core.problem import Problem
from gemmsmith.cuda import compiler, cost
from gemmsmith.cuda.cards import Card
from gemmsmith.cuda.gpu import build_to_fit
from gemmsmith.cuda.images import as_pixels
from gemmsmith.cuda.schedule import schedule
from gemmsmith.cuda.table import TABLE
from gemmsmith.cuda.tiles import Cut
from gemmsmith.cuda.waves import COSTS, Costs, ptx_seconds
from gemmsmith.tuning import rig_for

KERNELS = {kernel.name: kernel for kernel in TABLE}
HOPELESS = 1.35  # times the best estimate
TIMING = 0.001  # seconds
Choice = tuple[str, Cut]


class Record(NamedTuple):
    workload: str
    shape: Shape
    problem: Problem
    card: Card
    peer: float
    times: dict[Choice, float]  # infinite for a wrong answer


def random_convolutions(count: int, seed: int) -> Iterator[Shape]:
    draw = random.Random(seed)
    for _ in range(count):
        size, width = draw.choice(((64, 64), (48, 96), (32, 128), (24, 192), (16, 256), (12, 384), (8, 512)))
        channels, filters, taps = draw.choice(((1, 1, 3), (1, 1, 3), (1, 4, 1), (4, 1, 1)))
        stride = draw.choice((1, 1, 2))
        yield convolution(size * stride, channels * width, filters * width, taps, stride, draw.randint(4, 48))


def compile_choices(problem: Problem, card: Card, count: int) -> list[Choice]:
    """The best few by their estimates, each kernel's best, and some at random."""
    able = (kernel for kernel in TABLE if not any(objections(kernel, problem, needs(problem))))
    options = sorted((option, k.name) for k in able for option in cost.options(problem, k, card))
    likely = [(name, cut) for (seconds, cut), name in options if seconds < HOPELESS * options[0][0].seconds]
    ours = [choice for choice in likely if KERNELS[choice[0]].block]
    tritons = [(name, cut) for (_, cut), name in options if not KERNELS[name].block]
    each_best = {name: (name, cut) for name, cut in reversed(ours)}.values()
    others = random.Random(0).sample(ours[: 4 * count], min(len(ours), count))
    chosen = list(dict.fromkeys([*likely[:1], *tritons[:1], *ours[: count // 2], *each_best, *others]))
    for name, cut in chosen[:count]:
        for launch in schedule(problem, KERNELS[name], card, cut).launches:
            build_to_fit(compiler.variant_of(launch, card.capability), card)
    return chosen[:count]


def make_calls(torch: Any, workload: str, shape: Shape) -> tuple[Any, Callable[[], Any], Callable[[], Any]]:
    """Our call, the peer's, and one that gives the right answer, on fresh operands."""
    kind, m, n, k = WORKLOADS[workload].kind, shape.m, shape.n, shape.k
    dtype = getattr(torch, kind.a.name)

    def draw(*sizes: int, factor: float = 1) -> Any:
        if not kind.a.is_float:
            return torch.randint(-128, 128, sizes, device="cuda", dtype=dtype)
        return (torch.randn(sizes, device="cuda") * factor).to(dtype)

    if window := shape.window:
        x, bias = draw(window.images, window.image, window.image, window.channels), draw(n)
        w = draw(n, window.taps, window.taps, window.channels, factor=k**-0.5)
        stride, padding = [window.stride] * 2, [window.taps // 2] * 2
        layer = gs.Conv2d(
            w.permute(1, 2, 3, 0), bias=bias, activation="relu", stride=window.stride, padding=padding[0]
        )
        operands = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, stride, padding, [1, 1], 1
        peer = partial(torch.cudnn_convolution_relu, *operands)
        return partial(layer, x), peer, lambda: peer().permute(0, 2, 3, 1)
    a, w = draw(m, k), draw(n, k, factor=1 if kind.b.bits == 8 else k**-0.5).T
    if kind.a is FLOAT8:
        rows, columns = np.full((m, 1), 0.5, "f4"), np.full((1, n), k**-0.5, "f4")
        ours = gs.Gemm(gs.Quantized(w, columns[0]), out_dtype="bfloat16", fast_math=kind.fast_math)
        scales = (torch.from_numpy(scale).cuda() for scale in (rows, columns))
        peer = partial(torch._scaled_mm, a, w, *scales, None, None, torch.bfloat16, kind.fast_math)
        return partial(ours, gs.Quantized(a, rows)), peer, peer
    if not kind.a.is_float:
        step, bias = 140 * k**0.5, np.ones(n, np.int32)
        ours = gs.Gemm(gs.Quantized(w, np.ones(n, "f4")), bias=bias, requantize=gs.Requantize(step, 3))
        peer = partial(torch._int_mm, a if m > 16 else draw(32, k), w)
        return partial(ours, a), peer, lambda: (a.float() @ w.float() / step + 3).clamp(-128, 127)
    bias = draw(n)
    ours = gs.Gemm(w, bias=bias, activation=kind.activation)
    if kind.gated:
        residual, gate = draw(m, n), draw(m, n)
        peer = partial(torch.addmm, bias, a, w)
        return partial(ours, a, residual=residual, gate=gate), peer, lambda: (peer() + residual).relu() * gate
    peer = partial(torch._addmm_activation, bias, a, w, use_gelu=kind.activation != "relu")
    return partial(ours, a), peer, peer


def measure(path: Path, counts: list[str], seed: int, candidates: int, seconds: float) -> None:
    end = time.monotonic() + seconds
    pool = multiprocessing.Pool(max(multiprocessing.cpu_count() - 2, 1))  # before CUDA starts
    import torch

    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    rig: Any = rig_for("cuda")
    seen: list[Any] = []
    rig.backend.plan = lambda problem, *_: lambda *arguments: seen.append((problem, arguments))
    rig.backend.estimate = lambda *_: 1.0

    def note(call: Callable[[], object]) -> Any:
        """The problem that a call poses, and the arguments of its plan."""
        call()
        return seen.pop()

    tasks = []
    for number, (workload, count) in enumerate(word.split("=") for word in counts):
        shapes = (random_convolutions if workload.startswith("conv") else random_layers)(
            int(count), 100 * seed + number
        )
        tasks += [(workload, shape) for shape in shapes]
    random.Random(0).shuffle(tasks)  # so that every workload has a share if time runs out
    pending = [
        pool.apply_async(
            compile_choices, (note(make_calls(torch, *task)[0])[0], rig.backend.card, candidates)
        )
        for task in tasks
    ]
    with path.open("wb") as file:
        for (workload, shape), compiled in zip(tasks, pending, strict=True):
            if time.monotonic() > end:
                break
            size = (shape.m + shape.n) * shape.k * WORKLOADS[workload].kind.a.itemsize
            copies = [make_calls(torch, workload, shape) for _ in range(rig.copies_past_cache(size))]
            problems, arguments = zip(*(note(ours) for ours, _, _ in copies), strict=True)
            wanted, out = copies[0][2]().float(), arguments[0][2].handle
            timers, times = {None: rig.record([peer for _, peer, _ in copies])}, {}
            for name, cut in compiled.get():
                plan = rig.plan(problems[0], (KERNELS[name], cut))
                out.fill_(113)
                plan(*arguments[0])
                slack = 0.03 * (wanted.abs() + 1) + (not out.is_floating_point())
                times[name, cut] = math.inf
                if ((out.float() - wanted).abs() <= slack).all():
                    timers[name, cut] = rig.record([partial(plan, *each) for each in arguments])
            # There and back, since the card slows down as it draws more power.
            there = {choice: timer(TIMING) for choice, timer in timers.items()}
            times |= {choice: (there[choice] + timers[choice](TIMING)) / 2 for choice in reversed(timers)}
            peer = times.pop(None)
            pickle.dump(tuple(Record(workload, shape, problems[0], rig.backend.card, peer, times)), file)
            file.flush()
    pool.terminate()


def read(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        while file.peek(1):
            yield Record(*pickle.load(file))


def fit(records: list[Record], rounds: int) -> Costs:
    """Coordinate descent. Errors that a problem's cuts share count for less, as they change no choice."""
    tables = []
    for record in records:
        problem, rows = as_pixels(record.problem), []
        for (name, cut), seconds in record.times.items():
            if (kernel := KERNELS[name]).block and seconds < math.inf:
                rows.append((kernel, cut, cost.fixed_seconds(problem, kernel, record.card), seconds))
        tables += [(problem, record.card, rows)] if rows else []

    def loss(costs: Costs) -> float:
        total = 0.0
        for problem, card, rows in tables:
            errors = np.log(
                [(fixed + ptx_seconds(problem, k, card, cut, costs)) / t for k, cut, fixed, t in rows]
            )
            total += np.abs(errors - errors.mean()).mean() + 0.2 * abs(errors.mean())
        return total / len(tables)

    costs, least = COSTS, loss(COSTS)
    for step in np.geomspace(1.3, 1.03, rounds):
        for name in Costs._fields:
            for factor in (step, 1 / step):
                while True:
                    trial = costs._replace(**{name: float(f"{getattr(costs, name) * factor:.3g}")})
                    if (found := loss(trial)) > least - 1e-5:
                        break
                    costs, least = trial, found
        print(f"mean error {least:.2%}", flush=True)
    return costs


def report(records: list[Record], costs: Costs) -> None:
    """Among the cuts that were timed, how the one with the least estimate compares with the fastest."""
    for workload in dict.fromkeys(record.workload for record in records):
        regrets, wrong = [], 0
        for record in (record for record in records if record.workload == workload):
            problem, card = as_pixels(record.problem), record.card
            estimates = {
                (name, cut): ptx_seconds(problem, KERNELS[name], card, cut, costs)
                for name, cut in record.times
                if KERNELS[name].block
            }
            wrong += sum(seconds == math.inf for seconds in record.times.values())
            if estimates:
                regrets.append(record.times[min(estimates, key=estimates.get)] / min(record.times.values()))
        mean = np.exp(np.log(regrets).mean())
        print(f"{workload}: {mean:.3f}× the fastest's time, {max(regrets):.2f}× at worst; {wrong} wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("file", type=Path)
    parser.add_argument("counts", nargs="*", metavar="WORKLOAD=SHAPES")
    parser.add_argument("--seed", type=int, default=1, help="0 would draw the benchmark's own shapes")
    parser.add_argument("--candidates", type=int, default=14, help="for each shape")
    parser.add_argument("--seconds", type=float, default=600, help="after which measuring stops")
    parser.add_argument("--rounds", type=int, default=3, help="of fitting")
    arguments = parser.parse_args()
    if arguments.action == "measure":
        measure(arguments.file, arguments.counts, arguments.seed, arguments.candidates, arguments.seconds)
    records = list(read(arguments.file))
    report(records, COSTS)
    if arguments.action == "fit":
        costs = fit(records, arguments.rounds)
        print(costs)
        report(records, costs)


if __name__ == "__main__":
    main()
