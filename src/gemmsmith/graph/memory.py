"""Placing buffers in one arena, so that those whose lives do not meet share memory."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

from ..core.sizes import round_up

_ALIGNMENT = 64  # a cache line


def place_buffers(sizes: Mapping[str, int], uses: Sequence[Sequence[str]]) -> tuple[dict[str, int], int]:
    """Each buffer's offset, and the arena's size. `uses` lists the buffers that each step touches."""
    last = {name: step for step, names in enumerate(uses) for name in names}
    rounded = {name: round_up(max(sizes[name], 1), _ALIGNMENT) for name in last}
    offsets: dict[str, int] = {}
    free, end = _Gaps(), 0
    for step, names in enumerate(uses):
        for name in names:
            if name not in offsets:
                offsets[name] = free.take(rounded[name], end)
                end = max(end, offsets[name] + rounded[name])
        for name in set(names):
            if last[name] == step:
                free.add(offsets[name], offsets[name] + rounded[name])
    return offsets, end


class _Gaps:
    def __init__(self) -> None:
        self._gaps: list[tuple[int, int]] = []  # (start, stop), in order, and never touching

    def take(self, size: int, end: int) -> int:
        """The start of the tightest gap that fits, or else of room at the arena's `end`."""
        gaps = self._gaps
        fitting = [(stop - start, i) for i, (start, stop) in enumerate(gaps) if stop - start >= size]
        if not fitting:
            return gaps.pop()[0] if gaps and gaps[-1][1] == end else end
        room, index = min(fitting)
        start, stop = gaps[index]
        gaps[index : index + 1] = [(start + size, stop)] if room > size else []
        return start

    def add(self, start: int, stop: int) -> None:
        gaps, index = self._gaps, bisect.bisect(self._gaps, (start, stop))
        if index < len(gaps) and gaps[index][0] == stop:
            stop = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        gaps.insert(index, (start, stop))
