"""A model that runs at any sizes: a graph for each way that reading it goes, and a program for each class."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core import fork
from ..core.dtypes import DType
from ..core.plan_cache import PlanCache
from ..core.scope import Scope, class_tops, context_class, size_class
from ..core.sizes import Int, Size, substitute, variable, variables_of
from ..cpu.device import CpuBackend, host_backend
from ..cpu.device import openmp_backend as openmp_backend
from ..cpu.host.memory import new_result
from ..cpu.runtime.executable import Executable
from ..cpu.runtime.program import Address, Arena, Program
from .decoding import context_variables, overwritten_input
from .fusion import RowStep, schedule
from .ir import OPS, Graph, Node, Shape, same_shape
from .lowering import Lowering, Place, dense
from .report import Report, StepReport
from .rewrites import optimize
from .settings import Settings
from .weights import Weights

Arrays = Sequence[NDArray[Any]]
# Adds a model's nodes to a graph, given its inputs; gives its outputs. It may compare sizes freely.
Reader = Callable[[Graph, list[Node]], Sequence[Node]]

LARGEST_SIZE = 1 << 40
_GRAPHS_KEPT = 16
_CLASSES_KEPT = 256
_PROFILE_ROUNDS = 5
_FEW_QUERIES = 16  # below this, attention may have a kernel for each count
_HOLDS: dict[str, Callable[[Any], bool]] = {
    "zero": lambda value: value == 0,
    "nonzero": lambda value: value != 0,
    "nonnegative": lambda value: value >= 0,
}


class Input(NamedTuple):
    """Of `shape`, a number is fixed, and a name or None is open. Axes with one name are usually equal."""

    dtype: DType
    shape: tuple[int | str | None, ...] | None = None  # None if even its rank is open


class _Reading:
    """One graph, and the conditions on the inputs' sizes under which reading the model would give it."""

    def __init__(self, model: Model, shapes: Sequence[tuple[int, ...]]) -> None:
        samples: dict[Hashable, int] = {}
        formulas = [
            _formulas(index, *pair, samples)
            for index, pair in enumerate(zip(model.inputs, shapes, strict=True))
        ]
        while True:
            graph, scope = Graph(model.weights, model.settings, model.releases), Scope()
            for name, sample in samples.items():
                scope.assume(name, sample, 1, LARGEST_SIZE)
            with scope.active():
                inputs = [
                    graph.input(shape, each.dtype) for shape, each in zip(formulas, model.inputs, strict=True)
                ]
                graph.finish(model.read(graph, inputs))
                # Sizes that turn out to be equal should be one formula, or rewrites would not see it.
                simpler = [tuple(map(scope.resolve, shape)) for shape in formulas]
                if all(map(same_shape, simpler, formulas)):
                    self.rewrites = optimize(graph)
                    break
            formulas = simpler
        self.graph, self.shapes, self.steps = graph, formulas, schedule(graph)
        self.guards = [(_HOLDS[test], size) for (test, _), size in scope.guards.items()]
        self._requesting = [
            node for node in reversed(graph.order()) if OPS[node.op].request and not node.constant
        ]
        pasts = {index: overwritten_input(node) for index, node in enumerate(graph.outputs)}
        self.overwritable = {index: graph.inputs.index(past) for index, past in pasts.items() if past}
        # A decoder has dozens of inputs and outputs of one shape, which changes with every token.
        self._firsts = _firsts(formulas)
        self._first_results = _firsts([node.shape for node in graph.outputs])
        contexts = context_variables(graph)
        self.contexts = [
            [axis for axis, size in enumerate(shape) if variables_of(size) & contexts] for shape in formulas
        ]
        # Each variable, with an input and an axis that it can be read from.
        self.sources = {
            next(iter(size.terms))[0]: (index, axis)
            for index, shape in enumerate(formulas)
            for axis, size in enumerate(shape)
            if type(size) is Size
        }

    def holds(self, shapes: Sequence[Shape]) -> bool:
        """For numbers, or for a scope's sizes, which leaves the conditions there as guards."""
        distinct = [(shapes[index], self.shapes[index]) for index in dict.fromkeys(self._firsts)]
        if any(len(shape) != len(formulas) for shape, formulas in distinct):
            return False
        if [shapes[index] for index in self._firsts] != list(shapes):
            return False
        values = {name: shapes[index][axis] for name, (index, axis) in self.sources.items()}
        return (
            all(1 <= value <= LARGEST_SIZE for value in values.values())
            and all(
                size == substitute(formula, values.__getitem__)
                for shape, formulas in distinct
                for size, formula in zip(shape, formulas, strict=True)
            )
            and all(test(substitute(size, values.__getitem__)) for test, size in self.guards)
        )

    def result_shapes(self, shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        values = {name: shapes[index][axis] for name, (index, axis) in self.sources.items()}
        distinct = {
            index: tuple([substitute(size, values.__getitem__) for size in self.graph.outputs[index].shape])
            for index in set(self._first_results)
        }
        return [distinct[index] for index in self._first_results]

    def class_of(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        return tuple(
            [
                context_class(size)[1] if axis in self.contexts[index] else size_class(size)[1]
                for index, axis in self.sources.values()
                for size in [shapes[index][axis]]
            ]
        )

    def lower(self, arrays: Arrays, backend: CpuBackend, threads: int, scope: Scope) -> Lowering:
        described = [
            scope.describe(f"input {index}", array, self.contexts[index])
            for index, array in enumerate(arrays)
        ]
        held = self.holds([shape for shape, _ in described])
        assert held
        for name, (index, axis) in self.sources.items():
            scope.define(name, described[index][0][axis])
        lowering = Lowering(backend, backend.program_threads(threads), scope)
        for index, (node, (_, strides)) in enumerate(zip(self.graph.inputs, described, strict=True)):
            lowering.put(node, Place(Address(f"input {index}"), lowering.resolved(strides)))
        targets = [
            (node, Place(Address(f"output {index}"), dense(lowering.shape(node), node.dtype)))
            for index, node in enumerate(self.graph.outputs)
        ]
        lowering.wanted.update(targets)
        for node in self._requesting:
            OPS[node.op].request(lowering, node)  # type: ignore[misc]
        for step in self.steps:
            if isinstance(step, RowStep):
                step.lower(lowering)
            else:
                OPS[step.op].lower(lowering, step)  # type: ignore[misc]
        for node, target in targets:
            lowering.copy(node, target, node.names)
        return lowering


def _firsts(shapes: Sequence[Shape]) -> list[int]:
    """For each, the index of the first with the same formulas."""
    indices: dict[Shape, int] = {}
    return [indices.setdefault(shape, index) for index, shape in enumerate(shapes)]


def _formulas(index: int, declared: Input, shape: tuple[int, ...], samples: dict[Hashable, int]) -> Shape:
    """An input's shape, with a variable for each open size but 0. It enters their values in `samples`."""
    formulas: list[Int] = []
    for axis, (size, name) in enumerate(zip(shape, declared.shape or (None,) * len(shape), strict=True)):
        if isinstance(name, int) or size == 0:
            formulas.append(size)
            continue
        if name is None or samples.get(name, size) != size:
            name = f"input {index}[{axis}]"
        samples[name] = size
        formulas.append(variable(name))
    return tuple(formulas)


class Model:
    """It may be called from many threads. Its arrays may have any strides, and hold a type as its bits."""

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
        self._readings: tuple[_Reading, ...] = ()
        self._programs = PlanCache(_CLASSES_KEPT)
        self._arena = Arena()
        self._latest: tuple[Any, ...] = (None,)  # the last call's shapes, and what follows from them

    def prepare(self, shapes: Sequence[tuple[int, ...]]) -> _Reading:
        """Read the model for inputs of these shapes, and pack its weights, unless that has been done."""
        for reading in self._readings:
            if reading.holds(shapes):
                return reading
        with fork.lock:
            if found := next((each for each in self._readings if each.holds(shapes)), None):
                return found  # another thread has just read it
            reading = _Reading(self, shapes)
            self._readings = (reading, *self._readings[: _GRAPHS_KEPT - 1])
            if self.releases:
                self.weights.release(node for node in reading.graph.order() if node.constant)
        return reading

    def results(self, arrays: Arrays) -> list[tuple[tuple[int, ...], DType]]:
        """The shape and type of each output."""
        return self._look_up(arrays)[3]  # type: ignore[no-any-return]

    def overwritable(self, arrays: Arrays) -> dict[int, int]:
        """For each output that is a cache, the index of the input whose very array may receive it."""
        return self._look_up(arrays)[1].overwritable  # type: ignore[no-any-return]

    def smaller_sizes(self, arrays: Arrays) -> dict[tuple[int, int], tuple[int, ...]]:
        """By input and axis, a size from each class up to this one, where `class_tops` would not do."""
        reading, sizes = self._look_up(arrays)[1], {}
        attentions = [node for node in reading.graph.order() if node.op == "attention"]
        queries = {name for node in attentions for name in variables_of(node.operands["q"].shape[-2])}
        for index, (array, formulas) in enumerate(zip(arrays, reading.shapes, strict=True)):
            for axis, size in enumerate(array.shape):
                if axis in reading.contexts[index]:
                    sizes[index, axis] = tuple(
                        {context_class(top): top for top in (0, *class_tops(size))}.values()
                    )
                elif type(formulas[axis]) is int and reading.contexts[index]:
                    sizes[index, axis] = (size,)  # the depth of a head, which some files leave open
                elif variables_of(formulas[axis]) & queries:
                    sizes[index, axis] = tuple({*range(1, min(size, _FEW_QUERIES)), *class_tops(size)})
        return sizes

    def _look_up(self, arrays: Arrays) -> tuple[Any, ...]:
        shapes, latest = [array.shape for array in arrays], self._latest
        if shapes != latest[0]:
            reading = self.prepare(shapes)
            key = reading, reading.class_of(shapes)
            dtypes = [node.dtype for node in reading.graph.outputs]
            results = list(zip(reading.result_shapes(shapes), dtypes, strict=True))
            self._latest = latest = shapes, reading, key, results
        return latest

    def run(
        self, arrays: Arrays, out: Arrays | None = None, backend: CpuBackend | None = None, threads: int = 0
    ) -> Arrays:
        """Arrays in `out` must be dense, as `results` describes them, and apart, but for `overwritable`."""
        _, reading, sizes, results = self._look_up(arrays)
        if out is None:
            out = [new_result(shape, dtype.numpy) for shape, dtype in results]
        backend = backend or host_backend()
        threads = threads or backend.threads()
        key = sizes, backend, threads, backend.revision()
        for function in self._programs.get(key, ()):
            if function(*arrays, *out) is not None:
                return out
        function = self._plan(reading, arrays, backend, threads)
        self._programs.add(key, function)
        accepted = function(*arrays, *out)
        assert accepted is not None, "a program declined the call that it was made for"
        return out

    def _plan(
        self, reading: _Reading, arrays: Arrays, backend: CpuBackend, threads: int
    ) -> Callable[..., Any]:
        with Scope().active() as scope:
            (program,) = reading.lower(arrays, backend, threads, scope).programs(self._arena)
            return _bound(program, scope, reading)

    def report(self, arrays: Arrays, timed: bool = False, threads: int = 0) -> Report:
        """Timing runs the steps one by one, so each also pays for entering native code."""
        _, reading, _, results = self._look_up(arrays)
        with Scope().active() as scope:
            lowering = reading.lower(arrays, host_backend(), threads or host_backend().threads(), scope)
            programs = lowering.programs(Arena(), apart=True) if timed else []
            functions = [_bound(program, scope, reading) for program in programs]
        steps = [
            StepReport(entry.title, entry.kernel, tuple(map(scope.sample, entry.shape)), entry.names)
            for entry in lowering.entries
        ]
        if not timed:
            return Report(steps)
        arguments = [*arrays, *(np.empty(shape, dtype.numpy) for shape, dtype in results)]
        for result, index in reading.overwritable.items():
            if arrays[index].shape == results[result][0] and arrays[index].flags.c_contiguous:
                arguments[index] = arguments[len(arrays) + result] = arrays[index].copy()  # to grow in place
        rounds = [[_seconds(function, arguments) for function in functions] for _ in range(_PROFILE_ROUNDS)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        return Report(step._replace(seconds=seconds) for step, seconds in zip(steps, medians, strict=True))


def _bound(program: Program, scope: Scope, reading: _Reading) -> Callable[..., Any]:
    inputs, outputs = len(reading.graph.inputs), len(reading.graph.outputs)
    slots = [*(f"input {i}" for i in range(inputs)), *(f"output {i}" for i in range(outputs))]
    return Executable(program, scope).bind({slot: index for index, slot in enumerate(slots)}, {})


def _seconds(function: Callable[..., Any], arguments: Arrays) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
