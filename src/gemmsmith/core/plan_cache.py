"""The cache of plans, and of whatever else is made once for a key."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

_MOST_VARIANTS = 8


class PlanCache(OrderedDict[Hashable, tuple[Any, ...]]):
    """A key finds a few variants, of which the caller takes the first that accepts its arrays.

    When it is full the oldest key goes. No lock is needed: a race costs at most one more planning.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def add(self, key: Hashable, variant: Any) -> None:
        self[key] = (variant, *self.get(key, ())[: _MOST_VARIANTS - 1])
        if len(self) > self._limit:
            with contextlib.suppress(KeyError):
                self.popitem(last=False)
