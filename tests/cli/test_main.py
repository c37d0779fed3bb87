import subprocess
import sys

import pytest

import gemmsmith as gs


def test_the_package_runs_as_a_module():
    printed = subprocess.check_output([sys.executable, "-m", "gemmsmith", "--version"], text=True)
    assert printed.split() == ["gemmsmith", gs.__version__]


@pytest.mark.parametrize("name", ["info", "run", "explain", "bench", "tune", "verify"])
def test_every_command_is_listed_and_takes_json(command, name):
    assert name in command("--help").out
    assert "--json" in command(name, "--help").out


@pytest.mark.parametrize(
    ("words", "cause"), [((), "required"), (("multiply",), "multiply"), (("info", "--loud"), "--loud")]
)
def test_bad_usage_gets_one_line(command, words, cause):
    command(*words).assert_refused(cause)
