"""The other tests, run by a Windows Python under Wine."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import linux_only, unavailable

ROOT = Path(__file__).parents[2]

pytestmark = [linux_only, pytest.mark.skipif(platform.machine() != "x86_64", reason="Wine needs x86-64")]


@pytest.fixture
def windows_python(exhaustive):
    """Runs it with some arguments, and requires that it succeeds."""
    launcher = ROOT / ".tools" / "windows" / "python"
    if not exhaustive and not (shutil.which("wine") and shutil.which("micromamba")):
        pytest.skip("needs Wine and micromamba")
    if not launcher.exists():
        unavailable("no Windows Python; run `make windows-emulator`")

    def run(*arguments):
        __tracebackhide__ = True
        variables = os.environ | {"PYTHONPATH": str(ROOT / "src")}
        ended = subprocess.run(
            [launcher, *arguments], cwd=ROOT, env=variables, capture_output=True, errors="replace"
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    return run


def test_the_essentials(windows_python):
    chosen = "system or sixteen_callers or outlives_its_file"
    modules = "tests/cpu/test_system.py", "tests/cpu/test_pool.py", "tests/operators/test_saving.py"
    windows_python("-m", "pytest", "-q", "-p", "no:cacheprovider", *modules, "-k", f"({chosen}) and not mac")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "paths",
    [
        "cpu/test_pool.py cpu/test_threads.py cpu/test_code_cache.py cpu/test_same_bits.py",
        "operators/test_saving.py test_released_files.py",
        "cli bench/test_processes.py",
        "onnx/test_session.py",
    ],
)
def test_modules(paths, windows_python):
    windows_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", *(f"tests/{path}" for path in paths.split())
    )


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_every_kernel(windows_python):
    assert "all right" in windows_python("-m", "gemmsmith", "verify")
