"""Timing on the card, for the tuner and the benchmark."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from .cards import Card
from .regions import ceil_div

_MOST_COPIES = 64


def copies_past_cache(card: Card, nbytes: int) -> int:
    """How many sets of operands of this size to cycle through, so that none is still in L2 at its next use."""
    return min(ceil_div(3 * card.cache_bytes, max(nbytes, 1)), _MOST_COPIES)


class Recording:
    """Calls in a CUDA graph, whose replay leaves the host's cost out. Each must have run once before."""

    def __init__(self, calls: Sequence[Callable[[], object]], stream: torch.cuda.Stream) -> None:
        self._count, self._stream = len(calls), stream
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                for call in calls:
                    call()
            finally:
                self._graph.capture_end()

    def seconds(self, replays: int = 1) -> float:
        """The time of one call, between device events."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(self._stream):
            self._graph.replay()  # keeps the card busy while the host enqueues the rest
            start.record()
            for _ in range(replays):
                self._graph.replay()
            end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / (replays * self._count)
