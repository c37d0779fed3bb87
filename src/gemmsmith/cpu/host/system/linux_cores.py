"""The cores that Linux has given this process: its affinity, and its control groups' quotas."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUPS = Path("/sys/fs/cgroup")
_PROCESS = Path("/proc/self")
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_RUNTIME = re.compile(r"/.*/lib[gi]?omp[^/\n]*$", re.MULTILINE)


def given_cores() -> set[int]:
    """The main thread's affinity, as it was before any OpenMP runtime bound that thread to one place."""
    cores = os.sched_getaffinity(os.getpid())
    if not any(name in os.environ for name in _BINDING_VARIABLES):
        return cores
    # A runtime makes its places from the affinity that it found.
    own = os.sched_getaffinity(0)
    runtimes = [_places(path) for path in set(_OPENMP_RUNTIME.findall(read(_PROCESS / "maps")))]
    os.sched_setaffinity(0, own)  # LLVM's binds the first thread that asks it anything
    return cores.union(*(place for places in runtimes if places[:1] == [cores] for place in places))


def _places(runtime_path: str) -> list[set[int]]:
    places = []
    try:
        runtime = ctypes.CDLL(runtime_path, mode=os.RTLD_NOLOAD)
        for place in range(runtime.omp_get_num_places()):
            cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, cores)
            places.append(set(cores))
    except (OSError, AttributeError):  # deleted since it was loaded, or older than OpenMP 4.5
        return []
    return places


def quotas() -> Iterator[float]:
    """The CPU quota of each enclosing control group that has one, in either version."""
    for controllers, group in re.findall(r"^\d+:([^:]*):(.*)$", read(_PROCESS / "cgroup"), re.MULTILINE):
        if controllers and "cpu" not in controllers.split(","):
            continue
        for root, mount in _mounts(version=1 if controllers else 2):
            path = PurePosixPath(group)
            relative = path.relative_to(root if path.is_relative_to(root) else "/")
            for folder in (mount / part for part in (relative, *relative.parents)):
                limit = (
                    read(folder / "cpu.max")
                    or f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
                )
                quota, _, period = limit.partition(" ")
                if quota.isdecimal() and period.isdecimal():
                    yield int(quota) / int(period)


def _mounts(version: int) -> Iterator[tuple[str, Path]]:
    """Each group that is mounted, and where. The order of names in a folder such as `cpu,cpuacct` varies."""
    for line in read(_PROCESS / "mountinfo").splitlines():
        fields = line.split()
        kind, options = fields[-3], fields[-1].split(",")
        if kind == "cgroup2" if version == 2 else kind == "cgroup" and "cpu" in options:
            yield fields[3], Path(fields[4])
    # Sandboxes may list no mounts.
    for folder in [_CGROUPS] if version == 2 else _CGROUPS.glob("*cpu*"):
        yield "/", folder


def read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
