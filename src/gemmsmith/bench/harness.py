"""The method that every device's benchmark shares: answers first, then interleaved rounds, then medians."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from statistics import median

from gemmsmith.bench.request import Request
from gemmsmith.bench.results import Measurement

_HOPELESS_FACTOR = 4
"""A peer this many times slower than the best one, whose calls outlast a round, gets no more rounds."""
MOST_ROUNDS_OF_LONG_CALLS = 3


def workload_names(request: Request, known: Collection[str], also: Collection[str] = ()) -> list[str]:
    """Those that were asked for; none if the choice is the device's. `also` are not part of "all"."""
    if "all" in request.workloads:
        return list(known)
    for name in request.workloads:
        if name not in known and name not in also:
            raise ValueError(f"unknown workload {name!r}; use all, or any of {', '.join(known)}")
    return list(dict.fromkeys(request.workloads))


def check_peers(request: Request, known: Collection[str]) -> None:
    for peer in request.peers or ():
        if peer not in known:
            raise ValueError(f"unknown peer {peer!r}; use none, or any of {', '.join(known)}")


def time_in_rounds(
    checked: Sequence[Measurement],
    timers: Sequence[Callable[[float], float]],
    request: Request,
    failures: tuple[type[Exception], ...] = (),
) -> list[Measurement]:
    """Time the contenders that have run, of which gemmsmith is the first.

    A timer is given some seconds, and gives those of one call. It may raise one of `failures`.
    """
    seconds = request.seconds / request.rounds
    measurements = list(checked)
    times: list[list[float]] = [[] for _ in timers]
    running = [index for index, entry in enumerate(checked) if entry.first_call_seconds is not None]
    for round_number in range(1, request.rounds + 1):
        for index in running:
            try:
                times[index].append(timers[index](seconds))
                measurements[index] = replace(checked[index], seconds=median(times[index]))
            except failures as error:
                measurements[index] = replace(checked[index], seconds=None, right=False, problem=str(error))
        best_peer = min((peer.seconds for peer in measurements[1:] if peer.right and peer.seconds), default=0)
        running = [
            index
            for index in running
            if (call := measurements[index].seconds)
            and not (index and best_peer and call > max(seconds, _HOPELESS_FACTOR * best_peer))
            and not (call > request.seconds and round_number >= MOST_ROUNDS_OF_LONG_CALLS)
        ]
    return measurements
