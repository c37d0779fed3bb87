"""A description of a CPU, and the detection of the running one."""

from __future__ import annotations

import platform
from dataclasses import dataclass, field

from . import system
from .system import Caches

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


@dataclass(frozen=True)
class Cpu:
    """All that selection and blocking know of a processor; tests describe ones that are not here."""

    architecture: str
    features: frozenset[str]  # LLVM's names
    name: str = "generic"
    caches: Caches = field(default_factory=Caches)
    threads_per_core: int = 1


def detect() -> Cpu:
    from llvmlite import binding

    machine = platform.machine().lower()
    architecture = _ARCHITECTURES.get(machine, machine)
    features: set[str] = set()
    if architecture == "x86_64":
        features = {name for name, present in binding.get_host_cpu_features().items() if present}
        if "amx-tile" in features and not system.enable_amx():
            features.remove("amx-tile")
    return Cpu(
        architecture,
        frozenset(features),
        binding.get_host_cpu_name(),
        system.caches(),
        system.threads_per_core(),
    )
