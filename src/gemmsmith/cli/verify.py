"""Check every kernel of a device against a plain NumPy reference.

Each kernel runs through all the types and capabilities that it declares, on edge shapes, extreme values
and buffers that touch unmapped pages. The exit status is 1 if any result is wrong.
"""

import argparse
import fnmatch
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import gemmsmith as gs
from gemmsmith import verify
from gemmsmith.cli import terminal
from gemmsmith.verify import attention
from gemmsmith.verify.isolation import Job, run_isolated

_RANDOM_CASES = {"smoke": 0, "quick": 200, "full": 1000}
_RANDOM_CASES_PER_JOB = 500
_MOST_PROCESSES = 8

Announce = Callable[[verify.Case], object]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu (the default), opencl[:N] or cuda[:N]")
    parser.add_argument(
        "--level",
        choices=get_args(verify.Level),
        help="how much to try (default: full on the CPU, else quick)",
    )
    only = parser.add_mutually_exclusive_group()
    only.add_argument(
        "--kernel", metavar="PATTERN", help="only the kernels whose names match, as in 'avx2_*'"
    )
    only.add_argument("--random", type=terminal.count, metavar="COUNT", help="only this many random cases")
    only.add_argument("--case", help="only this case, as printed after a failure")
    parser.add_argument("--seed", type=int, default=0, help="of the first random case (default: 0)")


def execute(arguments: argparse.Namespace) -> int:
    device, jobs = (
        _case_job(arguments.case) if arguments.case is not None else (arguments.device, _jobs(arguments))
    )
    finished = {}
    with terminal.progress_bar() as progress:
        progress(0, "compiling")
        for report in run_isolated(jobs, device, min(gs.get_num_threads(), _MOST_PROCESSES)):
            finished[report.name] = report
            progress(len(finished) / len(jobs), report.name)
    reports = [finished[name] for name in jobs]
    right = all(report.ok for report in reports)
    if arguments.json:
        terminal.print_json(
            {"device": device, "ok": right, "checks": [_as_json(report) for report in reports]}
        )
    else:
        for report in reports:
            print("ok  " if report.ok else "FAIL", report)
        failed = sum(not report.ok for report in reports)
        verdict = "all right" if right else f"{failed} of {len(reports)} checks failed"
        print(f"{sum(report.ran for report in reports):,} cases on {device}: {verdict}")
    return 0 if right else 1


def _case_job(text: str) -> tuple[str, dict[str, Job]]:
    """The device, and the one job."""
    if text.split()[:1] == ["attention"]:
        found = attention.AttentionCase.parse(text)
        return "cpu", {"case": partial(attention.check_attention, found.isa, [found.seed])}
    case = verify.Case.parse(text)
    gs.kernels(case.device)  # a device that is not here is an error, rather than a failure
    return case.device, {"case": partial(_check_case, case)}


def _jobs(arguments: argparse.Namespace) -> dict[str, Job]:
    device = arguments.device
    # A GPU's compiler takes about a second for each new set of options.
    level: verify.Level = arguments.level or ("full" if device == "cpu" else "quick")
    count = arguments.random or _RANDOM_CASES[level]
    checks: dict[str, Job] = {
        kernel.name: partial(_check_kernel, kernel.name, device, level) for kernel in gs.kernels(device)
    }
    checks |= attention.jobs(level) if device == "cpu" else {}
    names = list(checks)
    if arguments.random:
        names = []
    elif arguments.kernel is not None:
        names, count = fnmatch.filter(names, arguments.kernel), 0
        if not names:
            raise ValueError(
                f"--kernel {arguments.kernel!r} matches no kernel on {device}; see `gemmsmith info`"
            )
    if arguments.seed < 0:
        raise ValueError(f"--seed is {arguments.seed}; give 0 or more")
    jobs = {name: checks[name] for name in names}
    if device == "cpu" and not arguments.random and arguments.kernel is None:
        jobs["size classes"] = partial(verify.check_size_classes, device, level, verify.memory_for(device))
    seeds = range(arguments.seed, arguments.seed + count)
    for start in range(0, count, _RANDOM_CASES_PER_JOB):
        part = seeds[start : start + _RANDOM_CASES_PER_JOB]
        jobs[f"random cases from seed {part.start}"] = partial(_check_random, part, device)
    return jobs


def _check_kernel(name: str, device: str, level: verify.Level, announce: Announce) -> verify.Report:
    (kernel,) = (kernel for kernel in gs.kernels(device) if kernel.name == name)
    return verify.check_kernel(kernel, device, level, verify.memory_for(device), announce)


def _check_random(seeds: range, device: str, announce: Announce) -> verify.Report:
    return verify.check_random(seeds, device, verify.memory_for(device), announce)


def _check_case(case: verify.Case, announce: Announce) -> verify.Report:
    announce(case)
    report = verify.Report("case")
    report.attempt(case, verify.memory_for(case.device), may_refuse=False)
    return report


def _as_json(report: verify.Report) -> dict[str, Any]:
    failures = [{"problem": problem, "command": case.command} for case, problem in report.failures]
    return {
        "name": report.name,
        "ok": report.ok,
        "cases": report.ran,
        "failures": failures,
        "untested": report.untested,
    }
