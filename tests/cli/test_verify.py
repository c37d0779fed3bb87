import shlex

import pytest

import gemmsmith as gs
from tests.support import linux_only


def test_one_kernel(command):
    name = gs.kernels()[0].name
    answer = command("verify", "--kernel", name, "--level", "smoke", "--json").json()
    assert answer["ok"]
    assert [(check["name"], check["cases"] > 0) for check in answer["checks"]] == [(name, True)]


def test_random_cases_show_progress(command):
    outcome = command("verify", "--random", 10)
    assert (outcome.status, outcome.out.splitlines()[-1]) == (0, "10 cases on cpu: all right")
    assert "0%" in outcome.err


@linux_only  # elsewhere the worker is a new process, which the patch does not reach
def test_a_failure_prints_a_command_that_reproduces_it(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gs, "matmul", lambda *operands, out, **options: out)
        outcome = command("verify", "--random", 10)
        assert outcome.status == 1
        line = next(line for line in outcome.out.splitlines() if "--case" in line)
        again = shlex.split(line)[1:]
        assert command(*again).status == 1
    assert command(*again).status == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--kernel fastest", "'fastest' matches no kernel"),
        ("--device tpu", "'tpu'"),
        ("--case rows=3", "'rows'"),
        ("--random 0", "--random"),
        ("--seed -1", "--seed"),
    ],
)
def test_bad_input(command, words, cause):
    command("verify", *words.split()).assert_refused(cause)


def test_a_case_of_attention(command):
    outcome = command("verify", "--case", "attention generic 3")
    assert (outcome.status, outcome.out.splitlines()[-1]) == (0, "1 cases on cpu: all right")
    command("verify", "--case", "attention fastest 3").assert_refused("attention ISA SEED")
