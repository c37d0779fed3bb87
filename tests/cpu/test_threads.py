"""Where the number of threads comes from."""

import os

import pytest

import gemmsmith as gs
from gemmsmith.cpu.host import system
from tests.support import linux_only, run_python

REPORT = """
try:
    print(gs.get_num_threads())
except ValueError as error:
    print(error)
"""


def test_set_and_get(threads):
    threads(5)
    assert gs.get_num_threads() == 5


@pytest.mark.parametrize(
    ("count", "error"),
    [(0, ValueError), (-1, ValueError), (10**9, ValueError), (2.0, TypeError), ("2", TypeError)],
)
def test_an_absurd_count_is_refused(count, error, threads):
    threads(3)
    with pytest.raises(error, match="1 to 1024"):
        threads(count)
    assert gs.get_num_threads() == 3


@pytest.mark.parametrize(
    ("ours", "openmp", "wanted"),
    [
        (3, 5, "3"),
        (None, 5, "5"),
        (None, "7,2", "7"),
        ("many", 5, "GEMMSMITH_NUM_THREADS is 'many'"),
        (10**9, 5, "GEMMSMITH_NUM_THREADS is 1000000000"),
    ],
)
def test_variables(ours, openmp, wanted):
    assert run_python(REPORT, GEMMSMITH_NUM_THREADS=ours, OMP_NUM_THREADS=openmp).split(";")[0] == wanted


@linux_only
def test_affinity():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_python(pin + REPORT, GEMMSMITH_NUM_THREADS=None, OMP_NUM_THREADS=None) == "1"


@pytest.mark.parametrize(
    ("membership", "files", "wanted"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/job",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_on_a_64_core_host(membership, files, wanted, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)), raising=False)
    assert system.usable_cores() == wanted
