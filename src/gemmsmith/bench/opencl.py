"""The OpenCL benchmark: device-resident arrays, the device's own clock, and CLBlast and cuBLAS as peers."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from statistics import median
from typing import Any

import gemmsmith as gs
from gemmsmith import opencl
from gemmsmith.bench.request import Progress, Request
from gemmsmith.bench.results import Comparison, Figure, Measurement, Report, Section, Target
from gemmsmith.bench.shapes import Shape

_ONE_OFF = "-one-off"  # after a workload's name: `matmul` on a plain b, instead of a layer
_DEFAULT_WORKLOADS = ("float32", f"float32{_ONE_OFF}", "float16", "int8")
_ROTATED_BYTES = 1 << 28  # well past any GPU's cache
_MOST_COPIES = 16

# The project's targets are for these cards, untuned.
_TARGET_CARDS = ("H100", "H200")
_LARGE = Shape(4096, 4096, 4096)
_BESIDE_CLBLAST = Target(1.3)
_BESIDE_CUBLAS = 0.9
_TERA_OPERATIONS = {"float16": 250.0, "int8": 450.0}
_ONE_ROW_SHARE = 0.7


def run(request: Request, progress: Progress) -> Report:
    queue = opencl.queue(request.device)  # says what is missing, before anything below imports it
    from gemmsmith.bench.opencl_contenders import PEERS, Contender, Ours
    from gemmsmith.opencl.samples import WORKLOADS, Sample, find_workload
    from gemmsmith.opencl.timing import Stopwatch

    names = tuple(WORKLOADS) if "all" in request.workloads else request.workloads or _DEFAULT_WORKLOADS
    workloads = {name: find_workload(name.removesuffix(_ONE_OFF)) for name in names}
    if unknown := set(request.peers or ()) - set(PEERS):
        raise ValueError(f"{unknown.pop()!r} is not a peer on OpenCL; use any of {', '.join(PEERS)}")
    peers = [PEERS[name] for name in (PEERS if request.peers is None else request.peers)]
    shapes = request.shapes_or("gpu")
    card = queue.device.name.strip()
    stopwatch = Stopwatch(queue.context, queue.device)

    sections: list[Section] = []
    for index, (name, workload) in enumerate(workloads.items()):
        rows = []
        for position, shape in enumerate(shapes):
            progress((index + position / len(shapes)) / len(workloads), f"{name} {shape}")
            sample = Sample(workload, shape.m, shape.n, shape.k, shape.batch)
            copies = 1 if request.rotate is False else min(_ROTATED_BYTES // sample.nbytes + 1, _MOST_COPIES)
            makers: dict[str, Callable[[], Contender]] = {
                "gemmsmith": partial(
                    Ours, stopwatch, sample, copies, not name.endswith(_ONE_OFF), request.kernel
                )
            }
            able = [peer for peer in peers if peer.takes(sample, stopwatch)]
            makers |= {peer.name: partial(peer, stopwatch, sample, copies) for peer in able}
            ours, *others = _measure(makers, sample.mismatch, request)
            row = Comparison(str(shape), shape.operations, ours, tuple(others))
            if shape.m == 1 and ours.seconds:
                share = sample.nbytes / ours.seconds / stopwatch.bandwidth
                row = replace(row, ceiling_share=share, ceiling="bandwidth")
            rows.append(row)
        sections += _sections(name, card, rows)
    bandwidth = Figure("copy bandwidth", stopwatch.bandwidth / 1e9, "GB/s")
    sections.append(Section("ceilings", "Measured ceilings", card, figures=(bandwidth,)))
    return Report(
        card, tuple(sections), {"driver": queue.device.driver_version, "pyopencl": version("pyopencl")}
    )


def _measure(
    makers: dict[str, Callable[[], Any]], mismatch: Callable[[Any], str | None], request: Request
) -> list[Measurement]:
    """Check every contender, and then time them in interleaved rounds."""
    found: dict[str, Measurement] = {}
    running = {}
    for name, make in makers.items():
        try:
            start = time.perf_counter()
            contender = make()
            packed = time.perf_counter()
            result = contender.result()
        except gs.UnsupportedError as error:
            found[name] = Measurement(name, None, False, str(error))
            continue
        first_call = time.perf_counter() - packed
        problem = mismatch(result)
        found[name] = Measurement(
            name, None, not problem, problem, packed - start, first_call, contender.kernel
        )
        running[name] = contender
    rounds = [
        {name: contender.seconds(request.seconds / request.rounds) for name, contender in running.items()}
        for _ in range(request.rounds)
    ]
    for name in running:
        found[name] = replace(found[name], seconds=median(times[name] for times in rounds))
    return list(found.values())


def _sections(name: str, card: str, rows: list[Comparison]) -> list[Section]:
    """One for each peer, since each has its own target."""
    held = any(model in card for model in _TARGET_CARDS)
    kind = name.removesuffix(_ONE_OFF)
    figures = []
    for row in rows:
        if row.ceiling_share is not None:
            least = 100 * _ONE_ROW_SHARE if held else None
            figures.append(Figure(f"{row.shape}, share of bandwidth", 100 * row.ceiling_share, "%", least))
        if row.shape == str(_LARGE) and (rate := row.rate(row.ours)):
            least = _TERA_OPERATIONS.get(kind) if held else None
            figures.append(Figure(row.shape, rate / 1e12, "TOP/s", least))
    peers = dict.fromkeys(peer.contender for row in rows for peer in row.peers)
    sections = []
    for peer in peers:
        beside = tuple(replace(row, peers=tuple(p for p in row.peers if p.contender == peer)) for row in rows)
        targets = (_BESIDE_CLBLAST,) if held and peer == "clblast" else ()
        if peer == "cublas" and kind == "float32":
            large = (row.ratio for row in beside if row.shape == str(_LARGE) and row.ratio)
            least = _BESIDE_CUBLAS if held else None
            figures += [Figure(f"{_LARGE}, beside cuBLAS", ratio, "×", least) for ratio in large]
        sections.append(Section(name, f"{name}, beside {peer}", card, beside, targets))
    sections = sections or [Section(name, name, card, tuple(rows))]
    return [*sections[:-1], replace(sections[-1], figures=tuple(figures))]
