"""A model that runs at any sizes: a graph for each set of guards, and a program for each size class."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..core import fork
from ..core.dtypes import DType
from ..core.plan_cache import PlanCache
from ..core.scope import Scope
from ..cpu.device import CpuBackend, host_backend
from ..cpu.device import openmp_backend as openmp_backend
from ..cpu.host.memory import new_result
from ..cpu.runtime.executable import Executable
from ..cpu.runtime.program import Arena, Program
from .guarded import Arrays, GuardedGraph, Input, Reader
from .ir import Graph
from .report import Report, StepReport
from .settings import Settings
from .weights import Weights

_GRAPHS_KEPT = 16
_CLASSES_KEPT = 256
_PROFILE_ROUNDS = 5


class _Call(NamedTuple):
    """The shapes of a call's inputs, and what follows from them."""

    shapes: list[tuple[int, ...]]
    guarded: GuardedGraph
    size_class: Hashable
    results: list[tuple[tuple[int, ...], DType]]


class Model:
    """Callable from many threads. Inputs may have any strides, and bfloat16 may be given as uint16."""

    def __init__(
        self,
        read: Reader,
        inputs: Sequence[Input],
        weights: Weights,
        settings: Settings,
        releases: bool = False,
    ) -> None:
        """If it `releases`, `weights` drops what has been packed."""
        self.read, self.inputs, self.weights, self.settings = read, inputs, weights, settings
        self.releases = releases
        self._graphs: tuple[GuardedGraph, ...] = ()
        self._programs = PlanCache(_CLASSES_KEPT)
        self._arena = Arena()
        self._latest: _Call | None = None

    def prepare(self, shapes: Sequence[tuple[int, ...]]) -> GuardedGraph:
        """Read the model for inputs of these shapes, and pack its weights, unless that has been done."""
        for guarded in self._graphs:
            if guarded.holds(shapes):
                return guarded
        with fork.lock:
            if found := next((each for each in self._graphs if each.holds(shapes)), None):
                return found  # another thread has just read it
            guarded = GuardedGraph(
                self.read, partial(Graph, self.weights, self.settings, self.releases), self.inputs, shapes
            )
            self._graphs = (guarded, *self._graphs[: _GRAPHS_KEPT - 1])
            if self.releases:
                self.weights.release(node for node in guarded.graph.order() if node.constant)
        return guarded

    def results(self, arrays: Arrays) -> list[tuple[tuple[int, ...], DType]]:
        """The shape and type of each output."""
        return self._look_up(arrays).results

    def overwritable(self, arrays: Arrays) -> dict[int, int]:
        """For each output that is a cache, the index of the input whose very array may receive it."""
        return self._look_up(arrays).guarded.overwritable

    def smaller_sizes(self, arrays: Arrays) -> dict[tuple[int, int], tuple[int, ...]]:
        call = self._look_up(arrays)
        return call.guarded.smaller_sizes(call.shapes)

    def _look_up(self, arrays: Arrays) -> _Call:
        shapes, call = [array.shape for array in arrays], self._latest
        if call is None or shapes != call.shapes:
            guarded = self.prepare(shapes)
            dtypes = [node.dtype for node in guarded.graph.outputs]
            results = list(zip(guarded.result_shapes(shapes), dtypes, strict=True))
            self._latest = call = _Call(shapes, guarded, (guarded, guarded.class_of(shapes)), results)
        return call

    def run(
        self, arrays: Arrays, out: Arrays | None = None, backend: CpuBackend | None = None, threads: int = 0
    ) -> Arrays:
        """`out` must be dense and match `results`, and overlap nothing but what `overwritable` allows."""
        if out is None:
            out = [new_result(shape, dtype.numpy) for shape, dtype in self.results(arrays)]
        self.start(arrays, out, backend, threads)
        return out

    def start(
        self, arrays: Arrays, out: Arrays, backend: CpuBackend | None = None, threads: int = 0
    ) -> Callable[..., Any]:
        """As `run`. Gives the program, which takes inputs and outputs of these shapes, or else gives None."""
        _, guarded, sizes, _ = self._look_up(arrays)
        backend = backend or host_backend()
        threads = threads or backend.threads()
        key = sizes, backend, threads, backend.revision()
        known: Sequence[Callable[..., Any]] = self._programs.get(key, ())
        for function in known:
            if function(*arrays, *out) is not None:
                return function
        function = self._plan(guarded, arrays, backend, threads)
        self._programs.add(key, function)
        accepted = function(*arrays, *out)
        assert accepted is not None, "a program declined the call that it was made for"
        return function

    def _plan(
        self, guarded: GuardedGraph, arrays: Arrays, backend: CpuBackend, threads: int
    ) -> Callable[..., Any]:
        with Scope().active() as scope:
            (program,) = guarded.lower(arrays, backend, threads, scope).programs(self._arena)
            return _bound(program, scope, guarded)

    def report(self, arrays: Arrays, timed: bool = False, threads: int = 0) -> Report:
        """Timing runs the steps one by one, so each also pays for entering native code."""
        _, guarded, _, results = self._look_up(arrays)
        with Scope().active() as scope:
            lowering = guarded.lower(arrays, host_backend(), threads or host_backend().threads(), scope)
            programs = lowering.programs(Arena(), apart=True) if timed else []
            functions = [_bound(program, scope, guarded) for program in programs]
        steps = [
            StepReport(entry.title, entry.kernel, tuple(map(scope.sample, entry.shape)), entry.names)
            for entry in lowering.entries
        ]
        if not timed:
            return Report(steps)
        arguments = [*arrays, *(np.empty(shape, dtype.numpy) for shape, dtype in results)]
        for result, index in guarded.overwritable.items():
            if arrays[index].shape == results[result][0] and arrays[index].flags.c_contiguous:
                arguments[index] = arguments[len(arrays) + result] = arrays[index].copy()  # to grow in place
        rounds = [[_seconds(function, arguments) for function in functions] for _ in range(_PROFILE_ROUNDS)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        return Report(step._replace(seconds=seconds) for step, seconds in zip(steps, medians, strict=True))


def _bound(program: Program, scope: Scope, guarded: GuardedGraph) -> Callable[..., Any]:
    inputs, outputs = len(guarded.graph.inputs), len(guarded.graph.outputs)
    slots = [*(f"input {i}" for i in range(inputs)), *(f"output {i}" for i in range(outputs))]
    return Executable(program, scope).bind({slot: index for index, slot in enumerate(slots)}, {})


def _seconds(function: Callable[..., Any], arguments: Arrays) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
