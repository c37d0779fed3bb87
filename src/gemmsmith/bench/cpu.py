"""The CPU benchmark: every contender in its own process, one running at a time."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import gemmsmith as gs
from gemmsmith.bench import harness
from gemmsmith.bench.libraries import PEER_MODULES, installed_peers
from gemmsmith.bench.processes import Worker, WorkerError, Workers
from gemmsmith.bench.request import Progress, Request
from gemmsmith.bench.results import Comparison, Figure, Measurement, Report, Section, with_ceiling
from gemmsmith.bench.shapes import SUITES, Heads, Shape
from gemmsmith.bench.startup import measure_startup
from gemmsmith.bench.worker import copies_to_fill
from gemmsmith.bench.workloads import STARTUP, WORKLOADS, Contender, Workload
from gemmsmith.cpu import describe
from gemmsmith.cpu.host import system

_CEILINGS = "peak", "bandwidth"
_CACHE_FILLS = 2
"""Weights count as read from memory when they fill the last-level cache this many times."""


@dataclass(frozen=True)
class _Job:
    name: str
    workload: Workload
    threads: int
    shapes: list[Shape]


def run(request: Request, progress: Progress) -> Report:
    names = _workload_names(request)
    peers = _peer_libraries(request)
    all_cores = gs.get_num_threads()
    jobs = [
        _Job(name, WORKLOADS[name], threads, _shapes(name, request))
        for threads in request.threads or sorted({1, all_cores})
        for name in names
        if name != STARTUP
    ]
    steps = sum(len(job.shapes) for job in jobs) + (STARTUP in names)
    done = 0
    sections = []
    with Workers() as workers:
        bench = _Bench(request, peers, workers, _CACHE_FILLS * system.running().caches().l3)
        for job in jobs:
            comparisons = []
            for shape in job.shapes:
                progress(done / steps, f"{job.name}, {_setting(job)}: {shape}")
                comparisons.append(bench.compare(job, shape))
                done += 1
            bench.finish(job)
            sections.append(_section(job, request, comparisons, all_cores))
    if STARTUP in names:
        progress(done / steps, "start-up")
        sections.append(measure_startup(min(request.rounds, harness.MOST_ROUNDS_OF_LONG_CALLS)))
    return Report(describe()["name"], tuple(sections), bench.versions)


def _workload_names(request: Request) -> list[str]:
    if names := harness.workload_names(request, [*WORKLOADS, STARTUP]):
        return names
    shapes = request.shapes_or("layers")
    if all(shape.window for shape in shapes):
        return ["conv"]
    if all(shape.heads for shape in shapes):
        return ["attention", "attention-bfloat16"]
    if all(shape.mixture for shape in shapes):
        return ["routing" if request.suites_or() == ("routing",) else "experts"]
    if all(shape.changing for shape in shapes):
        return ["float32", "matmul-transposed"]
    return ["matmul" if any(shape.batch > 1 for shape in shapes) else "float32"]


def _peer_libraries(request: Request) -> tuple[str, ...]:
    installed = installed_peers()
    harness.check_peers(request, PEER_MODULES)
    for peer in request.peers or ():
        if peer not in installed:
            raise ValueError(f"peer {peer} is not installed; run: pip install {' '.join(PEER_MODULES[peer])}")
    return installed if request.peers is None else request.peers


def _shapes(name: str, request: Request) -> list[Shape]:
    workload = WORKLOADS[name]
    shapes = request.shapes_or(*workload.suites)
    # Packed weights cannot grow.
    shapes = [shape for shape in shapes if shape.changing != "n" or not workload.recipe.packed]
    if workload.suites == ("attention",):  # a plain shape's batch counts the heads
        shapes = [s if s.heads else replace(s, batch=1, heads=Heads(s.batch, s.batch)) for s in shapes]
    elif any(shape.heads for shape in shapes):
        raise ValueError(f"workload {name} does not take the suite attention; use the workload attention")
    for shape in shapes:
        if workload.is_convolution != (shape.window is not None):
            kind = "convolutions, such as the suite resnet18" if workload.is_convolution else "matrix shapes"
            raise ValueError(f"workload {name} takes {kind}, not {shape}")
        if shape.mixture and not SUITES[workload.suites[0]][0].mixture:
            raise ValueError(f"workload {name} does not take experts; use the workload experts")
        if name == "routing" and shape not in SUITES[name]:
            raise ValueError(f"workload routing takes only the suite routing, not {shape}")
        if shape.batch > 1 and workload.recipe.packed:
            raise ValueError(f"workload {name} packs one matrix; for {shape} use the workload matmul")
    return shapes if request.rotate is None else [replace(shape, rotate=request.rotate) for shape in shapes]


def _setting(job: _Job) -> str:
    return "1 thread" if job.threads == 1 else f"{job.threads} threads"


def _section(job: _Job, request: Request, comparisons: list[Comparison], all_cores: int) -> Section:
    workload = job.workload
    suites = request.suites_or(*workload.suites)
    targets_apply = not request.shapes and set(suites) <= set(workload.suites)
    figures = []
    one_row_shares = [
        row.ceiling_share
        for shape, row in zip(job.shapes, comparisons, strict=True)
        if shape.m == 1 and row.ceiling == "bandwidth" and row.ceiling_share
    ]
    if workload.one_row_bandwidth_share and one_row_shares:
        limit = 100 * workload.one_row_bandwidth_share if job.threads == all_cores else None
        name = "Slowest streaming of the weights under one row"
        figures.append(Figure(name, 100 * min(one_row_shares), "% of the read bandwidth", at_least=limit))
    targets = workload.targets if targets_apply else ()
    return Section(job.name, workload.title, _setting(job), tuple(comparisons), targets, tuple(figures))


class _Bench:
    def __init__(
        self, request: Request, peers: tuple[str, ...], workers: Workers, uncached_bytes: int
    ) -> None:
        self._request = request
        self._libraries = {"gemmsmith", *peers}
        self._workers = workers
        self._uncached_bytes = uncached_bytes
        self.versions: dict[str, str] = {}
        self._ceilings: dict[tuple[str, int], dict[str, float]] = {}

    def compare(self, job: _Job, shape: Shape) -> Comparison:
        contenders = self._contenders(job)
        workers = self._workers.assign(contenders, job.threads)
        checked = self._check(job, shape, contenders, workers)
        timers = [partial(worker.ask, "time") for worker in workers]
        ours, *peers = harness.time_in_rounds(checked, timers, self._request, (WorkerError,))
        comparison = Comparison(str(shape), shape.operations, ours, tuple(peers))
        if not (ours.right and ours.seconds and ours.weight_bytes):
            return comparison
        rates = {"peak": shape.operations / ours.seconds}
        copies = copies_to_fill(self._rotated_bytes(shape), ours.weight_bytes)
        if copies * ours.weight_bytes >= self._uncached_bytes and not shape.mixture:
            rates["bandwidth"] = ours.weight_bytes / ours.seconds
        ceilings = self._ceilings.setdefault(
            (job.workload.arithmetic, job.threads), dict.fromkeys(_CEILINGS, 0.0)
        )
        if any(rate > ceilings[name] for name, rate in rates.items()):  # unmeasured, or in a slow moment
            measured = workers[0].ask("ceilings", job.workload.arithmetic, job.threads)
            for name, ceiling in zip(_CEILINGS, measured, strict=True):
                ceilings[name] = max(ceilings[name], ceiling)
        return with_ceiling(comparison, {name: rate / ceilings[name] for name, rate in rates.items()})

    def finish(self, job: _Job) -> None:
        """Free the weights that this job's workers hold, since the next job may leave some of them idle."""
        contenders = self._contenders(job)
        for contender, worker in zip(contenders, self._workers.assign(contenders, job.threads), strict=True):
            with suppress(WorkerError):  # Already reported with the shapes.
                worker.ask("release")
                self.versions[contender.library] = worker.ask("version")

    def _contenders(self, job: _Job) -> list[Contender]:
        peers = [peer for peer in job.workload.peers if peer.library in self._libraries]
        return [Contender("gemmsmith", "gemmsmith", job.workload.recipe), *peers]

    def _rotated_bytes(self, shape: Shape) -> int:
        return self._uncached_bytes if shape.rotate else 0

    def _check(
        self, job: _Job, shape: Shape, contenders: list[Contender], workers: list[Worker]
    ) -> list[Measurement]:
        for contender, worker in zip(contenders, workers, strict=True):
            options = {"kernel": self._request.kernel} if worker is workers[0] else {}
            worker.send("load", contender, shape, job.threads, options)
        checked = {}
        for contender, worker in zip(contenders, workers, strict=True):
            try:
                worker.receive()
            except WorkerError as error:
                checked[contender] = Measurement(contender.name, None, right=False, problem=str(error))
        for contender, worker in zip(contenders, workers, strict=True):
            try:
                if contender not in checked:
                    checked[contender] = worker.ask("check", self._rotated_bytes(shape))
            except WorkerError as error:
                checked[contender] = Measurement(contender.name, None, right=False, problem=str(error))
        return [checked[contender] for contender in contenders]
