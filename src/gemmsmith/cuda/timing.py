"""Timing on the card, for the tuner and the benchmark."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..core.sizes import ceil_div
from ..core.tuning import Timer

_COPY_BYTES = 1 << 28
# A graph holds this many calls or lasts this long, so that the pause between replays counts for little.
_FEWEST_CALLS, _LONG_SECONDS = 16, 0.004


class Stopwatch:
    def __init__(self, ordinal: int) -> None:
        import torch

        self._torch: Any = torch
        self._stream = self._torch.cuda.Stream(ordinal)

    def bandwidth(self) -> float:
        source = self._torch.empty(_COPY_BYTES, dtype=self._torch.uint8, device=self._stream.device)
        return 2 * _COPY_BYTES / self.record([source.clone])(0.02)

    def record(self, calls: Sequence[Callable[[], object]]) -> Timer:
        """Warm the calls up and put them in a CUDA graph, whose replay leaves the host's cost out."""
        cuda = self._torch.cuda
        cuda.synchronize(self._stream.device)
        cuda.empty_cache()  # the memory of earlier graphs, which cannot be reclaimed during a capture
        graph = cuda.CUDAGraph()
        with cuda.stream(self._stream):
            for _ in range(2):  # the first round may compile
                start = time.perf_counter()
                for call in calls:
                    call()
                self._stream.synchronize()
            enough = math.ceil(_LONG_SECONDS / (time.perf_counter() - start))
            rounds = min(ceil_div(_FEWEST_CALLS, len(calls)), enough)
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for call in [*calls] * rounds:
                    call()
            finally:
                graph.capture_end()
        return _Recording(cuda, graph, self._stream, calls, rounds).seconds


class _Recording:
    def __init__(self, cuda: Any, graph: Any, stream: Any, calls: Sequence[object], rounds: int) -> None:
        self._cuda, self._graph, self._stream, self._rounds = cuda, graph, stream, rounds
        self._calls = calls  # a graph does not keep their operands alive
        self._replay_seconds = self._time(1)

    def seconds(self, duration: float) -> float:
        return self._time(math.ceil(duration / self._replay_seconds)) / self._rounds / len(self._calls)

    def _time(self, replays: int) -> float:
        cuda = self._cuda
        start, end = (cuda.Event(enable_timing=True) for _ in range(2))
        with cuda.stream(self._stream):
            self._graph.replay()  # keeps the card busy while the host enqueues the rest
            start.record()
            for _ in range(replays):
                self._graph.replay()
            end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / replays
