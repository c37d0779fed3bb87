"""Where the number of threads comes from."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl

import gemmsmith as gs
from gemmsmith.cpu.host import system
from gemmsmith.cpu.host.system import linux_cores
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


def two_cores(group):
    return {f"{group}/cpu.cfs_quota_us": "200000", f"{group}/cpu.cfs_period_us": "100000"}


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
        ("3:cpuacct,cpu:/job", two_cores("cpu,cpuacct"), 2),
        ("4:cpuset:/\n3:cpu,cpuacct:/a:b", two_cores("cpuacct,cpu/a:b"), 2),
        (
            "3:cpu:/pod/job",
            two_cores("other/job") | {"mountinfo": "37 36 0:33 /pod {root}/other rw - cgroup cgroup rw,cpu"},
            2,
        ),
        ("0::/", {"v2/cpu.max": "400000 100000", "mountinfo": "7 6 0:3 / {root}/v2 rw - cgroup2 none rw"}, 4),
    ],
)
@linux_only
def test_a_containers_quota_on_a_64_core_host(membership, files, wanted, tmp_path, monkeypatch):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(root=tmp_path) + "\n")
    monkeypatch.setattr(linux_cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(linux_cores, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)))
    assert system.running().usable_cores() == wanted


def test_a_block_is_for_its_own_thread_and_nests(threads):
    threads(5)
    with ThreadPoolExecutor(1) as other, gs.num_threads(2):
        with pytest.raises(KeyError), gs.num_threads(3):
            assert (gs.get_num_threads(), other.submit(gs.get_num_threads).result()) == (3, 5)
            raise KeyError
        threads(7)
        assert (gs.get_num_threads(), other.submit(gs.get_num_threads).result()) == (2, 7)
    assert gs.get_num_threads() == 7
    with pytest.raises(ValueError, match="n is 0"):
        gs.num_threads(0)


def test_blocks_may_end_in_any_order_as_those_of_coroutines_do(threads):
    threads(5)
    first, second = gs.num_threads(2), gs.num_threads(3)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert gs.get_num_threads() == 3
    second.__exit__(None, None, None)
    assert gs.get_num_threads() == 5


@linux_only
@pytest.mark.parametrize("limit", ["gs.num_threads(1)", "threadpoolctl.threadpool_limits(1)"])
def test_a_limit_holds_products_to_one_thread_until_it_ends(limit):
    code = f"""
        import os, threadpoolctl
        a = np.ones((600, 600), "f")
        with {limit}:
            layer = gs.Gemm(a)
            layer(a), gs.matmul(a, a)
            print(len(os.listdir("/proc/self/task")))
        layer(a)
        print(len(os.listdir("/proc/self/task")))
    """
    assert run_python(code, GEMMSMITH_NUM_THREADS=3, OPENBLAS_NUM_THREADS=1).split() == ["1", "3"]


@pytest.mark.parametrize("imports", ["threadpoolctl, gemmsmith", "gemmsmith, threadpoolctl"])
def test_threadpoolctl_finds_us_whichever_is_imported_first(imports):
    code = f"import {imports}; threadpoolctl.threadpool_limits(7, 'blas'); print(gemmsmith.get_num_threads())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "7"


def test_threadpoolctl_inside_a_block_leaves_the_process_as_it_was(threads):
    threads(5)
    with gs.num_threads(3):
        with threadpoolctl.threadpool_limits(1):
            assert gs.get_num_threads() == 1
        assert gs.get_num_threads() == 3
    assert gs.get_num_threads() == 5


BOUND = """
import ctypes, glob, importlib.util, os, threading
given, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
a = np.ones((600, 600), "f")

def load_openmp():
    (folder,) = importlib.util.find_spec("torch").submodule_search_locations
    ctypes.CDLL(next(iter(glob.glob(folder + "/lib/libgomp*")), "libgomp.so.1"))
    assert len(os.sched_getaffinity(0)) == 1

def from_a_pinned_thread():
    os.sched_setaffinity(0, [max(given)])
    before.add(str(threading.get_native_id()))
    gs.matmul(a, a)

{}
gs.matmul(a, a)
workers = set(os.listdir("/proc/self/task")) - before
print(gs.get_num_threads(), bool(workers) and all(os.sched_getaffinity(int(w)) == given for w in workers))
"""


@linux_only
@pytest.mark.skipif(system.running().usable_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("binding", "steps"),
    [
        ({"OMP_PROC_BIND": "true"}, "load_openmp()"),
        ({"OMP_PLACES": "threads"}, "gs.matmul(a[:2, :2], a[:2, :2]); load_openmp()"),
        ({}, "first = threading.Thread(target=from_a_pinned_thread); first.start(); first.join()"),
    ],
)
def test_one_threads_narrow_affinity_is_not_inherited(binding, steps):
    unset = {"GEMMSMITH_NUM_THREADS": None, "OMP_NUM_THREADS": None, "OPENBLAS_NUM_THREADS": 1}
    assert run_python(BOUND.format(steps), **binding, **unset) == f"{system.running().usable_cores()} True"
