"""Choosing a kernel: list the candidates, reject, estimate, take the cheapest."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .errors import UnsupportedError
from .fork import cached_property
from .kernel import Capability, Kernel, needs, objections
from .problem import Problem, largest_problem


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


class Explanation:
    """Which kernel a call would run, and why not the others."""

    def __init__(
        self,
        table: Table,
        problems: tuple[Problem, Problem],
        threads: int,
        chosen: str,
        arithmetic: str | None,
        forced: bool,
    ) -> None:
        """`problems` is the call's own, then the largest of its class, for which the choice was made."""
        self._table, self._problem, self._threads, self._title = table, problems[1], threads, str(problems[0])
        self._arithmetic, self._forced = arithmetic, forced
        self.chosen = chosen

    @cached_property
    def candidates(self) -> tuple[Candidate, ...]:
        """The chosen kernel, then the others that can run by their estimate, then the rest."""
        needed = needs(self._problem)
        candidates = [self._judge(kernel, needed) for kernel in self._table.kernels()]
        return tuple(
            sorted(candidates, key=lambda c: (c.name != self.chosen, c.estimate is None, c.estimate or 0))
        )

    def _judge(self, kernel: Kernel, needed: list[Capability]) -> Candidate:
        rejected = next(objections(kernel, self._problem, needed), None)
        if rejected:
            return Candidate(kernel.name, rejected, None)
        if not kernel.automatic and not self._forced:
            return Candidate(kernel.name, "runs only when named by kernel=", None)
        if self._arithmetic not in (None, kernel.arithmetic):
            rejected = "sums in another order, which would change the bits"
        return Candidate(kernel.name, rejected, self._table.estimate(self._problem, kernel, self._threads))

    def __repr__(self) -> str:
        width = max(len(candidate.name) for candidate in self.candidates)
        planned = str(self._problem).partition(", ")[0]
        remark = "" if str(self._problem) == self._title else f"; estimates are for its size class, {planned}"
        lines = [
            f"{self._title} on {self._table.device}{remark}",
            f"  {'kernel':<{width}}  {'estimate':>12}  verdict",
        ]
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
    """One kernel serves a whole class of sizes, so it is chosen for the largest."""
    largest, needed, arithmetic = largest_problem(problem), needs(problem), None
    if forced is not None:
        chosen = find_kernel(table, forced)
    else:
        fitting = [kernel for kernel in table.kernels() if kernel.takes(problem)]
        able = [k for k in fitting if k.automatic and next(objections(k, largest, needed), None) is None]
        if not able:
            reasons = (reason for kernel in fitting for reason in objections(kernel, problem, needed))
            cause = next(
                (f"the nearest {reason}" for reason in reasons),
                "none takes these types; device='cpu' takes all",
            )
            raise UnsupportedError(f"no kernel on {table.device} can run {problem}: {cause}")
        arithmetic = table.arithmetic(largest, able)
        eligible = (kernel for kernel in able if arithmetic in (None, kernel.arithmetic))
        chosen = min(eligible, key=lambda kernel: table.estimate(largest, kernel, threads))
    # Asking of the problem itself leaves guards for the kernel's requirements.
    for reason in objections(chosen, problem, needed):
        raise UnsupportedError(f"kernel {chosen.name!r} cannot run {problem}: it {reason}")
    explanation = Explanation(table, (problem, largest), threads, chosen.name, arithmetic, forced is not None)
    return chosen, explanation
