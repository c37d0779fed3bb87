"""The benchmark on a GPU: arrays stay on the device, and the device's own clock times the calls."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.bench import harness
from gemmsmith.bench.gpu_peers import PEERS, Contender
from gemmsmith.bench.gpu_workloads import CALL, DEFAULTS, ONE_OFF, TARGET_CARDS, WORKLOADS, Workload
from gemmsmith.bench.request import Progress, Request
from gemmsmith.bench.results import Comparison, Figure, Measurement, Report, Section
from gemmsmith.bench.shapes import SUITES, Shape
from gemmsmith.core.arrays import Array, as_array, host_array
from gemmsmith.core.tuning import Rig, Timer
from gemmsmith.tuning import rig_for
from gemmsmith.tuning.samples import Filter, Sample

_FEW_ROWS = 32
_LARGE = Shape(4096, 4096, 4096)
_MOST_HOST_MICROSECONDS = 30.0
_CALLS_QUEUED = 200  # few enough that the host never waits for room in the queue


def run(request: Request, progress: Progress) -> Report:
    family = request.device.partition(":")[0]
    known = [*WORKLOADS, CALL] if family == "cuda" else [name for name in WORKLOADS if "float8" not in name]
    one_offs = [name + ONE_OFF for name in known if name != CALL and not name.startswith("conv")]
    names = harness.workload_names(request, known, one_offs)
    harness.check_peers(request, PEERS[family])
    asked = request.shapes_or()
    if not names:
        names = ["conv"] if asked and all(shape.window for shape in asked) else list(DEFAULTS[family])
    rig = rig_for(request.device)
    peers = [name for name in PEERS[family] if request.peers is None or name in request.peers]
    bandwidth, sections = rig.bandwidth(), []
    for index, name in enumerate(names):
        if name == CALL:
            progress(index / len(names), name)
            sections.append(
                Section(name, "The host's time for a warm call", rig.name, figures=_host_times(rig))
            )
            continue
        workload = WORKLOADS[name.removesuffix(ONE_OFF)]
        shapes, rows = asked or SUITES[workload.suite], []
        for position, shape in enumerate(shapes):
            progress((index + position / len(shapes)) / len(names), f"{name} {shape}")
            sample = _sample(rig, workload, shape)
            ours = _ours(rig, sample, not name.endswith(ONE_OFF), request.kernel)
            others = [contender for peer in peers for contender in PEERS[family][peer](rig, sample)]
            row = _compare(rig, shape, sample, [ours, *others], request)
            if shape.m <= _FEW_ROWS and row.ours.seconds:
                row = replace(
                    row, ceiling_share=sample.nbytes / row.ours.seconds / bandwidth, ceiling="bandwidth"
                )
            rows.append((shape, row, {other.name: other.library for other in others}))
        sections += _sections(name, workload, rig, rows)
    ceiling = Figure("copy bandwidth", bandwidth / 1e9, "GB/s")
    sections.append(Section("ceilings", "Measured ceilings", rig.name, figures=(ceiling,)))
    return Report(rig.name, tuple(sections), rig.versions)


def _sample(rig: Rig, workload: Workload, shape: Shape) -> Sample:
    window = shape.window
    rig.check_size(shape.batch * shape.n * max(shape.m, shape.k) * workload.kind.b.itemsize)
    filter = (
        Filter(window.images, window.image, window.taps, window.stride, window.groups) if window else None
    )
    return Sample(workload.kind, shape.m, shape.n, shape.k, shape.batch, filter)


def _ours(rig: Rig, sample: Sample, packed: bool, kernel: str | None) -> Contender:
    backend = rig.backend
    resident: dict[int, Array] = {}

    def copy(values: Any) -> Any:
        """A new copy on the device; the values travel only once."""
        if id(values) not in resident:
            resident[id(values)] = backend.copy(host_array(values), None)
        return backend.copy(resident[id(values)], None).handle

    def make() -> Callable[[], Any]:
        options: dict[str, Any] = sample.options | {"kernel": kernel, "device": backend.device}
        a, terms = sample.input(copy(sample.a)), {name: copy(term) for name, term in sample.terms.items()}
        b = sample.weights(copy(sample.b) if rig.holds(sample.kind.b) and not sample.filter else sample.b)
        if sample.filter:
            return partial(gs.Conv2d(b, **sample.geometry, **options), a, **terms)
        if packed:
            return partial(gs.Gemm(b, **options), a, **terms)
        if "bias" in options:
            options["bias"] = copy(options["bias"])
        return partial(gs.matmul, a, b, **options, **terms)

    def kernel_of(call: Any) -> str:
        explain = gs.explain if call.func is gs.matmul else call.func.explain
        return str(explain(*call.args, **call.keywords).chosen)

    return Contender("gemmsmith", "gemmsmith", make, rig.record, sample.nbytes, kernel_of=kernel_of)


def _compare(
    rig: Rig, shape: Shape, sample: Sample, contenders: list[Contender], request: Request
) -> Comparison:
    checked, timers = zip(*(_check(rig, contender, sample, request) for contender in contenders), strict=True)
    ours, *peers = harness.time_in_rounds(checked, timers, request)
    return Comparison(str(shape), shape.operations, ours, tuple(peers))


def _check(
    rig: Rig, contender: Contender, sample: Sample, request: Request
) -> tuple[Measurement, Timer | None]:
    try:
        start = time.perf_counter()
        calls = [contender.make()]
        made = time.perf_counter()
        result = calls[0]()
    except (gs.UnsupportedError, RuntimeError) as error:  # the latter is torch refusing a shape
        return Measurement(contender.name, None, False, str(error).partition("\n")[0]), None
    first_call = time.perf_counter() - made
    values = contender.arrange(
        as_array(result.data if isinstance(result, gs.Quantized) else result, "result").numpy()
    )
    problem = sample.mismatch(np.asarray(values), peer=contender.kernel_of is None, bare=contender.bare)
    found = Measurement(contender.name, None, not problem, problem, first_call_seconds=first_call)
    if contender.kernel_of:
        found = replace(found, pack_seconds=made - start, kernel=contender.kernel_of(calls[0]))
    if request.rotate is not False:
        calls += [contender.make() for _ in range(rig.copies_past_cache(contender.nbytes) - 1)]
    return found, contender.record(calls)


def _sections(
    name: str, workload: Workload, rig: Rig, rows: list[tuple[Shape, Comparison, dict[str, str]]]
) -> list[Section]:
    """One for each peer's library, since each has its own target."""
    family = rig.backend.device.partition(":")[0]
    held = any(model in rig.name for model in TARGET_CARDS)
    figures = []
    for shape, row, _ in rows if family == "opencl" else ():
        if shape.m == 1 and row.ceiling_share is not None:
            least = 100 * workload.one_row_share if held and workload.one_row_share else None
            figures.append(Figure(f"{shape}, share of bandwidth", 100 * row.ceiling_share, "%", least))
        if shape == _LARGE and (rate := row.rate(row.ours)):
            figures.append(
                Figure(row.shape, rate / 1e12, "TOP/s", workload.tera_operations if held else None)
            )
    shapes = tuple(shape for shape, _, _ in rows)
    libraries = dict.fromkeys(library for _, _, of_peers in rows for library in of_peers.values())
    title = workload.title + (", one-off" if name.endswith(ONE_OFF) else "")
    sections = []
    for library in libraries:
        beside = tuple(
            replace(row, peers=tuple(peer for peer in row.peers if of_peers[peer.contender] == library))
            for _, row, of_peers in rows
        )
        targets = tuple(
            target
            for (device, suite, peer), target in workload.targets.items()
            if held and (device, SUITES[suite], peer) == (family, shapes, library)
        )
        sections.append(Section(name, f"{title}, beside {library}", rig.name, beside, targets))
    sections = sections or [Section(name, title, rig.name, tuple(row for _, row, _ in rows))]
    return [*sections[:-1], replace(sections[-1], figures=tuple(figures))]


def _host_times(rig: Rig) -> tuple[Figure, ...]:
    import torch

    device = rig.backend.device

    def halves(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.float16, device=device)

    x, w, bias, out, row = halves(256, 512), halves(512, 512), halves(512), halves(256, 512), halves(1, 4096)
    weights = halves(4096, 512).float().cpu()
    options: dict[str, Any] = {"bias": bias, "activation": "relu"}
    narrow = gs.Gemm(gs.quantize(w, per="column"), requantize=gs.Requantize(0.5), device=device)
    calls: dict[str, Callable[[], object]] = {
        "layer": partial(gs.Gemm(w, **options), x),
        "int8 layer": partial(narrow, gs.Quantized(x.to(torch.int8), 1.0)),
        "4-bit layer, two kernels": partial(
            gs.Gemm(gs.quantize(weights, "int4", block=32), device=device), row
        ),
        "matmul": partial(gs.matmul, x, w),
        "matmul with bias, relu and out": partial(gs.matmul, x, w, out=out, **options),
    }

    def microseconds(call: Callable[[], object]) -> float:
        call()
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(_CALLS_QUEUED):
            call()
        return (time.perf_counter() - start) / _CALLS_QUEUED * 1e6

    def figure(name: str, call: Callable[[], object], limit: float | None) -> Figure:
        return Figure(name, median(microseconds(call) for _ in range(9)), "µs", at_most=limit)

    ours = [figure(name, call, _MOST_HOST_MICROSECONDS) for name, call in calls.items()]
    return (*ours, figure("torch.addmm", partial(torch.addmm, bias, x, w), None))
