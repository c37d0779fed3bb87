"""Running checks in another process, so that a crash or a hang is reported with the case that caused it."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from gemmsmith.verify.case import Case
from gemmsmith.verify.table import Failure, Report

# A picklable function that takes `announce=`, as `check_kernel` and `check_random` do.
Job = Callable[..., Report]


def run_isolated(
    jobs: Mapping[str, Job], device: str, patience: float = 300
) -> Generator[Report, None, None]:
    """Each job's report, in order. A case that takes `patience` seconds counts as hung."""
    # GPU drivers do not survive a fork, and an emulated Python cannot start another.
    context: Any = multiprocessing.get_context(
        "fork" if device == "cpu" and sys.platform == "linux" else "spawn"
    )
    waiting = dict(jobs)
    while waiting:
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(list(waiting.values()), sender), daemon=True)
        worker.start()
        sender.close()
        try:
            for name in list(waiting):
                del waiting[name]
                report, alive = _await_report(name, receiver, worker, patience)
                yield report
                if not alive:
                    break
        finally:
            worker.kill()
            worker.join()
            receiver.close()


def _work(jobs: list[Job], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    for job in jobs:
        sender.send(job(announce=sender.send))


def _await_report(name: str, receiver: Connection, worker: Any, patience: float) -> tuple[Report, bool]:
    """The next report, and whether the worker lived to send it."""
    case = Case()
    try:
        while receiver.poll(patience):
            message = receiver.recv()
            if isinstance(message, Report):
                return replace(message, name=name), True
            case = message
        problem = f"no answer in {patience:g} s"
    except EOFError:
        worker.join()
        status = worker.exitcode
        problem = f"crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
    return Report(name, 1, [Failure(case, problem)]), False
