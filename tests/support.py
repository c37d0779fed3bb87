"""Helpers that several test modules share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NoReturn

import numpy as np
import pytest

import gemmsmith as gs

DATA = Path(__file__).parent / "data"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's /proc or its limits")
posix_only = pytest.mark.skipif(
    os.name != "posix", reason="relies on fork, or on POSIX's permissions or limits"
)


def unavailable(reason: str) -> NoReturn:
    """Skip for want of a tool that `make test` installs. In CI that is a failure, on Linux, where it can."""
    if os.environ.get("CI") == "true" and sys.platform == "linux":
        pytest.fail(reason)
    pytest.skip(reason)


def assert_right(result, expected):
    """Hold a result to what `gemmsmith.reference` expects."""
    __tracebackhide__ = True
    if problem := expected.mismatch(result):
        pytest.fail(problem)


def assert_same_bits(left, right):
    __tracebackhide__ = True
    assert (left.dtype, left.shape) == (right.dtype, right.shape)
    np.testing.assert_array_equal(left.view(f"u{left.itemsize}"), right.view(f"u{right.itemsize}"))


def able_kernels(a, b, **options):
    """The names of the kernels that `kernel=` would run for this call."""
    return [c.name for c in gs.explain(a, b, **options).candidates if c.estimate is not None]


def start_python(code, **variables):
    """Start `code` in a new interpreter that has `np` and `gs`. A variable set to None is removed."""
    environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
    return subprocess.Popen(
        [sys.executable, "-c", "import numpy as np, gemmsmith as gs\n" + textwrap.dedent(code)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process, timeout=300):
    """What a process prints, once it has exited cleanly."""
    __tracebackhide__ = True
    with process:
        try:
            printed, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{errors}"
    return printed.strip()


def run_python(code, **variables):
    __tracebackhide__ = True
    return output_of(start_python(code, **variables))
