"""Running checks in other processes, so that a crash or a hang is reported with the case that caused it."""

import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

from gemmsmith.verify.case import Case
from gemmsmith.verify.table import Failure, Report

# A picklable function that takes `announce=`, as `check_kernel` and `check_random` do.
Job = Callable[..., Report]


def run_isolated(
    jobs: Mapping[str, Job], device: str, processes: int = 1, patience: float = 300
) -> Iterator[Report]:
    """Each job's report under its name, as it finishes. A case that takes `patience` seconds has hung."""
    # GPU drivers do not survive a fork, and an emulated Python cannot start another.
    method = "fork" if device == "cpu" and sys.platform == "linux" else "spawn"
    waiting = list(jobs)
    busy: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                busy.append(_Worker(jobs, method))
                busy[-1].begin(waiting.pop(0))
            wait([worker.pipe for worker in busy], min(patience, 1))
            for worker in list(busy):
                if (report := worker.poll(patience)) is None:
                    continue
                yield report
                if waiting and not worker.pipe.closed:
                    worker.begin(waiting.pop(0))
                else:
                    worker.stop()
                    busy.remove(worker)
    finally:
        for worker in busy:
            worker.stop()


class _Worker:
    def __init__(self, jobs: Mapping[str, Job], method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self.pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(jobs, other_end), daemon=True)
        self._process.start()
        other_end.close()

    def begin(self, name: str) -> None:
        self._name, self._case, self._heard = name, Case(), time.monotonic()
        self.pipe.send(name)

    def poll(self, patience: float) -> Report | None:
        """The current job's report, if it has finished, crashed or hung."""
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, Report):
                    return replace(message, name=self._name)
                self._case, self._heard = message, time.monotonic()
            if time.monotonic() - self._heard < patience:
                return None
            problem = f"no answer in {patience:g} s"
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode
            problem = f"crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
        self.stop()
        return Report(self._name, 1, [Failure(self._case, problem)])

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(jobs: Mapping[str, Job], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    parent: Any = multiprocessing.parent_process()

    def announce(case: Case) -> None:
        if not parent.is_alive():
            sys.exit()
        pipe.send(case)

    while parent.sentinel not in wait([pipe, parent.sentinel]):
        pipe.send(jobs[pipe.recv()](announce=announce))
