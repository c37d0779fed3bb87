"""A card as the tuner and the benchmark see it. A candidate is a kernel and a way to cut the problem."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from ..core.dtypes import NIBBLES, DType
from ..core.fork import cached_property
from ..core.kernel import needs, objections
from ..core.problem import Problem
from ..core.tuning import Timer, copies_past
from . import cost
from .cards import triton_version
from .device import CudaBackend
from .plan import CudaPlan
from .table import CudaKernel
from .tiles import Cut
from .timing import Stopwatch
from .winners import problem_key

Candidate = tuple[CudaKernel, Cut]
_HOPELESS = 1.5  # an option whose estimate is this many times the best one's is not tried


class Rig:
    default_kinds = ("float16", "int8", "int4")
    default_shapes = tuple((m, n, 4096) for n in (4096, 11008) for m in (1, 16, 128, 2048))

    def __init__(self, backend: CudaBackend) -> None:
        self.backend, self.name = backend, backend.card.name
        self.versions = {"torch": version("torch"), "triton": triton_version()}

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.backend.card.ordinal)

    def holds(self, dtype: DType) -> bool:
        return dtype not in NIBBLES

    def check_size(self, nbytes: int) -> None:
        """One array may take all the card's memory."""

    def copies_past_cache(self, nbytes: int) -> int:
        return copies_past(self.backend.card.cache_bytes, nbytes)

    def record(self, calls: Sequence[Callable[[], object]]) -> Timer:
        return self._stopwatch.record(calls)

    def bandwidth(self) -> float:
        return self._stopwatch.bandwidth()

    def candidates(self, problem: Problem, times: Mapping[Candidate, float]) -> Iterator[Candidate]:
        able = (
            kernel
            for kernel in self.backend.kernels()
            if not any(objections(kernel, problem, needs(problem)))
        )
        options = [
            (option, kernel) for kernel in able for option in cost.options(problem, kernel, self.backend.card)
        ]
        options.sort(key=lambda entry: entry[0])
        limit = _HOPELESS * options[0][0].seconds
        return ((kernel, option.cut) for option, kernel in options if option.seconds <= limit)

    def kernel(self, candidate: Candidate) -> CudaKernel:
        return candidate[0]

    def plan(self, problem: Problem, candidate: Candidate) -> CudaPlan:
        return CudaPlan(self.backend.memory, problem, *candidate)

    def keep(self, problem: Problem, candidate: Candidate, seconds: float) -> None:
        kernel, cut = candidate
        self.backend.tuning.keep(problem_key(problem), {kernel.name: [seconds, *cut]})

    def describe(self, candidate: Candidate) -> dict[str, Any]:
        kernel, cut = candidate
        return {"kernel": kernel.name, "parts": cut.parts, "columns": cut.columns or kernel.tile[1]}
