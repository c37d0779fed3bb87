"""The process that one contender runs in: `python -m gemmsmith.bench.worker LIBRARY`."""

from dataclasses import replace
from importlib import import_module
from itertools import cycle
from time import perf_counter
from typing import Any

import numpy as np

from gemmsmith.bench import attention, experts
from gemmsmith.bench.libraries import Call, Runner
from gemmsmith.bench.operands import Array, Weights, find_error, random_input
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.service import SHORTEST_SAMPLE_SECONDS, Timer, serve
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.workloads import Contender

_MOST_COPIES = 256


class Service(Timer):
    """The commands of a worker. For each shape come `load`, `check`, and `time` once per round."""

    def __init__(self, library: str) -> None:
        super().__init__()
        self._library = library
        self._module = import_module(f"gemmsmith.bench.libraries.{library}")
        self._loaded: tuple[Any, ...] = ()
        self._runner: Runner | None = None
        self._copies: list[Any] = []
        self._pack_seconds = 0.0

    def load(self, contender: Contender, shape: Shape, threads: int, options: dict[str, Any]) -> None:
        """Make the operands. Nothing is timed here, so all workers do it at once."""
        self._contender, self._shape, self._threads = contender, shape, threads
        if shape.heads:
            self.release()
            self._heads = attention.operands(contender.recipe.a, shape)
            return
        self._a = random_input(contender.recipe, shape)
        wanted = (contender, replace(shape, m=0), threads, options)
        if wanted != self._loaded:
            self.release()
            self._runner = self._module.LibraryRunner(Weights(contender.recipe, shape), threads, **options)
            self._loaded = wanted

    def version(self) -> str:
        return str(import_module(self._library).__version__)

    def release(self) -> None:
        self._loaded, self._runner, self._copies, self._calls = (), None, [], cycle(())

    def check(self, rotated_bytes: int) -> Measurement:
        """Pack, call once and check the answer; then copy the weights until they fill `rotated_bytes`."""
        if self._shape.heads:
            return self._check_attention(self._shape.heads.causal, rotated_bytes)
        runner = self._runner
        assert runner
        if not self._copies:
            start = perf_counter()
            self._copies.append(runner.pack())
            self._pack_seconds = perf_counter() - start
        packed = self._copies[0]
        call = runner.bind(packed, self._a)
        start = perf_counter()
        result = call()
        self._call_seconds = first_call_seconds = perf_counter() - start
        judge = experts.find_error if self._shape.mixture else find_error
        problem = judge(runner.to_numpy(result), self._a, runner.weights, self._shape)

        if self._shape.changing:
            call, changed = self._every_size(runner, packed, runner.to_numpy(result))
            problem = problem or changed

        weight_bytes = runner.weight_bytes(packed)
        while len(self._copies) < copies_to_fill(rotated_bytes, weight_bytes):
            self._copies.append(runner.pack())
        calls = [call, *(runner.bind(copy, self._a) for copy in self._copies[1:])]
        for first_call in calls[1:]:
            first_call()
        self._calls = cycle(calls)
        return Measurement(
            self._contender.name,
            seconds=None,
            right=problem is None,
            problem=problem,
            pack_seconds=self._pack_seconds if runner.recipe.packed else None,
            first_call_seconds=first_call_seconds,
            kernel=runner.kernel(packed, self._a),
            weight_bytes=weight_bytes,
        )

    def _check_attention(self, causal: bool, rotated_bytes: int) -> Measurement:
        """The keys and values count as its weights."""
        q, k, v = self._heads
        copies = range(copies_to_fill(rotated_bytes, k.nbytes + v.nbytes))
        bound = [self._module.bind_attention(q, k, v, causal, self._threads) for _ in copies]
        call, to_numpy, kernel = bound[0]
        start = perf_counter()
        result = call()
        self._call_seconds = perf_counter() - start
        self._calls = cycle(each[0] for each in bound)
        problem = attention.find_error(to_numpy(result), q, k, v, causal)
        return Measurement(
            self._contender.name,
            seconds=None,
            right=problem is None,
            problem=problem,
            first_call_seconds=self._call_seconds,
            kernel=kernel,
            weight_bytes=k.nbytes + v.nbytes,
        )

    def _every_size(self, runner: Runner, packed: Any, whole: Array) -> tuple[Call, str | None]:
        """One call that goes through all the sizes, and what is wrong with any of their answers."""
        shape, a = self._shape, self._a
        if shape.changing == "m":
            sizes = np.random.default_rng(0).permutation(shape.m) + 1
            calls = [runner.bind(packed, a[..., :m, :]) for m in sizes]
        else:
            calls = [runner.bind(packed[..., :n], a) for n in range(1, shape.n + 1)]
        problem, tolerance = None, 0.05 * np.abs(whole.astype(np.float32)).mean()
        for call in calls:
            part = runner.to_numpy(call()).astype(np.float32)
            if not np.abs(part - whole[tuple(map(slice, part.shape))]).max() <= tolerance:
                problem = f"the result of shape {part.shape} differs from that part of the largest"

        def call_all() -> None:
            for call in calls:
                call()

        self._call_seconds = SHORTEST_SAMPLE_SECONDS
        return call_all, problem

    def ceilings(self, arithmetic: str, threads: int) -> tuple[float, float]:
        """Operations and bytes per second that this CPU can reach."""
        from gemmsmith import set_num_threads
        from gemmsmith.cpu import ceilings

        set_num_threads(threads)
        return ceilings.multiply_add_rate(arithmetic), ceilings.read_bandwidth()


def copies_to_fill(rotated_bytes: int, weight_bytes: int) -> int:
    return max(1, min(_MOST_COPIES, -(-rotated_bytes // weight_bytes)))


if __name__ == "__main__":
    serve(Service)
