"""Calling a function in an Arm process: this one on an Arm host, and elsewhere one that QEMU emulates."""

import multiprocessing
import os
import subprocess
from pathlib import Path

import pytest

from gemmsmith.cpu.compiler import jit
from tests.support import unavailable

ROOT = Path(__file__).parents[2]


def start_arm_python(model, *arguments, variables=None, **options):
    python = ROOT / ".tools" / "arm" / "python"
    if not python.exists():
        unavailable("no Arm emulator; run `make arm-emulator`")
    inherited = {name: value for name, value in os.environ.items() if name != "GEMMSMITH_MAX_ISA"}
    environment = inherited | {"QEMU_CPU": model.qemu_cpu} | (variables or {})
    return subprocess.Popen([python, *arguments], cwd=ROOT, env=environment, **options)


class Native:
    def call(self, function, *arguments):
        return function(*arguments)

    def close(self):
        pass


class Emulated:
    """It starts on the first call, and again after a crash."""

    def __init__(self, model):
        self._model = model
        self._process = None

    def call(self, function, *arguments):
        __tracebackhide__ = True
        if self._process is None:
            self._start()
        self._guest.send((function, arguments))
        doing = function.__name__
        while True:
            try:
                kind, content = self._guest.recv()
            except (EOFError, ConnectionError):
                pytest.fail(f"{self._model.name} died with status {self.close()} in {doing}")
            if kind == "return":
                return content
            if kind == "raise":
                pytest.fail(content, pytrace=False)
            if kind == "compile":
                self._guest.send(jit.object_code(*content))
            else:
                doing = content

    def close(self):
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        self._guest.close()
        return process.wait()

    def _start(self):
        self._guest, theirs = multiprocessing.Pipe()
        with theirs:
            number = theirs.fileno()
            self._process = start_arm_python(
                self._model, "-m", "tests.arm.guest", str(number), self._model.triple, pass_fds=[number]
            )
