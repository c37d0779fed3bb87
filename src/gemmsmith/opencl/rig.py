"""A device as the tuner and the benchmark see it. A candidate is a `Config`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from ..core.dtypes import DType
from ..core.kernel import needs, objections
from ..core.problem import Problem
from ..core.tuning import Timer, copies_past
from . import cost
from .config import Config
from .device import OpenClBackend
from .plan import Plan
from .search import neighbours
from .table import Row, make_row
from .timing import Stopwatch
from .winners import Winner, problem_key

_DEFAULT_SHAPES = {
    "desktop": ((2048, 2048, 2048), (1, 4096, 4096), (128, 4096, 4096)),
    "mobile": ((512, 1024, 1024), (1, 2048, 2048)),
    "cpu": ((256, 256, 256), (1, 1024, 1024)),
}
_CACHE_BYTES = {"desktop": 1 << 26, "mobile": 1 << 22, "cpu": 0}  # drivers do not all report the last level
_HOPELESS = 4  # a row whose estimate is this many times the best one's is not tried


class Rig:
    default_kinds = ("float32", "float16", "int8")

    def __init__(self, backend: OpenClBackend) -> None:
        device = backend.runtime.device
        self.backend, self.name, self._profile = backend, device.name.strip(), backend.profile
        self.versions = {"driver": device.driver_version, "pyopencl": version("pyopencl")}
        self.default_shapes = _DEFAULT_SHAPES[self._profile.kind]
        self._stopwatch = Stopwatch(backend.runtime.queue)

    def holds(self, dtype: DType) -> bool:
        return True

    def check_size(self, nbytes: int) -> None:
        self.backend.runtime.check_size(nbytes, "an operand")

    def copies_past_cache(self, nbytes: int) -> int:
        return copies_past(_CACHE_BYTES[self._profile.kind], nbytes)

    def record(self, calls: Sequence[Callable[[], object]]) -> Timer:
        return self._stopwatch.record(calls)

    def bandwidth(self) -> float:
        return self._stopwatch.bandwidth

    def candidates(self, problem: Problem, times: Mapping[Config, float]) -> Iterator[Config]:
        """The table's rows; and then a climb from the fastest configuration that has untried neighbours."""
        rows = sorted(self.backend.able(problem), key=lambda row: self.backend.estimate(problem, row, 1))
        estimates = {row.config: cost.estimate(problem, row.config, self._profile) for row in rows}
        limit = _HOPELESS * min(estimates.values())
        yield from (row.config for row in rows if row is rows[0] or estimates[row.config] < limit)
        while config := next(self._untried_neighbours(problem, times), None):
            yield config

    def _untried_neighbours(self, problem: Problem, times: Mapping[Config, float]) -> Iterator[Config]:
        for tried in sorted(times, key=times.__getitem__):
            for config in neighbours(tried, self._profile):
                if config not in times and not any(objections(self.kernel(config), problem, needs(problem))):
                    yield config

    def kernel(self, candidate: Config) -> Row:
        return make_row(candidate, self._profile)

    def plan(self, problem: Problem, candidate: Config) -> Plan:
        return Plan(self.backend.runtime, problem, candidate)

    def keep(self, problem: Problem, candidate: Config, seconds: float) -> None:
        winner = Winner(candidate, (problem.m, problem.n, problem.k), seconds)
        self.backend.tuning.keep(problem_key(problem), winner.to_json())

    def describe(self, candidate: Config) -> dict[str, Any]:
        return {"kernel": next(row.name for row in self.backend.kernels() if row.config == candidate)}
