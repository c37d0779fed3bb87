"""Holding a kernel to everything that its row of the table declares."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import gemmsmith as gs
from gemmsmith.core.errors import KernelError
from gemmsmith.core.filters import FilterKernel
from gemmsmith.core.kernel import Capability, Kernel, needs
from gemmsmith.cpu.small.kernel import SmallKernel
from gemmsmith.verify import convolutions, probes, small
from gemmsmith.verify.case import Case
from gemmsmith.verify.memory import Memory
from gemmsmith.verify.probes import Changes, Level
from gemmsmith.verify.trial import Trial

_MOST_FAILURES = 5  # more of them would say nothing new


class Reproducible(Protocol):
    @property
    def command(self) -> str: ...


class Failure(NamedTuple):
    case: Reproducible
    problem: str

    def __str__(self) -> str:
        return f"{self.problem}\n  {self.case.command}"


@dataclass
class Report:
    """The outcome of many cases. In a test, `assert report.ok, report`."""

    name: str
    ran: int = 0
    failures: list[Failure] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)  # declared by the kernel, but run by no case

    @property
    def ok(self) -> bool:
        return self.ran > 0 and not self.failures and not self.untested

    def __repr__(self) -> str:
        lines = [f"{self.name}: {self.ran} cases, {len(self.failures)} wrong", *map(str, self.failures)]
        return "\n".join(lines + [f"no case ran {declared}" for declared in self.untested])

    def attempt(self, case: Case, memory: Memory | None, *, may_refuse: bool) -> Trial | None:
        """Run a case and record how it went. Gives None if it could not be set up, or was declined."""
        trial = None
        try:
            trial = Trial(case, memory)
            problem = trial.judge(trial.run())
        except Exception as error:
            if may_refuse and isinstance(error, gs.UnsupportedError) and not isinstance(error, KernelError):
                return None
            problem = f"{type(error).__name__}: {error}"
        self.ran += 1
        if problem:
            self.failures.append(Failure(case, problem))
        return trial


def check_kernel(
    kernel: Kernel,
    device: str = "cpu",
    level: Level = "quick",
    memory: Memory | None = None,
    announce: Callable[[Case], object] = lambda case: None,
) -> Report:
    """Run one of `gs.kernels(device)` through each type and capability it declares, against the reference.

    `memory` makes the arrays. `announce` hears of each case before it runs, in case it never returns.
    """
    if isinstance(kernel, FilterKernel):
        return _check_listed(kernel, convolutions.cases(kernel, device, level), memory, announce)
    if isinstance(kernel, SmallKernel):
        return _check_listed(kernel, small.cases(kernel, level), memory, announce)
    return _Examination(kernel, device, level, memory, announce).conduct()


def _check_listed(
    kernel: Kernel, cases: Iterable[Case], memory: Memory | None, announce: Callable[[Case], object]
) -> Report:
    """No case may be refused, and between them they must ask for all that the kernel declares."""
    report, unasked = Report(kernel.name), set(kernel.capabilities)
    for case in cases:
        if len(report.failures) < _MOST_FAILURES:
            announce(case)
            if trial := report.attempt(case, memory, may_refuse=False):
                unasked -= set(needs(trial.problem()))
    report.untested += sorted(capability.value for capability in unasked if not report.failures)
    return report


@dataclass
class _Examination:
    kernel: Kernel
    device: str
    level: Level
    memory: Memory | None
    announce: Callable[[Case], object]

    def __post_init__(self) -> None:
        self.report = Report(self.kernel.name)
        self.exercised: set[Capability] = set()
        self.turns = itertools.count()

    def conduct(self) -> Report:
        groups = list(self.typed_footings())
        bundles = probes.bundles(self.kernel)
        for index, bases in enumerate(groups):
            # Where there are zero points, every shape has its row and column sums checked as well.
            common = {"bias": "row"} | (
                probes.EXAMPLES[Capability.ZERO_POINTS][0] if bases[0].b_scale else {}
            )
            if index == 0 or self.level == "full":
                level = self.level if index == 0 else "smoke"
                self.run_each(bases, (common | changes for changes in probes.geometries(self.kernel, level)))
            self.run_each(bases, [{}] if index else [])
            if index == 0 and self.device == "cpu" and not bases[0].b_scale:
                self.run_each(bases, [probes.IN_REGISTERS])
            self.run_each(bases, probes.stresses(bases[0]))
            self.run_each(bases, bundles if self.level == "full" else bundles[index :: len(groups)])
        for capability in filter(self.kernel.capabilities.__contains__, Capability):
            self.exercise(capability, groups)
        return self.report

    def typed_footings(self) -> Iterator[list[Case]]:
        """Accepted cases for as few pairs of types as show every declared one at work."""
        for types in self.kernel.types:
            pairings = probes.pairings(self.kernel, types, self.device)
            missing = set().union(*pairings.values()) or {f"a {types.mode.value} product"}
            for typed, declarations in pairings.items():
                if declarations & missing and (bases := probes.footings(self.kernel, typed, self.accepts)):
                    missing -= declarations
                    yield bases
            # A requirement may rule out some forms of scale, but never a type.
            self.report.untested += sorted(entry for entry in missing if "scaled by" not in entry)

    def exercise(self, capability: Capability, groups: list[list[Case]]) -> None:
        examples = probes.EXAMPLES.get(capability, [])
        if self.level == "full":
            for turn, changes in enumerate(examples):
                self.run_each(groups[turn % len(groups)] if groups else [], [changes])
        for changes, bases in itertools.product(examples, groups):
            if capability in self.exercised:
                break
            self.run_first(
                case for case in self.probe(bases, changes) if capability in needs(Trial(case).problem())
            )
        if capability not in self.exercised and not self.report.failures:
            self.report.untested.append(capability.value)

    def accepts(self, case: Case) -> bool:
        self.announce(case)
        try:
            Trial(case, self.memory).explain()
        except gs.UnsupportedError:
            return False
        return True

    def probe(self, bases: list[Case], changes: Changes) -> Iterator[Case]:
        return probes.probe(self.kernel, bases, changes, next(self.turns))

    def run_each(self, bases: list[Case], variations: Iterable[Changes]) -> None:
        for changes in variations:
            self.run_first(self.probe(bases, changes))

    def run_first(self, cases: Iterable[Case]) -> None:
        for case in cases if len(self.report.failures) < _MOST_FAILURES else ():
            self.announce(case)
            if trial := self.report.attempt(case, self.memory, may_refuse=True):
                problem = trial.problem()
                # A 1×1 filter is run as a plain product.
                if problem.k and not (problem.window and problem.window.taps == (1, 1)):
                    self.exercised.update(needs(problem))
                return
