"""The CUDA benchmark: layers beside cuBLAS and cuBLASLt, timed by the card as it replays graphs of calls."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from statistics import median
from typing import TYPE_CHECKING, Any

import gemmsmith as gs
from gemmsmith.bench.request import Progress, Request
from gemmsmith.bench.results import Comparison, Figure, Measurement, Report, Section
from gemmsmith.bench.shapes import Shape
from gemmsmith.cuda.cards import Card, named_card

if TYPE_CHECKING:
    from gemmsmith.bench.cuda_workloads import Sample
    from gemmsmith.cuda.timing import Recording, Stopwatch

_CALL = "call"  # the one workload that times the host
_DEFAULT_WORKLOADS = ("float16", "bfloat16", "int8", "int4", _CALL)
_PEER = "cublas"
_TARGET_CARDS = ("H100", "H200")
_MOST_HOST_MICROSECONDS = 30.0
_CALLS_QUEUED = 200  # few enough that the host never waits for room in the queue
_FEW_ROWS = 32
_COPY_BYTES = 1 << 28


def run(request: Request, progress: Progress) -> Report:
    card = named_card(request.device)  # says what is missing, before anything below imports it
    import torch

    from gemmsmith.bench.cuda_workloads import WORKLOADS
    from gemmsmith.cuda.timing import Stopwatch

    known = (*WORKLOADS, _CALL)
    names = known if "all" in request.workloads else request.workloads or _DEFAULT_WORKLOADS
    if unknown := set(names) - set(known):
        raise ValueError(f"{unknown.pop()!r} is not a workload on CUDA; use any of {', '.join(known)}")
    if unknown := set(request.peers or ()) - {_PEER}:
        raise ValueError(f"{unknown.pop()!r} is not a peer on CUDA; the only one is {_PEER}")
    asked = request.shapes_or()
    if batched := [shape for shape in asked if shape.batch > 1]:
        raise ValueError(f"shape {batched[0]} is a batch; the CUDA benchmark times layers, so give MxNxK")

    stopwatch = Stopwatch(card)
    source = torch.empty(_COPY_BYTES, dtype=torch.uint8, device=card.device)
    bandwidth = 2 * _COPY_BYTES / stopwatch.record([source.clone]).seconds(request.seconds / request.rounds)
    sections = []
    for index, name in enumerate(names):
        if name == _CALL:
            progress(index / len(names), name)
            sections.append(
                Section(name, "The host's time for a warm call", card.name, figures=_host_times(card))
            )
            continue
        workload, rows = WORKLOADS[name], []
        shapes = asked or workload.shapes
        for position, shape in enumerate(shapes):
            progress((index + position / len(shapes)) / len(names), f"{name} {shape}")
            sample = workload.sample(shape, card.device)
            row = _compare(shape, sample, card, stopwatch, request)
            if shape.m <= _FEW_ROWS and row.ours.seconds:
                row = replace(
                    row, ceiling_share=sample.nbytes / row.ours.seconds / bandwidth, ceiling="bandwidth"
                )
            rows.append(row)
        held = set(shapes) == set(workload.shapes) and any(model in card.name for model in _TARGET_CARDS)
        targets = (workload.target,) if workload.target and held else ()
        sections.append(Section(name, workload.title, card.name, tuple(rows), targets))
    ceiling = Figure("copy bandwidth", bandwidth / 1e9, "GB/s")
    sections.append(Section("ceilings", "Measured ceilings", card.name, figures=(ceiling,)))
    return Report(card.name, tuple(sections), {"torch": torch.__version__, "triton": version("triton")})


def _compare(shape: Shape, sample: Sample, card: Card, stopwatch: Stopwatch, request: Request) -> Comparison:
    """Check both contenders, and then time them in interleaved rounds."""
    from gemmsmith.cuda.timing import copies_past_cache

    def ours() -> Callable[[], Any]:
        layer, a = sample.ours(request.kernel)
        return partial(layer, a)

    contenders = {"gemmsmith": (ours, sample.nbytes)}
    if request.peers is None or _PEER in request.peers:
        contenders[sample.peer_name] = sample.peer, sample.peer_bytes
    found: dict[str, Measurement] = {}
    running: dict[str, tuple[Recording, list[Any]]] = {}
    for name, (make, nbytes) in contenders.items():
        try:
            start = time.perf_counter()
            calls: list[Any] = [make()]
            made = time.perf_counter()
            result = calls[0]()
        except RuntimeError as error:  # gs.UnsupportedError, or a shape that cuBLAS refuses
            found[name] = Measurement(name, None, False, str(error).partition("\n")[0])
            continue
        first_call = time.perf_counter() - made
        problem = sample.mismatch(result)
        found[name] = Measurement(name, None, not problem, problem, first_call_seconds=first_call)
        if make is ours:
            kernel = calls[0].func.explain(*calls[0].args).chosen
            found[name] = replace(found[name], pack_seconds=made - start, kernel=kernel)
        if request.rotate is not False:
            calls += [make() for _ in range(copies_past_cache(card, nbytes) - 1)]
        running[name] = stopwatch.record(calls), calls  # a graph does not keep its operands alive
    rounds = [
        {
            name: recording.seconds(request.seconds / request.rounds)
            for name, (recording, _) in running.items()
        }
        for _ in range(request.rounds)
    ]
    for name in running:
        found[name] = replace(found[name], seconds=median(times[name] for times in rounds))
    first, *peers = found.values()
    return Comparison(str(shape), shape.operations, first, tuple(peers))


def _host_times(card: Card) -> tuple[Figure, ...]:
    import torch

    def halves(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.float16, device=card.device)

    x, w, bias, out, row = halves(256, 512), halves(512, 512), halves(512), halves(256, 512), halves(1, 4096)
    weights = halves(4096, 512).float().cpu()
    options: dict[str, Any] = {"bias": bias, "activation": "relu"}
    narrow = gs.Gemm(gs.quantize(w, per="column"), requantize=gs.Requantize(0.5), device=card.device)
    calls: dict[str, Callable[[], object]] = {
        "layer": partial(gs.Gemm(w, **options), x),
        "int8 layer": partial(narrow, gs.Quantized(x.to(torch.int8), 1.0)),
        "4-bit layer, two kernels": partial(
            gs.Gemm(gs.quantize(weights, "int4", block=32), device=card.device), row
        ),
        "matmul": partial(gs.matmul, x, w),
        "matmul with bias, relu and out": partial(gs.matmul, x, w, out=out, **options),
    }

    def microseconds(call: Callable[[], object]) -> float:
        call()
        torch.cuda.synchronize(card.device)
        start = time.perf_counter()
        for _ in range(_CALLS_QUEUED):
            call()
        return (time.perf_counter() - start) / _CALLS_QUEUED * 1e6

    def figure(name: str, call: Callable[[], object], limit: float | None) -> Figure:
        return Figure(name, median(microseconds(call) for _ in range(9)), "µs", at_most=limit)

    ours = [figure(name, call, _MOST_HOST_MICROSECONDS) for name, call in calls.items()]
    return (*ours, figure("torch.addmm", partial(torch.addmm, bias, x, w), None))
