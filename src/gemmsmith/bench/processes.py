"""Worker processes, which are kept stopped except while they work: idle thread pools spin."""

import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from multiprocessing import Pipe
from typing import Any, Self

from gemmsmith.bench.libraries import FIXED_THREAD_COUNT
from gemmsmith.bench.workloads import Contender

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# These can hold OpenBLAS to kernels for an older CPU.
_UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class WorkerError(Exception):
    """A contender raised an exception, or its process ended."""


def _environment(library: str, threads: int) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET_VARIABLES}
    if library == "numpy":
        return environment | dict.fromkeys(_THREAD_VARIABLES, str(threads))
    # Here NumPy only checks answers, and a pool of its own would spin beside the contender's.
    return environment | {"OPENBLAS_NUM_THREADS": "1"}


class Worker:
    def __init__(self, library: str, threads: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            # In a group of its own it misses Ctrl-C, and the system hangs it up if this process is killed.
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gemmsmith.bench.worker", library, str(theirs.fileno())],
                env=_environment(library, threads),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, command: str, *arguments: Any) -> None:
        self._process.send_signal(signal.SIGCONT)
        try:
            self._connection.send((command, arguments))
        except ConnectionError:
            self._process.wait()

    def receive(self) -> Any:
        try:
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"its process ended with status {self._process.wait()}") from None
        self._process.send_signal(signal.SIGSTOP)
        if error:
            raise WorkerError(error)
        return result

    def ask(self, command: str, *arguments: Any) -> Any:
        self.send(command, *arguments)
        return self.receive()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


class Workers:
    """Gives each contender a process of its own, and reuses them across shapes and workloads."""

    def __init__(self) -> None:
        self._workers: dict[tuple[str, int, int | None], Worker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers.values():
            worker.close()

    def assign(self, contenders: Sequence[Contender], threads: int) -> list[Worker]:
        taken: Counter[str] = Counter()
        assigned = []
        for contender in contenders:
            library = contender.library
            key = library, taken[library], threads if library in FIXED_THREAD_COUNT else None
            taken[library] += 1
            if key in self._workers and not self._workers[key].alive:
                self._workers.pop(key).close()
            if key not in self._workers:
                self._workers[key] = Worker(library, threads)
            assigned.append(self._workers[key])
        return assigned
