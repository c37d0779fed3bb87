"""Choosing a kernel: list the candidates, reject, estimate, take the cheapest."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .errors import UnsupportedError
from .kernel import Kernel, needs, objections
from .problem import Problem


class Table(Protocol):
    """A device's kernels and their costs. Selection depends on nothing else, so it needs no hardware."""

    @property
    def device(self) -> str: ...

    def kernels(self) -> Sequence[Kernel]: ...

    def estimate(self, problem: Problem, kernel: Kernel, threads: int) -> float:
        """Seconds, for a kernel that can run the problem."""

    def arithmetic(self, problem: Problem, able: Sequence[Kernel]) -> str | None:
        """The arithmetic that this problem must use so that its bits do not vary, or None for any."""


class Candidate(NamedTuple):
    name: str
    rejected: str | None
    estimate: float | None  # seconds; None for a kernel that cannot run the problem


@dataclass(frozen=True, repr=False)
class Explanation:
    """Which kernel a call would run, and why not the others."""

    chosen: str
    candidates: tuple[Candidate, ...]
    _title: str

    def __repr__(self) -> str:
        width = max(len(candidate.name) for candidate in self.candidates)
        lines = [self._title, f"  {'kernel':<{width}}  {'estimate':>12}  verdict"]
        for name, rejected, estimate in self.candidates:
            time = "" if estimate is None else f"{estimate * 1e6:,.1f} µs"
            verdict = rejected or ("chosen" if name == self.chosen else "slower")
            lines.append(f"{'*' if name == self.chosen else ' '} {name:<{width}}  {time:>12}  {verdict}")
        return "\n".join(lines)


def find_kernel(table: Table, name: str) -> Kernel:
    by_name = {kernel.name: kernel for kernel in table.kernels()}
    if name not in by_name:
        close = difflib.get_close_matches(name, by_name, 1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise UnsupportedError(
            f"kernel {name!r} is not one that can run on {table.device}{hint}; gs.kernels() lists them"
        )
    return by_name[name]


def select(
    table: Table, problem: Problem, threads: int, forced: str | None = None
) -> tuple[Kernel, Explanation]:
    needed = needs(problem)
    kernels = table.kernels()
    rejected = {kernel: next(objections(kernel, problem, needed), None) for kernel in kernels}
    able = [kernel for kernel in kernels if rejected[kernel] is None]
    if forced is not None:
        chosen = find_kernel(table, forced)
        if rejected[chosen]:
            raise UnsupportedError(f"kernel {forced!r} cannot run {problem}: it {rejected[chosen]}")
    else:
        rejected.update(
            {kernel: "runs only when named by kernel=" for kernel in able if not kernel.automatic}
        )
        able = [kernel for kernel in able if kernel.automatic]
        if not able:
            near = [
                reason for reason in rejected.values() if reason and not reason.startswith("does not take")
            ]
            cause = f"the nearest {near[0]}" if near else "none takes these types; device='cpu' takes all"
            raise UnsupportedError(f"no kernel on {table.device} can run {problem}: {cause}")
        arithmetic = table.arithmetic(problem, able)
        for kernel in able:
            if arithmetic not in (None, kernel.arithmetic):
                rejected[kernel] = "sums in another order, which would change the bits"
    estimates = {kernel: table.estimate(problem, kernel, threads) for kernel in able}
    if forced is None:
        chosen = min((kernel for kernel in able if rejected[kernel] is None), key=estimates.__getitem__)
    ranked = sorted(
        kernels, key=lambda kernel: (kernel is not chosen, kernel not in estimates, estimates.get(kernel, 0))
    )
    candidates = tuple(Candidate(kernel.name, rejected[kernel], estimates.get(kernel)) for kernel in ranked)
    return chosen, Explanation(chosen.name, candidates, f"{problem} on {table.device}")
