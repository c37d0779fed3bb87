"""How many threads a product may use."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ...core.threads import Request, this_thread
from . import system

MOST_THREADS = 1024


def set_num_threads(n: int) -> None:
    """Use up to `n` threads for each CPU product, in the whole process. Results do not depend on it."""
    Request.requested = _read_count(n)


def num_threads(n: int) -> AbstractContextManager[None]:
    """Within a `with` block, use up to `n` threads for the calling thread's CPU products."""
    return _block(_read_count(n))


def get_num_threads() -> int:
    """The most threads that a CPU product uses, if this thread calls it."""
    return this_thread.requested or _default()


def change_count_in_force(count: int) -> None:
    """Set whichever count `get_num_threads` gives here, so that passing that back restores it."""
    count = min(max(count, 1), MOST_THREADS)
    if this_thread.blocks:
        this_thread.blocks[next(reversed(this_thread.blocks))] = count
        this_thread.follow_blocks()
    else:
        Request.requested = count


@contextmanager
def _block(count: int) -> Iterator[None]:
    key = object()
    this_thread.blocks[key] = count
    try:
        this_thread.follow_blocks()
        yield
    finally:
        del this_thread.blocks[key]
        this_thread.follow_blocks()


def _read_count(n: int) -> int:
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n is {n!r}; give an integer from 1 to {MOST_THREADS}")
    return _checked(operator.index(n), "n")


def _checked(count: int, source: str) -> int:
    if not 1 <= count <= MOST_THREADS:
        raise ValueError(f"{source} is {count}; the number of threads must be from 1 to {MOST_THREADS}")
    return count


@functools.cache
def _default() -> int:
    ours = os.environ.get("GEMMSMITH_NUM_THREADS", "").strip()
    if ours:
        if not ours.lstrip("+-").isdecimal():
            raise ValueError(f"GEMMSMITH_NUM_THREADS is {ours!r}; set an integer from 1 to {MOST_THREADS}")
        return _checked(int(ours), "GEMMSMITH_NUM_THREADS")
    # OpenMP allows a list, one count per level of nesting, and its runtimes ignore what they cannot read.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return min(int(outermost), MOST_THREADS)
    return min(system.running().usable_cores(), MOST_THREADS)
