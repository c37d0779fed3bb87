"""Accelerated layers run on the threads that torch already has, whatever other runtimes are loaded."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch's threads are shared on Linux")

NO_NEW_THREADS = """
    import ctypes, os, torch
    from gemmsmith.torch import accelerate

    ctypes.CDLL(os.environ["OTHER_RUNTIME"])
    layer, x = accelerate(torch.nn.Linear(64, 96).eval()), torch.randn(4096, 64)
    torch.set_num_threads(3)
    x.exp()
    before = set(os.listdir("/proc/self/task"))
    layer(x)
    assert set(os.listdir("/proc/self/task")) == before
"""


@pytest.mark.parametrize("preloaded", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_second_runtime_starts_no_second_team(tmp_path, preloaded):
    loaded = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    own = next(path for path in loaded if path.name.startswith(("libgomp", "libomp", "libiomp")))
    other = shutil.copy(own, tmp_path / "libgomp-beside-torch.so")
    run_python(NO_NEW_THREADS, OTHER_RUNTIME=str(other), LD_PRELOAD=str(other) if preloaded else "")
