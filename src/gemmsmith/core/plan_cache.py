"""The cache of plans, and of whatever else is made once for a key."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import Any

_MOST_VARIANTS = 8


class PlanCache(dict[Hashable, tuple[Any, ...]]):
    """A key finds a few variants, of which the caller takes the first that accepts its arrays.

    When it is full the oldest key goes. No lock is needed: a race costs at most one more planning. An
    `OrderedDict` would not do: it crashes if another thread changes it while a key's `__eq__` runs.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def add(self, key: Hashable, variant: Any) -> None:
        self[key] = (variant, *self.get(key, ())[: _MOST_VARIANTS - 1])
        with contextlib.suppress(RuntimeError, StopIteration):  # another thread has just changed it
            while len(self) > self._limit:
                self.pop(next(iter(self)), None)
