"""Benchmarks beside other libraries: answers checked first, then interleaved rounds and medians.

`harness` holds the method. `cpu` and `gpu` each have one function::

    def run(request: Request, progress: Progress) -> Report

It takes its shapes from `request.shapes_or("gpu")`, raises `ValueError` for a workload that it does not know,
calls `progress(fraction_done, description)` as it goes, and returns the records of `results`: a `Section` per
workload, holding a `Comparison` per shape, its `Target`s for the ratios and `Figure`s for absolute limits.
Ratios, summaries, tables, JSON and charts are all derived from those records.
"""

from importlib import import_module

from gemmsmith.bench.one_off.products import SUITES as ONE_OFF_SUITES
from gemmsmith.bench.request import Progress, Request
from gemmsmith.bench.results import Report

__all__ = ["Report", "Request", "run"]

_MODULES = {"cpu": "cpu", "opencl": "gpu", "cuda": "gpu"}


def run(request: Request, progress: Progress) -> Report:
    """Measure what `request` asks for, on its device."""
    kind = request.device.partition(":")[0]
    if kind not in _MODULES:
        raise ValueError(f"device is {request.device!r}; use cpu, opencl, opencl:N, cuda or cuda:N")
    if request.models and (kind != "cpu" or request.suites or request.shapes):
        raise ValueError("whole models run on the CPU, and apart from shapes and other suites")
    module = "models.race" if request.models else _MODULES[kind]
    if any(suite.partition(":")[0] in ONE_OFF_SUITES for suite in request.suites):
        if kind != "cpu":
            raise ValueError(f"the suites {', '.join(ONE_OFF_SUITES)} run on the CPU")
        module = "one_off.race"
    report: Report = import_module(f"{__name__}.{module}").run(request, progress)
    return report
