"""Timing on the card, for the tuner and the benchmark."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .cards import Card
from .regions import ceil_div

_MOST_COPIES = 64
# A graph holds this many calls or lasts this long, so that the pause between replays counts for little.
_FEWEST_CALLS, _LONG_SECONDS = 16, 0.004


def copies_past_cache(card: Card, nbytes: int) -> int:
    """How many sets of operands of this size to cycle through, so that none is in L2 at its next use."""
    return min(ceil_div(3 * card.cache_bytes, max(nbytes, 1)), _MOST_COPIES)


class Stopwatch:
    def __init__(self, card: Card) -> None:
        self._cuda: Any = torch.cuda
        self._stream = self._cuda.Stream(card.ordinal)

    def record(self, calls: Sequence[Callable[[], object]]) -> Recording:
        """Warm the calls up and put them in a CUDA graph, whose replay leaves the host's cost out."""
        cuda = self._cuda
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
        return Recording(graph, self._stream, rounds * len(calls))


class Recording:
    def __init__(self, graph: Any, stream: Any, calls: int) -> None:
        self._graph, self._stream, self._calls = graph, stream, calls
        self._replay_seconds = self._time(1)

    def seconds(self, duration: float) -> float:
        """The time of one call, between device events about `duration` seconds apart."""
        return self._time(math.ceil(duration / self._replay_seconds)) / self._calls

    def _time(self, replays: int) -> float:
        cuda: Any = torch.cuda
        start, end = (cuda.Event(enable_timing=True) for _ in range(2))
        with cuda.stream(self._stream):
            self._graph.replay()  # keeps the card busy while the host enqueues the rest
            start.record()
            for _ in range(replays):
                self._graph.replay()
            end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / replays
