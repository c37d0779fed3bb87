"""How many threads a product may use."""

from __future__ import annotations

import functools
import operator
import os

from . import system

MOST_THREADS = 1024

# What `set_num_threads` was given, or 0. Cached calls carry it in their keys.
requested = 0


def set_num_threads(n: int) -> None:
    """Use up to `n` threads for each CPU product. Results do not depend on it."""
    global requested
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n is {n!r}; give an integer from 1 to {MOST_THREADS}")
    requested = _checked(operator.index(n), "n")


def get_num_threads() -> int:
    """The most threads that a CPU product uses."""
    return requested or _default()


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
    return min(system.usable_cores(), MOST_THREADS)
