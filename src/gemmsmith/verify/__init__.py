"""Checking kernels against the reference, for `gemmsmith verify` and for the tests.

    report = check_kernel(kernel, device, "quick")    # all that one of gs.kernels(device) declares
    report = check_random(range(1000), device)        # seeded random cases
    assert report.ok, report                          # each failure has a command that reproduces it
    assert check(Case(device=device, m=7, bias="row")) is None

Each takes a `Memory`, whose subclasses make a device's own arrays; `memory_for` gives the usual one.
"""

from gemmsmith.verify.case import Case, legal
from gemmsmith.verify.device_memory import OpenClMemory, TorchMemory, memory_for
from gemmsmith.verify.memory import Memory, Placed, View, guarded
from gemmsmith.verify.probes import Level
from gemmsmith.verify.sampling import check_random, random_case
from gemmsmith.verify.size_classes import check_size_classes
from gemmsmith.verify.table import Failure, Report, check_kernel
from gemmsmith.verify.trial import Trial, check

__all__ = [
    "Case",
    "Failure",
    "Level",
    "Memory",
    "OpenClMemory",
    "Placed",
    "Report",
    "TorchMemory",
    "Trial",
    "View",
    "check",
    "check_kernel",
    "check_random",
    "check_size_classes",
    "guarded",
    "legal",
    "memory_for",
    "random_case",
]
