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
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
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
from gemmsmith.cuda.waves import COSTS, Costs, Load, wgmma_seconds
from gemmsmith.tuning import rig_for

KERNELS = {kernel.name: kernel for kernel in TABLE}
TIMING = 0.001  # seconds
BLUR = 0.02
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


def likely_choices(problem: Problem, card: Card, count: int) -> list[Choice]:
    """The best few by their estimates, Triton's best, and the best of each kernel and kind of cluster."""
    able = (kernel for kernel in TABLE if not any(objections(kernel, problem, needs(problem))))
    ranked = [
        (name, o.cut) for o, name in sorted((o, k.name) for k in able for o in cost.options(problem, k, card))
    ]
    ours = [choice for choice in ranked if KERNELS[choice[0]].block]
    kinds: dict[Any, Choice] = {}
    for name, cut in ours:
        kinds.setdefault(name, (name, cut))
        kinds.setdefault((cut.parts, cut.down, cut.across), (name, cut))
    others = [choice for choice in ranked if not KERNELS[choice[0]].block]
    varied = [*dict.fromkeys(kinds.values())][: count * 2 // 3]
    return [*dict.fromkeys([*ranked[:1], *others[:1], *ours[: count // 3], *varied, *ours])][:count]


def compile_choices(problem: Problem, card: Card, count: int) -> list[Choice]:
    chosen = likely_choices(problem, card, count)
    for name, cut in chosen:
        for launch in schedule(problem, KERNELS[name], card, cut).launches:
            build_to_fit(compiler.variant_of(launch, card.capability), card)
    return chosen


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
            # There and back, with the peer all along, since the card slows down as it draws more power.
            order, taken = [*timers][1:], defaultdict(list)
            for place in reversed(range(2, len(order) + 2, 6)):
                order.insert(place, None)
            for choice in [*order, *reversed(order)]:
                taken[choice].append(timers[choice](TIMING))
            times |= {choice: float(np.mean(seconds)) for choice, seconds in taken.items()}
            peer = times.pop(None)
            pickle.dump(tuple(Record(workload, shape, problems[0], rig.backend.card, peer, times)), file)
            file.flush()
    pool.terminate()


def read(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        while file.peek(1):
            yield Record(*pickle.load(file))


class Table:
    """Every right answer of a wgmma kernel, as arrays."""

    def __init__(self, records: list[Record]) -> None:
        rows = []
        for number, record in enumerate(records):
            problem, card = as_pixels(record.problem), record.card
            for (name, cut), seconds in record.times.items():
                if (kernel := KERNELS[name]).block and seconds < math.inf:
                    fixed = cost.fixed_seconds(problem, kernel, card)
                    rows.append((Load.of(problem, kernel, card), cut, fixed, seconds, number))
        loads, cuts, *rest = zip(*rows, strict=True)
        self.load, self.cut = (
            type(each[0])(*map(np.array, zip(*each, strict=True))) for each in (loads, cuts)
        )
        self.fixed, self.seconds, self.numbers = map(np.array, rest)
        self.groups = np.unique(self.numbers, return_inverse=True)[1]
        self.least = np.array([min(record.times.values()) for record in records])[self.numbers]

    def estimates(self, costs: Costs) -> Any:
        return self.fixed + wgmma_seconds(self.load, self.cut, costs)

    def mean(self, values: Any, weights: Any) -> Any:
        """Within each problem."""
        return np.bincount(self.groups, values * weights) / np.bincount(self.groups, weights)

    def loss(self, costs: Costs) -> float:
        """Mostly the time lost by trusting the estimates, which are blurred so that it changes smoothly."""
        estimates, ones = np.log(self.estimates(costs)), np.ones(len(self.seconds))
        errors = estimates - np.log(self.seconds)
        shared = self.mean(errors, ones)
        trust = np.exp((self.mean(estimates, ones)[self.groups] - estimates) / BLUR)
        lost = self.mean(np.log(self.seconds / self.least), trust)
        spread = self.mean(np.abs(errors - shared[self.groups]), ones)
        return np.mean(lost + 5 * lost**2 + 0.5 * spread + 0.1 * np.abs(shared))


def fit(table: Table, rounds: int) -> Costs:
    """Coordinate descent."""
    costs, least = COSTS, table.loss(COSTS)
    for step in np.geomspace(1.3, 1.02, rounds):
        for name, factor in product(Costs._fields, (step, 1 / step)):
            while True:
                trial = costs._replace(**{name: float(f"{getattr(costs, name) * factor:.3g}")})
                if not (found := table.loss(trial)) < least - 1e-5:
                    break
                costs, least = trial, found
    return costs


def report(records: list[Record], table: Table, costs: Costs) -> None:
    """Among the cuts that were timed, how the one with the least estimate compares with the fastest."""
    estimates, results = table.estimates(costs), defaultdict(list)
    for number in np.unique(table.numbers):
        record, own = records[number], table.numbers == number
        seconds = table.seconds[own][estimates[own].argmin()]
        results[record.workload].append((min(record.times.values()) / seconds, record.peer / seconds))
    for workload, ratios in results.items():
        mean, worst = np.exp(np.log(ratios).mean(0)), np.min(ratios, 0)
        print(
            f"{workload:14} {mean[0]:.3f}× the fastest cut ({worst[0]:.2f}× at worst), "
            f"{mean[1]:.3f}× the peer ({worst[1]:.2f}×)"
        )
    print(sum(math.inf in record.times.values() for record in records), "problems had a wrong answer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("file", type=Path)
    parser.add_argument("counts", nargs="*", metavar="WORKLOAD=SHAPES")
    parser.add_argument("--seed", type=int, default=1, help="0 would draw the benchmark's own shapes")
    parser.add_argument("--candidates", type=int, default=14, help="for each shape")
    parser.add_argument("--seconds", type=float, default=600, help="after which measuring stops")
    parser.add_argument("--rounds", type=int, default=12, help="of fitting")
    arguments = parser.parse_args()
    if arguments.action == "measure":
        measure(arguments.file, arguments.counts, arguments.seed, arguments.candidates, arguments.seconds)
    records = list(read(arguments.file))
    table = Table(records)
    report(records, table, COSTS)
    if arguments.action == "fit":
        costs = fit(table, arguments.rounds)
        print(costs)
        report(records, table, costs)


if __name__ == "__main__":
    main()
