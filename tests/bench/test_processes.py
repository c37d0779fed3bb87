import time
from pathlib import Path

import pytest

from gemmsmith.bench.processes import WorkerError, Workers
from gemmsmith.bench.workloads import Contender, Recipe
from tests.support import linux_only

NUMPY = Contender("NumPy", "numpy", Recipe())


@linux_only
def test_a_worker_is_stopped_between_commands_and_ends_with_the_run(monkeypatch):
    monkeypatch.setenv("OPENBLAS_L2_SIZE", "1")
    with Workers() as workers:
        [worker] = workers.assign([NUMPY], threads=3)
        worker.ask("version")
        folder = Path("/proc", str(worker._process.pid))
        deadline = time.monotonic() + 60
        while "stopped" not in (folder / "status").read_text():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        environment = (folder / "environ").read_text()
        assert "OPENBLAS_NUM_THREADS=3" in environment and "OPENBLAS_L2_SIZE" not in environment
    assert not folder.exists()


def test_each_contender_has_a_process_that_is_reused_until_it_dies():
    with Workers() as workers:
        first, second = workers.assign([NUMPY, NUMPY], threads=1)
        assert first is not second
        assert workers.assign([NUMPY], threads=1) == [first]
        first._process.kill()
        with pytest.raises(WorkerError, match="ended"):
            first.ask("version")
        assert workers.assign([NUMPY], threads=1)[0].ask("version")
