"""A problem and a kernel, ready to be enqueued on any arrays of the problem's form."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import cast

from ..core.arrays import Array
from ..core.backend import Storage
from ..core.problem import Problem
from ..core.quantized import Operand
from . import memory
from .config import Config
from .cost import best_parts
from .recipe import Recipe, Starts, fitted
from .runtime import Place, Routine, Runtime
from .weights import Weights, upload_blocks


class Plan:
    def __init__(self, runtime: Runtime, problem: Problem, config: Config, parts: int | None = None) -> None:
        self._runtime, self._problem = runtime, problem
        self._config = fitted(problem, config, runtime.profile)
        self._parts = parts or best_parts(problem, self._config, runtime.profile)
        self._routines: dict[tuple[bool, bool], Routine] = {}
        self._blocks: tuple[Hashable, dict[str, Place]] = None, {}

    def routine(self, starts: tuple[bool, bool]) -> Routine:
        routine = self._routines.get(starts)
        if routine is None:
            routine = self._routines[starts] = self._runtime.compile(
                lambda profile: Recipe(self._problem, self._config, profile, self._parts, Starts(*starts))
            )
        return routine

    def __call__(self, a: Array, b: Operand | Storage, out: Array, terms: Mapping[str, Array]) -> None:
        inputs = {"a": a, **terms}
        if isinstance(b, Operand):
            inputs["b"] = b.array
            places = dict(self._block_places(b))
        else:
            places = dict(cast(Weights, b).places)
        for name, array in inputs.items():
            places[name] = memory.place_of(array, name)
        places["out"] = memory.place_of(out, "out")
        routine = self.routine((places["a"][1] % 16 == 0, places["b"][1] % 16 == 0))
        queue = memory.queue_of(self._runtime, a, out)
        arrays = [*inputs.values(), out]
        done = self._runtime.run(routine, queue, places, memory.events_of(arrays))
        memory.record(done, queue, out, arrays)

    def _block_places(self, b: Operand) -> dict[str, Place]:
        """A plain `b`'s block parameters, uploaded again only when they change."""
        token, places = self._blocks
        if b.scaling is not None and b.scaling.token != token:
            places = upload_blocks(self._runtime, b)
            self._blocks = b.scaling.token, places
        return places
