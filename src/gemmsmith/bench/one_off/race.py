"""Racing NumPy, each library in a process of its own."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from statistics import median, quantiles

import gemmsmith as gs
from gemmsmith.bench import harness
from gemmsmith.bench.one_off.products import SUITES, Product, products_of
from gemmsmith.bench.processes import Worker, WorkerError
from gemmsmith.bench.request import Progress, Request
from gemmsmith.bench.results import Comparison, Figure, Measurement, Report, Section, Target
from gemmsmith.cpu import describe

_TITLES = {
    "awkward": "Awkward one-off products",
    "large": "One-off squares",
    "random": "Random one-off products",
}
_TARGETS = {"awkward": (Target(1.5, 0.9),), "large": (Target(0.97, 0.97),)}
_LOSS = 0.8
_GLANCE, _SECOND_LOOK = 0.01, 0.1  # of the usual time: for each random problem, and again for a loss
_HOPELESS_SECONDS = 2  # NumPy has no BLAS for integers; so long a first call of it stands for the rest
_WORST_LISTED = 20


def run(request: Request, progress: Progress) -> Report:
    if request.shapes or request.workloads or any(s.partition(":")[0] not in SUITES for s in request.suites):
        raise ValueError(f"the suites {', '.join(SUITES)} take no workloads, shapes or other suites")
    if request.peers is not None and set(request.peers) - {"numpy"}:
        raise ValueError(f"the suites {', '.join(SUITES)} have only the peer numpy")
    suites = {suite: products_of(suite) for suite in request.suites}
    counts = request.threads or sorted({1, gs.get_num_threads()})
    libraries = ("gemmsmith", *(("numpy",) if request.peers is None else request.peers))
    steps, done, sections = len(counts) * sum(map(len, suites.values())), 0, []
    for threads in counts:
        setting = "1 thread" if threads == 1 else f"{threads} threads"
        with ExitStack() as stack:
            module = "gemmsmith.bench.one_off.worker"
            workers = [stack.enter_context(closing(Worker(name, threads, module))) for name in libraries]
            versions = {name: worker.ask("version") for name, worker in zip(libraries, workers, strict=True)}
            for suite, products in suites.items():
                name, rows = suite.partition(":")[0], []
                compare = _search if name == "random" else _compare
                for product in products:
                    progress(done / steps, f"{name}, {setting}: {product}")
                    rows.append(compare(product, workers, threads, request))
                    done += 1
                section = Section(name, _TITLES[name], setting, tuple(rows), _TARGETS.get(name, ()))
                sections.append(_summarised(section) if name == "random" else section)
    return Report(describe()["name"], tuple(sections), versions)


def _compare(product: Product, workers: list[Worker], threads: int, request: Request) -> Comparison:
    checked = []
    for worker, name in zip(workers, ("gemmsmith", "NumPy"), strict=False):
        options = {"kernel": request.kernel} if request.kernel and worker is workers[0] else {}
        try:
            checked.append(worker.ask("check", product, threads, options))
        except WorkerError as error:
            checked.append(Measurement(name, None, right=False, problem=str(error)))
    return _timed(
        Comparison(str(product), product.operations, checked[0], tuple(checked[1:])), workers, request
    )


def _timed(row: Comparison, workers: list[Worker], request: Request) -> Comparison:
    timers: list[Callable[[float], float]] = [partial(worker.ask, "time") for worker in workers]
    first, theirs = row.ours.first_call_seconds, row.peers[0].first_call_seconds if row.peers else None
    if first and theirs and theirs > max(_HOPELESS_SECONDS, 4 * first):
        timers[1] = lambda seconds: theirs
    ours, *peers = harness.time_in_rounds([row.ours, *row.peers], timers, request, (WorkerError,))
    return replace(row, ours=ours, peers=tuple(peers))


def _search(product: Product, workers: list[Worker], threads: int, request: Request) -> Comparison:
    """A glance is noisy, so whatever comes near a loss is timed again for longer, and that figure stands."""
    row = _compare(product, workers, threads, replace(request, seconds=request.seconds * _GLANCE, rounds=1))
    if row.ratio and row.ratio < 1:
        return _timed(row, workers, replace(request, seconds=request.seconds * _SECOND_LOOK))
    return row


def _summarised(section: Section) -> Section:
    ratios = [row.ratio for row in section.comparisons if row.ratio]
    firsts = [1e3 * row.ours.first_call_seconds for row in section.comparisons if row.ours.first_call_seconds]
    figures = (
        [Figure("Median first call, with planning and any compilation", median(firsts), "ms")]
        if firsts
        else []
    )
    if len(ratios) > 1:
        losses = 100 * sum(ratio < _LOSS for ratio in ratios) / len(ratios)
        figures += [
            Figure("Ratio that a tenth of the problems fall below", quantiles(ratios, n=10)[0], "×"),
            Figure(f"Problems under {_LOSS}×", losses, f"% of {len(ratios)}", at_most=1.0),
        ]
    return replace(section, figures=tuple(figures), listed=_WORST_LISTED)
