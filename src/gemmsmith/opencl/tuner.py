"""Searching for the fastest kernel parameters on one device, within a time budget."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from ..core.arrays import Array, host_array
from ..core.backend import Purpose
from ..core.errors import UnsupportedError
from ..core.kernel import needs, objections
from ..core.options import read_options
from ..core.problem import Problem, describe
from ..core.quantized import Operand, as_operand
from ..core.rules import Side
from ..core.terms import make_terms
from ..core.tuning import Shape, check_shapes, share_time
from . import backend as find_backend
from . import cost, memory
from .config import Config
from .device import OpenClBackend
from .discovery import parse_index
from .plan import Plan
from .samples import Sample, find_workload
from .search import neighbours
from .table import make_row
from .timing import Call, Stopwatch
from .winners import Winner, problem_key

_DEFAULT_SHAPES: dict[str, list[Shape]] = {
    "desktop": [(2048, 2048, 2048), (1, 4096, 4096), (128, 4096, 4096)],
    "mobile": [(512, 1024, 1024), (1, 2048, 2048)],
    "cpu": [(256, 256, 256), (1, 1024, 1024)],
}
_DEFAULT_WORKLOADS = ["float32", "float16", "int8"]
_TIMING = 0.01  # seconds for one measurement
_GAIN = 0.98  # a smaller difference may be noise
_HOPELESS = 4  # a row whose estimate is this many times the best one's is not tried


def tune(
    device: str,
    shapes: list[Shape] | None,
    dtypes: list[str] | None,
    budget_seconds: float,
    progress: Callable[[float, str], None],
) -> list[dict[str, Any]]:
    """Tune each shape and kind of product, with packed and with plain weights, and say what was found.

    Each improvement is written to the tuning file as it is found. The candidate that is under way when the
    time runs out is finished.
    """
    backend = find_backend(parse_index(device), ())
    workloads = {name: find_workload(name) for name in dtypes or _DEFAULT_WORKLOADS}
    shapes = shapes or _DEFAULT_SHAPES[backend.profile.kind]
    check_shapes(shapes)
    # The most rows come first, since they decide how weights are laid out.
    tasks = [
        (name, shape, packed)
        for packed in (True, False)
        for name in workloads
        for shape in sorted(set(shapes), reverse=True)
    ]
    stopwatch = Stopwatch(backend.runtime.context, backend.runtime.device)
    start, results = time.monotonic(), []
    for turn in share_time(tasks, budget_seconds):
        workload, (m, n, k) = workloads[turn.name], turn.shape
        for size, dtype in ((m * k, workload.a), (k * n, workload.b), (m * n, workload.a)):
            backend.runtime.check_size(size * dtype.itemsize, f"an operand of {turn}")
        search = _Search(Rig(backend, stopwatch, Sample(workload, m, n, k), turn.packed), turn.shape)
        for kernel in search.run(turn.deadline):
            progress(min((time.monotonic() - start) / budget_seconds, 1.0), f"{turn}: {kernel}")
        if search.best is not None:
            results.append({**turn.heading(), **search.summary()})
    progress(1.0, "done")
    return results


class Rig:
    """One sample on the device, ready to be run by any configuration."""

    def __init__(self, backend: OpenClBackend, stopwatch: Stopwatch, sample: Sample, packed: bool) -> None:
        self.backend, self.stopwatch, self._sample, self._packed = backend, stopwatch, sample, packed
        self._a, b = self._upload(host_array(sample.a)), self._upload(host_array(sample.b))
        self._b = Operand(b, as_operand(sample.weights(sample.b), "b").scaling)
        given = sample.options.get
        self._options = read_options(
            given("bias"), 1.0, 1.0, None, None, given("requantize"), given("fast_math"), None, None
        )
        self._purpose = Purpose(self._options.fast_math)
        self.problem = self._pose(backend.layout_for(self._b, self._purpose) if packed else None)
        terms = make_terms(self.problem.epilogue, None, self._b.scaling, self._options)
        self._terms = {name: self._upload(term) for name, term in terms.arrays.items()}
        self._out = backend.empty(self.problem.result, self._a)

    def _upload(self, array: Array) -> Array:
        copy = self.backend.copy(array, None)
        return copy._replace(handle=copy.handle.with_queue(self.stopwatch.queue))

    def _pose(self, layout: Any) -> Problem:
        a, b = Side(self._a.spec, None), Side(self._b.spec, self._b.scaling)
        return describe(a, b, None, False, self._options, layout)

    def prepare(self, config: Config, parts: int | None = None) -> Call:
        """A way to run the product, with the weights packed for `config` if they are packed at all."""
        b: Any = self._b
        if self._packed:
            b = self.backend.pack(b, self._purpose._replace(kernel=make_row(config, self.backend.profile)))
        plan = Plan(self.backend.runtime, self._pose(b.layout if self._packed else None), config, parts)

        def call() -> cl.Event:
            plan(self._a, b, self._out, self._terms)
            return memory.events_of([self._out])[-1]

        return call

    def mismatch(self, call: Call) -> str | None:
        """Run once into a spoiled result, so that an earlier candidate's answer cannot pass."""
        out = self._out.handle
        cl.enqueue_fill_buffer(out.queue, out.base_data, b"\x7f", 0, out.nbytes)
        call()
        return self._sample.mismatch(self._out.numpy())


class _Search:
    """Tries the table's rows, and then climbs from the fastest configuration that has untried neighbours."""

    def __init__(self, rig: Rig, shape: Shape) -> None:
        self._rig, self._shape = rig, shape
        self._times: dict[Config, float] = {}
        self._wrong = 0
        self.best: Winner | None = None

    def run(self, deadline: float) -> Iterator[str]:
        """Gives each candidate's name before trying it."""
        for config in self._candidates():
            if self._times and time.monotonic() > deadline:
                return
            yield make_row(config, self._rig.backend.profile).name
            seconds = self._times[config] = self._measure(config)
            if seconds < (self.best.seconds * _GAIN if self.best else math.inf):
                self.best = Winner(config, self._shape, seconds)
                self._rig.backend.tuning.keep(problem_key(self._rig.problem), self.best.to_json())

    def _candidates(self) -> Iterator[Config]:
        backend, problem = self._rig.backend, self._rig.problem
        rows = sorted(backend.able(problem), key=lambda row: backend.estimate(problem, row, 1))
        estimates = {row.config: cost.estimate(problem, row.config, backend.profile) for row in rows}
        limit = _HOPELESS * min(estimates.values())
        yield from (row.config for row in rows if row is rows[0] or estimates[row.config] < limit)
        while config := next(self._untried_neighbours(), None):
            yield config

    def _untried_neighbours(self) -> Iterator[Config]:
        profile, problem = self._rig.backend.profile, self._rig.problem
        for tried in sorted(self._times, key=self._times.__getitem__):
            for config in neighbours(tried, profile):
                if config not in self._times and not any(
                    objections(make_row(config, profile), problem, needs(problem))
                ):
                    yield config

    def _measure(self, config: Config) -> float:
        try:
            call = self._rig.prepare(config)
            if self._rig.mismatch(call):
                self._wrong += 1
                return math.inf
            first = self._rig.stopwatch.seconds([call], _TIMING)
            if self.best and first > self.best.seconds:
                return first
            return float(
                np.median([first, *(self._rig.stopwatch.seconds([call], _TIMING) for _ in range(2))])
            )
        except (cl.Error, UnsupportedError):
            return math.inf  # only the driver knows whether a kernel fits its registers

    def summary(self) -> dict[str, Any]:
        assert self.best is not None
        config, seconds = self.best.config, self.best.seconds
        return {
            "kernel": next(row.name for row in self._rig.backend.kernels() if row.config == config),
            "seconds": seconds,
            "speedup": next(filter(math.isfinite, self._times.values())) / seconds,
            "tried": len(self._times),
            "wrong": self._wrong,
        }
