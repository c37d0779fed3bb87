"""Encoding a job for the native driver, and running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.geometry import Access, Walk
from ...core.terms import TERM_NAMES
from ..gemm.records import OPERANDS, Job
from ..runtime.entry import Runtime

Launch = Callable[..., None]  # takes `job.OPERANDS`

_WORTH_RELEASING_THE_GIL = 2e-6  # seconds; taking it back from another thread can cost far more than this
_SLICE = 0.2  # estimated seconds between chances for Python to handle Ctrl-C


class Team(NamedTuple):
    """Whose threads run a job, and how many."""

    runtime: Runtime
    threads: int
    openmp: tuple[int, int] | None = None  # the addresses of GOMP_parallel and omp_get_thread_num


def launcher(
    team: Team,
    threads: int,
    seconds: float,
    fields: dict[str, Any],
    accesses: Mapping[str, Access],
    terms: Mapping[str, Access],
) -> Launch:
    """A function that runs the job on `job.OPERANDS`."""
    walks = [walk for access in (*accesses.values(), *terms.values()) for walk in access[:2]]
    inner_words = sum(2 * len(walk.axes[1:]) for walk in walks)
    # One array holds the job and the axes it points to, so the native function keeps both alive.
    job = np.empty(Job.size // 8 + inner_words, np.int64)
    base, used = team.runtime.address_of(job), Job.size // 8

    def encode_walk(walk: Walk) -> dict[str, int]:
        nonlocal used
        if len(walk.axes) < 2:
            return {"stride": walk.stride}
        inner = [number for axis in reversed(walk.axes[1:]) for number in axis]
        job[used : used + len(inner)] = inner
        used += len(inner)
        return {
            "stride": walk.axes[0][1],
            "inner_count": len(inner) // 2,
            "inner": base + 8 * (used - len(inner)),
        }

    def encode(access: Access) -> dict[str, Any]:
        return {"batch": encode_walk(access.batch), "rows": encode_walk(access.rows), "step": access.step}

    fields = fields | {name: encode(access) for name, access in accesses.items()}
    fields["terms"] = [encode(terms[name]) if name in terms else {} for name in TERM_NAMES]
    fields |= {"threads": threads, "releases_gil": seconds > _WORTH_RELEASING_THE_GIL}
    fields |= {"pool": team.runtime.pool, "none": id(None)}
    if team.openmp:
        fields |= {
            "openmp_parallel": team.openmp[0],
            "openmp_thread": team.openmp[1],
            "openmp_team": team.threads,
        }
    job[: Job.size // 8] = np.frombuffer(Job.encode(fields), np.int64)
    whole, tasks = team.runtime.bind(job), fields["tasks"]
    return whole if seconds < 2 * _SLICE else _in_slices(whole, tasks, threads, seconds)


def _in_slices(launch: Launch, tasks: int, threads: int, seconds: float) -> Launch:
    size = max(1, int(tasks * _SLICE / seconds) // threads) * threads
    position = OPERANDS.index("task_range")

    def sliced(*operands: NDArray[Any] | None) -> None:
        for first in range(0, tasks, size):
            limits = np.array([first, min(first + size, tasks)], np.int64)
            launch(*operands[:position], limits, *operands[position + 1 :])

    return sliced
