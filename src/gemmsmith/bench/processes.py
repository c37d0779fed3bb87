"""Worker processes, which are kept stopped except while they work: idle thread pools spin."""

import os
import pickle
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from gemmsmith.bench.libraries import FIXED_THREAD_COUNT
from gemmsmith.bench.workloads import Contender
from gemmsmith.cpu.host import system

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# These can hold OpenBLAS to kernels for an older CPU.
_UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
if sys.platform == "win32":
    _OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    _OWN_GROUP: dict[str, Any] = {"process_group": 0}


class WorkerError(Exception):
    """A contender raised an exception, or its process ended."""


def _environment(library: str, threads: int) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET_VARIABLES}
    if library == "numpy":
        return environment | dict.fromkeys(_THREAD_VARIABLES, str(threads))
    # Here NumPy only checks answers, and a pool of its own would spin beside the contender's.
    return environment | {"OPENBLAS_NUM_THREADS": "1"}


class Worker:
    def __init__(self, library: str, threads: int, module: str = "gemmsmith.bench.worker") -> None:
        # In a group of its own it misses Ctrl-C, and POSIX hangs it up if this process is killed.
        self._process = subprocess.Popen(
            [sys.executable, "-m", module, library],
            env=_environment(library, threads),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **_OWN_GROUP,
        )
        assert self._process.stdin and self._process.stdout
        self._commands, self._replies = self._process.stdin, self._process.stdout
        self._paused: int | None = None  # its own word for its id, since a launcher may stand in between

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, command: str, *arguments: Any) -> None:
        with suppress(OSError):  # it has ended, as `receive` will say
            if self._paused and self.alive:
                system.running().set_paused(self._paused, False)
            self._paused = None
            pickle.dump((command, arguments), self._commands)
            self._commands.flush()

    def receive(self) -> Any:
        try:
            result, error, process = pickle.load(self._replies)
            system.running().set_paused(process, True)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise WorkerError(f"its process ended with status {self._process.wait()}") from None
        self._paused = process
        if error:
            raise WorkerError(error)
        return result

    def ask(self, command: str, *arguments: Any) -> Any:
        self.send(command, *arguments)
        return self.receive()

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:
            pass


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
